"""--resume-from, rollbacks, new arguments, retention and NaN, in real jobs."""

import json
import shutil
import signal

import pytest

from tests.checkpoints.rig import (
    ON_REQUEST,
    SECRET,
    ask_for_save,
    flip_byte,
    kill_worker,
    next_start,
    save,
    start_node,
    start_nodes,
    stored_steps,
    wait_safe,
)
from tests.support.waiting import wait_until

# Each state names the run that made it, and every save is stored before the next.
COUNTS = """
    from elaunch import checkpoint
    name, last = sys.argv[1], int(sys.argv[2])
    saved = checkpoint.latest()
    tell("up", start=saved and [saved.step, saved.load()])
    for step in range(saved.step + 1 if saved else 1, last + 1):
        checkpoint.save(step, name)
        while not any(f"-{step:09}-" in each and each not in BEFORE for each in stored()):
            time.sleep(0.005)
""".replace("\n    ", "\n")
STORED = """
import glob
def stored():
    return glob.glob(os.environ["FOLDER"] + "/step-*/rank-0.json")
BEFORE = stored()
"""


def count(lab, name, last, *flags, folder="stored", status=0):
    flags = [f"--checkpoint-dir={folder}", "--checkpoint-every=0", "--warm=off", *flags]
    return lab.run(*flags, lab.script(STORED + COUNTS), name, last, env={"FOLDER": folder}, status=status)


def start_of(agent):
    return agent.told("up")[0]["start"]


