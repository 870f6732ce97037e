"""The agent's end of the process that serves torch's store for one round."""

import asyncio
import contextlib
import errno
import os
import signal
import socket

from elaunch import linux
from elaunch.agent.processes.keeper import SpawnError
from elaunch.agent.processes.program import BOOTSTRAP
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode
from elaunch.agent.types import describe_exit
from elaunch.endpoints import is_loopback, listen

START_TIMEOUT_S = 300.0  # it imports torch, perhaps from a slow file system

_SCRIPT = os.path.join(os.path.dirname(BOOTSTRAP), "torch_store_server.py")
_EXIT_TIMEOUT_S = 10.0
_LOG_TAIL_BYTES = 300


class StoreServer:
    """Starts the process under `python`, unless a worker has the port already."""

    def __init__(self, node: LocalNode, scope: Scope, round: int, python: str, torch_folder: str) -> None:
        self.round, self._node = round, node
        self._pid, self._stopped = 0, False
        self._exit: asyncio.Future[int] | None = None
        self._listening: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = scope.start(self._run(python, torch_folder))

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    async def answers(self) -> bool:
        await asyncio.wait([self._listening, self._task], return_when=asyncio.FIRST_COMPLETED)
        return not self.has_ended

    def stop(self) -> None:
        self._stopped = True
        if self._exit and not self._exit.done():
            self._node.host.keeper.signal([self._pid], signal.SIGKILL)

    async def wait(self) -> None:
        await asyncio.wait([self._task, self._exit or self._task], timeout=_EXIT_TIMEOUT_S)

    async def _run(self, python: str, torch_folder: str) -> None:
        try:
            with open(linux.memfd_create("store log"), "rb") as log:
                status = await self._serve(python, torch_folder, log.fileno())
                tail = os.pread(log.fileno(), _LOG_TAIL_BYTES, max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
            last_line = tail.decode(errors="replace").strip().rpartition("\n")[2]
            problem = f"{python} {describe_exit(status)}{last_line and ': '}{last_line}"
        except TimeoutError:
            problem = f"{python} did not import torch within {START_TIMEOUT_S:g} s"
        except (SpawnError, OSError) as error:
            problem = "" if isinstance(error, OSError) and error.errno == errno.EADDRINUSE else str(error)
        if problem and not self._stopped:
            self._node.say(f"a worker needs torch's store at MASTER_PORT, which is not served: {problem}")
        self.stop()

    async def _serve(self, python: str, torch_folder: str, log: int) -> int:
        """Returns the process's exit status."""
        host, loop = self._node.host, asyncio.get_running_loop()
        address, port = host.group.master_addr or "", host.group.master_port or 0
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(listen(address if is_loopback(address) else "", port))
            ours, theirs = map(stack.enter_context, socket.socketpair())
            ours.setblocking(False)
            async with asyncio.timeout(START_TIMEOUT_S):
                self._pid = await host.keeper.spawn(
                    [python, _SCRIPT, address, str(port), torch_folder],
                    host.environment,
                    [log, log, log, listener.fileno(), theirs.fileno()],
                    spared=True,
                )
                self._exit = host.keeper.exit_of(self._pid)
                theirs.close()
                if self._stopped:
                    self.stop()
                elif await loop.sock_recv(ours, 1):
                    self._listening.set_result(None)
        return await asyncio.shield(self._exit)
