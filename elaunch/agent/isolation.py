"""Calls the observers and services, so that one that raises or never returns cannot harm the job."""

import asyncio
import contextlib
import os
import traceback
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from elaunch.agent.declaration import Feature
from elaunch.agent.events import Event, RoundStarted, WorkersStopped
from elaunch.agent.observer import Observer
from elaunch.agent.rounds import LocalRound
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode, Service
from elaunch.agent.snapshots import RoundSnapshot
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.messages import Finished, RunCheck
from elaunch.rendezvous.protocol.records import Job, Report
from elaunch.text import printable

Part = TypeVar("Part", bound=Observer)
T = TypeVar("T")

MAX_SERVICE_RESTARTS = 3
RESTART_PAUSE_S = 1.0

_OPEN_TIMEOUT_S = 60.0
_CANCEL_TIMEOUT_S = 1.0


class _Slot(Generic[Part]):
    """Holds one observer or service, and is empty after it has failed."""

    def __init__(
        self, kind: type[Part], on_failure: Callable[["_Slot[Part]", Part, BaseException], None]
    ) -> None:
        self.kind, self._on_failure = kind, on_failure
        self.part: Part | None = None
        self.failures = 0

    def fill(self, node: LocalNode) -> Part:
        part: Part = self.kind(node, Scope(lambda error: self._fail(part, error)))
        self.part = part
        return part

    def call(self, hook: Callable[[Part], object]) -> None:
        if part := self.part:
            try:
                hook(part)
            except Exception as error:
                self._fail(part, error)

    async def wait(
        self, hook: Callable[[Part], Awaitable[T]], timeout_s: float, *, late_is_failure: bool = True
    ) -> T | None:
        if not (part := self.part):
            return None
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                return await hook(part)
        except Exception as error:
            if not timeout.expired():
                self._fail(part, error)
            elif late_is_failure:
                self._fail(part, TimeoutError(f"no result in {timeout_s:g} s"))
            return None

    def _fail(self, part: Part, error: BaseException) -> None:
        if part is self.part:
            self.part, part.scope.failed = None, True
            self.failures += 1
            self._on_failure(self, part, error)


