"""The log folder. Every call that touches it runs on one thread, since any of them may hang."""

import asyncio
import os
import re
import time
from collections.abc import Callable
from functools import partial

from elaunch.agent.output.overflow import Backlog, Overflow
from elaunch.agent.output.writer import Writer
from elaunch.errors import ConfigError
from elaunch.threads import on_this_loop

BUFFER_BYTES = 32 * 1024 * 1024
CHECK_TIMEOUT_S = 30.0
_MKDIR_WAIT_S = 0.5
_FLUSH_TIMEOUT_S = 30.0


def file_name(text: str) -> str:
    """Returns one path component that is not hidden, whatever the text holds."""
    return re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", text)


class LogFolder:
    def __init__(self, path: str, say: Callable[[str], None]) -> None:
        self.path = path
        self.writer = Writer("elaunch log files", BUFFER_BYTES)
        self.overflow = Overflow()
        self._say = say
        self._reported: set[str] = set()
        self._unmade: set[str] = set()

    def run_folder(self, job_id: str, run: str) -> str:
        """Returns the folder that all of the run's nodes share."""
        return os.path.join(self.path, file_name(f"{job_id[:128]}_{run}"))

    def check(self) -> None:
        """Makes the folder, and raises ConfigError unless it can be written to."""
        problems = []

        def probe() -> None:
            # Permission bits say nothing of quotas, full disks or root squashing.
            trial = os.path.join(self.path, f".elaunch-{os.urandom(8).hex()}")
            try:
                os.makedirs(trial)
                os.rmdir(trial)
            except OSError as error:
                problems.append(error.strerror)

        self.writer.submit(probe)
        if not self.writer.drain(CHECK_TIMEOUT_S):
            problems.append(f"no answer in {CHECK_TIMEOUT_S:g} s")
        if problems:
            raise ConfigError(
                f"cannot write logs to {self.path} ({problems[0]}): give --log-dir a writable folder"
            )

    async def make(self, folders: list[str]) -> None:
        """Makes folders. Waits only briefly: on a slow disk they appear a little later."""
        for folder in folders:
            self.writer.submit(partial(self._make, folder))
        await self.flush(_MKDIR_WAIT_S)

    def if_usable(self, folder: str) -> str | None:
        """Returns the folder, unless it could not be made or touching it would hang."""
        return None if folder in self._unmade or self.notice_stall() else folder

    async def flush(self, timeout_s: float = _FLUSH_TIMEOUT_S) -> None:
        """Waits for what is queued, unless the disk has stalled."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.writer.submit(on_this_loop(partial(done.set_result, None)))
        deadline = time.monotonic() + timeout_s
        while not done.done() and not self.notice_stall() and time.monotonic() < deadline:
            await asyncio.wait([done], timeout=min(self.writer.patience_s(), deadline - time.monotonic()))

    def close(self, timeout_s: float) -> None:
        if not self.writer.drain(timeout_s) and self.writer.give_up():
            self._report_stall()
        self.overflow.close(timeout_s)

    def _report_stall(self) -> None:
        self._report("stall", "it does not answer", "check its file system")

    def notice_stall(self) -> bool:
        if stalled := self.writer.stalled:
            self._report_stall()
        return stalled

    def report_error(self, error: OSError) -> None:
        self._report("error", str(error.strerror), "free some space, or check its permissions")

    def _report(self, kind: str, cause: str, remedy: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            self._say(
                f"cannot write logs to {self.path} ({cause}): {remedy}. "
                f"The job goes on, and keeps what is left over in {self.overflow.path} while that has room."
            )

    def _make(self, folder: str) -> None:
        try:
            os.makedirs(folder, exist_ok=True)
            self._unmade.discard(folder)
        except OSError as error:
            self._unmade.add(folder)
            self.report_error(error)


class LogFile:
    """An append-only file. After a failure it keeps trying, and marks the gap once it can write again."""

    def __init__(self, folder: LogFolder, path: str) -> None:
        self.writer = folder.writer
        self._folder = folder
        self.path = path
        name = os.path.relpath(path, folder.path)
        self._backlog = Backlog(self.writer, folder.overflow, name, self._append, self._note_gap)
        # Only the writer's thread touches these two.
        self._fd: int | None = None
        self._gap_bytes = 0
        self.writer.submit(partial(self._append, b""))

    def feed(self, data: bytes) -> None:
        self._folder.notice_stall()
        self._backlog.send(data)

    def close(self) -> None:
        self.writer.submit(partial(self._append, b""))
        self.writer.submit(self._close)

    def _note_gap(self, size_bytes: int) -> None:
        self._gap_bytes += size_bytes

    def _append(self, data: bytes) -> None:
        try:
            if self._fd is None:
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            if self._gap_bytes:
                os.write(self._fd, b"\nelaunch: %d bytes could not be written here\n" % self._gap_bytes)
                self._gap_bytes = 0
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            self._gap_bytes += len(data)
            if not self._folder.overflow.writer.is_full:
                self._backlog.set_aside(data)
            self._folder.report_error(error)

    def _close(self) -> None:
        try:
            if self._fd is not None:
                os.close(self._fd)
        except OSError as error:  # NFS reports a full disk as late as this.
            self._folder.report_error(error)
