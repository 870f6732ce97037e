"""Starts workers as new programs, and notices when the program's file system keeps them from starting."""

import contextlib
import shutil

from elaunch.agent.processes.context import ProcessContext
from elaunch.agent.processes.program import Program
from elaunch.threads import FileCalls, within

EXEC_TIMEOUT_S = 15.0  # it doubles with each hang in a row, in case the file system is only slow
MAX_HANGS = 5


class ColdStarter:
    def __init__(self, program: Program) -> None:
        self._executable = program.command(0)[0]
        self._hangs = 0
        self._files = FileCalls()

    @property
    def is_hopeless(self) -> bool:
        return self._hangs >= MAX_HANGS

    async def start(self, context: ProcessContext) -> str:
        """Starts the workers that have no process yet. If one hangs, it says so, and starts no more."""
        timeout_s = EXEC_TIMEOUT_S * 2**self._hangs
        for worker in context.workers:
            if worker.pid is None:
                try:
                    await within(context.start_cold(worker), timeout_s)
                except TimeoutError:
                    self._hangs += 1
                    return f"{self._executable} did not start within {timeout_s:g} s"
        self._hangs = 0
        return ""

    async def problem(self) -> str:
        """Returns why the node must sit out, which after a hang it does until the program can be read again."""
        if self._hangs:
            try:
                await self._files.run(self._read_executable)
            except TimeoutError:
                return f"this node sits out until {self._executable} can be read. Check its file system."
        return ""

    def _read_executable(self) -> None:
        with contextlib.suppress(OSError), open(shutil.which(self._executable) or "", "rb") as file:
            file.read(1)
