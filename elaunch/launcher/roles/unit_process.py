"""The job's end of one seat's agent."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from elaunch import linux
from elaunch.agent.processes.keeper import Keeper, SpawnError
from elaunch.agent.types import describe_exit
from elaunch.launcher.roles import unit_messages as m
from elaunch.launcher.roles.rules.records import Exited

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from elaunch.__main__ import _run; "
    "_run('elaunch.launcher.roles.unit_main', postpones_openssl=True)"
)


class UnitProcess:
    def __init__(self, keeper: Keeper, order: m.UnitOrder) -> None:
        self.order, self.name = order, order.unit.name
        self.is_told_to_stop = False
        self.has_begun = False  # It has its signal handlers by then.
        self.saves = False
        self.awaits_go: int | None = None  # the round
        self.go_is_overdue = False
        self._keeper, self._pid = keeper, 0
        self._early_signal = 0
        self._writer: asyncio.StreamWriter | None = None
        self._scrapes: list[asyncio.Future[Sequence[Any]]] = []

    async def run(self, environment: Mapping[str, str], take: Callable[[Any], None]) -> Exited:
        """Starts the agent, gives `take` its messages, and returns how it ended."""
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        try:
            with theirs:
                await self._spawn(environment, theirs.fileno())
            exit = self._keeper.exit_of(self._pid)
            if self._early_signal:
                self.signal(self._early_signal)
            reported = await self._read(reader, take)
            exitcode = await exit
        except (SpawnError, OSError) as error:
            return Exited(self.order.seat, "broken", os.EX_TEMPFAIL, f"which could not be started ({error})")
        finally:
            self._pid = 0
            self._writer.close()
        if reported or self.is_told_to_stop:
            return reported or Exited(self.order.seat, "killed")
        return Exited(self.order.seat, "broken", exitcode or 1, f"which {describe_exit(exitcode)}")

    def stop(self, signum: int = signal.SIGTERM) -> None:
        self.is_told_to_stop = True
        self._early_signal = signum
        self.signal(signum)
        self.signal(signal.SIGCONT)

    def signal(self, signum: int) -> None:
        if self._pid:
            self._keeper.signal([self._pid], signum, whole_group=False)

    def send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(m.frame(message))

    def scrape(self) -> "asyncio.Future[Sequence[Any]]":
        """Returns the future of the unit's series. Requests share one, so that none piles up in a stuck agent."""
        if not self._scrapes:
            self._scrapes.append(asyncio.get_running_loop().create_future())
            self.send(m.Scrape())
        return self._scrapes[0]

    async def _spawn(self, environment: Mapping[str, str], channel_fd: int) -> None:
        command = [sys.executable, "-P", "-c", _START, self.name, *map(os.path.abspath, sys.path)]
        with open(linux.memfd_create("order"), "w+b") as order, open(os.devnull, "rb") as nothing:
            pickle.dump(self.order, order)
            order.seek(0)
            stdin = nothing.fileno() if self.order.config.stdin_rank is None else 0
            self._pid = await self._keeper.spawn(
                command, environment, [stdin, 1, 2, channel_fd, order.fileno()]
            )

    async def _read(self, reader: asyncio.StreamReader, take: Callable[[Any], None]) -> Exited | None:
        unread = bytearray()
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(2**20):
                unread += data
                for message in m.take_messages(unread):
                    if isinstance(message, Exited):
                        return message
                    if not isinstance(message, m.Scrape):
                        take(message)
                    elif self._scrapes:
                        self._scrapes.pop().set_result(message.families)
        return None
