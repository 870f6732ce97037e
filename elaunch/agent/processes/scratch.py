"""The agent's private folder under TMPDIR, which has to outlast whatever cleans up there."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator

from elaunch.errors import ConfigError

TOUCH_EVERY_S = 600.0


class Scratch:
    """Cleaners go by age, so its files are kept young. What is removed all the same is made again at a restart."""

    def __init__(self) -> None:
        try:
            self.path = tempfile.mkdtemp(prefix="elaunch-")
        except OSError as error:
            raise ConfigError(
                f"cannot make a temporary folder ({error}). Set TMPDIR to a writable one."
            ) from None
        self._owner = os.lstat(self.path).st_uid
        self._makers: dict[str, Callable[[str], object]] = {}
        self._touch_later()

    def keep(self, name: str, make: Callable[[str], object]) -> str:
        """Calls `make(path)` now, and again before any round that finds the file gone. Gives the path."""
        path = os.path.join(self.path, name)
        self._makers[path] = make
        with _making(path):
            make(path)
        return path

    def open_round(self, name: str, workers: int) -> list[str]:
        """Makes each worker's folder, and gives them by local rank."""
        folders = [os.path.join(self.path, name, str(local_rank)) for local_rank in range(workers)]
        with _making(self.path):
            os.makedirs(self.path, 0o700, exist_ok=True)
            if os.lstat(self.path).st_uid != self._owner:  # pickles pass through here
                raise ConfigError(
                    f"{self.path} was removed, and another user has taken its name. Set TMPDIR to your own."
                )
            for path, make in self._makers.items():
                if not os.path.exists(path):
                    make(path)
            for folder in folders:
                os.makedirs(folder, exist_ok=True)
        return folders

    def close(self) -> None:
        self._timer.cancel()
        shutil.rmtree(self.path, ignore_errors=True)

    def _touch_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TOUCH_EVERY_S, self._touch)

    def _touch(self) -> None:
        self._touch_later()
        for folder, _, files in os.walk(self.path):
            for name in ("", *files):
                with contextlib.suppress(OSError):
                    os.utime(os.path.join(folder, name), follow_symlinks=False)


@contextlib.contextmanager
def _making(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot make {path} ({error.strerror}). Make room there, or set TMPDIR.") from None
