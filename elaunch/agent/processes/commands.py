"""Runs a command that is no worker as a child of the keeper, and takes its output."""

import asyncio
import os
import signal
import weakref
from collections.abc import Mapping, Sequence

from elaunch import linux
from elaunch.agent.processes.keeper import Keeper, SpawnError
from elaunch.agent.types import describe_exit

_TAIL_BYTES = 1000
_PIPE_BYTES = 2**20  # A pipe holds no more than this.
_PAUSE_S = 0.005  # It comes between reads, so a command that prints without end cannot keep the agent busy.


class OutputTail:
    """Takes over the descriptor of a pipe or a socket, reads it in the background, and keeps only the end.

    It is read until its last writer has gone, since what a command left in the background would die of SIGPIPE.
    """

    def __init__(self, readable: int, tail_bytes: int) -> None:
        os.set_blocking(readable, False)
        self._fd = readable
        self._close = weakref.finalize(self, os.close, readable)  # The loop may end before the writers do.
        self._tail, self._tail_bytes = b"", tail_bytes
        self._loop = asyncio.get_running_loop()
        self._wait_for_data()

    def text(self) -> str:
        self._read()
        return self._tail.decode(errors="replace").strip()

    def _wait_for_data(self) -> None:
        self._loop.add_reader(self._fd, self._take_data)

    def _take_data(self) -> None:
        self._loop.remove_reader(self._fd)
        if self._read():
            self._loop.call_later(_PAUSE_S, self._wait_for_data)
        else:
            self._close()

    def _read(self) -> bool:
        """Returns whether more may come."""
        try:
            data = os.read(self._fd, _PIPE_BYTES) if self._close.alive else b""
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self._tail = (self._tail + data)[-self._tail_bytes :]
        return data != b""


async def run_command(
    keeper: Keeper,
    argv: Sequence[str],
    environment: Mapping[str, str],
    timeout_s: float,
    *,
    stdin: bytes = b"",
    tail_bytes: int = _TAIL_BYTES,
    spared: bool = False,
) -> tuple[str, str]:
    """Returns what went wrong, if anything, and the end of the output. A `spared` command outlives its round."""
    readable, writable = os.pipe()
    output = OutputTail(readable, tail_bytes)
    with open(writable, "wb"), open(linux.memfd_create("input"), "w+b") as given:
        os.pwrite(given.fileno(), stdin, 0)
        fds, pid = [given.fileno(), writable, writable], None
        try:
            async with asyncio.timeout(timeout_s):
                pid = await keeper.spawn(argv, environment, fds, spared=spared)
                exitcode = await keeper.exit_of(pid)
            problem = describe_exit(exitcode) if exitcode else ""
        except SpawnError as error:
            problem = f"could not be started ({error})"
        except TimeoutError:
            problem = f"did not end within {timeout_s:g} s"
            keeper.signal([pid] if pid else [], signal.SIGKILL)
        return problem, output.text()


async def run_shell(
    keeper: Keeper,
    command: str,
    environment: Mapping[str, str],
    timeout_s: float,
    *,
    stdin: bytes = b"",
    spared: bool = False,
) -> str:
    """Returns nothing if the command succeeds, and otherwise what happened to it and the end of its output."""
    argv = ["/bin/sh", "-c", command]
    problem, tail = await run_command(keeper, argv, environment, timeout_s, stdin=stdin, spared=spared)
    return f"{problem}:\n{tail}" if problem and tail else problem
