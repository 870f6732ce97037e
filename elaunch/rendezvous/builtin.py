"""The handler of the built-in back ends.

The agent takes only its plan, and runs the protocol itself. The blocking methods run the same protocol on a
thread, for programs that supervise their own workers.
"""

import asyncio
import random
import threading
from collections.abc import Callable
from typing import Any

from elaunch.errors import ConfigError, NodeError
from elaunch.net.calls import Peers
from elaunch.rendezvous.config import Plan, make_plan
from elaunch.rendezvous.driver import Driver
from elaunch.rendezvous.handler import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStateError,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)
from elaunch.rendezvous.protocol.messages import Finished, Message, Prepare, StartRound, StopRound
from elaunch.rendezvous.protocol.participant import Participant
from elaunch.rendezvous.protocol.records import Reason, Report
from elaunch.rendezvous.round_ports import NodeEndpoints

_PROBLEMS: dict[str | None, type[Exception]] = {
    "config": ConfigError,
    "node": NodeError,
    "timeout": RendezvousTimeoutError,
    "unreachable": RendezvousConnectionError,
    "expired": RendezvousStateError,
}


def error_of(finished: Finished) -> Exception:
    return _PROBLEMS.get(finished.problem, RendezvousClosedError)(finished.why or "the job has ended")


class BuiltinRendezvous(RendezvousHandler):
    def __init__(self, params: RendezvousParameters) -> None:
        self.plan = make_plan(params)
        self._backend = params.backend
        self._member: _Member | None = None
        self._closed = False

    def adjust(self, **settings: Any) -> None:
        """Changes settings that no flag stands for. Call it before the agent runs."""
        self.plan = self.plan.with_settings(**settings)

    def get_backend(self) -> str:
        return self._backend

    def get_run_id(self) -> str:
        return self.plan.settings.job_id

    def next_rendezvous(self) -> RendezvousInfo:
        from elaunch.store import TCPStore

        if self._closed:
            raise error_of(Finished())
        self._member = self._member or _Member(self.plan)
        start, endpoints = self._member.next_round()
        job = start.job
        address = endpoints.for_workers(job.first_member.address)
        store = TCPStore(address, job.store_port, key=endpoints.round_key(job))
        return RendezvousInfo(
            store, start.group_rank, job.node_count, RendezvousStoreInfo(address, job.master_port)
        )

    def num_nodes_waiting(self) -> int:
        return int(self._member is not None and self._member.should_regroup)

    def is_closed(self) -> bool:
        return self._closed or (self._member is not None and self._member.is_closed())

    def set_closed(self) -> None:
        self._closed = True
        if self._member:
            self._member.end_round("stop", "closed the rendezvous")

    def shutdown(self) -> bool:
        self._closed = True
        if self._member:
            self._member.leave()
        return True


class _Member:
    """A participant whose "workers" are the time between two calls of `next_round`."""

    def __init__(self, plan: Plan) -> None:
        self.should_regroup = False
        self._plan = plan
        self._participant = Participant(plan.settings, random.Random())
        self._news = threading.Condition()
        self._start: StartRound | None = None
        self._error: BaseException | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._main, name="elaunch-rendezvous", daemon=True)
        self._running = threading.Event()
        self._thread.start()
        self._running.wait()

    def next_round(self) -> tuple[StartRound, NodeEndpoints]:
        with self._news:
            self._start, self.should_regroup = None, False
            self.end_round("restart", "asked for a new round")
            self._news.wait_for(lambda: self._start or self._error)
            if self._error:
                raise self._error
            assert self._start
            return self._start, self._endpoints

    def is_closed(self) -> bool:
        job = self._participant.run.job
        return self._error is not None or bool(job and job.ending and job.ending.reason == "stop")

    def end_round(self, reason: Reason, what: str) -> None:
        def end() -> None:
            if self._participant.has_workers:
                self._participant.raise_alarm(reason, f"node {self._plan.settings.name} {what}")
                self._participant.report(Report("stopped"))

        self._in_loop(end)

    def leave(self) -> None:
        self._in_loop(self._participant.leave)
        self.end_round("leave", "left")
        self._thread.join()

    def _in_loop(self, action: Callable[[], None]) -> None:
        with self._news:
            if self._error is None:
                self._loop.call_soon_threadsafe(action)
                self._loop.call_soon_threadsafe(self._driver.wake)

    def _main(self) -> None:
        try:
            error: BaseException = error_of(self._loop.run_until_complete(self._run()))
        except BaseException as crash:
            error = crash
        with self._news:
            self._error = error
            self._news.notify_all()
        self._running.set()
        self._loop.close()

    async def _run(self) -> Finished:
        coordinator = self._plan.open_coordinator(lambda _: None)
        peers = Peers(self._plan.secret, lambda _: None)
        self._endpoints = NodeEndpoints(self._plan, coordinator, peers)
        self._driver = Driver(self._participant, coordinator, peers, self._perform)
        self._running.set()
        try:
            return await self._driver.run()
        finally:
            self._endpoints.close()

    def _perform(self, command: Message) -> None:
        if isinstance(command, Prepare):
            self._driver.start(self._prepare())
        elif isinstance(command, StopRound):
            self.should_regroup = True
        elif isinstance(command, StartRound):
            self._endpoints.enter_round(command.job, command.group_rank)
            with self._news:
                self._start = command
                self._news.notify_all()

    async def _prepare(self) -> None:
        self._driver.post(await self._endpoints.prepare())
