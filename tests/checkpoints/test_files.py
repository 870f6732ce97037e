"""`writing()`, by path and by URL."""

import errno
import multiprocessing
import os

import fsspec
import pytest

from elaunch import checkpoint
from elaunch.checkpoint.storage import LocalFolder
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
    with pytest.raises(checkpoint.CheckpointError, match="is gone"), checkpoint.writing(5) as files:
        files.path.rmdir()
    saved = checkpoint.latest()
    assert (saved.step, (saved.path / "a").read_text(), files.path.exists()) == (1, "whole", False)
    with pytest.raises(PermissionError), fsspec.open(f"{saved.url}/a", "wb"):
        pass


def test_storage_that_cannot_be_read_is_not_taken_for_a_full_disk(stored, monkeypatch):
    def assert_unreadable(read):
        def fail(*_):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        with monkeypatch.context() as patch:
            patch.setattr(LocalFolder, "get", fail)
            with pytest.raises(checkpoint.CheckpointError, match=r"cannot read step .*Input/output"):
                read()

    checkpoint.save(1, "state")
    assert_unreadable(checkpoint.latest().load)
    with checkpoint.writing(2) as files:
        (files.path / "a").write_text("whole")
    saved = checkpoint.latest()
    saved._found = saved._found._replace(folder=None)  # so that the files must be fetched
    assert_unreadable(lambda: saved.path)
    assert (saved.path / "a").read_text() == "whole"


@pytest.mark.slow
def test_folders_and_executables_come_back_from_memory_and_from_storage(lab):
    script = """
        import fsspec, subprocess
        from elaunch import checkpoint
        def check(saved):
            assert sorted(str(path.relative_to(saved.path)) for path in saved.path.rglob("*")) == [
                "a", "a/empty", "by-url", "nothing", "run.sh"
            ]
            assert (saved.path / "a/empty").is_dir() and not os.access(saved.path / "nothing", os.X_OK)
            assert subprocess.check_output(saved.path / "run.sh") == b"ran\\n"
            system, root = fsspec.url_to_fs(saved.url)
            assert system.ls(f"{root}/a/empty") == [] and system.isdir(f"{root}/by-url")
            tell("checked")
        if not checkpoint.latest():
            with checkpoint.writing(1) as files:
                (files.path / "a/empty").mkdir(parents=True)
                (files.path / "nothing").touch()
                (files.path / "run.sh").write_text("#!/bin/sh\\necho ran")
                (files.path / "run.sh").chmod(0o755)
                system, root = fsspec.url_to_fs(files.url)
                system.makedirs(f"{root}/draft")
                system.mv(f"{root}/draft", f"{root}/by-url")
        check(checkpoint.latest())
    """
    for _ in range(2):
        assert lab.run("--checkpoint-dir=stored", lab.script(script)).told("checked")


def test_a_transaction_counts_only_when_it_commits(stored):
    with checkpoint.writing(1) as files:
        system, root = fsspec.url_to_fs(files.url)
        system.pipe(f"{root}/kept", b"old")
        with system.transaction, system.open(f"{root}/new", "w") as file:
            file.write("text")
            assert not system.exists(f"{root}/new")
        with pytest.raises(ZeroDivisionError), system.transaction, system.open(f"{root}/kept", "wb") as file:
            file.write(b"half" * (1 // 0))
    path = checkpoint.latest().path
    assert {each.name: each.read_text() for each in path.iterdir()} == {"kept": "old", "new": "text"}


@pytest.mark.parametrize(
    "count", [100, pytest.param(10_000, marks=[pytest.mark.optin, pytest.mark.timeout(900)])]
)
def test_more_names_than_fit_in_one_message_are_saved_and_loaded(lab, count):
    script = f"""
        import fsspec
        from elaunch import checkpoint
        names = [f"{{rank}}/{{number:0>200}}" for rank in range(WORLD) for number in range({count})]
        with checkpoint.writing(1) as files:
            (files.path / str(RANK)).mkdir()
            for name in names[RANK * {count} :][:{count}]:
                (files.path / name).write_text(name)
        system, root = fsspec.url_to_fs(checkpoint.latest().url)
        assert all(system.cat(f"{{root}}/{{name}}") == name.encode() for name in names[RANK :: 1 + {count} // 9])
        assert sorted(checkpoint.latest()._files) == sorted(names)
    """
    agent = lab.start(f"--nproc-per-node={18 if count > 100 else 2}", lab.script(script))
    assert agent.wait(800) == 0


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


def test_a_forked_child_cannot_write_through_the_url(stored):
    with checkpoint.writing(1) as files:
        fs, url = fsspec.url_to_fs(files.url)[0], files.url
        child = multiprocessing.get_context("fork").Process(target=fs.pipe_file, args=(f"{url}/a", b"a"))
        child.start()
        child.join()
    assert child.exitcode == 1


@pytest.mark.slow
def test_a_file_moves_into_a_folder_and_never_takes_its_name(lab):
    body = """
        import fsspec
        from elaunch import checkpoint
        with checkpoint.writing(1) as files:
            fs = fsspec.url_to_fs(files.url)[0]
            fs.pipe({f"{files.url}/model/a": b"a", f"{files.url}/b": b"b"})
            fs.mv(f"{files.url}/b", f"{files.url}/model/")
        with checkpoint.writing(2) as files:
            fs.pipe({f"{files.url}/model/deep/a": b"a", f"{files.url}/model": b"b"})
    """
    assert (
        "is both a file and a folder" in lab.run("--checkpoint-dir=stored", lab.script(body), status=1).stderr
    )
    assert [path.read_bytes() for path in lab.folder.glob("stored/*/files/model/b")] == [b"b"]
