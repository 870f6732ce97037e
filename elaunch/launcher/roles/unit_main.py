"""The agent of one seat. It runs an ordinary job, and tells the job's agent how that goes."""

import asyncio
import contextlib
import math
import os
import pickle
import signal
import socket
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from elaunch.agent import amendments
from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.events import Event, JobEnded, RoundEnded
from elaunch.agent.features import FEATURES
from elaunch.agent.host import EVERY_ROLE_RESTARTS, Host
from elaunch.agent.local import FLUSH_TIMEOUT_S, LocalElasticAgent
from elaunch.agent.output import Console
from elaunch.agent.output.writer import Writer
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode, Service
from elaunch.agent.types import SignalException
from elaunch.errors import ConfigError, NodeError, NotStoredError
from elaunch.launcher import openssl
from elaunch.launcher.config import build_agent
from elaunch.launcher.roles import unit_messages as m
from elaunch.launcher.roles.folders import check_not_elsewhere
from elaunch.launcher.roles.rules.records import Amended, Began, Decided, Exited, RoundOver, Saved
from elaunch.metrics import MetricHandler, dispatch
from elaunch.metrics.events import EventHandler
from elaunch.metrics.handler_queue import queue_for
from elaunch.parsing import collecting_warnings
from elaunch.rendezvous import RendezvousError
from elaunch.rendezvous.builtin import BuiltinRendezvous
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job
from elaunch.threads import FileCalls, in_thread

if TYPE_CHECKING:
    from elaunch.agent.reporting.series import Series


class _Parent(MetricHandler, EventHandler):
    def __init__(self) -> None:
        with open(m.ORDER_FD, "rb") as file:
            self.order: m.UnitOrder = pickle.load(file)
        self.socket = socket.socket(fileno=m.CHANNEL_FD)
        self.socket.set_inheritable(False)
        self.unread = bytearray()
        self.writer = Writer("elaunch unit", 0)

    def send(self, message: object) -> None:
        """Queues a message from any thread, without blocking."""
        self.writer.submit(partial(self._write, m.frame(message)))

    def emit(self, item: Any) -> None:
        self.send(m.Item(item))
        self.writer.drain(math.inf)  # so that a flood of values slows their workers

    def _write(self, data: bytes) -> None:
        try:
            self.socket.sendall(data)
        except OSError:
            # The job's agent has died, or would read the rest as part of a torn message. It replaces a killed agent.
            os.kill(os.getpid(), signal.SIGKILL)


class _Reports(Service):
    title = "reporting to the job's agent"
    start_timeout_s = 86_400.0  # The job's agent stops this one if it cannot answer.
    parent: _Parent
    _series: "Series | None" = None
    _has_saved = False
    _words: amendments.Words | None = None

    async def open(self) -> None:
        self._go, self._went = m.Go(-1, {}), asyncio.Event()
        if self.parent.order.serves_metrics:
            from elaunch.agent.reporting.series import Series

            self._series = Series(self.node)
            self._unsubscribe = dispatch.subscribe(self._series)
        asyncio.get_running_loop().add_reader(self.parent.socket, self._receive)

    def read(self, event: Event) -> None:
        seat = self.parent.order.seat
        if self._series:
            self._series.read(event)
        if not self._has_saved and self.node.round and self.node.round.saved_checkpoint:
            self._has_saved = True
            self.parent.send(Saved(seat))
        match event:
            case RoundEnded(job, end, is_news=True) if not job.verdict:
                self.parent.send(RoundOver(seat, end.round, end.failure if end.charged else None))
            case JobEnded(job, verdict):
                cause = job.last_end.failure if job.last_end and verdict.outcome == "failed" else None
                is_fatal = cause is None or cause.fatal or cause.status in job.budget.fatal_exit_codes
                self.parent.send(Decided(seat, job.round, verdict, cause, is_fatal))

    def job_changed(self, job: Job) -> None:
        if (words := amendments.words_of(job, self.node.secret)) and words != self._words:
            self._words = words
            self.parent.send(Amended(self.parent.order.seat, words))

    async def start_workers(self, round: LocalRound) -> None:
        self.parent.send(Began(self.parent.order.seat, round.number))
        while self._go.round != round.number:
            self._went.clear()
            await self._went.wait()
        for worker in round.context.workers:
            worker.variables |= self._go.variables

    async def close(self, finished: Finished | None) -> None:
        asyncio.get_running_loop().remove_reader(self.parent.socket)
        if self._series:
            self._unsubscribe()

    def _receive(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionResetError):
            data = self.parent.socket.recv(2**16)
        if not data:  # The job's agent has died, and its keeper is about to kill this one.
            asyncio.get_running_loop().remove_reader(self.parent.socket)
        self.parent.unread += data
        for message in m.take_messages(self.parent.unread):
            if isinstance(message, m.Go):
                self._go = message
                self._went.set()
            elif isinstance(message, m.EndRound):
                if self.node.record.round == message.round:
                    self.node.end_round("restart", EVERY_ROLE_RESTARTS)
            elif series := self._series:
                self.scope.start(self._scrape(series))

    async def _scrape(self, series: "Series") -> None:
        self.parent.send(m.Scrape(await in_thread(lambda: list(series.collect()))))


