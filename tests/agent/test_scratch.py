import asyncio
import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from elaunch.agent.processes import scratch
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
