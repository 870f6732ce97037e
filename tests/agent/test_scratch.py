import asyncio
import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from elaunch.agent.processes import scratch
from elaunch.agent.processes.folder_locks import name_prefix
from elaunch.errors import ConfigError
from tests.output.rig import until


@pytest.fixture(autouse=True)
def own_tmpdir(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@contextlib.asynccontextmanager
async def opened():
    folder = scratch.Scratch(print, lambda path: None)
    await folder.open()
    try:
        yield folder
    finally:
        await folder.close()


def test_no_file_of_a_long_round_grows_old_enough_for_a_cleaner(monkeypatch, tmp_path):
    async def scenario():
        async with opened() as folder:
            folder.keep("pipe", os.mkfifo)
            Path((await folder.open_round("round", 1))[0], "progress").touch()
            paths = list(tmp_path.rglob("*"))
            assert len(paths) == 5
            for _ in range(2):
                for path in paths:
                    os.utime(path, (0, 0))
                await until(lambda: all(path.stat().st_atime and path.stat().st_mtime for path in paths))

    monkeypatch.setattr(scratch, "TOUCH_EVERY_S", 0.001)
    asyncio.run(scenario())
    assert not list(tmp_path.iterdir())


def test_a_folder_of_the_same_name_that_is_another_users_is_not_used():
    async def scenario():
        async with opened() as folder:
            folder.keep("call", os.mkfifo)
            shutil.rmtree(folder.path)
            os.mkdir(folder.path)
            folder._owner += 1
            with pytest.raises(ConfigError, match="another user"):
                await folder.open_round("round", 1)
            assert not os.listdir(folder.path)

    asyncio.run(scenario())


def test_only_this_machines_folders_that_no_agent_holds_are_removed(tmp_path):
    async def scenario():
        async with opened() as live:
            shutil.rmtree(live.path)  # A cleaner has struck, so the lock must move to the new folder.
            await live.open_round("round", 1)
            async with opened():
                pass
            assert set(tmp_path.iterdir()) == {Path(live.path), *kept, link}

    kept = [tmp_path / name for name in ("elaunch-0123456789ab", "elaunch-otherone-0123", "elaunch_logs")]
    for folder in (*kept, tmp_path / f"{name_prefix()}abandoned"):
        (folder / "round").mkdir(parents=True)
    link = tmp_path / f"{name_prefix()}link"
    link.symlink_to(kept[0])
    asyncio.run(scenario())
    assert all((folder / "round").exists() for folder in kept)
