"""The agent's private folder under TMPDIR. It has to outlast cleaners, and a file system that hangs."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial

from elaunch.agent.processes.folder_locks import make_locked, name_prefix, remove_abandoned
from elaunch.errors import ConfigError
from elaunch.threads import FILE_TIMEOUT_S, FileCalls, in_thread

TOUCH_EVERY_S = 600.0
FALLBACK_FOLDER = "/dev/shm"  # in memory, so it cannot hang

_FIRST_TIMEOUT_S = 10.0  # no other node is waiting yet, and an automounter may be slow
_TIMEOUT_PER_WORKER_S = 0.005


class Scratch:
    """Keeps the folder's files young, since cleaners go by age. What is removed is made again at a restart.

    `on_made` gets the path of each folder, so that it can be removed even if this process is killed.
    """

    def __init__(self, say: Callable[[str], None], on_made: Callable[[str], None]) -> None:
        self.path = ""
        self.files = FileCalls()  # every call that touches the folder goes through this
        self._say, self._on_made = say, on_made
        self._owner: int | None = None
        self._makers: dict[str, Callable[[str], object]] = {}
        self._made: set[str] = set()
        self._lock_fd: int | None = None
        self._tidying: list[asyncio.Future[None]] = []
        self._touching: asyncio.Task[None] | None = None

    def keep(self, name: str, make: Callable[[str], object]) -> str:
        """Has a thread call `make(path)` before the next round, and before any that finds the file gone.

        Gives the path from a worker's folder, which holds when this folder moves.
        """
        self._makers[name] = make
        self._made.discard(name)
        return os.path.join("..", "..", name)

    async def open(self) -> None:
        try:
            base = await self.files.run(tempfile.gettempdir, _FIRST_TIMEOUT_S)
        except TimeoutError:
            self._fall_back()
        except OSError as error:
            raise ConfigError(
                f"cannot make a temporary folder ({error}). Set TMPDIR to a writable one."
            ) from None
        else:
            self._move_to(base)
        await self._make_folders([], _FIRST_TIMEOUT_S)
        self._touching = asyncio.create_task(self._touch_forever())

    async def open_round(self, name: str, workers: int) -> list[str]:
        """Makes each worker's folder, and gives them by local rank."""
        names = [os.path.join(name, str(local_rank)) for local_rank in range(workers)]
        await self._make_folders(names, FILE_TIMEOUT_S + _TIMEOUT_PER_WORKER_S * workers)
        return [os.path.join(self.path, name) for name in names]

    async def close(self) -> None:
        if self._touching:
            self._touching.cancel()
        with contextlib.suppress(TimeoutError):
            await self.files.run(partial(shutil.rmtree, self.path, ignore_errors=True))
            if self._tidying:
                await asyncio.wait(self._tidying, timeout=FILE_TIMEOUT_S)
        self._hold(None)

    def _hold(self, lock_fd: int | None) -> None:
        last, self._lock_fd = self._lock_fd, lock_fd
        if last is not None:
            os.close(last)

    def _move_to(self, base: str) -> None:
        self.path = os.path.join(base, name_prefix() + os.urandom(6).hex())
        self._tidying = [in_thread(partial(remove_abandoned, base))]
        self.files, self._owner, self._made = FileCalls(), None, set()
        self._on_made(self.path)

    def _fall_back(self) -> None:
        where = os.path.dirname(self.path) or "TMPDIR"
        self._say(f"{where} does not answer, so elaunch keeps its own files in {FALLBACK_FOLDER} from now on")
        self._move_to(FALLBACK_FOLDER)

    async def _make_folders(self, names: list[str], timeout_s: float) -> None:
        try:
            try:
                await self.files.run(partial(self._make_root, self.path, names), timeout_s)
            except TimeoutError:
                self._fall_back()
                await self.files.run(partial(self._make_root, self.path, names), _FIRST_TIMEOUT_S)
            # A function's arguments may be large, so this is given longer.
            if self._makers:
                await self.files.run(partial(self._make_kept_files, self.path), 6 * _FIRST_TIMEOUT_S)
        except OSError as error:
            raise ConfigError(
                f"cannot make files in {self.path} ({error.strerror or error}). Make room there, or set TMPDIR."
            ) from None

    def _make_root(self, root: str, names: list[str]) -> None:
        lock_fd = make_locked(root)
        owner = os.fstat(lock_fd).st_uid
        if root != self.path:  # This call hung, and the folder has moved since.
            os.close(lock_fd)
            return
        self._hold(lock_fd)
        if self._owner not in (None, owner):  # pickles pass through here
            raise ConfigError(
                f"{root} was removed, and another user has taken its name. Set TMPDIR to your own."
            )
        self._owner = owner
        for name in names:
            os.makedirs(os.path.join(root, name), exist_ok=True)

    def _make_kept_files(self, root: str) -> None:
        for name, make in list(self._makers.items()):
            path = os.path.join(root, name)
            if name not in self._made or not os.path.exists(path):
                make(path)
                self._made.add(name)

    async def _touch_forever(self) -> None:
        while True:
            await asyncio.sleep(TOUCH_EVERY_S)
            # It is awaited, or threads would pile up in a folder that hangs.
            await in_thread(partial(_touch, self.path))


def _touch(root: str) -> None:
    for folder, _, files in os.walk(root):
        for name in ("", *files):
            with contextlib.suppress(OSError):
                os.utime(os.path.join(folder, name), follow_symlinks=False)
