"""Changing membership with real processes. The simulator covers the timing and the rare orders."""

import re
import signal

import pytest

from tests.support.agents import ROOT, UNTIL_DONE, embedded_flags, etcd_flags
from tests.support.waiting import wait_until

QUICK = "--rdzv-conf=lease_ttl=3,quiet_window=0.2"


def start_in_order(lab, count, *flags):
    """The first node hosts the embedded coordinator, and node N gets rank N."""
    agents = []
    for rank in range(count):
        conf = "" if rank == 0 else ",is_host=false"
        given = [flag + conf if flag.startswith("--rdzv-conf") else flag for flag in flags]
        agents.append(lab.start(f"--node-rank={rank}", f"--node-name=n{rank}", *given))
    return agents


def finish(lab, agents):
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0] * len(agents)


def latest(agent, world, after_round=-1):
    def find():
        return [told for told in agent.told("up", world=world) if told["round"] > after_round]

    return wait_until(find, lambda: f"a round of {world} on {agent}")[-1]


@pytest.mark.slow("etcd")
def test_a_job_grows_then_outlives_a_killed_and_a_frozen_node_for_free(lab, rendezvous):
    flags = ["--nnodes=1:3", *rendezvous, lab.script(UNTIL_DONE)]
    first = lab.start(QUICK, *flags)
    latest(first, 1)
    second, third = (lab.start(QUICK + ",is_host=0", *flags) for _ in range(2))
    full = [latest(agent, 3) for agent in (first, second, third)]
    assert full[0]["rank"] == 0

    second.signal_node(signal.SIGKILL)
    shrunk = latest(third, 2, full[0]["round"])
    third.signal_node(signal.SIGSTOP)
    alone = latest(first, 1, shrunk["round"])
    third.signal_node(signal.SIGCONT)
    third.wait_said("killing the workers of round")
    assert latest(third, 2, alone["round"])["rank"] == 1

    finish(lab, [first, third])
    assert {(told["rank"], told["restarts"]) for told in first.told("up")} == {(0, 0)}


@pytest.mark.slow("etcd")
def test_workers_that_crash_because_a_node_died_spend_no_restart(lab, rendezvous):
    script = lab.script("tell('up'); wait_for('peer-died' if WORLD == 2 else 'done'); sys.exit(WORLD - 1)")
    first, second = start_in_order(
        lab, 2, "--nnodes=1:2", "--rdzv-conf=lease_ttl=3,quiet_window=60", *rendezvous, script
    )
    latest(first, 2), latest(second, 2)
    second.signal(signal.SIGKILL)
    lab.touch("peer-died")
    assert latest(first, 1)["restarts"] == 0
    first.wait_said(r"node n1 stopped answering; regrouping \(no restart spent\)")
    finish(lab, [first])


@pytest.mark.slow
def test_a_spare_takes_the_vacated_rank_and_another_shares_the_verdict(lab, rendezvous):
    flags = ["--nnodes=3", *rendezvous, lab.script("tell('up'); wait_for('done'); sys.exit(5)")]
    members = start_in_order(lab, 3, "--rdzv-conf=lease_ttl=5", *flags)
    for member in members:
        member.wait_told("up")
    spares = []
    for _ in range(2):
        spares.append(lab.start(*flags))
        spares[-1].wait_said("this node is a spare")
    members[1].signal(signal.SIGTERM)
    assert members[1].wait() == 143
    assert spares[0].wait_told("up")[0]["rank"] == 1
    assert [(told["round"], told["rank"]) for told in members[2].wait_told("up", 2)] == [(0, 2), (1, 2)]
    lab.touch("done")
    assert [agent.wait() for agent in (members[0], members[2], *spares)] == [5] * 4
    assert not spares[1].told("up") and "root cause" in spares[1].stderr


def test_below_min_the_survivors_say_so_and_exit_75(lab, etcd):
    flags = ["--nnodes=2:3", *etcd_flags(etcd), lab.script(UNTIL_DONE)]
    second = lab.start(QUICK, *flags)
    second.wait_said("1 of 2 nodes joined")
    first = lab.start(QUICK + ",join_timeout=4", *flags)
    first.wait_told("up"), second.wait_told("up")
    second.signal(signal.SIGTERM)
    assert first.wait() == 75
    assert re.search("gave up after 4 s: 1 of 2 nodes joined", first.stderr.splitlines()[-1])


