"""The agent's end of a process that forks workers: a template, or a restart point."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.processes.keeper import Keeper
from elaunch.worker.template.forks import wire

FORK_TIMEOUT_S = 3.0

_FORK_TIMEOUT_PER_WORKER_S = 0.1


class TemplateError(Exception):
    """Says why workers cannot be forked."""


class ForkChannel:
    """The agent's end of a channel. Without a `connection`, it makes a pair, and `theirs` is to be handed over."""

    def __init__(self, connection: socket.socket | None = None) -> None:
        self._theirs: socket.socket | None = None
        if connection is None:
            connection, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ours = connection
        self._ours.setblocking(False)
        self._readable = asyncio.Event()

    @property
    def theirs(self) -> int:
        assert self._theirs
        return self._theirs.fileno()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        wire.send(self._ours, message, fds)

    async def receive(self) -> Any:
        """Returns the next message. Raises `OSError` once either end is closed."""
        self._close_theirs()  # by now it has been handed over
        while True:
            # A reset says that the other end has left a request unread. Its last message still follows.
            with contextlib.suppress(BlockingIOError, ConnectionResetError):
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
        self._close_theirs()

    def _close_theirs(self) -> None:
        if self._theirs:
            self._theirs.close()

    def _stop_watching(self) -> None:
        if self._ours.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._ours)


class Parent:
    """A process from which workers are forked. `title` is how a message names it."""

    leads_a_group = False

    def __init__(self, keeper: Keeper, title: str, channel: ForkChannel) -> None:
        self.channel, self.pid = channel, 0
        self._keeper, self._title, self._owed_answers = keeper, title, 0

    async def claim(self, pid: int) -> bool:
        """Has the keeper spare the process at the end of each round. Returns False if it has died."""
        if not await self._keeper.claim(pid, spared=True):
            return False
        self.pid = pid
        # It may lie dead for days, and by then its pid may be a worker's.
        self._keeper.exit_of(pid).add_done_callback(lambda _: setattr(self, "pid", 0))
        return True

    async def fork(self, context: ProcessContext, workers: list[WorkerProcess], request: object) -> None:
        """Forks and starts these workers. No script runs before it is told to, so a late fork only exits."""
        with self._naming_errors(), contextlib.ExitStack() as stack:
            channels = [stack.enter_context(contextlib.closing(ForkChannel())) for _ in workers]
            async with asyncio.timeout(fork_timeout_s(len(workers))):
                pids = await self._fork(channels, request)
            for worker, channel, pid in zip(workers, channels, pids, strict=True):
                assign(context, worker, channel, pid)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise TemplateError(f"{self._title} hangs") from None
        except ConnectionError:
            raise TemplateError(f"{self._title} has died") from None
        except OSError as error:
            raise TemplateError(f"{self._title} cannot be used ({error})") from None

    def end(self) -> None:
        self.channel.close()
        if self.pid:
            self._keeper.signal([self.pid], signal.SIGKILL, whole_group=self.leads_a_group)
        self.pid = 0

    async def _fork(self, channels: list[ForkChannel], request: object) -> list[int]:
        with contextlib.suppress(ConnectionError):  # It may have said why it ends.
            self.channel.send(request, [channel.theirs for channel in channels])
        self._owed_answers += 1
        while self._owed_answers:  # A round that ended as it began has left its answer unread.
            kind, *problem = await self.channel.receive()
            self._owed_answers -= 1
            if kind != "forked":
                raise TemplateError(problem[0])
        pids = [(await channel.receive())[1] for channel in channels]
        if not all(await asyncio.gather(*map(self._keeper.claim, pids))):
            raise TemplateError(f"the forks of {self._title} did not become the keeper's children")
        return pids


def fork_timeout_s(count: int) -> float:
    return FORK_TIMEOUT_S + _FORK_TIMEOUT_PER_WORKER_S * count


def assign(context: ProcessContext, worker: WorkerProcess, channel: ForkChannel, pid: int) -> None:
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
