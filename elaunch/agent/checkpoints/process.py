"""Starts and watches one holder process, and passes messages to and from it."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import sys
from collections.abc import Callable

from elaunch.agent.checkpoints import link
from elaunch.agent.host import Host
from elaunch.agent.processes.keeper import SpawnError
from elaunch.net.channel import Channel
from elaunch.timing import AwakeClock

TICK_S = 1.0
SILENCE_BEFORE_SIGCONT_S = 3.0
SILENCE_BEFORE_SIGKILL_S = 20.0

DIED = "the checkpoint holder has died"

_START_TIMEOUT_S = 120.0


class HolderProcess:
    def __init__(self, host: Host, setup: link.Setup, on_notice: Callable[[link.FromHolder], None]) -> None:
        self.pid = 0
        self._host, self._setup, self._on_notice = host, setup, on_notice
        self._channel: Channel | None = None
        self._unsent: list[tuple[int, link.ToHolder]] = []
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[str]] = {}
        self._silence = AwakeClock(TICK_S)
        self._ended = False

    def send(self, order: link.ToHolder) -> "asyncio.Future[str]":
        """Return a future of the holder's error, which is empty when all went well."""
        reply: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        if self._ended:
            reply.set_result(DIED)
            return reply
        self._replies[number := next(self._numbers)] = reply
        if self._channel:
            self._channel.send((number, order))
        else:
            self._unsent.append((number, order))
        return reply

    async def run(self, listeners: list[socket.socket], journal_fd: int) -> str:
        """Start the process, and return what became of it once it has ended."""
        ours, theirs = socket.socketpair()
        channel = Channel(*await asyncio.open_connection(sock=ours))
        watching = None
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                await self._spawn(theirs, [*(sock.fileno() for sock in listeners), journal_fd])
                await channel.shake_hands(link.SERVICE, None, dialled=True)
            channel.send(self._setup)
            self._channel, watching = channel, asyncio.create_task(self._watch())
            while self._unsent:
                channel.send(self._unsent.pop(0))
            while True:
                self._take(await channel.receive(link.FromHolder))
        except (SpawnError, TimeoutError) as error:
            return f"could not be started ({str(error) or 'it took too long'})"
        except OSError:
            was_silent = self._silence.elapsed_s > SILENCE_BEFORE_SIGKILL_S
            return "did not answer, and was killed" if was_silent else "died"
        finally:
            self._ended = True
            channel.close()
            self._signal(signal.SIGKILL)
            if watching:
                watching.cancel()
            while self._replies:
                self._resolve(next(iter(self._replies)), DIED)

    async def _spawn(self, theirs: socket.socket, more_fds: list[int]) -> None:
        # Our own path, since elaunch may have been found in a way that a fresh interpreter does not know.
        start = "import sys; sys.path[:] = sys.argv[1:]; from elaunch.agent.checkpoints import holder; holder.main()"
        command = [sys.executable, "-c", start, *filter(None, sys.path)]
        with theirs, open(os.devnull, "r+b") as nothing:
            fds = [nothing.fileno(), nothing.fileno(), 2, theirs.fileno(), *more_fds]
            self.pid = await self._host.keeper.spawn(command, self._host.environment, fds, spared=True)

    def _take(self, notice: link.FromHolder) -> None:
        self._silence.reset()
        if isinstance(notice, link.Done):
            self._resolve(notice.number, notice.error)
        else:
            self._on_notice(notice)

    def _resolve(self, number: int, error: str) -> None:
        with contextlib.suppress(KeyError, asyncio.InvalidStateError):
            self._replies.pop(number).set_result(error)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            if (silent_s := self._silence.tick()) == TICK_S:
                self.send(link.Ping())
            elif silent_s > SILENCE_BEFORE_SIGCONT_S:
                self._signal(signal.SIGKILL if silent_s > SILENCE_BEFORE_SIGKILL_S else signal.SIGCONT)

    def _signal(self, signum: int) -> None:
        if self.pid:
            self._host.keeper.signal([self.pid], signum, whole_group=False)
