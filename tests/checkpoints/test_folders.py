"""Which folder a run uses, and who else may use it meanwhile."""

import re
import shutil
import signal
import sys

import pytest

from tests.checkpoints.rig import (
    ON_REQUEST,
    SECRET,
    STATES,
    save,
    start_node,
    stored_steps,
    with_constants,
)
from tests.checkpoints.test_holder_deaths import in_holders
from tests.support.agents import ELAUNCH, embedded_flags
from tests.support.waiting import free_port, wait_until

ONE_MORE = f"{STATES}\nstep = resume() + 1\ncheckpoint.save(step, state(step))"
PLAIN = """
import sys
del sys.argv[1:]
from elaunch import checkpoint
saved = checkpoint.latest()
print(step := saved.step if saved else 0)
checkpoint.save(step + 1, "state")
"""


def python(lab, *arguments, status=0, **options):
    process = lab.spawn(sys.executable, *arguments, **options)
    assert process.wait() == status, process
    return process


@pytest.mark.slow
def test_each_run_without_a_folder_gets_its_own_and_says_how_to_resume(lab):
    lab.run(lab.script(f"{STATES}\nresume()"))
    assert not (lab.folder / "checkpoints").exists()
    first, second = (lab.run(lab.script(ONE_MORE)) for _ in range(2))
    assert second.told("up")[0]["step"] is None and len(list(lab.folder.glob("checkpoints/run-*"))) == 2
    flag = re.fullmatch(
        r"elaunch: to resume from step 1, add (--checkpoint-dir \S+)", first.stderr.splitlines()[-1]
    )[1]
    assert lab.run(*flag.split(), "script.py").told("up")[0]["step"] == 1
    assert "To resume a run inside it" in lab.run("--checkpoint-dir=checkpoints", "script.py").stderr


def test_outside_elaunch_only_the_same_command_resumes_from_a_folder_that_nobody_named(lab):
    script = lab.script(PLAIN, prelude="")
    runs = [
        [script, "--lr", "1"],
        [script, "--lr", "2"],
        ["-u", f"./{script}", "--lr", "1"],
        ["-c", PLAIN],
        ["-c", f"{PLAIN}#"],
    ]
    assert [python(lab, *command).stdout for command in runs] == ["0\n", "0\n", "1\n", "0\n", "0\n"]


def test_a_named_folder_is_always_resumed_and_shows_what_differs(lab):
    script, named = lab.script(PLAIN, prelude=""), {"ELAUNCH_CHECKPOINT_DIR": "stored"}
    python(lab, script, "--lr", "1", "--seed", "7", env=named)
    second = lab.run(script, "--lr", "2", "--seed", "7", env=named)
    assert second.stdout == "1\n" and "that had `--lr 1`, and this has `--lr 2`" in second.stderr
    assert python(lab, script, "--lr", "2", "--seed", "7", env=named).stderr == ""
    assert "that had `--seed 7`" in python(lab, script, "--lr", "2", env=named).stderr