def _parts(node: LocalNode) -> Parts:
    yield _Reports


class _UnitAgent(LocalElasticAgent):
    _owns_process = True
    _features = (Feature(_parts), *FEATURES)

    async def _set_up(self, console: Console, stack: contextlib.AsyncExitStack) -> Host:
        order, host = _Reports.parent.order, await super()._set_up(console, stack)
        if order.folders.others:
            with contextlib.suppress(TimeoutError):  # Storage that hangs is reported once it is needed.
                await FileCalls().run(partial(check_not_elsewhere, order.folders))
        return replace(host, program=amendments.with_words(host.program, order.changed_args))

    def _make_console(self) -> Console:
        agent = self

        class RelayedConsole(Console):
            def say(self, text: str) -> None:
                if text != agent._last_words:  # The job has last words of its own.
                    _Reports.parent.send(m.Message(text))

        return RelayedConsole()

    def _load_value(self, data: bytes) -> bytes:
        return data  # The caller of elastic_launch() unpickles it.

    def _end_by_signal(self, signum: int) -> None:
        """Ignores SIGTERM once it is ending. A scheduler may signal it as well as the job's agent does."""
        job = self._session.state.job if self._session else None
        if signum != signal.SIGTERM or not (self._exit_signal or (job and job.verdict)):
            super()._end_by_signal(signum)


def _run(parent: _Parent) -> None:
    order, config = parent.order, parent.order.config
    if config.max_nodes > 1 or (config.metrics_handler, config.event_log_handler) != ("null", "null"):
        openssl.load()
    os.environ.update(order.variables)
    if order.relays_metrics:
        dispatch.subscribe(parent)
    with collecting_warnings():  # The job's agent has printed the same.
        agent = build_agent(_UnitAgent, config, order.entrypoint, order.args)
    agent._unit, handler = order.unit, agent.get_worker_group().spec.rdzv_handler
    assert isinstance(handler, BuiltinRendezvous)
    handler.adjust(first_round=order.first_round, restarts_spent=order.restarts_spent)
    for rank, value in agent.run().return_values.items():
        parent.send(m.Returned(rank, value))


def main() -> None:
    parent = _Reports.parent = _Parent()
    seat = parent.order.seat
    exited = Exited(seat)
    with parent.writer.thread_held():
        try:
            _run(parent)
        except (SignalException, KeyboardInterrupt):
            pass
        except (NodeError, RendezvousError) as error:
            exited = Exited(seat, "broken", os.EX_TEMPFAIL, f"which said: {error}")
        except ConfigError as error:
            exited = Exited(seat, "misconfigured", why=str(error))
        except NotStoredError as error:
            exited = Exited(seat, "unstored", why=str(error))
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, signal.SIG_IGN)
        if parent.order.relays_metrics:
            queue_for(parent).flush(FLUSH_TIMEOUT_S)
        parent.send(exited)
        parent.writer.drain(math.inf)
