"""The stored format, and the same calls outside elaunch."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from elaunch import checkpoint
from elaunch.checkpoint import api, storage
from elaunch.checkpoint.records import Blob, CheckpointId, RankShare
from tests.checkpoints.rig import flip_byte, stored_steps

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def new_run(monkeypatch, stored):
    def latest():
        monkeypatch.setattr(api, "_process", None)
        return checkpoint.latest()

    return latest


def test_objects_of_version_1_still_load(stored):
    shutil.copytree(VERSION_1 / "objects", stored)
    saved = checkpoint.latest()
    assert (saved.step, saved.world_size) == (100, 2)
    for rank in (0, 1):
        state = saved.load(rank=rank)
        assert state["plain"] == {"rank": rank, "text": "café"}
        np.testing.assert_array_equal(state["array"], np.arange(6).reshape(2, 3).T + rank)
        torch.testing.assert_close(state["tensor"], torch.arange(4, dtype=torch.bfloat16) + rank)
        assert state["view"].data_ptr() == state["tensor"][2:].data_ptr() and state["tensor"].note == "kept"


def test_files_of_version_1_still_load(stored):
    shutil.copytree(VERSION_1 / "files", stored)
    path = checkpoint.latest().path
    found = {str(file.relative_to(path)): file.read_text() for file in path.rglob("*.txt")}
    assert found == {"parts/0.txt": "0", "parts/1.txt": "1", "own.txt": "of rank 0"}


def test_a_later_version_is_refused_and_not_taken_for_damage(new_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 2)
        checkpoint.save(1, "state")
    with pytest.raises(checkpoint.CheckpointError, match=r"has format 2.*Upgrade elaunch"):
        new_run()


@pytest.mark.parametrize("name", ["rank-0.json", "rank-0.pickle", "rank-0.safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda path: flip_byte(path, 60), lambda path: os.truncate(path, 9), os.unlink]
)
def test_any_damage_gives_the_one_before_with_one_line(stored, new_run, capsys, name, damage):
    for step in (1, 2):
        checkpoint.save(step, np.arange(step))
    damage(next(stored.glob(f"step-*2-*/{name}")))
    assert new_run().step == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "step 2" in line and line.endswith("using step 1")


def test_a_disk_that_fills_at_any_point_never_leaves_half_a_checkpoint(stored, new_run, monkeypatch):
    checkpoint.save(0, np.full(9, 0))
    for step in itertools.count(1):
        calls, real = itertools.count(1), os.fsync

        def fsync(fd, calls=calls, step=step, real=real):
            if next(calls) == step:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(fd)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                checkpoint.save(step, np.full(9, step))
                break
            except checkpoint.CheckpointError as error:
                assert "No space left on device). Make room" in str(error)
        assert new_run().step == 0
    assert step > 3 and list(new_run().load()) == [step] * 9 and not list(stored.glob("*/*.tmp"))


def test_only_what_elaunch_wrote_is_deleted(stored):
    checkpoint.save(1, "first")
    [first] = stored.iterdir()
    (first / "notes.txt").write_text("mine")
    for step in range(2, 7):
        checkpoint.save(step, "later")
    assert stored_steps(stored) == [1, 4, 5, 6] and os.listdir(first) == ["notes.txt"]


def test_a_stale_writer_neither_mixes_in_nor_comes_first(stored, new_run):
    folder = storage.Storage(str(stored))
    run = storage.begin_run("0000000a", "job", {})

    def write(round, step, rank):
        share, data = RankShare(rank, (Blob(f"files/{rank}", 1),)), [str(round).encode()]
        folder.write(CheckpointId(run.generation, round, 1, run.id, step, 2), run, share, lambda _: data)

    for round, step, rank in [(1, 100, 0), (1, 100, 1), (0, 100, 1), (0, 200, 0), (0, 200, 1)]:
        write(round, step, rank)
    saved = new_run()
    assert saved.step == 100 and [file.read_text() for file in saved.path.iterdir()] == ["1", "1"]


def test_two_jobs_in_one_folder_keep_their_own(stored, new_run, monkeypatch):
    processes = {}
    for job in ("a", "b"):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job)
        assert new_run() is None
        processes[job] = api._process
    for step, job in itertools.product(range(1, 6), processes):
        monkeypatch.setattr(api, "_process", processes[job])
        checkpoint.save(step, job)
    assert stored_steps(stored) == [3, 3, 4, 4, 5, 5]
    for job in processes:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job)
        assert new_run().load() == job


def test_ranks_agree_without_an_agent_in_the_default_folder(lab):
    script = lab.script(
        """
        import os, time
        from elaunch import checkpoint
        saved = checkpoint.latest()
        start = saved.step if saved else 0
        print(start, saved and saved.load())
        for step in range(start + 1, start + 6):
            time.sleep(0.02 * int(os.environ["RANK"]))
            if checkpoint.due():
                checkpoint.save(step, os.environ["RANK"])
                print("saved", step)
        """,
        prelude="",
    )
    for _ in range(2):
        ranks = [lab.spawn(sys.executable, script, env={"RANK": r, "WORLD_SIZE": "2"}) for r in "01"]
        assert [rank.wait() for rank in ranks] == [0, 0]
    (first, *saves), (second, *same) = (rank.stdout.splitlines() for rank in ranks)
    step = first.split()[0]
    assert (first, second) == (f"{step} 0", f"{step} 1") and int(step) > 0 and saves == same != []
    assert stored_steps(lab.folder / "checkpoints")