def test_a_steps_own_folder_is_refused(lab):
    script = lab.script(PLAIN, prelude="")
    python(lab, script, env={"ELAUNCH_CHECKPOINT_DIR": "stored"})
    [step] = lab.folder.glob("stored/step-*")
    (lab.folder / "latest").symlink_to(step)
    for given in (step, step / "files", "latest"):
        refused = lab.run(f"--checkpoint-dir={given}", script, status=2)
        assert re.fullmatch(
            r"elaunch: --checkpoint-dir .* one checkpoint, not a run's folder. Give \S+/stored .*\n",
            refused.stderr,
        )
    step.rename(lab.folder / "best")
    assert (
        "not a run's folder" in python(lab, script, env={"ELAUNCH_CHECKPOINT_DIR": "best"}, status=1).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("nnodes", ["1", "1:2"])  # the second job's claim can only be watched
def test_a_second_writer_is_refused_while_a_reader_and_a_requeue_are_not(lab, nnodes):
    lab.env |= with_constants(lab, BEAT_S=0.2, SILENCE_S=5, _WATCH_EVERY_S=0.1) | {
        "ELAUNCH_CHECKPOINT_DIR": "stored"
    }
    flags = [f"--nnodes={nnodes}", *embedded_flags(), "--rdzv-conf=quiet_window=0.01"]
    first = start_node(lab, *flags, lab.script(ON_REQUEST, "first.py"))
    first.wait_told("up")
    save(lab, first, 1, place="storage")
    second = lab.run(lab.script(f"{ONE_MORE}\ntime.sleep(600)"), status=74)
    assert re.search(r"job job on \S+( \(pid \d+\))? is saving checkpoints in \S+stored. Give", second.stderr)
    assert "is saving checkpoints in" in python(lab, "-c", PLAIN, status=1).stderr
    assert 2 in stored_steps(lab.folder / "rescued-checkpoints")
    assert lab.run(lab.script(f"{STATES}\nresume()")).told("up")[0]["step"] == 1
    assert stored_steps(lab.folder / "stored") == [1]

    first.signal(signal.SIGKILL)
    first.wait()
    lab.wait_empty()
    lab.run(*flags, lab.script(ONE_MORE))
    assert stored_steps(lab.folder / "stored") == [1, 2]


@pytest.mark.slow
def test_a_job_that_was_overtaken_before_its_first_save_is_refused(lab):
    lab.env["ELAUNCH_CHECKPOINT_DIR"] = "stored"
    slow = lab.start(
        lab.script(f"{STATES}\nresume()\nwait_for('go')\ncheckpoint.save(1, state(1))", "slow.py")
    )
    slow.wait_told("up")
    lab.run(lab.script(f"{STATES}\ncheckpoint.save(500, state(500))"))
    lab.touch("go")
    assert slow.wait() == 74 and "another job has saved step 500" in slow.stderr
    assert stored_steps(lab.folder / "stored") == [500]


@pytest.mark.slow
def test_a_job_that_was_refused_does_not_outrank_its_namesake_once_that_has_ended(lab):
    flags = ["--checkpoint-dir=stored", "--rdzv-id=run7"]
    saves = "checkpoint.save({0}, state({0}))"
    first = lab.start(*flags, lab.script(f"{STATES}\n{saves.format(1)}\nwait_for('go')\n{saves.format(500)}"))
    wait_until(lambda: list(lab.folder.glob("stored/step-*/rank-0.json")), "the first save")
    lingers = "signal.signal(signal.SIGTERM, lambda *_: tell('stopped'))"
    script = f"{STATES}\n{lingers}\nresume()\n{saves.format(2)}\nwait_for('end')"
    second = lab.start(*flags, lab.script(script, "second.py"))
    second.wait_told("stopped")
    lab.touch("go")
    assert first.wait() == 0
    lab.touch("end")
    assert second.wait() == 74 and stored_steps(lab.folder / "stored") == [1, 500]


@pytest.mark.slow
@pytest.mark.parametrize("secret", [{}, SECRET], ids=["no secret", "secret"])
def test_nodes_that_do_not_share_the_folder_call_nothing_stored_that_is_not_whole(lab, secret):
    flags = ["--nnodes=2", *embedded_flags(), lab.folder / lab.script(ONE_MORE)]
    places = [lab.folder / name for name in "ab"]
    for place in places:
        place.mkdir()
    nodes = [lab.start("--checkpoint-dir=stored", *flags, cwd=place, env=secret) for place in places]
    assert [node.wait() for node in nodes] == ([0, 0] if secret else [74, 74])
    env = with_constants(lab, READ_PATIENCE_S=0.1)
    runs = [
        lab.start(f"--checkpoint-dir={place}/stored", lab.script(f"{STATES}\nresume()"), env=env)
        for place in places
    ]
    if secret:
        assert any(run.wait() == 0 and run.told("up")[0]["step"] == 1 for run in runs)
    else:
        assert all(run.wait() == 1 and "only a part of step 1" in run.stderr for run in runs)
    each_has_it = all(run.wait() == 0 and run.told("up")[0]["step"] == 1 for run in runs)
    assert each_has_it or any("the nodes do not share" in node.stderr for node in nodes)


@pytest.mark.slow
def test_the_record_that_other_folders_have_the_rest_is_tried_again(lab):
    code = """
    from elaunch.checkpoint.repository import Repository
    def put_claim(self, claim, real=Repository.put_claim):
        if claim.scattered and not os.path.exists("refused"):
            open("refused", "w").close()
            raise OSError(5, "Input/output error")
        real(self, claim)
    Repository.put_claim = put_claim
"""
    env, places = in_holders(lab, code), [lab.folder / name for name in "ab"]
    script = lab.folder / lab.script(f"{ONE_MORE}\nwait_for('never')")
    flags = ["--nnodes=2", *embedded_flags(), "--checkpoint-dir=stored", script]
    for place in places:
        place.mkdir()
    nodes = [lab.start(*flags, cwd=place, env=env) for place in places]
    wait_until(lambda: any("Copy them together" in node.stderr for node in nodes), lambda: nodes)
    for node in nodes:
        node.signal_node(signal.SIGKILL)
    for place in places:
        [claim] = place.glob("stored/.elaunch/*.json")
        assert (place / "refused").exists() and b'"scattered":null' not in claim.read_bytes()


@pytest.mark.slow
def test_a_checkpoint_that_only_one_node_sees_is_said_and_never_passed_over(lab):
    script = lab.folder / lab.script(
        f"{STATES}\ncheckpoint.latest()\ncheckpoint.save(1, None if RANK else state(1))"
    )
    env, places = with_constants(lab, READ_PATIENCE_S=0.1), [lab.folder / name for name in "ab"]

    def run(places):
        flags = ["--nnodes=2", f"--master-port={free_port()}", "--checkpoint-dir=stored"]
        return [
            lab.start(*flags, f"--node-rank={rank}", script, cwd=place, env=env)
            for rank, place in enumerate(places)
        ]

    for place in places:
        place.mkdir()
    first = run(places)
    assert [node.wait() for node in first] == [0, 0]
    assert any("the nodes do not share" in node.stderr for node in first)
    shutil.rmtree(places[1] / "stored", ignore_errors=True)
    swapped = run(places[::-1])
    assert [node.wait() for node in swapped] == [1, 1] and "All nodes must share that folder" in swapped[
        0
    ].stderr


@pytest.mark.slow
def test_a_reader_ends_well_though_what_it_read_has_been_pruned(lab):
    flags = ["--nproc-per-node=2", "--checkpoint-dir=stored"]
    lab.run(*flags, lab.script(f"{STATES}\ncheckpoint.save(1, None if RANK else state(1))"))
    reader = lab.start(
        *flags, lab.script(f"{STATES}\ncheckpoint.latest().load()\ntell('up')\nwait_for('go')")
    )
    reader.wait_told("up", 2)
    shutil.rmtree(next(lab.folder.glob("stored/step-*")))
    lab.touch("go")
    assert reader.wait() == 0


@pytest.mark.slow
def test_a_reader_that_is_short_of_memory_writes_nothing(lab):
    lab.run("--checkpoint-dir=stored", lab.script(f"{STATES}\ncheckpoint.save(1, state(1))"))
    before = sorted(lab.folder.glob("stored/.elaunch/*"))
    code = (
        "    from elaunch.agent.checkpoints.rules.holdings import Holdings\n    Holdings.is_over_limit = True"
    )
    reader = lab.run("--checkpoint-dir=stored", lab.script(f"{STATES}\nresume()"), env=in_holders(lab, code))
    assert reader.told("up")[0]["step"] == 1 and sorted(lab.folder.glob("stored/.elaunch/*")) == before


@pytest.mark.slow("elaunch")
@pytest.mark.parametrize("launcher", [sys.executable, ELAUNCH], ids=["python", "elaunch"])
def test_a_step_that_was_copied_in_from_another_run_does_not_take_the_folder_over(lab, launcher):
    script = lab.script(PLAIN, prelude="")
    for folder in ("ours", "theirs", "theirs"):
        python(lab, script, env={"ELAUNCH_CHECKPOINT_DIR": folder})
    copied = max(lab.folder.glob("theirs/step-*"))
    shutil.copytree(copied, lab.folder / "ours" / copied.name)
    run = lab.spawn(launcher, script, env={"ELAUNCH_CHECKPOINT_DIR": "ours"})
    assert run.wait() == 0 and run.stdout.split()[-1] == "1" and "step 2 is another run's" in run.stderr


@pytest.mark.slow("0")
@pytest.mark.parametrize("lost", [1, 0], ids=["rank 1", "rank 0 too"])
def test_a_step_that_has_lost_the_records_of_ranks_without_state_is_not_passed_over(lab, lost):
    script = lab.script(PLAIN + "checkpoint.save(step + 2, None)", prelude="")
    flags = ["--nproc-per-node=2", "--checkpoint-dir=stored", "--checkpoint-every=0", script]
    lab.run(*flags)
    for rank in range(lost, 2):
        (max(lab.folder.glob("stored/step-*")) / f"rank-{rank}.json").unlink()
    failed = lab.run(*flags, status=1, env=with_constants(lab, READ_PATIENCE_S=0.1))
    assert f"rank-{lost}.json is missing" in failed.stderr and not failed.stdout


@pytest.mark.parametrize("listing", [1, 2])
def test_a_reader_finds_a_step_though_all_that_it_has_listed_are_pruned(lab, listing):
    lab.env["ELAUNCH_CHECKPOINT_DIR"] = "stored"
    python(lab, lab.script(PLAIN, prelude=""))
    if listing == 2:  # a step that is being written has the folder listed again
        (lab.folder / "stored/step-000000002-1.0.2-of-1-0000000a").mkdir()
    overtaken = """
        import subprocess, sys
        from elaunch import checkpoint
        from elaunch.checkpoint.storage import LocalFolder
        def slow(self, prefix, list=LocalFolder.list, listed=[]):
            listed.append(prefix)
            if prefix.startswith("step-") and listed.count("") == int(sys.argv[1]):
                LocalFolder.list = list
                code = "from elaunch import checkpoint; [checkpoint.save(n, n) for n in range(2, 6)]"
                subprocess.run([sys.executable, "-c", code], check=True)
            return list(self, prefix)
        LocalFolder.list = slow
        print(checkpoint.latest().load())
    """
    assert python(lab, lab.script(overtaken, "read.py", prelude=""), str(listing)).stdout == "5\n"


@pytest.mark.slow
def test_a_namesakes_later_step_does_not_stand_in_for_the_last_save(lab):
    flags, saves = ["--checkpoint-dir=stored", "--rdzv-id=1"], "[checkpoint.save(n, state(n)) for n in {}]"
    lab.run(*flags, lab.script(f"{STATES}\n{saves.format([0])}"))
    first = lab.start(*flags, lab.script(f"{STATES}\nresume()\nwait_for('go')\n{saves.format([20])}"))
    first.wait_told("up")
    lab.run(*flags, lab.script(f"{STATES}\n{saves.format([1, 2, 3])}", "second.py"))
    lab.touch("go")
    assert first.wait() == 74 and stored_steps(lab.folder / "rescued-checkpoints") == [20]


@pytest.mark.slow
def test_a_job_is_overtaken_by_a_step_that_was_being_written_when_it_began(lab):
    flags = ["--checkpoint-dir=stored", "--checkpoint-keep-every=2", "--checkpoint-every=0"]
    for step in (1, 500):
        lab.run(*flags, lab.script(f"{STATES}\ncheckpoint.save({step}, state({step}))"))
    [record] = lab.folder.glob("stored/step-*500-*/rank-0.json")
    [claim] = lab.folder.glob(f"stored/.elaunch/run-{record.parent.name[-8:]}.json")
    pending, aside = record.rename(record.with_suffix(".pending")), claim.rename(lab.folder / "claim")
    saves = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n[checkpoint.save(n, state(n)) for n in (2, 3)]"
    late = lab.start(*flags, lab.script(f"{STATES}\nresume()\nwait_for('go')\n{saves}"))
    late.wait_told("up", step=1)
    pending.rename(record), aside.rename(claim)
    lab.touch("go")
    assert (
        late.wait() == 74 and "cp -r" not in late.stderr and stored_steps(lab.folder / "stored") == [1, 500]
    )
