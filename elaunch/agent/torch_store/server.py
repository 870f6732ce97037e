"""The agent's end of the processes that serve torch's store."""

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
EXIT_TIMEOUT_S = 10.0
_LOG_TAIL_BYTES = 300


class ServerTemplate:
    """The process that has imported torch under `python`. Each round's server is forked from it, and so is quick."""

    def __init__(self, node: LocalNode, python: str, torch_folder: str) -> None:
        self.python, self._torch_folder, self._host = python, torch_folder, node.host
        self.exit: asyncio.Future[int] | None = None
        self._pid, self._log = 0, linux.memfd_create("store log")
        self._requests, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    @property
    def has_ended(self) -> bool:
        return self._theirs.fileno() < 0 and (self.exit is None or self.exit.done())

    async def ask(self, address: str, port: int, fds: list[int]) -> None:
        if self._theirs.fileno() >= 0:
            with self._theirs:
                command, streams = [self.python, _SCRIPT, self._torch_folder], [self._log] * 3
                self._pid = await self._host.keeper.spawn(
                    command, self._host.environment, [*streams, self._theirs.fileno()], spared=True
                )
            self.exit = self._host.keeper.exit_of(self._pid)
        with contextlib.suppress(ConnectionError):  # It has died, which the channel's end shows.
            socket.send_fds(self._requests, [f"{address} {port}".encode()], fds)

    def last_line(self) -> str:
        tail = os.pread(self._log, _LOG_TAIL_BYTES, max(0, os.fstat(self._log).st_size - _LOG_TAIL_BYTES))
        return tail.decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        if self.exit and not self.exit.done():
            self._host.keeper.signal([self._pid], signal.SIGKILL)
        self._requests.close()
        self._theirs.close()
        os.close(self._log)


class StoreServer:
    """Starts one round's server, unless a worker has the port already."""

    def __init__(self, node: LocalNode, scope: Scope, round: int, template: ServerTemplate) -> None:
        self.round, self._node = round, node
        self._pid, self._stopped = 0, False
        self._exit: asyncio.Future[int] | None = None
        self._listening: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = scope.start(self._run(template))

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    @property
    def has_forked(self) -> bool:
        return self._exit is not None

    async def answers(self) -> bool:
        await asyncio.wait([self._listening, self._task], return_when=asyncio.FIRST_COMPLETED)
        return not self.has_ended

    def stop(self) -> None:
        self._stopped = True
        if self._exit and not self._exit.done():
            self._node.host.keeper.signal([self._pid], signal.SIGKILL)

    async def wait(self) -> None:
        if not self._exit:
            self._task.cancel()
        await asyncio.wait([self._task, self._exit or self._task], timeout=EXIT_TIMEOUT_S)

    async def _run(self, template: ServerTemplate) -> None:
        try:
            status = await self._serve(template)
            last_line = template.last_line()
            problem = f"{template.python} {describe_exit(status)}{last_line and ': '}{last_line}"
        except TimeoutError:
            problem = f"{template.python} did not import torch within {START_TIMEOUT_S:g} s"
        except (SpawnError, OSError) as error:
            problem = "" if isinstance(error, OSError) and error.errno == errno.EADDRINUSE else str(error)
        if problem and not self._stopped:
            self._node.say(f"a worker needs torch's store at MASTER_PORT, which is not served: {problem}")
        self.stop()

    async def _serve(self, template: ServerTemplate) -> int:
        """Returns the exit status of the server, or of the template if there was none."""
        host, loop = self._node.host, asyncio.get_running_loop()
        address, port = host.group.master_addr or "", host.group.master_port or 0
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(listen(address if is_loopback(address) else "", port))
            ours, theirs = map(stack.enter_context, socket.socketpair())
            ours.setblocking(False)
            async with asyncio.timeout(START_TIMEOUT_S):
                await template.ask(address, port, [listener.fileno(), theirs.fileno()])
                theirs.close()
                if not (pid := await loop.sock_recv(ours, 32)):
                    assert template.exit
                    return await asyncio.shield(template.exit)
                self._pid = int(pid)
                if not await host.keeper.claim(self._pid, spared=True):
                    self._stopped = True  # The round has just ended, and its sweep has taken the server.
                    return -signal.SIGKILL
                self._exit = host.keeper.exit_of(self._pid)
                if self._stopped:
                    self.stop()
                else:
                    await loop.sock_sendall(ours, b".")
                    if await loop.sock_recv(ours, 1):
                        self._listening.set_result(None)
        return await asyncio.shield(self._exit)
