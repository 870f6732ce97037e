"""Gives a failed worker the time to finish its files, as when a thread is still saving a checkpoint."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from elaunch.agent.processes import tree
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.processes.uploads import send_queues
from elaunch.threads import in_thread
from elaunch.worker import folder

_MAX_POLL_S = 1.0
_POLLS_PER_GRACE = 5
_NO_FILES = ("/dev/", "/proc/", "/sys/")
# The numbers of close, msync, fsync and fdatasync, in one of which a network file system may send a whole file.
_FLUSHING_CALLS = {"x86_64": (b"3", b"26", b"74", b"75"), "aarch64": (b"57", b"227", b"82", b"83")}


class _Work(NamedTuple):
    """What a process and its descendants have done so far. No one measure sees all kinds of writing."""

    stored_bytes: int  # This counts mapped files too, but not those in memory or on FUSE.
    offsets: frozenset[tuple[str, bytes]]  # These miss a file that is opened and closed between two looks.
    written_bytes: int  # This includes the console.
    send_queues: set[tuple[str, int]]  # These show an upload from memory.
    is_flushing: bool  # No counter moves meanwhile.


class LateWriters:
    """Follows the workers that have failed and still run."""

    def __init__(
        self, context: ProcessContext, is_exiting: Callable[[WorkerProcess], bool], grace_s: float
    ) -> None:
        self._context, self._is_exiting = context, is_exiting
        self._poll_s = min(_MAX_POLL_S, grace_s / _POLLS_PER_GRACE)
        self._last: dict[int, tuple[_Work, float]] = {}  # by rank, with the time at which that look began

    async def look(self) -> list[WorkerProcess]:
        """Waits a moment, and returns those that have worked on their files since the last look."""
        await asyncio.sleep(self._poll_s)
        writers = []
        for worker in filter(self._is_exiting, self._context.workers):
            began_at, work = time.monotonic(), await in_thread(partial(_work_of, worker))
            before, before_at = self._last.get(worker.rank, (work, began_at))
            self._last[worker.rank] = work, began_at
            self._context.output.catch_up()
            has_printed = (self._context.output.last_output_at(worker.local_rank) or 0) >= before_at
            if (
                work.stored_bytes > before.stored_bytes
                or work.is_flushing
                or work.offsets - before.offsets
                or work.send_queues - before.send_queues
                or (work.written_bytes > before.written_bytes and not has_printed)
            ):
                writers.append(worker)
                with contextlib.suppress(OSError):  # Without this, the worker ends itself.
                    await self._context.files.run(Path(worker.folder, folder.STILL_WRITING).touch)
        return writers


def _work_of(worker: WorkerProcess) -> _Work:
    stored_bytes = written_bytes = 0
    offsets = set()
    pids = [worker.pid or 0]
    for pid in pids:
        pids += tree.children(pid)
        counts = dict(re.findall(rb"(\w+): (\d+)", tree.read(f"/proc/{pid}/io")))
        stored_bytes += int(counts.get(b"write_bytes", 0))
        written_bytes += int(counts.get(b"wchar", 0))
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if _is_users_file(path := os.readlink(f"/proc/{pid}/fd/{fd}"), worker):
                        offsets.add((path, tree.read(f"/proc/{pid}/fdinfo/{fd}").partition(b"\n")[0]))
    return _Work(
        stored_bytes, frozenset(offsets), written_bytes, send_queues(pids), any(map(_is_flushing, pids))
    )


def _is_flushing(pid: int) -> bool:
    with contextlib.suppress(OSError):  # It has ended.
        calls = (
            tree.read(f"/proc/{pid}/task/{thread}/syscall") for thread in os.listdir(f"/proc/{pid}/task")
        )
        return any(each.partition(b" ")[0] in _FLUSHING_CALLS.get(os.uname().machine, ()) for each in calls)
    return False


def _is_users_file(path: str, worker: WorkerProcess) -> bool:
    is_file = path.startswith("/dev/shm/") or (path.startswith("/") and not path.startswith(_NO_FILES))
    return is_file and not path.startswith(worker.folder + "/")