def step_folder(lab, step, folder="stored"):
    return min((lab.folder / folder).glob(f"step-{step:09}-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def listed(ctl, folder="stored", *flags, status=0):
    return json.loads(ctl("checkpoints", folder, "--json", *flags, status=status).stdout)["checkpoints"]


def test_steps_that_were_passed_over_are_neither_resumed_nor_deleted(lab, ctl):
    count(lab, "a", 9)
    before = contents(lab.folder / "stored")
    flag = f"--resume-from={step_folder(lab, 7)}/"
    assert start_of(count(lab, "b", 8, flag)) == [7, "a"]
    requeued = count(lab, "b", 13, flag)
    assert start_of(requeued) == [8, "b"] and "no longer applies" in requeued.stderr
    assert start_of(count(lab, "c", 0)) == [13, "b"]
    assert before.items() <= contents(lab.folder / "stored").items()
    shown = [(each["step"], each["passed_over"], each["command"][1]) for each in listed(ctl)]
    assert shown == [
        (7, False, "a"),
        (8, True, "a"),
        (9, True, "a"),
        *((s, False, "b") for s in (11, 12, 13)),
    ]


@pytest.mark.slow
def test_another_runs_step_is_only_read_and_is_not_needed_once_the_run_has_saved(lab):
    count(lab, "a", 2, folder="other")
    before, flag = contents(lab.folder / "other"), f"--resume-from={step_folder(lab, 1, 'other')}"
    assert start_of(count(lab, "reader", 0, flag)) == [1, "a"] and not (lab.folder / "stored").exists()
    assert start_of(count(lab, "b", 3, flag)) == [1, "a"]
    assert contents(lab.folder / "other") == before
    shutil.rmtree(lab.folder / "other")
    assert start_of(count(lab, "c", 4, f"--resume-from={step_folder(lab, 2)}")) == [2, "b"]
    assert start_of(count(lab, "b", 4, flag)) == [4, "c"]


@pytest.mark.slow
def test_a_link_to_a_step_is_followed_and_a_requeue_does_not_follow_it_again(lab):
    count(lab, "a", 2)
    before, link = contents(lab.folder / "stored"), lab.folder / "stored/best"
    link.symlink_to(step_folder(lab, 1).name)
    assert start_of(count(lab, "b", 6, "--resume-from=stored/best")) == [1, "a"]
    for target in (step_folder(lab, 5), step_folder(lab, 5).name.replace("5-", "3-", 1)):  # moved, and pruned
        link.unlink()
        link.symlink_to(target)
        requeued = count(lab, "b", 6, "--resume-from=stored/best")
        assert start_of(requeued) == [6, "b"] and "no longer applies" in requeued.stderr
    assert link.is_symlink() and before.items() <= contents(lab.folder / "stored").items()
    refused = count(lab, "c", 1, "--resume-from=stored/best", folder="new", status=2)
    assert "is not in" in refused.stderr and refused.stderr.count("\n") == 1


@pytest.mark.slow
def test_a_bad_step_gets_one_line_and_no_other_takes_its_place(lab):
    count(lab, "a", 2)
    step = step_folder(lab, 1)
    for flag, words in (
        (step.parent, "no step's own folder"),
        (f"{step}0"[:-9] + "0" * 8, "nearest are 1, 2"),
    ):
        refused = count(lab, "b", 3, f"--resume-from={flag}", status=2)
        assert words in refused.stderr and refused.stderr.count("\n") == 1
    flip_byte(step / "rank-0.pickle", 3)
    failed = count(lab, "b", 3, f"--resume-from={step}", status=1)
    assert "it is damaged" in failed.stderr and not failed.told("up")
    assert start_of(count(lab, "c", 0)) == [2, "a"]


@pytest.mark.slow
def test_a_step_can_be_named_while_the_newest_cannot_be_read(lab):
    count(lab, "a", 2)
    (step_folder(lab, 2) / "rank-0.json").unlink()
    assert start_of(count(lab, "b", 3, f"--resume-from={step_folder(lab, 1)}")) == [1, "a"]


@pytest.mark.slow
def test_retention_outlasts_a_run_without_its_flags(lab, ctl):
    count(lab, "a", 6, "--checkpoint-keep=2", "--checkpoint-keep-every=4")
    assert stored_steps(lab.folder / "stored") == [4, 5, 6]
    ctl("checkpoints", "stored", "--pin=5")
    count(lab, "a", 11)
    assert stored_steps(lab.folder / "stored") == [4, 5, 8, 10, 11]
    ctl("checkpoints", "stored", "--unpin", step_folder(lab, 5))
    count(lab, "a", 12, "--checkpoint-keep=1", "--checkpoint-keep-every=0")
    assert stored_steps(lab.folder / "stored") == [12]


@pytest.mark.slow
def test_steps_saves_and_stores_each_multiple_that_is_to_be_kept(lab):
    script = """
        import glob
        from elaunch.training import steps
        for step in steps(12, state={}):
            while step % 5 == 1 and step > 1 and not glob.glob(f"stored/step-{step - 1:09}-*/rank-0.json"):
                time.sleep(0.005)
    """
    lab.run("--checkpoint-dir=stored", "--checkpoint-keep=1", "--checkpoint-keep-every=5", lab.script(script))
    assert stored_steps(lab.folder / "stored") == [5, 10, 12]


def test_a_rollback_takes_every_node_back_and_outlasts_faults(lab, etcd, ctl):
    script = lab.script(f"tell('arguments', words=sys.argv[1:])\n{ON_REQUEST}")
    flags = ["--checkpoint-dir=stored", "--checkpoint-every=0", script, "--lr=1"]
    (first, second), another = start_nodes(lab, etcd, 2, *flags)
    save(lab, first, 1, 2, 3, place="storage")
    assert "nearest are 1, 2, 3" in ctl("rollback", "7", status=1, env=SECRET).stderr
    assert next_start(first, lambda: ctl("rollback", "1", "--", "--lr=0.5", "a b", env=SECRET)) == 1
    assert next_start(first, lambda: kill_worker(first)) == 1
    save(lab, first, 2, place="storage")
    assert next_start(second, lambda: (first.signal_node(signal.SIGKILL), another())) == 2
    newcomer = lab.agents[-1]
    assert newcomer.wait_told("arguments")[0]["words"] == ["--lr=1", "--lr=0.5", "a b"]
    lab.touch("done")
    assert second.wait() == newcomer.wait() == 0
    shown = [
        (each["step"], each["pinned"], each["passed_over"], len(each["command"])) for each in listed(ctl)
    ]
    assert shown == [(1, True, False, 2), (2, False, True, 2), (3, False, True, 2), (2, False, False, 4)]


@pytest.mark.slow
def test_a_rollback_of_a_paused_job_stores_what_it_leaves_and_outlasts_the_job(lab, ctl):
    agent = start_node(lab, "--checkpoint-dir=stored", lab.script(ON_REQUEST))
    agent.wait_told("up")
    save(lab, agent, 1, place="storage")
    save(lab, agent, 2)
    ctl("pause")
    agent.wait_said("is paused")
    assert next_start(agent, lambda: ctl("rollback", "1")) == 1
    lab.touch("done")
    assert agent.wait() == 0 and stored_steps(lab.folder / "stored") == [1, 2]
    claims = contents(lab.folder / "stored/.elaunch")
    assert lab.run("--checkpoint-dir=stored", "script.py").told("up", step=1)
    assert contents(lab.folder / "stored/.elaunch") == claims, "a job that only reads has claimed the folder"


@pytest.mark.slow
def test_new_arguments_reach_warm_rounds_and_the_set_up(lab, ctl):
    (lab.folder / "site-packages").mkdir()
    (lab.folder / "site-packages/flags.py").write_text("import sys\nAT_IMPORT = sys.argv[1:]\n")
    script = """
        import flags
        from elaunch.worker import restart_from_here
        in_set_up = sys.argv[1:]
        restart_from_here()
        tell("up", seen=[flags.AT_IMPORT, in_set_up, sys.argv[1:]]); wait_for("done")
    """
    agent = lab.start(
        "--max-restarts=1",
        lab.script(script),
        "old",
        env={"PYTHONPATH": str(lab.folder / "site-packages")},
    )
    agent.wait_said("warm starts are ready")
    for round, (command, words) in enumerate(
        [(["--", "-x"], ["old", "-x"]), (["--replace", "--", "new"], ["new"]), ([], ["new"])], 1
    ):
        ctl("restart", *command)
        assert agent.wait_told("up", round=round)[0]["seen"] == [words] * 3
        wait_until(lambda: agent.stderr.count("warm starts are ready") > 1, lambda: agent)
    lab.touch("done")
    assert agent.wait() == 0


@pytest.mark.slow
def test_several_nodes_without_a_secret_take_no_new_arguments(lab, etcd, ctl):
    (first, _), _ = start_nodes(lab, etcd, 2, lab.script(ON_REQUEST), env={})
    assert "only if it has a secret" in ctl("restart", "--", "-x", status=1).stderr
    lab.touch("done")
    assert first.wait() == 0 and len(first.told("up")) == 1


@pytest.mark.slow
def test_a_node_that_cannot_verify_the_new_arguments_leaves_and_runs_nothing(lab, etcd, ctl):
    (first,), another = start_nodes(lab, etcd, 1, lab.script(ON_REQUEST), env={})
    next_start(first, lambda: ctl("restart", "--", "-x"))
    (successor := another()).wait_said("is a spare")
    ctl("drain", "n0")  # Its key, which signed the arguments, goes with it.
    assert successor.wait(20) == 2 and not successor.told("up"), successor
    assert successor.stderr.count("new arguments that this node cannot verify") == 1, successor


DIVERGES = """
    import numpy as np
    from elaunch import checkpoint
    saved = checkpoint.latest()
    step, state = (saved.step, saved.load()) if saved else (0, {"w": np.ones(9), "mask": np.full(2, -np.inf)})
    tell("up", step=step, is_finite=bool(np.isfinite(state["w"]).all()))
    while not os.path.exists("done"):
        if os.path.exists(f"save-{ROUND}-{step + 1}"):
            step += 1
            state["w"][4] = np.nan if step > 3 else step
            checkpoint.save(step, state)
        time.sleep(0.005)
"""


def test_nan_is_said_once_and_only_a_failure_goes_back(lab, ctl):
    flags = ["--checkpoint-dir=stored", "--max-restarts=1", "--on-event=cat >> events", lab.script(DIVERGES)]
    agent = start_node(lab, *flags)
    agent.wait_told("up")
    save(lab, agent, *range(1, 9))
    wait_until(lambda: 3 in stored_steps(lab.folder / "stored"), "the last finite step to be stored at once")
    assert next_start(agent, lambda: ctl("restart")) == 8
    save(lab, agent, 9)
    assert next_start(agent, lambda: kill_worker(agent)) == 3
    lab.touch("done")
    assert agent.wait() == 0 and agent.stderr.count("step 4 has NaN in w, where") == 1
    events = [json.loads(line) for line in (lab.folder / "events").read_text().splitlines()]
    assert [each["message"].count("step 4 has NaN") for each in events if each["event"] == "non_finite"] == [
        1
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_a_job_that_ends_on_nan_stores_its_last_finite_step_too(lab, ctl, fails):
    flags = [
        "--checkpoint-dir=stored",
        "--checkpoint-keep=1",
        "--checkpoint-keep-every=5",
        lab.script(DIVERGES),
    ]
    agent = start_node(lab, *flags)
    agent.wait_told("up")
    save(lab, agent, 1, 2, 3, 4, 5)
    wait_safe(agent, 5, "storage")
    save(lab, agent, 6)
    kill_worker(agent) if fails else lab.touch("done")
    assert agent.wait() == (137 if fails else 0)
    assert [(each["step"], each["non_finite"]) for each in listed(ctl)] == [
        (3, ""),
        (5, "NaN in w"),
        (6, "NaN in w"),
    ]
    assert "step 6 is newer, but is not finite" in ctl("export", "stored", "model.safetensors").stderr
    lab.touch("done")
    assert lab.run(*flags).told("up", step=3 if fails else 6)
    assert lab.run(f"--resume-from={step_folder(lab, 5)}", *flags).told("up", step=5)


@pytest.mark.slow
def test_nan_right_after_a_rollback_is_found(lab, ctl):
    agent = start_node(lab, "--checkpoint-dir=stored", "--checkpoint-every=0", lab.script(DIVERGES))
    agent.wait_told("up")
    save(lab, agent, 1, 2, 3, place="storage")
    flip_byte(step_folder(lab, 2) / "rank-0.pickle", 3)
    assert "step 2 cannot be loaded" in ctl("rollback", "2", status=1).stderr
    assert "stray word 'job'" in ctl("rollback", "3", "job", status=2).stderr
    assert next_start(agent, lambda: ctl("rollback", "3")) == 3
    ask_for_save(lab, agent, 4)
    agent.wait_said("step 4 has NaN")
    lab.touch("done")
    assert agent.wait() == 0 and len(agent.told("up")) == 2


@pytest.mark.slow
def test_thousands_of_old_steps_are_pruned(lab, stored, no_fsync):
    from elaunch.checkpoint.layout import Claim
    from elaunch.checkpoint.records import CheckpointId, RankShare, WritingRun
    from elaunch.checkpoint.repository import Repository
    from elaunch.checkpoint.storage import LocalFolder

    repository, run = Repository(LocalFolder(str(stored))), WritingRun("0000000a", 1, "", "0000000a")
    repository.put_claim(Claim(run, "ended", 0, "a host", str(stored)))
    for step in range(1, 2001):
        repository.write(CheckpointId(1, 0, step, run.id, step, 1), run, RankShare(0), None)
    agent = count(lab, "a", 2001)
    assert stored_steps(stored) == [1999, 2000, 2001] and "stays for now" not in agent.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["damaged", "moved"])
def test_passed_over_steps_stay_so_when_the_only_later_step_is_lost(lab, fate):
    count(lab, "a", 3)
    count(lab, "b", 2, f"--resume-from={step_folder(lab, 1)}")
    own = max(lab.folder.glob("stored/step-000000002-*"))
    if fate == "damaged":
        flip_byte(own / "rank-0.json", 150)
        assert not count(lab, "c", 0, status=1).told("up")
    else:
        own.rename(lab.folder / "aside")
        assert start_of(count(lab, "c", 0)) == [1, "a"]
