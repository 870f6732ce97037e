"""Runs one of the user's shell commands as a child of the keeper."""

import asyncio
import os
import signal
from collections.abc import Mapping

from elaunch import linux
from elaunch.agent.processes.keeper import Keeper, SpawnError
from elaunch.agent.types import describe_exit

_TAIL_BYTES = 1000


async def run_shell(
    keeper: Keeper,
    command: str,
    environment: Mapping[str, str],
    timeout_s: float,
    stdin_fd: int,
    *,
    spared: bool = False,
) -> str:
    """Nothing if it succeeds. Otherwise what happened to it, and the end of its output."""
    with open(linux.memfd_create("output"), "w+b") as output:
        fds, pid = [stdin_fd, output.fileno(), output.fileno()], None
        try:
            async with asyncio.timeout(timeout_s):
                pid = await keeper.spawn(["/bin/sh", "-c", command], environment, fds, spared=spared)
                exitcode = await keeper.exit_of(pid)
            problem = describe_exit(exitcode) if exitcode else ""
        except SpawnError as error:
            problem = f"could not be started ({error})"
        except TimeoutError:
            problem = f"did not end within {timeout_s:g} s"
            keeper.signal([pid] if pid else [], signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        tail = output.read().decode(errors="replace").strip()
    return f"{problem}:\n{tail}" if problem and tail else problem
