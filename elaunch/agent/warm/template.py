"""The agent's end of a template process."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any

from elaunch import linux
from elaunch.agent.host import Host
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.processes.keeper import SpawnError
from elaunch.agent.processes.program import BOOTSTRAP
from elaunch.agent.warm.imports import Imports
from elaunch.agent.warm.variables import per_worker_names
from elaunch.threads import within
from elaunch.worker.template import wire

IMPORT_TIMEOUT_S = 300.0  # for one module with all that it imports, perhaps from a slow file system
FORK_TIMEOUT_S = 3.0

_START_TIMEOUT_S = 60.0
_LOG_TAIL_BYTES = 4096
_FORK_TIMEOUT_PER_WORKER_S = 0.1


class TemplateError(Exception):
    """Says why workers cannot be forked."""


class _Channel:
    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ours.setblocking(False)
        self._readable = asyncio.Event()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        wire.send(self._ours, message, fds)

    async def receive(self) -> Any:
        """Raises `OSError` once either end is closed."""
        self.theirs.close()  # by now it has been handed over
        while True:
            with contextlib.suppress(BlockingIOError):
                return wire.receive(self._ours)[0]
            self._readable.clear()
            asyncio.get_running_loop().add_reader(self._ours, self._readable.set)
            try:
                await self._readable.wait()
            finally:
                self._stop_watching()

    def close(self) -> None:
        self._stop_watching()
        self._readable.set()
        self._ours.close()
        self.theirs.close()

    def _stop_watching(self) -> None:
        if self._ours.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._ours)


class Template:
    def __init__(self, host: Host) -> None:
        self.loaded: Imports = {}
        self._host, self._channel, self._pid = host, _Channel(), 0

    @classmethod
    async def start(cls, host: Host, forced: Sequence[str]) -> "Template":
        """One that has imported nothing yet."""
        template, per_worker = cls(host), per_worker_names(host)
        environment = {name: value for name, value in host.environment.items() if name not in per_worker}
        cpus = min(host.cpu_sets, key=len)  # libraries size their thread pools as they load
        log = linux.memfd_create("template log")
        try:
            with open(os.devnull) as nothing:
                template._pid = await host.keeper.spawn(
                    [*host.program.interpreter, BOOTSTRAP, "--template"],
                    environment,
                    [nothing.fileno(), log, log, template._channel.theirs.fileno()],
                    cpus=cpus,
                    spared=True,
                )
            template._channel.send(
                {
                    "arguments": host.program.arguments_of(0),
                    "per_worker": list(per_worker),
                    "forced": list(forced),
                }
            )
            kind, detail = await within(template._channel.receive(), _START_TIMEOUT_S)
            if kind != "ready":
                raise TemplateError(detail)
        except BaseException as error:
            template.end()
            if isinstance(error, OSError | SpawnError):
                why = _last_line(log) or str(error) or "it hangs"
                raise TemplateError(f"the template cannot start ({why})") from None
            raise
        finally:
            os.close(log)
        return template

    async def successor(self, imports: Imports, cold: dict[str, str], in_a_hurry: bool) -> "Template | None":
        """A fork that also holds these modules. None if some proved unsafe, which are then added to `cold`."""
        successor, importing = Template(self._host), ""
        try:
            self._channel.send(
                ("grow", imports, list(cold), in_a_hurry), [successor._channel.theirs.fileno()]
            )
            while True:
                match await within(successor._channel.receive(), IMPORT_TIMEOUT_S):
                    case "forked", pid:
                        successor._pid = pid
                    case "importing", name:
                        importing = name
                    case "cold", name, reason:
                        cold[name] = reason
                    case "ready", loaded:
                        if not await self._host.keeper.claim(successor._pid, spared=True):
                            raise TemplateError("the template has died")
                        successor._forget_pid_at_exit()
                        successor.loaded = {n: self.loaded.get(n, imports.get(n, {})) for n in loaded}
                        return successor
                    case _:
                        break
        except OSError as error:
            hangs = isinstance(error, TimeoutError)
            if not importing or not await self._host.keeper.claim(self._pid):
                successor.end()
                raise TemplateError(f"the template {'hangs' if hangs else 'has died'}") from None
            cold[importing] = f"{'hangs' if hangs else 'ends'} the template at import"
        except BaseException:
            successor.end()
            raise
        successor.end()
        return None

    async def start_workers(self, context: ProcessContext) -> None:
        """No script runs before its worker is told to, so a fork that comes too late only exits."""
        for first in range(0, len(context.workers), wire.MAX_FDS):
            workers = context.workers[first : first + wire.MAX_FDS]
            try:
                with contextlib.ExitStack() as stack:
                    channels = [stack.enter_context(contextlib.closing(_Channel())) for _ in workers]
                    async with asyncio.timeout(FORK_TIMEOUT_S + _FORK_TIMEOUT_PER_WORKER_S * len(workers)):
                        pids = await self._fork(channels)
                    for worker, channel, pid in zip(workers, channels, pids, strict=True):
                        _assign(context, worker, channel, pid)
            except TimeoutError:
                raise TemplateError("the template hangs") from None
            except ConnectionError:
                raise TemplateError("the template has died") from None
            except OSError as error:
                raise TemplateError(f"the template cannot be used ({error})") from None

    def end(self) -> None:
        self._channel.close()
        if self._pid:
            self._host.keeper.signal([self._pid], signal.SIGKILL)
        self._pid = 0

    def _forget_pid_at_exit(self) -> None:
        """A template may lie dead for days, and by then its pid may be a worker's."""
        self._host.keeper.exit_of(self._pid).add_done_callback(lambda _: setattr(self, "_pid", 0))

    async def _fork(self, channels: list[_Channel]) -> list[int]:
        self._channel.send(("fork",), [channel.theirs.fileno() for channel in channels])
        kind, *problem = await self._channel.receive()
        if kind != "forked":
            raise TemplateError(f"the template is out of date: {problem[0]}")
        pids = [(await channel.receive())[1] for channel in channels]
        if not all(await asyncio.gather(*map(self._host.keeper.claim, pids))):
            raise TemplateError("the template's forks did not become the keeper's children")
        return pids


def _assign(context: ProcessContext, worker: WorkerProcess, channel: _Channel, pid: int) -> None:
    assignment = {
        "command": context.program.command(worker.local_rank),
        "arguments": context.program.arguments_of(worker.local_rank),
        "variables": worker.variables,
        "folder": worker.folder,
        "cpus": list(worker.cpus),
    }
    with contextlib.ExitStack() as stack:
        fds = context.open_streams(worker, stack)
        with contextlib.suppress(ConnectionError):  # it was killed just now, which its exit will show
            channel.send(assignment, fds)
    worker.warm = True
    context.adopt(worker, pid)


def _last_line(fd: int) -> str:
    tail = os.pread(fd, _LOG_TAIL_BYTES, max(0, os.fstat(fd).st_size - _LOG_TAIL_BYTES))
    return tail.decode(errors="replace").strip().rpartition("\n")[2][:200]
