"""A save that the folder will not take is written elsewhere, and resumes once it has been copied in."""

import errno
import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from elaunch.checkpoint import unplaced
from elaunch.checkpoint.pieces import FilePiece, Payload
from elaunch.checkpoint.records import CheckpointError
from elaunch.checkpoint.rules.folder import Place
from elaunch.checkpoint.storage import LocalFolder
from tests.checkpoints.rig import Mount, on_tmpfs, with_constants
from tests.support.agents import ELAUNCH, embedded_flags

# Each rank saves a file of the same name. "blind" saves without a look at the folder.
SCRIPT = """
import os, sys, time
from pathlib import Path
from elaunch import checkpoint
rank, words = os.environ.get("RANK", "0"), sys.argv[1:]
if "blind" not in words and (saved := checkpoint.latest()):
    assert (saved.path / "own.txt").read_text() == f"{saved.step} of {rank}"
    print(saved.step, flush=True)
for step in (int(word) for word in words if word.isdecimal()):
    while "wait" in words and not os.path.exists(f"{sys.path[0]}/go-{rank}"):
        time.sleep(0.01)
    with checkpoint.writing(step) as files:
        Path(files.path, "own.txt").write_text(f"{step} of {rank}")
"""


@pytest.fixture(autouse=True)
def impatient(lab):
    lab.env |= with_constants(lab, READ_PATIENCE_S=0.3, WRITE_PATIENCE_S=0.3, _PROBE_EVERY_S=0.1)
    lab.env["ELAUNCH_CHECKPOINT_DIR"] = str(lab.folder / "stored")
    lab.script(SCRIPT, prelude="")


def ranks(lab, *words, count=2):
    env = [{"RANK": str(rank), "WORLD_SIZE": str(count)} for rank in range(count)]
    return [lab.spawn(sys.executable, "script.py", *words, env=each) for each in env]


def copy_in(lab, pattern="rescued-checkpoints/step-*"):
    subprocess.run(["cp", "-r", *lab.folder.glob(pattern), lab.folder / "stored"], check=True)


def resumed(lab, count=2):
    [(status, step)] = {(rank.wait(), rank.stdout) for rank in ranks(lab, count=count)}
    assert status == 0
    return int(step or 0)


@pytest.mark.slow
def test_a_rank_that_cannot_save_waits_for_a_later_one_before_it_raises(lab):
    lab.env |= with_constants(lab, WRITE_PATIENCE_S=2)
    mount = Mount(lab)
    assert [rank.wait() for rank in ranks(lab, "1")] == [0, 0]
    first, second = ranks(lab, "wait", "2")
    for rank in (first, second):
        rank._wait_for(lambda rank=rank: rank.stdout, "the resume")
    mount.fail()
    lab.touch("go-0")
    first.wait_said("wrote rank 0's part of step 2")
    lab.touch("go-1")
    assert first.wait() == 1 and "It is in" in first.stderr and second.wait() == 1
    mount.mend()
    copy_in(lab)
    assert resumed(lab) == 2


@pytest.mark.slow
@pytest.mark.parametrize("options", ["ro", "size=4k"])
def test_ranks_that_never_could_agree_make_one_checkpoint(lab, options):
    lab.env |= with_constants(lab, READ_PATIENCE_S=0.3, WRITE_PATIENCE_S=2, _PROBE_EVERY_S=0.1)
    both = f"for r in 0 1; do RANK=$r WORLD_SIZE=2 {sys.executable} script.py 7 & done; wait"
    for count in (1, 2):  # the same command must not take the first rescue for its own
        assert lab.spawn(*on_tmpfs(options, "sh", "-c", f"cat /dev/zero > stored/filler; {both}")).wait() == 0
        assert len(list(lab.folder.glob("rescued-checkpoints/step-*"))) == count
    copy_in(lab)
    assert resumed(lab) == 7


@pytest.mark.slow("python")
@pytest.mark.parametrize("launcher", [sys.executable, ELAUNCH], ids=["python", "elaunch"])
def test_saves_into_a_folder_that_never_answered_are_kept_apart_and_can_be_named(lab, launcher):
    mount, lab.env["RANK"] = Mount(lab), "0"
    assert lab.spawn(sys.executable, "script.py", "5").wait() == 0
    mount.fail()
    jobs = [lab.spawn(launcher, "script.py", "blind", "1000") for _ in range(2)]
    assert all(job.wait() == 1 and "name it with --resume-from" in job.stderr for job in jobs)
    rescued, _ = lab.folder.glob("rescued-checkpoints/step-*")
    mount.mend()
    assert lab.run(f"--resume-from={rescued}", "script.py", "1001").stdout.split()[-1] == "1000"
    assert resumed(lab, 1) == 1001


@pytest.mark.parametrize("failures", [1, 10**6], ids=["once", "for good"])
def test_an_earlier_rescue_that_cannot_be_seen_does_not_stand_in(stored, tmp_path, monkeypatch, failures):
    def rescue(data):
        (file := tmp_path / "data").write_bytes(data)
        payload = Payload(0, {"files/data": [FilePiece(file)]})
        with pytest.raises(CheckpointError, match="A part of it is in") as raised:
            unplaced.rescue(Place(bytes(stored)), None, (1, 7, 2), payload, CheckpointError("it failed"))
        [found] = Path(re.search(r"is in (/\S+) on node", str(raised.value))[1]).rglob("data")
        return found.read_bytes()

    calls, is_scanned = itertools.count(), False

    def fail(storage, prefix, real=LocalFolder.list):
        nonlocal is_scanned
        is_scanned |= not prefix  # the place is back once the name has been chosen
        if not is_scanned and next(calls) < failures:
            raise OSError(errno.EIO, "Input/output error")
        return real(storage, prefix)

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(unplaced, "_LOOK_PATIENCE_S", 0.2)
    assert rescue(b"earlier") == b"earlier"
    monkeypatch.setattr(LocalFolder, "list", fail)
    assert rescue(b"later") == b"later"


def test_a_log_that_cannot_be_written_costs_no_save(lab):
    shell = ["sh", "-c", f"{sys.executable} script.py 3 2>/dev/full"]
    assert lab.spawn(*on_tmpfs("ro", *shell)).wait() != 0
    copy_in(lab)
    assert resumed(lab, 1) == 3


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["away", "not shared"])
def test_the_parts_of_several_nodes_can_be_copied_together(lab, folder):
    mount = Mount(lab)
    flags = ["--nnodes=2", *embedded_flags(), "--checkpoint-copies=1"]
    flags.append(f"--checkpoint-dir={mount.path if folder == 'away' else 'own'}")
    assert [rank.wait() for rank in ranks(lab, "1")] == [0, 0]
    for name in "ab":
        (lab.folder / name).mkdir()
    nodes = [lab.start(*flags, lab.folder / "script.py", "wait", "2", cwd=lab.folder / name) for name in "ab"]
    if folder == "away":
        for node in nodes:
            node._wait_for(lambda node=node: node.stdout, "the resume")
        mount.fail()
    else:
        shutil.rmtree(mount.real)
        mount.real.mkdir()
    lab.touch("go-0")
    lab.touch("go-1")
    assert [node.wait() for node in nodes] == [74, 74]
    mount.mend()
    copy_in(lab, "[ab]/*/step-*")
    assert resumed(lab) == 2
