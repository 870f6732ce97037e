"""Runs a command that is no worker as a child of the keeper, and takes its output."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence

from elaunch import linux
from elaunch.agent.processes.keeper import Keeper, SpawnError
from elaunch.agent.types import describe_exit

_TAIL_BYTES = 1000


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
    """What went wrong, if anything, and the end of the output. `spared`: the end of a round does not kill it."""
    with (
        open(linux.memfd_create("input"), "w+b") as given,
        open(linux.memfd_create("output"), "w+b") as output,
    ):
        os.pwrite(given.fileno(), stdin, 0)
        fds, pid = [given.fileno(), output.fileno(), output.fileno()], None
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
        start = max(0, os.fstat(output.fileno()).st_size - tail_bytes)
        return problem, os.pread(output.fileno(), tail_bytes, start).decode(errors="replace").strip()


async def run_shell(
    keeper: Keeper,
    command: str,
    environment: Mapping[str, str],
    timeout_s: float,
    *,
    stdin: bytes = b"",
    spared: bool = False,
) -> str:
    """Nothing if it succeeds. Otherwise what happened to it, and the end of its output."""
    argv = ["/bin/sh", "-c", command]
    problem, tail = await run_command(keeper, argv, environment, timeout_s, stdin=stdin, spared=spared)
    return f"{problem}:\n{tail}" if problem and tail else problem