@pytest.mark.slow("etcd")
def test_should_stop_turns_true_at_the_same_call_on_every_rank(lab, rendezvous):
    script = lab.script("""
        from elaunch.worker import should_stop
        signal.signal(signal.SIGTERM, lambda *_: tell("signal"))
        calls = 1 + should_stop(); tell("up")
        while not os.path.exists("done"):
            calls += 1
            if should_stop():
                tell("stop", calls=calls, stays=should_stop()); break
            time.sleep(0.002 if RANK % 2 else 0.003)  # ranks that drift apart
    """)
    flags = ["--nnodes=1:2", "--nproc-per-node=2", "--rdzv-conf=quiet_window=60", *rendezvous, script]
    first, second = start_in_order(lab, 2, *flags)
    first.wait_told("up", 2), second.wait_told("up", 2)
    second.signal(signal.SIGTERM)
    assert second.wait() == 143
    assert first.wait_told("up", 2, world=2)[0]["restarts"] == 0
    stops = first.told("stop") + second.told("stop")
    assert [told["rank"] for told in stops] == [0, 1, 2, 3]
    assert len({told["calls"] for told in stops}) == 1 and all(told["stays"] for told in stops)
    assert not first.told("signal") + second.told("signal")
    finish(lab, [first])


def test_should_stop_is_false_outside_elaunch():
    from elaunch.worker import should_stop

    assert should_stop() is False


def test_a_node_joins_only_while_its_health_check_passes(lab, etcd):
    script = lab.script(
        "tell('up'); wait_for('crash' if (ROUND, RANK) == (0, 1) else 'done'); sys.exit(ROUND == 0)"
    )
    check = "--health-check=echo >> checks; test ! -e broken || { echo GPU 3 fell off the bus; exit 4; }"
    flags = ["--nnodes=1:2", "--max-restarts=1", "--rdzv-conf=quiet_window=60", *etcd_flags(etcd)]
    first, second = (
        lab.start(*flags, "--node-rank=0", script),
        lab.start(*flags, "--node-rank=1", check, script),
    )
    latest(first, 2), latest(second, 2)
    assert (lab.folder / "checks").read_text() == "\n"
    lab.touch("broken"), lab.touch("crash")
    assert latest(first, 1)["restarts"] == 1
    second.wait_said("the health check exited with code 4:\nGPU 3 fell off the bus")
    finish(lab, [first, second])
    assert len(second.told("up")) == 1


def test_a_host_that_returns_finds_the_job_and_its_count_again(lab):
    script = lab.script("tell('up'); ROUND or sys.exit(1); wait_for('done')")
    flags = ["--nnodes=2", "--max-restarts=1", "--rdzv-conf=lease_ttl=3", *embedded_flags(), script]
    host, guest = start_in_order(lab, 2, *flags)
    guest.wait_told("up", round=1)
    host.signal_node(signal.SIGKILL)
    host = lab.start("--node-rank=0", *flags)
    assert [(told["round"], told["restarts"], told["rank"]) for told in host.wait_told("up")] == [(2, 1, 0)]
    finish(lab, [host, guest])


@pytest.mark.slow
def test_the_numpy_example_ends_as_if_it_had_not_been_resized(lab, etcd):
    example = [ROOT / "examples/elastic_numpy.py", "--steps=100000000"]
    flags = ["--nnodes=1:2", QUICK, "--checkpoint-dir=resized", *etcd_flags(etcd)]
    lab.env["ELAUNCH_TOKEN"] = "a secret of this test"
    first = lab.start(*flags, *example)

    def logs_at(*sizes):
        pattern = ".*".join(f"world size {size}" for size in sizes)
        wait_until(lambda: re.search(pattern, first.stdout, re.DOTALL), lambda: f"{pattern} from {first}", 90)

    logs_at(1)
    second = lab.start(*flags, "--nproc-per-node=2", *example)
    logs_at(1, 3)
    second.signal(signal.SIGTERM)
    logs_at(1, 3, 1)
    first.signal(signal.SIGTERM)
    assert (first.wait(), second.wait()) == (143, 143)

    log = re.findall(r"step (\d+): loss (.*),", first.stdout)
    undisturbed = lab.run("--checkpoint-dir=undisturbed", example[0], f"--steps={log[-1][0]}")
    assert re.findall(r"step (\d+): loss (.*),", undisturbed.stdout) == log
