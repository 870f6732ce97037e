"""Copies between nodes: lost, frozen and drained ones, and jobs without a secret."""

import contextlib
import os
import signal

import psutil
import pytest

from elaunch.secret_file import MAX_FILES
from tests.checkpoints.rig import (
    ON_REQUEST,
    WHEN_DUE,
    ask_for_save,
    buffers_of,
    damage_in_memory,
    holder_of,
    kill_worker,
    metrics,
    next_start,
    save,
    start_nodes,
    stored_steps,
    with_constants,
)
from tests.support.agents import etcd_flags
from tests.support.waiting import freeze, wait_until


def wait_for_copies(agent, count):
    wait_until(lambda: f"elaunch_checkpoint_copies {count}.0" in metrics(agent), lambda: f"copies on {agent}")


@pytest.mark.slow
def test_nodes_die_one_after_another_with_no_storage_and_no_save_between(lab, etcd):
    (first, second, third), _ = start_nodes(lab, etcd, 3, lab.script(ON_REQUEST), nnodes="1:3")
    save(lab, first, 1, 2)
    wait_for_copies(first, 2)
    assert next_start(third, lambda: first.signal_node(signal.SIGKILL)) == 2
    wait_for_copies(third, 2)
    assert next_start(third, lambda: second.signal_node(signal.SIGKILL)) == 2


@pytest.mark.slow
def test_a_damaged_copy_gives_way_to_the_peers_and_a_frozen_peer_blocks_no_save(lab, etcd):
    (first, second), _ = start_nodes(lab, etcd, 2, lab.script(ON_REQUEST))
    save(lab, first, 1, place="storage")
    wait_for_copies(first, 2)
    damage_in_memory(first, step=1, rank=0)
    assert next_start(first, lambda: kill_worker(second)) == 1
    first.wait_said("resuming from step 1, in memory: of step 1, the share of rank 0 is damaged in memory on")
    second.wait_told("up", round=1)

    for process in (frozen := second.tree()):
        freeze(process.pid)
    for step in range(2, 12):
        ask_for_save(lab, first, step)
    first.wait_told("saved", step=11)
    assert 'elaunch_checkpoint_step{place="memory"} 1.0' in metrics(first)
    kill_worker(first)
    os.kill(second.told("up")[-1]["pid"], signal.SIGKILL)
    for process in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):  # the worker, once its keeper runs again
            process.resume()
    assert first.wait_told("up", round=2)[0]["step"] == 1


@pytest.mark.slow
def test_a_drained_node_hands_over_the_only_copy_of_a_last_checkpoint(lab, etcd):
    script = lab.script(WHEN_DUE)
    (first, second), another = start_nodes(
        lab, etcd, 2, "--checkpoint-copies=1", script, "--should-stop", nnodes="1:2"
    )
    first.wait_told("saved", world=2)
    resumed = next_start(second, lambda: first.signal(signal.SIGTERM))
    assert first.wait() == 143
    assert resumed == first.told("stopped")[-1]["step"] == first.told("saved")[-1]["step"]

    second.wait_told("saved", round=second.told("up")[-1]["round"])
    newcomer = another()
    assert newcomer.wait_told("up")[0]["step"] == second.told("stopped")[-1]["step"]


def test_a_spare_takes_the_place_of_the_only_node_and_its_checkpoint(lab, etcd):
    [member], another = start_nodes(lab, etcd, 1, lab.script(ON_REQUEST))
    save(lab, member, 1)
    spare = another()
    spare.wait_said("spare")
    member.signal(signal.SIGTERM)
    assert spare.wait_told("up")[0]["step"] == 1 and member.wait() == 143


@pytest.mark.slow
def test_without_a_secret_shares_travel_through_storage(lab, etcd):
    (lab.folder / "stored/.elaunch").mkdir(parents=True)
    for number in range(MAX_FILES):  # No name is left for a secret.
        (lab.folder / f"stored/.elaunch/secret-{os.geteuid()}-{number}").touch()
    flags = ["--checkpoint-dir=stored", lab.script(ON_REQUEST)]
    (first, second), _ = start_nodes(lab, etcd, 2, *flags, env={})
    save(lab, first, 1)
    wait_for_copies(first, 1)
    assert next_start(first, lambda: kill_worker(first)) == 1
    assert second.wait_told("up", round=1)[0]["step"] == 1
    save(lab, first, 2)
    lab.touch("done")
    assert (first.wait(), second.wait()) == (0, 0) and stored_steps(lab.folder / "stored") == [1, 2]
    assert (first.stderr + second.stderr).count("not copied to other nodes") == 1


def test_a_killed_holder_costs_a_restart_and_no_checkpoint(lab, etcd):
    (first, _), _ = start_nodes(lab, etcd, 2, lab.script(ON_REQUEST))
    save(lab, first, 1)
    assert next_start(first, holder_of(first).kill) == 1
    save(lab, first, 2)


@pytest.mark.slow
def test_a_held_job_makes_a_lost_nodes_copies_again_and_tells_of_it(lab, etcd, ctl):
    flags = ["--hold-on-failure=600", "--max-restarts=0", "--on-event=cat >> events", lab.script(ON_REQUEST)]
    (first, second), another = start_nodes(lab, etcd, 2, *flags)
    save(lab, first, 1, place="storage")
    save(lab, first, 2)
    kill_worker(first)
    second.wait_said("is held")
    first.signal_node(signal.SIGKILL)
    wait_for_copies(second, 1)
    wait_until(lambda: '"event":"lost_node"' in (lab.folder / "events").read_text(), "the event")
    spare = another()
    wait_for_copies(second, 2)
    assert len(buffers_of(holder_of(spare))) == 2


def test_a_bad_node_sits_out_before_any_checkpoint_is_blamed(lab, etcd):
    script = ON_REQUEST.replace(
        "    time.sleep(0.005)",
        "    assert not os.path.exists(os.environ['ELAUNCH_CHECKPOINT_SOCKET'])\n    time.sleep(0.005)",
    )
    script = script.replace(
        "step = resume()", "step = resume()\ntell('socket', name=os.environ['ELAUNCH_CHECKPOINT_SOCKET'])"
    )
    flags = ["--rdzv-conf=lease_ttl=5,quiet_window=0.2,cool_down=600", "--max-restarts=9", lab.script(script)]
    (good, bad), _ = start_nodes(lab, etcd, 2, *flags, nnodes="1:2")
    save(lab, good, 1, 2)
    lab.touch(bad.wait_told("socket")[0]["name"])
    alone = wait_until(lambda: [up for up in good.told("up", world=1) if up["step"]], lambda: good)
    assert {up["step"] for up in good.told("up")} == {None, 2} and alone[0]["step"] == 2


@pytest.mark.slow
def test_latest_gives_up_on_a_node_that_it_cannot_reach(lab, etcd):
    lab.env |= with_constants(lab, READ_PATIENCE_S=1)
    with (lab.folder / "site/sitecustomize.py").open("a") as file:  # that holder listens on another port
        file.write("    if 'DEAF' in os.environ and 'RANK' not in os.environ:\n")
        file.write("        import socket; os.dup2(socket.create_server(('127.0.0.1', 0)).detach(), 5)\n")
    script = lab.script("from elaunch import checkpoint\nRANK or checkpoint.latest()\ntime.sleep(600)")
    flags = ["--nnodes=2", *etcd_flags(etcd), script]
    root = lab.start("--node-rank=0", *flags)
    lab.start("--node-rank=1", *flags, env={"DEAF": "1"})
    assert (
        root.wait() == 1 and "does not answer. Check that the nodes reach each other's ports" in root.stderr
    )
