"""One round's worker processes on this node."""

import asyncio
import contextlib
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable
from functools import partial
from signal import SIGCONT, SIGKILL

from msgspec import Struct, field

from elaunch.agent.limits import with_remedy
from elaunch.agent.output import RoundOutput
from elaunch.agent.processes.keeper import Keeper, SpawnError
from elaunch.agent.processes.program import Program
from elaunch.agent.processes.progress import ProgressFile, read_progress
from elaunch.threads import FileCalls, in_thread
from elaunch.worker.stopping import StopCells
from elaunch.worker.template.store_hook import hooked_python_path

_HOLD_RETRY_S = 0.001
_HOLD_ATTEMPTS = 1000
_HOLD_TIMEOUT_S = 2.5


class WorkerProcess(Struct):
    local_rank: int
    rank: int
    folder: str  # see elaunch.worker.folder
    error_file: str
    variables: dict[str, str]  # on top of the inherited environment
    cpus: set[int]
    owns_stdin: bool
    pid: int | None = None
    warm: bool = False
    released: bool = False  # it counts as exited, while its process still frees its libraries
    start_error: str = ""
    exitcode: int | None = None
    exited_at: float = 0.0  # seconds since the epoch, as all times here
    asked_to_exit_at: float = math.inf
    signals_sent: set[int] = field(default_factory=set)
    progress: ProgressFile = field(default_factory=ProgressFile)  # as of the last `read_progress`


class ProcessContext:
    def __init__(
        self,
        keeper: Keeper,
        program: Program,
        environment: dict[str, str],
        workers: list[WorkerProcess],
        output: RoundOutput,
        files: FileCalls,
        on_change: Callable[[], None],
    ) -> None:
        self.keeper, self.program, self.environment = keeper, program, environment
        self.workers, self.output = workers, output
        self.files = files  # every call that touches a worker's folder goes through this
        self.taking_stacks = asyncio.Lock()  # each worker has one file for them
        self.told_at: float | None = None  # when we began to stop them
        self.on_change = on_change
        self._cells: list[StopCells] = []
        self._exits: dict[int, asyncio.Future[int]] = {}  # by local rank

    def running(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers if worker.exitcode is None]

    def open_streams(self, worker: WorkerProcess, stack: contextlib.ExitStack) -> list[int]:
        """Returns the worker's descriptors 0, 1 and 2. They are closed with the stack."""
        fds = [os.dup(0) if worker.owns_stdin else os.open(os.devnull, os.O_RDONLY)]
        stack.callback(os.close, fds[0])
        for fd in self.output.child_fds(worker.local_rank):
            stack.callback(os.close, fd)
            fds.append(fd)
        return fds

    async def start_cold(self, worker: WorkerProcess) -> None:
        try:
            with contextlib.ExitStack() as stack:
                command, fds = self.program.command(worker.local_rank), self.open_streams(worker, stack)
                environment = self.environment | worker.variables
                if not self.program.interpreter:  # a Python beneath it would not pass through the bootstrap
                    environment["PYTHONPATH"] = hooked_python_path(environment.get("PYTHONPATH"))
                pid = await self.keeper.spawn(command, environment, fds, cpus=worker.cpus)
        except (SpawnError, OSError) as error:
            worker.start_error = with_remedy(error)
            self._exited(worker, 127)
        else:
            self.adopt(worker, pid)

    def adopt(self, worker: WorkerProcess, pid: int) -> None:
        """Makes a process this worker's. It must be the keeper's child, and lead its own session."""
        worker.pid = pid
        exit = self._exits[worker.local_rank] = self.keeper.exit_of(pid)
        exit.add_done_callback(lambda done: self._exited(worker, done.result()))

    def release(self, worker: WorkerProcess, exitcode: int) -> "asyncio.Future[int]":
        """Counts a worker that the keeper now spares as exited. Returns the future of its real exit."""
        self._exited(worker, exitcode)
        worker.released = True
        return self._exits[worker.local_rank]

    def give_up_unstarted(self) -> None:
        """Counts the workers that had no process yet when the round ended as stopped."""
        for worker in self.running():
            if worker.pid is None:
                self.mark_told()
                worker.signals_sent.add(SIGKILL)
                self._exited(worker, -SIGKILL.value)

    def mark_told(self) -> None:
        self.told_at = self.told_at or time.time()

    def signal(
        self, signum: int, workers: Iterable[WorkerProcess] | None = None, *, whole_group: bool = True
    ) -> None:
        """Signals these workers, by default all. An exited one's group is signalled too, for what it left running."""
        chosen = [worker for worker in (self.workers if workers is None else workers) if not worker.released]
        for worker in chosen:
            if worker.exitcode is None:
                worker.signals_sent.add(signum)
        self.keeper.signal([worker.pid for worker in chosen if worker.pid], signum, whole_group=whole_group)

    def ask_to_exit(self, workers: list[WorkerProcess], signum: int) -> None:
        for worker in workers:
            worker.asked_to_exit_at = min(worker.asked_to_exit_at, time.time())
        self.signal(signum, workers)
        self.signal(SIGCONT, workers)  # a stopped worker would sit out the whole grace period

    async def read_progress(self) -> bool:
        """Brings each worker's `progress` up to date. Returns False if their folders do not answer."""
        try:
            found = await self.files.run(lambda: [read_progress(worker.folder) for worker in self.workers])
        except TimeoutError:
            return False
        for worker, progress in zip(self.workers, found, strict=True):
            if progress.beats >= worker.progress.beats:  # or its folder has been removed
                worker.progress = progress
        return True

    async def hold_calls(self) -> list[int]:
        """Keeps should_stop() from returning, and returns each worker's count of calls, or 0 if it cannot take part."""
        calls = [0] * len(self.workers)
        held = self._cells

        def hold() -> None:
            for worker in self.workers:
                with contextlib.suppress(OSError):
                    held.append(cells := StopCells(worker.folder))
                    calls[worker.local_rank] = _hold(cells)

        with contextlib.suppress(TimeoutError):
            await self.files.run(hold, _HOLD_TIMEOUT_S)
        return list(calls)

    async def release_calls(self, stop_at_call: int | None) -> None:
        def release(held: list[StopCells]) -> None:
            for cells in held:
                with contextlib.closing(cells):
                    cells.release(stop_at_call)

        held, self._cells = self._cells, []
        if held:
            with contextlib.suppress(OSError):
                await self.files.run(partial(release, held))

    async def sweep(self, patience_s: float) -> None:
        """Kills all that is left of this round after `patience_s`. Calling it again cuts the patience short."""
        for worker in self.running():
            worker.signals_sent.add(SIGKILL)
        await self.keeper.sweep([worker.pid for worker in self.workers if worker.pid], patience_s)

    async def close(self) -> None:
        await self.release_calls(None)
        await self.output.close()

    def remove_folders(self) -> None:
        """Removes the workers' folders in the background, since a function's result may be large."""
        for worker in self.workers[:1]:
            in_thread(partial(shutil.rmtree, os.path.dirname(worker.folder), ignore_errors=True))

    def _exited(self, worker: WorkerProcess, exitcode: int) -> None:
        if worker.exitcode is None:
            worker.exitcode, worker.exited_at = exitcode, time.time()
            self.on_change()


def _hold(cells: StopCells) -> int:
    for _ in range(_HOLD_ATTEMPTS):  # a worker has the lock for a microsecond, unless it is frozen
        if (calls := cells.hold()) is not None:
            return calls
        time.sleep(_HOLD_RETRY_S)
    return 0
