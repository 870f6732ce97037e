"""Serves /metrics and /healthz."""

import asyncio
import os
import threading
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from prometheus_client import generate_latest

from elaunch.agent.companion import Companion, LocalRound
from elaunch.agent.reporting import PORT_VARIABLE
from elaunch.agent.reporting.series import Series
from elaunch.agent.reporting.server import Reply, Server
from elaunch.endpoints import Endpoint as Address
from elaunch.errors import ConfigError
from elaunch.metrics import dispatch
from elaunch.rendezvous.driver import clock
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Report

if TYPE_CHECKING:
    from elaunch.agent.session import Session

STUCK_AFTER_S = 3.0
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_TURN_WAIT_S = 0.002


class Endpoint(Companion):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._loop = asyncio.get_running_loop()
        self._series = Series(session)
        self._unsubscribe = dispatch.subscribe(self._series)
        self._server: Server | None = None
        self._probe: tuple[float, Future[None]] | None = None
        self._probing = threading.Lock()

    async def open(self) -> None:
        spec = self.session.spec
        host = spec.metrics_addr.strip().strip("[]")
        source, port = "--metrics-port", spec.metrics_port
        if port is None:
            source, port = PORT_VARIABLE, _port_of(os.environ[PORT_VARIABLE].strip())
        try:
            self._server = Server(host, port, {"/metrics": self._metrics, "/healthz": self._health})
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise ConfigError(
                f"cannot serve metrics on {Address(host, port)} ({cause}). "
                f"Give {source} a free port, and --metrics-addr an address of this host."
            ) from None
        if port == 0:
            self.session.say(f"metrics are at http://{Address(host, self._server.port)}/metrics")

    def job_changed(self, job: Job) -> None:
        self._series.job_changed(job)

    def round_started(self, round: LocalRound) -> None:
        self._series.round_started(round)

    def round_over(self, round: LocalRound, report: Report) -> None:
        self._series.round_over(round)

    async def close(self, finished: Finished | None) -> None:
        self._unsubscribe()
        if self._server:
            self._server.close()
        if self._probe:
            self._probe[1].cancel()

    def _metrics(self) -> Reply:
        return Reply(200, generate_latest(self._series), _TEXT_FORMAT)

    def _health(self) -> Reply:
        """An idle agent takes no turns, so we ask for one. Requests share it, and none piles up in a stuck loop."""
        with self._probing:
            if self._probe is None or self._probe[1].done():
                self._probe = clock(), asyncio.run_coroutine_threadsafe(self._take_a_turn(), self._loop)
            asked_at, probe = self._probe
        if wait([probe], max(0, asked_at + STUCK_AFTER_S - clock())).done:
            return Reply(200, b"ok\n")
        return Reply(503, f"the agent's loop has not turned for {clock() - asked_at:.0f} s\n".encode())

    async def _take_a_turn(self) -> None:
        session, asked_at = self.session, clock()
        session.driver.wake()
        await asyncio.sleep(0)
        while session.driver.turned_at < asked_at and not (session.job and session.job.verdict):
            await asyncio.sleep(_TURN_WAIT_S)


def _port_of(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 5 and int(text) <= 65535):
        raise ConfigError(f"{PORT_VARIABLE} is {text!r}. Give a whole number from 0 to 65535.")
    return int(text)
