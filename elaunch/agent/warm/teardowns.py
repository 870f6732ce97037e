"""Failed workers that have only their libraries left to free, and that the next round does not wait for."""

import asyncio
import contextlib
import os
import signal
import socket

from elaunch.agent.host import Host
from elaunch.agent.processes import tree
from elaunch.agent.processes.commands import OutputTail
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.warm.listeners import WorkerListeners
from elaunch.text import printable
from elaunch.worker import folder

_SHOWN_BYTES = 2**14


class Teardowns:
    def __init__(self, listeners: WorkerListeners, host: Host) -> None:
        self._host = host
        self._running: dict[asyncio.Task[None], int] = {}  # Each has its process's id.
        listeners.serve(folder.TEARDOWN, socket.SOCK_STREAM, self._release)

    async def wait(self) -> None:
        """Returns once they have all exited. On a busy machine, they would starve at their low priority."""
        for pid in self._running.values():
            with contextlib.suppress(OSError), open(f"/proc/{pid}/autogroup", "wb", buffering=0) as file:
                file.write(b"0")
            with contextlib.suppress(OSError):  # This takes a privilege.
                os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0))
        await asyncio.gather(*self._running)

    async def _release(
        self, context: ProcessContext, worker: WorkerProcess, connection: socket.socket
    ) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError), connection:
            status = await loop.sock_recv(connection, 1)
            if not status or not worker.pid or not await context.keeper.claim(worker.pid, spared=True):
                return
            with contextlib.suppress(OSError):  # it has been spared, so it is waited for in any case
                connection.send(b".")
            exit = context.release(worker, status[0])
            printed = OutputTail(connection.detach(), _SHOWN_BYTES)
            # Not in the service's scope, which is closed before the agent waits for these.
            task = asyncio.create_task(self._follow(worker.rank, worker.pid, printed, exit))
            self._running[task] = worker.pid
            task.add_done_callback(self._running.pop)

    async def _follow(self, rank: int, pid: int, printed: OutputTail, exit: asyncio.Future[int]) -> None:
        timeout_s = max(self._host.grace_s, 1)
        # At its low priority, it may have had to wait for a CPU all this time.
        while not (await asyncio.wait([exit], timeout=timeout_s))[0] and tree.state_of(pid) == "R":
            pass
        if not exit.done():
            self._host.console.say(f"killing the failed rank {rank}, whose exit hangs for {timeout_s:g} s")
            self._host.keeper.signal([pid], signal.SIGKILL)
        if lines := printed.text().splitlines():
            self._host.console.say("\n".join([f"rank {rank} printed as it exited:", *map(printable, lines)]))
