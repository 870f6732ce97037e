"""Under plain Python or torchrun: forks, programs in a row, other jobs, and a folder that is full."""

import shutil
import sys
import textwrap

import pytest

from tests.checkpoints.rig import Mount, on_tmpfs, stored_steps, with_constants
from tests.support.waiting import wait_until

START = """
import os, sys, time
from elaunch import checkpoint
RANK = int(os.environ.get("RANK", 0))
saved = checkpoint.latest()
start = saved.step if saved else 0
print(start, flush=True)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def named(lab):
    lab.env |= with_constants(lab, _EXIT_WAIT_S=0.2) | {"ELAUNCH_CHECKPOINT_DIR": "stored"}


def ranks(lab, *command):
    return [lab.spawn(*command, env={"RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]


def python(lab, body, name="script.py"):
    return sys.executable, lab.script(body, name, START)


@pytest.mark.slow
def test_a_folder_that_cannot_be_read_at_the_exit_does_not_prove_the_last_save(lab):
    mount = Mount(lab)
    body = "checkpoint.save(1, RANK)\nRANK or (checkpoint.save(2, 0), open('saved', 'w').close(), wait_for('go'))"
    first, second = ranks(lab, *python(lab, f"{body}\nRANK and wait_for('go')"))
    wait_until((lab.folder / "saved").exists, lambda: first)
    mount.fail()
    lab.touch("go")
    assert first.wait() == 74 and "step 2, may lack other ranks' parts" in first.stderr
    second.wait()


def test_forked_stages_save_in_line(lab):
    body = """
        import multiprocessing
        def stage(count):
            start = (saved := checkpoint.latest()) and saved.step or 0
            for step in range(start + 1, start + 1 + count):
                checkpoint.save(step, step)
        for count in (10, 2):
            (child := multiprocessing.get_context("fork").Process(target=stage, args=[count])).start()
            child.join()
        assert checkpoint.latest().load() == 12
    """
    assert lab.spawn(*python(lab, body)).wait() == 0 and stored_steps(lab.folder / "stored") == [10, 11, 12]


@pytest.mark.slow
def test_a_rank_may_begin_its_second_program_while_another_ends_its_first(lab):
    lab.script("checkpoint.save(start + 1, RANK)\nRANK and start == 0 and wait_for('second')", prelude=START)
    twice = f"{sys.executable} script.py && touch second && {sys.executable} script.py"
    assert [(rank.wait(), rank.stdout) for rank in ranks(lab, "sh", "-c", twice)] == [(0, "0\n1\n")] * 2


@pytest.mark.slow
def test_a_reader_with_the_same_address_leaves_a_training_alone_and_a_copy_is_free(lab):
    body = """
        checkpoint.save(1, RANK)
        print("saved", flush=True)
        wait_for("go")
        checkpoint.due()
        checkpoint.save(2, RANK)
    """
    training = ranks(lab, *python(lab, body))
    for rank in training:
        rank._wait_for(lambda rank=rank: "saved" in rank.stdout, "a save")
    assert [(rank.wait(), rank.stdout) for rank in ranks(lab, *python(lab, "", "read.py"))] == [
        (0, "1\n")
    ] * 2
    shutil.copytree(lab.folder / "stored", lab.folder / "copy")
    env = with_constants(lab, SILENCE_S=0.3, _WATCH_EVERY_S=0.1) | {
        "ELAUNCH_CHECKPOINT_DIR": "copy",
        "RANK": "0",
    }
    assert lab.spawn(*python(lab, "checkpoint.save(7, 0)", "branch.py"), env=env).wait() == 0
    lab.touch("go")
    assert [rank.wait() for rank in training] == [0, 0] and stored_steps(lab.folder / "stored") == [1, 2]


@pytest.mark.parametrize("first_to_exit", [0, 1])
@pytest.mark.parametrize(
    ("body", "said", "status", "resumes"),
    [
        ("RANK and checkpoint.save(5, 'state')", "rank 0 has not saved", 0, 5),
        (
            "checkpoint.save(1, 0)\nRANK or checkpoint.save(2, 0)",
            "step 2, does not count, since rank 1",
            74,
            1,
        ),
        ("checkpoint.save(1, 0)", "", 0, 1),
    ],
)
def test_the_status_tells_whether_the_last_save_counts(lab, first_to_exit, body, said, status, resumes):
    late = f"RANK == {first_to_exit} or wait_for('go')\nlog = open(f'log{{RANK}}', 'w')\nlog.write('whole')\n"
    both = ranks(lab, *python(lab, late + body))
    assert both[first_to_exit].wait() == 0, "the other rank may still save"
    lab.touch("go")
    assert both[1 - first_to_exit].wait() == status
    stderr = both[0].stderr + both[1].stderr
    assert said in stderr if said else not stderr
    assert [(lab.folder / f"log{rank}").read_text() for rank in (0, 1)] == ["whole"] * 2
    reader = lab.spawn(*python(lab, "", "read.py"))
    assert (reader.wait(), reader.stdout) == (0, f"{resumes}\n")
    assert [rank.wait() for rank in ranks(lab, *python(lab, "saved.load(rank=1)", "load.py"))] == [0, 0]


def test_a_rank_that_gave_up_before_its_first_save_does_not_get_anothers_state(lab):
    both = ranks(lab, *python(lab, "RANK and sys.exit('a bad batch')\ncheckpoint.save(1, 'of rank 0')"))
    assert [rank.wait() for rank in both] == [0, 1]
    both = ranks(lab, *python(lab, "saved and saved.load()", "load.py"))
    assert [rank.wait() for rank in both] == [0, 1] and "rank 1 had not called save()" in both[1].stderr


def test_forked_ranks_tell_of_a_last_save_that_one_has_missed(lab):
    body = """
        import multiprocessing, os
        from elaunch import checkpoint
        def train(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            for step in range(1, 3 - rank):
                checkpoint.save(step, rank)
        ranks = [multiprocessing.get_context("fork").Process(target=train, args=[rank]) for rank in (0, 1)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
        print(max(rank.exitcode for rank in ranks))
    """
    run = lab.spawn(sys.executable, lab.script(body, prelude=""))
    assert (run.wait(), run.stdout) == (0, "74\n")


def test_saves_of_different_steps_are_told(lab):
    body = "for n in (1, 2):\n    checkpoint.save(2 * n + RANK, 0)\n    checkpoint.latest()"
    both = ranks(lab, *python(lab, body))
    assert both[0].wait() == 1 and "where another saved step" in both[0].stderr
    both[1].process.kill()
    both[1].wait()
    reader = lab.spawn(*python(lab, "", "read.py"))
    assert (reader.wait(), reader.stdout) == (0, "0\n")


@pytest.mark.slow
def test_two_ranks_resume_from_a_full_folder_and_make_room(lab):
    lab.script("checkpoint.due()\ncheckpoint.save(start + 1, bytes(40_000))", prelude=START)
    both = f"for r in 0 1; do RANK=$r WORLD_SIZE=2 {sys.executable} script.py & done; wait"
    steps = f"{both}; {both}; {both}; cat /dev/zero > stored/filler; {both}"
    shell = lab.spawn(*on_tmpfs("size=1m", "sh", "-c", steps, afterwards="cp -r stored copy"))
    assert shell.wait() == 0 and shell.stdout.split() == list("00112233")
    assert stored_steps(lab.folder / "copy")[-2:] == [3, 4]


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_agree_though_only_one_has_found_the_folder_full(lab, rank):
    seems_full = f"""
        import os
        from elaunch.checkpoint import places
        if os.environ["RANK"] == "{rank}":
            places.write_problem = lambda folder: "its file system is full"
    """
    lab.script("checkpoint.due()\ncheckpoint.save(start + 1, 0)", prelude=textwrap.dedent(seems_full) + START)
    both = f"for r in 0 1; do RANK=$r WORLD_SIZE=2 {sys.executable} script.py & done; wait"
    shell = lab.spawn("sh", "-c", f"{both}; {both}")
    assert shell.wait() == 0 and shell.stdout.split() == list("0011") and not shell.stderr


def test_a_folder_that_the_script_names_under_elaunch_is_used_as_under_plain_python(lab):
    body = """
        for name in "ab":
            os.environ["ELAUNCH_CHECKPOINT_DIR"] = name
            assert checkpoint.latest() is None
            checkpoint.save(1, name)
    """
    lab.run(lab.script(body, prelude=START))
    assert [stored_steps(lab.folder / name) for name in ("a", "b", "stored")] == [[1], [1], []]
