"""Makes workers write their Python stacks. The handler is C code, so it needs neither the GIL nor their help."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.worker import folder

MAX_DUMP_BYTES = 256 * 1024

_POLL_S = 0.001
_SIGNAL_BIT = 1 << (folder.STACK_SIGNAL - 1)


class Condition(NamedTuple):
    """What the kernel says of a process. A process that is gone has no state."""

    state: str = ""  # the letter that ps shows
    has_handler: bool = False
    signal_pending: bool = False
    signal_blocked: bool = False  # as it is while the handler runs

    @property
    def stopped(self) -> bool:
        return self.state in ("T", "t")


def condition_of(worker: WorkerProcess) -> Condition:
    if worker.exitcode is not None:
        return Condition()
    try:
        with open(f"/proc/{worker.pid}/status", "rb") as file:
            fields = dict(line.partition(b":\t")[::2] for line in file)
    except OSError:
        return Condition()
    masks = (
        bool(int(fields.get(name, b"0"), 16) & _SIGNAL_BIT) for name in (b"SigCgt", b"ShdPnd", b"SigBlk")
    )
    state = fields[b"State"][:1].decode()
    return Condition() if state in "ZX" else Condition(state, *masks)


async def capture(
    context: ProcessContext, workers: Sequence[WorkerProcess], timeout_s: float, *, wake: bool = False
) -> dict[int, str]:
    """faulthandler's text by rank, for those that gave any. With `wake`, stopped workers run just long enough."""
    asked, signalled, woken = [], [], []
    for worker in workers:
        condition = condition_of(worker)
        # The signal would kill a process without a handler, and may mean something else to another program.
        if condition.has_handler and (not condition.stopped or (wake and condition.state == "T")):
            try:
                os.truncate(_path(worker), 0)
            except OSError:
                continue
            if not condition.signal_pending:
                signalled.append(worker)
            asked.append(worker)
            if condition.stopped:
                woken.append(worker)
    if signalled:
        context.signal(folder.STACK_SIGNAL, signalled, whole_group=False)
    if woken:
        context.signal(signal.SIGCONT, woken, whole_group=False)
    try:
        deadline, waiting = time.monotonic() + timeout_s, asked
        while waiting and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
            waiting = [worker for worker in waiting if not _has_answered(worker)]
    finally:
        if woken and not context.told_at:
            context.signal(signal.SIGSTOP, woken, whole_group=False)
    return {worker.rank: text for worker in asked if (text := _read(worker))}


def _has_answered(worker: WorkerProcess) -> bool:
    written = bool(_read(worker, 1))  # first, so that an unblocked signal means that the handler has returned
    condition = condition_of(worker)
    return not condition.has_handler or (written and not condition.signal_blocked)


def _path(worker: WorkerProcess) -> str:
    return os.path.join(worker.folder, folder.STACKS)


def _read(worker: WorkerProcess, limit: int = MAX_DUMP_BYTES) -> str:
    """The end of the file, where the main thread is."""
    try:
        with open(_path(worker), "rb", buffering=0) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - limit))
            return file.read(limit).decode(errors="replace")
    except OSError:
        return ""
