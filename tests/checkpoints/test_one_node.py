"""What one node promises: memory that outlives rounds, storage that outlives the job, and nothing damaged."""

import json
import os
import re
import signal

import pytest

from tests.checkpoints.rig import (
    ON_REQUEST,
    STATES,
    ask_for_save,
    buffers_of,
    damage_in_memory,
    flip_byte,
    holder_of,
    kill_worker,
    metrics,
    next_start,
    save,
    start_node,
    stored_steps,
    wait_safe,
)
from tests.support.agents import UNTIL_DONE
from tests.support.waiting import wait_until

TWO = ["--nproc-per-node=2", "--max-restarts=5"]


def start(lab, *flags, **options):
    agent = start_node(lab, *TWO, *flags, lab.script(ON_REQUEST), **options)
    agent.wait_told("up", 2)
    return agent


def test_a_job_without_checkpoints_has_no_holder(lab, ctl):
    agent = start_node(lab, "--checkpoint-dir=stored", lab.script(UNTIL_DONE))
    agent.wait_told("up")
    assert "have not called elaunch.checkpoint.due()" in ctl("checkpoint", status=1).stderr
    assert holder_of(agent) is None and "checkpoint" not in metrics(agent)
    lab.touch("done")
    assert agent.wait() == 0 and not (lab.folder / "stored").exists()


def test_memory_outlives_rounds_is_verified_and_dies_with_the_agent(lab):
    agent = start(lab)
    save(lab, agent, 1, place="storage")
    save(lab, agent, 2)
    assert next_start(agent, lambda: kill_worker(agent)) == 2
    agent.wait_told("up", 2, round=1)
    damage_in_memory(agent, step=2, rank=1)
    assert next_start(agent, lambda: kill_worker(agent)) == 1
    agent.wait_said("resuming from step 1, in memory: of step 2, the share of rank 1 is damaged in memory")
    agent.signal(signal.SIGKILL)
    lab.wait_empty()


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_leaves_the_one_before(lab):
    script = f"""{STATES}
from elaunch.checkpoint.pieces import Payload
if not resume():
    checkpoint.save(1, state(1))
    wait_for("go")
    if RANK == 1:
        Payload.copy_to = lambda self, buffer: (buffer.__setitem__(0, 7), wait_for("saved"), os._exit(1))
    checkpoint.save(2, state(2))
    open("saved", "w").close()
    time.sleep(60)
"""
    agent = start_node(lab, *TWO, lab.script(script))
    wait_safe(agent, 1)
    lab.touch("go")
    assert agent.wait() == 0
    assert [up["step"] for up in agent.told("up", round=1)] == [1, 1]


