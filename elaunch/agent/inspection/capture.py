"""Makes workers write their Python stacks. The handler is C code, so it needs neither the GIL nor their help."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from functools import partial

from elaunch.agent.processes.condition import condition_of
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.worker import folder

MAX_DUMP_BYTES = 256 * 1024

_POLL_S = 0.001


async def capture(
    context: ProcessContext, workers: Sequence[WorkerProcess], timeout_s: float, *, wake: bool = False
) -> dict[int, str]:
    """Returns faulthandler's text by rank, where it came. With `wake`, stopped workers run just long enough."""
    conditions = {worker.rank: condition_of(worker) for worker in workers}
    # The signal would kill a process without a handler, and may mean something else to another program.
    able = [
        worker
        for worker in workers
        if (found := conditions[worker.rank]).has_handler
        and (not found.stopped or (wake and found.state == "T"))
    ]
    if not able:
        return {}
    woken: list[WorkerProcess] = []
    try:
        asked = await context.files.run(lambda: list(filter(_empty_file, able)))
        if signalled := [worker for worker in asked if not conditions[worker.rank].signal_pending]:
            context.signal(folder.STACK_SIGNAL, signalled, whole_group=False)
        if woken := [worker for worker in asked if conditions[worker.rank].stopped]:
            context.signal(signal.SIGCONT, woken, whole_group=False)
        deadline, waiting = time.monotonic() + timeout_s, asked
        while waiting and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
            waiting = await context.files.run(partial(_unanswered, waiting))
        return await context.files.run(lambda: {w.rank: text for w in asked if (text := read_dump(w))})
    except TimeoutError:
        return {}
    finally:
        if woken and not context.told_at:
            context.signal(signal.SIGSTOP, woken, whole_group=False)


def _empty_file(worker: WorkerProcess) -> bool:
    try:
        os.truncate(_path(worker), 0)
    except OSError:
        return False
    return True


def _unanswered(workers: list[WorkerProcess]) -> list[WorkerProcess]:
    return [worker for worker in workers if not _has_answered(worker)]


def _has_answered(worker: WorkerProcess) -> bool:
    # This comes first, so that an unblocked signal means that the handler has returned.
    written = bool(read_dump(worker, 1))
    condition = condition_of(worker)
    return not condition.has_handler or (written and not condition.signal_blocked)


def _path(worker: WorkerProcess) -> str:
    return os.path.join(worker.folder, folder.STACKS)


def read_dump(worker: WorkerProcess, limit: int = MAX_DUMP_BYTES) -> str:
    """Returns the end of the worker's file of stacks, where the main thread is."""
    try:
        with open(_path(worker), "rb", buffering=0) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - limit))
            return file.read(limit).decode(errors="replace")
    except OSError:
        return ""
