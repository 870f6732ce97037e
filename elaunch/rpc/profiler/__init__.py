"""`profile` records the calls that a thread makes, and `server_profile` those that a worker runs."""

import json
import os
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from elaunch.locks import Lock
from elaunch.rpc.runtime.methods import call_method

__all__ = ["Average", "Event", "profile", "record_function", "server_profile"]

MAX_EVENTS = 1_000_000

_Totals = dict[str, tuple[int, float, float]]  # each name's count, total and maximum

recording: "list[_Profile]" = []  # every profile that is on, so that the fast paths have one thing to test
_dropping = Lock()
_profiles: "ContextVar[tuple[_Profile, ...]]" = ContextVar("profiles", default=())
_scopes: ContextVar[tuple[str, ...]] = ContextVar("scopes", default=())


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    scopes: tuple[str, ...]  # the names around it, outermost first
    start_us: float  # since the epoch, so that the traces of several workers line up
    duration_us: float
    process: int
    thread: int
    overlaps: bool  # it may end after the thread has moved on


@dataclass(frozen=True)
class Average:
    key: str
    count: int
    total_us: float
    mean_us: float
    max_us: float


class _Profile:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self.dropped = 0  # events past MAX_EVENTS
        self._dropped_by_name: _Totals = {}

    def start(self) -> None:
        if self in recording:
            raise RuntimeError("This profiler is already running.")
        recording.append(self)

    def stop(self) -> None:
        if self not in recording:
            raise RuntimeError("This profiler is not running.")
        recording.remove(self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def events(self) -> list[Event]:
        """Returns the events that began while the profiler was on and have ended, in order of start."""
        if self.dropped:
            warnings.warn(
                f"the profile lacks its last {self.dropped} events; profile a shorter stretch", stacklevel=2
            )
        return sorted(self._events, key=lambda event: event.start_us)

    def key_averages(self) -> list[Average]:
        """Returns one average for each name, the largest total first."""
        totals = dict(self._dropped_by_name)
        for event in list(self._events):
            _add_to(totals, event)
        averages = [Average(name, n, total, total / n, most) for name, (n, total, most) in totals.items()]
        return sorted(averages, key=lambda average: -average.total_us)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        trace: list[dict[str, Any]] = []
        for number, event in enumerate(self.events()):
            common = {"name": event.name, "cat": "rpc", "pid": event.process, "tid": event.thread}
            begin = common | {"ts": event.start_us, "args": {"scopes": event.scopes}}
            if event.overlaps:  # viewers drop a thread's complete events unless they nest
                end = common | {"ts": event.start_us + event.duration_us}
                trace += [begin | {"ph": "b", "id": number}, end | {"ph": "e", "id": number}]
            else:
                trace.append(begin | {"ph": "X", "dur": event.duration_us})
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": trace}, file)


class profile(_Profile):
    """Records the calls and scopes of this thread or asyncio task. A call lasts until its reply arrives."""

    def start(self) -> None:
        super().start()
        _profiles.set((*_profiles.get(), self))

    def stop(self) -> None:
        super().stop()
        _profiles.set(tuple(other for other in _profiles.get() if other is not self))


class server_profile(_Profile):
    """Records each function that this worker runs for any caller, with the scopes and calls inside it."""


class Span:
    def __init__(self, name: str, profiles: Sequence[_Profile], overlaps: bool) -> None:
        self._name, self._profiles, self._overlaps = name, profiles, overlaps
        self._scopes = _scopes.get()
        self._thread = threading.get_native_id()
        self._start_us, self._started = time.time_ns() / 1000, time.perf_counter()

    def end(self) -> None:
        duration_us = (time.perf_counter() - self._started) * 1e6
        event = Event(
            self._name, self._scopes, self._start_us, duration_us, os.getpid(), self._thread, self._overlaps
        )
        for target in self._profiles:
            if len(target._events) < MAX_EVENTS:
                target._events.append(event)
            else:
                with _dropping:
                    target.dropped += 1
                    _add_to(target._dropped_by_name, event)


def _add_to(totals: _Totals, event: Event) -> None:
    count, total_us, max_us = totals.get(event.name, (0, 0.0, 0.0))
    totals[event.name] = count + 1, total_us + event.duration_us, max(max_us, event.duration_us)


def _listening() -> list[_Profile]:
    return [target for target in _profiles.get() if target in recording]


@contextmanager
def record_function(name: str) -> Iterator[None]:
    """Records a named scope. Use it as a `with` block or a decorator."""
    span = Span(name, _listening(), overlaps=False)
    token = _scopes.set((*_scopes.get(), name))
    try:
        yield
    finally:
        _scopes.reset(token)
        span.end()


def name_of(func: Any, args: Sequence[Any] | None = None) -> str:
    if func is call_method:
        return f"RRef.{args[1]}" if args else "a method of an RRef"
    name = getattr(func, "qualified_name", None) or getattr(func, "__qualname__", None)  # TorchScript's first
    return name if isinstance(name, str) else type(func).__qualname__


def begin_call(mode: str, func: Any, args: Sequence[Any] | None, source: str, target: str) -> Span | None:
    if profiles := _listening():
        return Span(f"rpc_{mode}#{name_of(func, args)}({source} -> {target})", profiles, mode != "sync")
    return None


@contextmanager
def serving(func: Any, args: Sequence[Any] | None, source: str, target: str) -> Iterator[None]:
    token = _profiles.set(tuple(other for other in tuple(recording) if isinstance(other, server_profile)))
    try:
        with record_function(f"rpc_serve#{name_of(func, args)}({source} -> {target})"):
            yield
    finally:
        _profiles.reset(token)
