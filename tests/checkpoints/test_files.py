"""`writing()`, by path and by URL."""

import errno
import os

import fsspec
import pytest

from elaunch import checkpoint
from tests.checkpoints.rig import kill_worker, next_start, start_nodes, wait_safe


def test_a_block_that_raises_or_leaves_a_file_open_saves_nothing(stored):
    with checkpoint.writing(1) as files:
        (files.path / "a").write_text("whole")
    with pytest.raises(ZeroDivisionError), checkpoint.writing(2) as files:
        (files.path / "a").write_text(str(1 / 0))
    with pytest.raises(checkpoint.CheckpointError, match="a is still open"), checkpoint.writing(3) as files:
        unfinished = open(files.path / "a", "w")  # noqa: SIM115
    unfinished.close()
    with pytest.raises(checkpoint.CheckpointError, match="ordinary files"), checkpoint.writing(4) as files:
        os.mkfifo(files.path / "a")
    saved = checkpoint.latest()
    assert (saved.step, (saved.path / "a").read_text(), files.path.exists()) == (1, "whole", False)
    with pytest.raises(PermissionError), fsspec.open(f"{saved.url}/a", "wb"):
        pass


def test_storage_that_cannot_be_read_is_not_taken_for_a_full_disk(stored, monkeypatch):
    def assert_unreadable(read):
        def fail(*_, **__):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        for call in ("open", "preadv"):
            with monkeypatch.context() as patch:
                patch.setattr(os, call, fail)
                with pytest.raises(checkpoint.CheckpointError, match=r"cannot read step .*Input/output"):
                    read()

    checkpoint.save(1, "state")
    assert_unreadable(checkpoint.latest().load)
    with checkpoint.writing(2) as files:
        (files.path / "a").write_text("whole")
    saved = checkpoint.latest()
    saved._found = saved._found._replace(folder=None)  # so that the files must be fetched
    saved._backend.scratch()  # made while os.open works
    assert_unreadable(lambda: saved.path)
    assert (saved.path / "a").read_text() == "whole"


def test_every_rank_reads_every_ranks_files_with_no_shared_disk(lab, etcd):
    script = """
        import fsspec
        from elaunch import checkpoint
        DATA = bytes(range(256)) * 10_000
        if saved := checkpoint.latest():
            for rank in range(WORLD):
                assert (saved.path / "by-path" / str(rank)).read_text() == str(rank)
                with fsspec.open(f"{saved.url}/by-url/{rank}").open() as file:
                    file.seek(2_000_000)
                    assert file.read(1000) == DATA[rank:][2_000_000:][:1000]
            assert (saved.path / "same-name").read_text() == str(RANK)
        tell("up", step=saved and saved.step)
        with checkpoint.writing(1) as files:
            (files.path / "by-path").mkdir()
            (files.path / "by-path" / str(RANK)).write_text(str(RANK))
            (files.path / "same-name").write_text(str(RANK))
            system, root = fsspec.url_to_fs(files.url)
            system.pipe(f"{root}/partial", DATA[RANK:])
            system.mv(f"{root}/partial", f"{root}/by-url/{RANK}")
        wait_for("done")
    """
    (first, second), _ = start_nodes(lab, etcd, 2, "--checkpoint-copies=1", lab.script(script))
    wait_safe(first, 1)
    assert next_start(first, lambda: kill_worker(second)) == 1
    assert second.wait_told("up", round=1)[0]["step"] == 1
