"""Scripts as people write them: several programs in a row, ranks that do not save, and nodes that finish early."""

import signal
import sys

import pytest
import torch

from elaunch import checkpoint
from tests.checkpoints.rig import (
    SECRET,
    STATES,
    metrics,
    start_node,
    start_nodes,
    stored_steps,
    with_constants,
)
from tests.support.waiting import free_port, wait_until

ONLY_RANK_0 = """
from elaunch import checkpoint
saved = checkpoint.latest()
step = saved.step if saved else 0
tell("up", step=step, state=saved and saved.load(rank=0))
while step < int(sys.argv[1]):
    time.sleep(0.02)
    step += 1
    if RANK == 0:
        checkpoint.save(step, step)
"""
LOADS_ITS_OWN = ONLY_RANK_0.replace("while step", "assert not saved or saved.load() == step\nwhile step")


@pytest.mark.slow
def test_a_second_program_goes_on_from_the_first(lab):
    body = f"""{STATES}
step = resume()
for step in range(step + 1, step + 4):
    checkpoint.due()
    checkpoint.save(step, state(step))
"""
    twice = f"{sys.executable} {lab.script(body)} && {sys.executable} script.py"
    agent = lab.run("--nproc-per-node=2", "--checkpoint-dir=stored", "--no-python", "sh", "-c", twice)
    assert [up["step"] for up in agent.told("up")] == [None, 3, None, 3]
    assert stored_steps(lab.folder / "stored")[-1] == 6


@pytest.mark.slow
def test_what_only_rank_0_saves_is_kept_when_the_others_finish(lab):
    flags = [
        "--nproc-per-node=2",
        "--checkpoint-dir=stored",
        lab.script(LOADS_ITS_OWN),
    ]
    assert "rank 1 has not saved, while other ranks have" in lab.run(*flags, 3).stderr
    assert [up["state"] for up in lab.run(*flags, 5).told("up")] == [3, 3]


@pytest.mark.slow
def test_what_only_rank_0_saves_is_kept_in_a_long_run_and_is_never_taken_for_anothers(lab):
    script = LOADS_ITS_OWN
    env = with_constants(lab, SAY_SILENT_AFTER_S=0.1, DO_WITHOUT_AFTER_S=0.5)
    agent = start_node(
        lab, "--nproc-per-node=2", "--checkpoint-dir=stored", lab.script(script), 10**9, env=env
    )
    agent.wait_said("no checkpoint is whole: rank 1 has not saved")

    wait_until(lambda: list(lab.folder.glob("stored/step-*/rank-1.absent")))
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143
    again = lab.run("--nproc-per-node=2", "--checkpoint-dir=stored", "script.py", 10**9, status=1)
    assert again.told("up", rank=1)[0]["state"] == stored_steps(lab.folder / "stored")[-1]
    assert "rank 1 had not called save()" in again.stderr