@pytest.mark.slow
def test_storage_keeps_the_last_few_and_a_new_run_resumes_from_a_good_one(lab, ctl):
    stored = lab.folder / "stored"
    (stored / "step-000000000-notes").mkdir(parents=True)
    agent = start(lab, "--checkpoint-dir=stored", "--checkpoint-every=0", "--log-dir=logs")
    save(lab, agent, 1, 2, 3, 4, 5, place="storage")
    assert f"checkpoint: step 5 is in memory (1 copy) and in {stored}\n" in ctl("status").stdout
    lab.touch("done")
    assert agent.wait() == 0 and stored_steps(stored) == [0, 3, 4, 5]
    assert f"Checkpoint: step 5 is in {stored}\n" in ctl("report", "logs", "--html=page.html").stdout
    assert f"step 5 is in {stored}" in (lab.folder / "page.html").read_text()

    flip_byte(next(stored.glob("step-*5-*/rank-1.safetensors")), 1000)
    again = lab.run("--nproc-per-node=3", "--checkpoint-dir=stored", "script.py")
    assert [up["step"] for up in again.told("up")] == [4, 4, 4]
    assert re.search(r"resuming from step 4, in \S+stored.*step 5, it is damaged in storage", again.stderr)
    assert stored_steps(stored) == [0, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("end", ["failure", "SIGINT"])
def test_the_newest_reaches_storage_however_the_job_ends(lab, end):
    agent = start(lab, "--max-restarts=0", "--checkpoint-dir=stored")
    save(lab, agent, 1, place="storage")
    save(lab, agent, 2, 3)
    assert stored_steps(lab.folder / "stored") == [1]
    kill_worker(agent) if end == "failure" else os.killpg(agent.pid, signal.SIGINT)
    assert agent.wait() != 0 and stored_steps(lab.folder / "stored") == [1, 3]


def test_storage_that_fails_or_hangs_stops_neither_saves_nor_restarts(lab):
    stored = lab.folder / "stored"
    agent = start(lab, "--checkpoint-dir=stored", "--checkpoint-every=0.05")
    stored.touch()
    save(lab, agent, 1, 2)
    agent.wait_said("is not in storage: .*Not a directory.* keeps trying")
    stored.unlink()
    wait_safe(agent, 2, "storage")
    assert agent.stderr.count("is not in storage") == 1

    hanging = stored / "step-000000000-0.0.1-of-1-00000000/rank-0.json"
    hanging.parent.mkdir()
    os.mkfifo(hanging)
    save(lab, agent, 3, 4, 5)
    assert next_start(agent, lambda: kill_worker(agent)) == 5


@pytest.mark.slow
def test_rounds_that_fail_right_after_a_load_get_the_checkpoint_before(lab):
    script = f"""{STATES}
step = resume()
if not step:
    checkpoint.save(1, state(1))
    wait_for("go")
    checkpoint.save(2, state(2))
    wait_for("fail")
sys.exit(step != 1)
"""
    agent = start_node(
        lab, "--max-restarts=5", "--checkpoint-dir=stored", "--checkpoint-every=0", lab.script(script)
    )
    for step, name in ((1, "go"), (2, "fail")):
        wait_safe(agent, step, "storage")
        lab.touch(name)
    assert agent.wait() == 0
    assert [up["step"] for up in agent.told("up")] == [None, 2, 2, 1]
    assert "rounds kept failing right after loading step 2" in agent.stderr
    assert stored_steps(lab.folder / "stored") == [1, 2]


def test_state_that_does_not_fit_goes_straight_to_storage(lab):
    lab.script(
        "import psutil\nreal = psutil.virtual_memory\npsutil.virtual_memory = lambda: real()._replace(available=0)",
        "sitecustomize.py",
        prelude="",
    )
    short = {"PYTHONPATH": str(lab.folder)}
    agent = start(lab, "--checkpoint-dir=stored", env=short)
    save(lab, agent, 1, 2, place="storage")
    assert next_start(agent, lambda: kill_worker(agent)) == 2
    assert agent.stderr.count("go straight to") == 1 and not buffers_of(holder_of(agent))


@pytest.mark.slow
def test_memory_is_flat_and_the_last_save_counts_when_saves_outrun_the_holder(lab):
    script = f"""{STATES}
for step in range(1, 1001):
    checkpoint.save(step, state(step))
    if step in (200, 1000):
        tell("saved", step=step)
        wait_for(f"go-{{step}}")
assert resume() == 1000
"""
    agent, sizes = start_node(lab, "--nproc-per-node=2", lab.script(script)), []
    for step in (200, 1000):
        agent.wait_told("saved", 2, step=step)
        wait_safe(agent, step)
        holder = holder_of(agent)
        assert len(buffers_of(holder)) <= 2 * 5 and holder.num_fds() < 50
        sizes.append(holder.memory_info().rss)
        lab.touch(f"go-{step}")
    assert agent.wait() == 0 and sizes[1] - sizes[0] < 4 * 2**20


@pytest.mark.slow
def test_if_only_rank_0_saved_all_get_its_state_and_otherwise_a_resize_is_refused(lab):
    script = lab.script(f"""{STATES}
if saved := checkpoint.latest():
    try:
        tell("loaded", label=saved.load()["label"])
    except checkpoint.CheckpointError as error:
        tell("refused", why=str(error))
step = saved.step + 1 if saved else 1
checkpoint.save(step, state(step) if RANK == 0 or step == 2 else None)
""")
    runs = [lab.run(f"--nproc-per-node={size}", "--checkpoint-dir=stored", script) for size in (2, 3, 2)]
    assert [told["label"] for told in runs[1].told("loaded")] == ["step 1 of rank 0"] * 3
    assert all(
        re.search(r"load\(rank=r\).*saved.world_size", told["why"])
        for told in runs[2].wait_told("refused", 2)
    )


def test_the_report_of_a_killed_job_says_what_was_only_in_memory(lab, ctl):
    agent = start(lab, "--log-dir=logs")
    save(lab, agent, 1, place="storage")
    ask_for_save(lab, agent, 2)
    wait_until(
        lambda: any(b'"safe_step":2' in path.read_bytes() for path in lab.folder.glob("logs/*/*/*.json"))
    )
    agent.signal(signal.SIGKILL)
    agent.wait()
    assert "; step 2 was only in memory" in ctl("report", "logs").stdout
    assert json.loads(ctl("report", "logs", "--json").stdout)["checkpoint"]["safe_step"] == 2