class Extensions:
    """The observers and services of one session."""

    def __init__(self, features: Sequence[Feature], node: LocalNode) -> None:
        self._features, self._node = features, node
        self._observers: list[_Slot[Observer]] = []
        self._services: list[_Slot[Service]] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._restarts = Scope(lambda error: node.say(_describe("restarting a service", error)))

    async def open(self) -> None:
        """Opens every feature's parts. Raises the `ConfigError` of one that refuses the job's settings."""
        for feature in self._features:
            try:
                for kind in feature.parts(self._node):
                    await self._open(kind)
            except ConfigError:
                raise
            except Exception as error:
                self._node.say(f"{_describe(feature.parts.__module__, error)}. The job goes on without it.")

    def publish(self, event: Event) -> None:
        slots: list[_Slot[Any]] = [*self._observers, *self._services]
        for slot in slots:
            slot.call(lambda part: part.read(event))

    def job_changed(self, job: Job) -> None:
        for service in self._services:
            service.call(lambda part: part.job_changed(job))

    async def check_node(self, thorough: bool) -> str:
        """Returns the first problem that a service finds."""
        for slot in self._services:
            if slot.part and (
                problem := await slot.wait(lambda s: s.check_node(thorough), slot.part.check_timeout_s)
            ):
                return problem
        return ""

    def run_check(self, order: RunCheck) -> None:
        for service in self._services:
            service.call(lambda part: part.run_check(order))

    async def start_workers(self, round: LocalRound) -> None:
        for slot in self._services:
            if slot.part:
                await slot.wait(lambda part: part.start_workers(round), slot.part.start_timeout_s)

    def round_started(self, round: LocalRound) -> None:
        self.publish(RoundStarted(RoundSnapshot.of(round, self._node.host.group)))
        for service in self._services:
            service.call(lambda part: part.round_started(round))

    async def before_stop(self, round: LocalRound) -> None:
        await self._tell_services(lambda part: part.before_stop(round), lambda kind: kind.stop_timeout_s)

    async def before_planned_stop(self, round: LocalRound) -> None:
        await self._tell_services(
            lambda part: part.before_planned_stop(round), lambda _: self._node.planned_stop_s
        )

    async def round_over(self, round: LocalRound, report: Report) -> None:
        self.publish(WorkersStopped(RoundSnapshot.of(round, self._node.host.group), report))
        await self._tell_services(
            lambda part: part.round_over(round, report), lambda kind: kind.round_over_timeout_s
        )

    async def close(self, finished: Finished | None) -> None:
        """Closes the services and then the observers, so that the event log holds all that the services publish."""
        await self._restarts.close(_CANCEL_TIMEOUT_S)
        slots: list[_Slot[Any]] = [*self._services, *self._observers]
        for slot in slots:
            part, slot.part = slot.part, None
            if part and (error := await _close(part, finished)):
                self._node.say(_describe(part.title, error))
        if self._closing:
            await asyncio.wait(self._closing)

    async def _open(self, kind: type[Observer]) -> None:
        if issubclass(kind, Service):
            self._services.append(_Slot(kind, self._service_failed))
            part: Observer = self._services[-1].fill(self._node)
        else:
            self._observers.append(_Slot(kind, self._observer_failed))
            part = self._observers[-1].fill(self._node)
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT_S):
                await part.open()
        except ConfigError:
            raise
        except Exception as error:
            part.scope.fail(error)

    async def _tell_services(
        self, hook: Callable[[Service], Awaitable[None]], timeout_s: Callable[[type[Service]], float]
    ) -> None:
        waits = (slot.wait(hook, timeout_s(slot.kind), late_is_failure=False) for slot in self._services)
        await asyncio.gather(*waits)

    def _observer_failed(self, slot: _Slot[Observer], part: Observer, error: BaseException) -> None:
        self._node.say(f"{_describe(part.title, error)}. It is switched off, and the job goes on.")
        self._close_failed(part)

    def _service_failed(self, slot: _Slot[Service], part: Service, error: BaseException) -> None:
        closing = self._close_failed(part)
        if slot.failures > MAX_SERVICE_RESTARTS:
            self._node.say(f"{part.title} keeps failing, and is switched off. The job goes on.")
            return
        if slot.failures == 1:
            self._node.say(f"{_describe(part.title, error)}. It is started again, and the job goes on.")
        self._restarts.start(self._restart(slot, closing))

    def _close_failed(self, part: Observer) -> "asyncio.Task[None]":
        async def close() -> None:
            await _close(part, None)  # it has been named already

        self._closing.add(task := asyncio.create_task(close()))
        task.add_done_callback(self._closing.discard)
        return task

    async def _restart(self, slot: _Slot[Service], closing: "asyncio.Task[None]") -> None:
        await asyncio.wait([closing])
        await asyncio.sleep(RESTART_PAUSE_S)
        node = self._node
        slot.fill(node)
        await slot.wait(lambda part: part.open(), _OPEN_TIMEOUT_S)
        if job := node.job:
            slot.call(lambda part: part.job_changed(job))
        if (round := node.round) and round.started_at and not round.swept_at:
            slot.call(lambda part: part.round_started(round))


async def _close(part: Observer, finished: Finished | None) -> Exception | None:
    await part.scope.close(_CANCEL_TIMEOUT_S)
    try:
        async with asyncio.timeout(part.close_timeout_s):
            await part.close(finished)
    except Exception as error:
        return error
    return None


def _describe(title: str, error: BaseException) -> str:
    """Describes a part's error in one line. It quotes no source, which would have to be read from a file."""
    text = f"{title} failed with {repr(error)[:300]}"
    with contextlib.suppress(ValueError):
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        text += f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
    return printable(text)