def test_outside_elaunch_what_only_rank_0_saves_is_kept_too(lab):
    env = with_constants(lab, _EXIT_WAIT_S=0.1) | {
        "WORLD_SIZE": "2",
        "ELAUNCH_ROUND": "0",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
    for wanted in (None, 3):
        ranks = [
            lab.spawn(sys.executable, lab.script(ONLY_RANK_0), 3, env=env | {"RANK": rank}) for rank in "01"
        ]
        assert [(rank.wait(), rank.told("up")[0]["state"]) for rank in ranks] == [(0, wanted)] * 2
        assert ("rank 1 has not saved" in ranks[0].stderr) == (wanted is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "last", ["checkpoint.save(2 + RANK, state(2))", "RANK or checkpoint.save(2, state(2))"]
)
def test_a_last_save_that_is_not_every_ranks_is_no_success(lab, last):
    script = lab.script(f"{STATES}\ncheckpoint.save(1, state(1))\ncheckpoint.latest()\n{last}")
    agent = lab.run("--nproc-per-node=2", "--checkpoint-dir=stored", script, status=74)
    assert "Every rank must make the same calls of save()" in agent.stderr.splitlines()[-1]
    assert stored_steps(lab.folder / "stored") == [1] and 2 in stored_steps(
        lab.folder / "rescued-checkpoints"
    )


@pytest.mark.slow
@pytest.mark.parametrize("early", [0, 1])
def test_a_node_saves_and_loads_after_the_others_workers_have_finished(lab, etcd, early):
    script = f"""{STATES}
tell("up")
if RANK != {early}:
    wait_for("go")
    assert checkpoint.latest() is None
    checkpoint.save(1, state(1))
    assert checkpoint.latest().load(rank=RANK)["label"] == state(1)["label"]
"""
    nodes, _ = start_nodes(lab, etcd, 2, "--checkpoint-dir=stored", lab.script(script))

    wait_until(lambda: "elaunch_workers_running 0.0" in metrics(nodes[early]))
    lab.touch("go")
    assert [node.wait() for node in nodes] == [0, 0] and stored_steps(lab.folder / "stored") == [1]


@pytest.mark.parametrize(
    "state", [lambda model: {"model": model}, lambda model: {"model": model.state_dict()}]
)
def test_a_tensor_whose_storage_was_freed_is_named(stored, state):
    model = torch.nn.Linear(300, 300)
    state = state(model)
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(
        checkpoint.CheckpointError, match=r"tensor model\.\S*weight of shape \(300, 300\).*freed"
    ):
        checkpoint.save(1, state)


@pytest.mark.slow
@pytest.mark.parametrize("others_have_saved", [False, True])
def test_what_rank_0_alone_saves_at_sigterm_is_kept(lab, others_have_saved):
    script = f"""{STATES}
def stop(*_):
    RANK or checkpoint.save(500, state(500))
    sys.exit()
signal.signal(signal.SIGTERM, stop)
{others_have_saved} and checkpoint.save(1, state(1))
checkpoint.latest()
tell("up")
time.sleep(600)
"""
    agent = lab.start("--nproc-per-node=2", "--checkpoint-dir=stored", lab.script(script))
    agent.wait_told("up", 2)
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 74 and stored_steps(lab.folder / "stored") == [1] * others_have_saved
    check = lab.script(f"{STATES}\nassert checkpoint.latest().load(rank=0)['label'] == state(500)['label']")
    lab.run("--checkpoint-dir=rescued-checkpoints", check)


@pytest.mark.slow
def test_a_rank_that_saves_late_takes_the_place_of_its_stand_in(lab):
    script = f"""{STATES}
if not resume():
    RANK and wait_for("go")
    checkpoint.save(1, state(1))
    wait_for("go")
"""
    flags = ["--nproc-per-node=2", "--checkpoint-dir=stored", lab.script(script)]
    agent = lab.start(*flags, env=with_constants(lab, SAY_SILENT_AFTER_S=0.1, DO_WITHOUT_AFTER_S=0.2))
    wait_until(lambda: list(lab.folder.glob("stored/step-*/rank-1.absent")))
    lab.touch("go")
    assert agent.wait() == 0 and [up["step"] for up in lab.run(*flags).told("up")] == [1, 1]


@pytest.mark.slow
def test_a_slow_last_save_has_the_whole_grace_period_on_every_node(lab):
    script = f"""{STATES}
def stop(*_):
    time.sleep(36 * RANK)
    checkpoint.save(500, state(500))
    sys.exit()
signal.signal(signal.SIGTERM, stop)
resume()
time.sleep(600)
"""
    flags = [
        "--nnodes=2",
        f"--master-port={free_port()}",
        "--shutdown-timeout=120",
        "--checkpoint-dir=stored",
    ]
    nodes = [lab.start(*flags, f"--node-rank={rank}", lab.script(script), env=SECRET) for rank in (0, 1)]
    for node in nodes:
        node.wait_told("up")
    for node in nodes:
        node.signal(signal.SIGTERM)
    assert [node.wait() for node in nodes] == [143, 143] and stored_steps(lab.folder / "stored") == [500]
