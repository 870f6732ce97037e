"""The stored format, and the same calls outside elaunch."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from elaunch import checkpoint
from elaunch.checkpoint import layout
from elaunch.checkpoint.commands import _Watched
from elaunch.checkpoint.records import Blob, CheckpointId, RankShare, WritingRun
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.storage import LocalFolder
from tests.checkpoints.conftest import end_run
from tests.checkpoints.rig import flip_byte, stored_steps

VERSION_1 = Path(__file__).with_name("version_1")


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
    path = checkpoint.latest().for_rank(0).path
    found = {str(file.relative_to(path)): file.read_text() for file in path.rglob("*.txt")}
    assert found == {"parts/0.txt": "0", "parts/1.txt": "1", "own.txt": "of rank 0"}


@pytest.mark.slow
def test_a_job_resumes_from_version_1_and_never_deletes_it(lab):
    shutil.copytree(VERSION_1 / "job", lab.folder / "stored")
    script = """
        from elaunch import checkpoint
        state = checkpoint.latest().load()
        tell("loaded", label=state["label"], data=state["data"].tolist())
        for step in range(21, 26):
            checkpoint.save(step, state)
            checkpoint.latest()
    """
    agent = lab.run(
        "--nproc-per-node=2", "--checkpoint-dir=stored", "--checkpoint-every=0", lab.script(script)
    )
    loaded = [(told["label"], told["data"]) for told in agent.told("loaded")]
    assert loaded == [(f"step 20 of rank {rank}", [20_000 + rank] * 4) for rank in (0, 1)]
    assert (
        stored_steps(lab.folder / "stored")[:2] == [10, 20] and stored_steps(lab.folder / "stored")[-1] == 25
    )


def test_a_later_version_is_refused_and_not_taken_for_damage(new_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layout, "FORMAT_VERSION", 3)
        checkpoint.save(1, "state")
    with pytest.raises(checkpoint.CheckpointError, match=r"has format 3.*Upgrade elaunch"):
        new_run()


@pytest.mark.parametrize("name", ["rank-0.json", "rank-0.pickle", "rank-0.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: flip_byte(path, 60), lambda path: os.truncate(path, 9)])
def test_damage_gives_the_one_before_and_then_an_error(stored, new_run, capsys, name, damage):
    for step in (1, 2):
        checkpoint.save(step, np.arange(step))
    damage(next(stored.glob(f"step-000000002-*/{name}")))
    assert new_run().step == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("elaunch: resuming from step 1") and "step 2 is damaged" in line
    damage(next(stored.glob(f"step-*1-1.0.1-*/{name}")))
    with pytest.raises(checkpoint.CheckpointError, match="every checkpoint is damaged"):
        new_run()
    assert stored_steps(stored) == [1, 2]


def test_a_missing_file_or_a_link_to_nowhere_proves_nothing(stored, new_run):
    for step in (1, 2):
        checkpoint.save(step, np.arange(step))
    [newest] = stored.glob("step-000000002-*")
    (newest / "rank-0.pickle").rename("aside")
    with pytest.raises(checkpoint.CheckpointError, match=r"rank-0.pickle is missing.*move the step out"):
        new_run()
    Path("aside").rename(newest / "rank-0.pickle")
    (newest / "rank-0.json").rename("aside")
    with pytest.raises(checkpoint.CheckpointError, match=r"rank-0.json is missing"):
        new_run()
    Path("aside").rename(newest / "rank-0.json")
    newest.rename("unmounted")
    newest.symlink_to("../mounted")
    with pytest.raises(checkpoint.CheckpointError, match="link to nowhere"):
        new_run()
    Path("unmounted").rename("mounted")
    assert new_run().step == 2


def test_only_what_elaunch_wrote_here_is_deleted(stored, new_run, monkeypatch):
    monkeypatch.setenv("ELAUNCH_CHECKPOINT_DIR", "other")
    for step in (1, 2):
        with checkpoint.writing(step) as files:
            (files.path / "weights").write_text("of the other run")
    monkeypatch.setenv("ELAUNCH_CHECKPOINT_DIR", str(stored))
    copied, linked = sorted(Path("other").absolute().glob("step-*"))
    shutil.copytree(copied, stored / copied.name)
    (stored / linked.name).symlink_to(linked)
    assert (new_run().path / "weights").read_text() == "of the other run"
    with checkpoint.writing(3) as files:
        (files.path / "weights").write_text("ours")
    [ours] = stored.glob("step-000000003-*")
    (ours / "notes.txt").write_text("mine")
    shutil.rmtree(ours / "files")
    (ours / "files").symlink_to(linked / "files")
    for step in range(4, 9):
        checkpoint.save(step, "later")
    assert stored_steps(stored) == [1, 2, 3, 6, 7, 8] and sorted(os.listdir(ours)) == ["files", "notes.txt"]
    assert {(each / "files/weights").read_text() for each in (stored / copied.name, linked)} == {
        "of the other run"
    }


def test_a_run_that_started_from_nothing_does_not_push_out_higher_steps(stored):
    checkpoint.save(1000, "a month of work")
    end_run()
    for step in range(1, 6):
        checkpoint.save(step, "a script that never called latest()")
    assert stored_steps(stored) == [3, 4, 5, 1000]


def test_an_old_step_that_cannot_be_deleted_fails_no_save(stored, monkeypatch, capsys):
    def refuse(self, key, size=0):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(LocalFolder, "delete", refuse)
    for step in range(1, 7):
        checkpoint.save(step, step)
    assert checkpoint.latest().load() == 6 and capsys.readouterr().err.count("stays for now") == 1


def test_a_state_that_changes_while_it_is_written_is_not_stored_as_damaged(stored, new_run, monkeypatch):
    weights, real = np.zeros(1000), LocalFolder.put

    def changing(chunks):
        for chunk in chunks:
            weights[:] += 1
            yield chunk

    monkeypatch.setattr(
        _Watched, "put", lambda self, key, data, **more: real(self._storage, key, changing(data), **more)
    )
    checkpoint.save(1, weights)
    assert new_run().load().shape == (1000,)


def write(folder, checkpoint_id, rank, **files):
    share = RankShare(rank, tuple(Blob(f"files/{name}", len(data)) for name, data in files.items()))
    run = WritingRun(checkpoint_id.run, checkpoint_id.generation, "job", checkpoint_id.run)
    Repository(LocalFolder(str(folder))).write(checkpoint_id, run, share, lambda blob: [files[blob.name[6:]]])


def test_a_stale_writer_neither_mixes_in_nor_comes_first(stored, new_run):
    for round, step, rank in [(1, 100, 0), (1, 100, 1), (0, 100, 1), (0, 200, 0), (0, 200, 1)]:
        write(
            stored, CheckpointId(1, round, 1, "0000000a", step, 2), rank, **{str(rank): str(round).encode()}
        )
    saved = new_run()
    assert saved.step == 100 and [file.read_text() for file in saved.path.iterdir()] == ["1", "1"]


def test_ranks_whose_names_collide_each_keep_their_bytes(stored):
    step = CheckpointId(1, 0, 1, "0000000a", 1, 3)
    shares = [
        {"x": b"long text", "a": b"a file"},
        {"x": b"", "a/b": b"beneath"},
        {"x": b"long", "a/b/c": b"deep"},
    ]
    for _ in range(2):  # the second time, as a node does that has woken from a freeze
        for rank, files in enumerate(shares):
            write(stored, step, rank, **files)
    repository = Repository(LocalFolder(str(stored)))
    for rank, files in enumerate(shares):
        record = repository.record(step, rank)
        assert {b.name[6:]: repository.read(record.key_of(b), 0, 99) for b in record.share.blobs} == files
    path = checkpoint.latest().for_rank(0).path
    assert {each.name: each.read_bytes() for each in path.iterdir()} == shares[0]
    repository.remove(step)
    assert os.listdir(stored) == []


@pytest.mark.parametrize("theirs", [{"x": b"2"}, {"x/y": b"2"}], ids=["file", "folder"])
def test_no_rank_is_given_one_of_several_files_with_one_name(stored, theirs):
    for rank, files in enumerate([{"x": b"1"}, theirs, {"own": b""}]):
        write(stored, CheckpointId(1, 0, 1, "0000000a", 1, 3), rank, same=b"same", **files)
    saved = checkpoint.latest()
    for way in ("path", "url"):
        with pytest.raises(checkpoint.CheckpointError, match=r"different files named 'x'.*for_rank"):
            getattr(saved, way)
    for rank, files in enumerate([{"x": b"1"}, theirs, {}]):
        path = saved.for_rank(rank).path
        found = {str(each.relative_to(path)): each.read_bytes() for each in path.rglob("*") if each.is_file()}
        assert found == files | {"same": b"same", "own": b""}
    with pytest.raises(checkpoint.CheckpointError, match="has ranks 0 to 2"):
        saved.for_rank(3)
    checkpoint.save(2, None)
    with pytest.raises(checkpoint.CheckpointError, match="can no longer be read"):
        saved.for_rank(0)._open("x").read()


def test_a_file_that_all_ranks_wrote_alike_is_read_at_any_size(stored):
    for rank in (0, 1):
        write(stored, CheckpointId(1, 0, 1, "0000000a", 1, 2), rank, same=b"same")
    assert (checkpoint.latest().path / "same").read_bytes() == b"same"


def test_one_bad_read_of_a_claim_proves_nothing(stored, monkeypatch):
    checkpoint.save(1, "state")
    repository, real, bad = Repository(LocalFolder(str(stored))), LocalFolder.get, [b"garbled"]
    claims = repository.claims()
    monkeypatch.setattr(LocalFolder, "get", lambda *arguments: bad.pop() if bad else real(*arguments))
    assert claims and repository.claims() == claims and not bad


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
    [folder] = (lab.folder / "checkpoints").iterdir()
    assert stored_steps(folder)
