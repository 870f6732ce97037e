"""Serves /metrics and /healthz."""

import asyncio
import os
import threading
from concurrent.futures import Future, wait

from prometheus_client import generate_latest

from elaunch.agent.events import Event
from elaunch.agent.observer import Observer, ReadOnlyNode
from elaunch.agent.reporting import ReportingOptions
from elaunch.agent.reporting.series import Series
from elaunch.agent.reporting.server import HttpReply, HttpServer
from elaunch.agent.scope import Scope
from elaunch.agent.types import HEALTH_PORT_VARIABLE
from elaunch.endpoints import Endpoint
from elaunch.errors import ConfigError
from elaunch.metrics import dispatch
from elaunch.parsing import parse_whole
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.timing import boot_time

STUCK_AFTER_S = 3.0


class MetricsEndpoint(Observer):
    title = "the metrics endpoint"
    text_format = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, node: ReadOnlyNode, scope: Scope) -> None:
        super().__init__(node, scope)
        self._loop = asyncio.get_running_loop()
        self._series = Series(node)
        self._unsubscribe = dispatch.subscribe(self._series)
        self._server: HttpServer | None = None
        self._probe: tuple[float, Future[str]] | None = None
        self._probing = threading.Lock()

    async def open(self) -> None:
        given = self.node.options(ReportingOptions)
        host = given.metrics_addr.strip().strip("[]")
        source, port = "--metrics-port", given.metrics_port
        if port is None:
            source = HEALTH_PORT_VARIABLE
            port = parse_whole(os.environ[source].strip(), source, 0, 65535)
        try:
            self._server = HttpServer(host, port, {"/metrics": self._metrics, "/healthz": self._health})
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise ConfigError(
                f"cannot serve metrics on {Endpoint(host, port)} ({cause}). "
                f"Give {source} a free port, and --metrics-addr an address of this host."
            ) from None
        if port == 0:
            self.node.say(f"metrics are at http://{Endpoint(host, self._server.port)}/metrics")

    def read(self, event: Event) -> None:
        self._series.read(event)

    async def close(self, finished: Finished | None) -> None:
        self._unsubscribe()
        if self._server:
            self._server.close()
        if self._probe:
            self._probe[1].cancel()

    def _metrics(self) -> HttpReply:
        return HttpReply(200, generate_latest(self._series), self.text_format)

    def _health(self) -> HttpReply:
        """Answers /healthz. Requests share one probe, so that none piles up in a stuck loop."""
        with self._probing:
            if self._probe is None or self._probe[1].done():
                self._probe = (
                    boot_time(),
                    asyncio.run_coroutine_threadsafe(self.node.health_problem(), self._loop),
                )
            asked_at, probe = self._probe
        if wait([probe], max(0, asked_at + STUCK_AFTER_S - boot_time())).done:
            problem = "the agent is ending" if probe.cancelled() else probe.result()
            return HttpReply(503, f"{problem}\n".encode()) if problem else HttpReply(200, b"ok\n")
        return HttpReply(
            503, f"the agent's loop has not turned for {boot_time() - asked_at:.0f} s\n".encode()
        )
