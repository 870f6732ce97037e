"""Adds the callee's operators to a profile of `torch.autograd.profiler_legacy`, as torch's own RPC does.

Python has no way to hand that profiler an event. So a call leaves a numbered marker in it, and a wrapper around
its parser turns each marker into the call and what the callee ran. The wrapper is put in place by the first call
that is made under this profiler.
"""

import itertools
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import profiler_legacy
from torch.autograd.profiler_util import FunctionEvent

_REMOTE_OP = "#remote_op: "
_marker_numbers = itertools.count()
_parse = profiler_legacy._parse_legacy_records

Fields = dict[str, Any]  # the arguments of a FunctionEvent


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.calls: list[CallRecord] = []


_this_thread = _ThisThread()


class CallRecord:
    def __init__(self, name: str, worker_id: int) -> None:
        self.name, self.worker_id = name, worker_id
        self.marker = f"{name} {next(_marker_numbers)}"
        self.duration_us = 0.0
        self.remote_events: list[Fields] = []
        self._started = math.inf
        profiler_legacy._parse_legacy_records = _parse_with_calls
        _this_thread.calls.append(self)

    def begin(self) -> None:
        """Starts the clock for a call that outlasts its marker. Call it inside the marker."""
        self._started = time.perf_counter()

    def end(self) -> None:
        self.duration_us = max(time.perf_counter() - self._started, 0) * 1e6


class Recording:
    """Records what the callee runs for one call."""

    def __init__(self, worker_id: int) -> None:
        self._worker_id = worker_id
        self._records: Any = None
        self._calls: list[CallRecord] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        config = profiler_legacy.profile(record_shapes=True, profile_memory=True).config()
        torch.autograd._enable_profiler_legacy(config)
        try:
            yield
        finally:
            self._records = torch.autograd._disable_profiler_legacy()
            self._calls, _this_thread.calls = _this_thread.calls, []

    def events(self) -> list[Fields]:
        """Returns what has run. Ask just before the reply: with `async_execution`, calls end after the function."""
        events = _merge(_parse(self._records), self._calls, True, True) if self._records else []
        return [
            {
                "name": event.name,
                "node_id": event.node_id if event.is_remote else self._worker_id,
                "thread": event.thread,
                "start_us": event.time_range.start,
                "end_us": event.time_range.end,
                "input_shapes": event.input_shapes,
                "cpu_memory_usage": event.cpu_memory_usage,
                "is_async": event.is_async,
            }
            for event in events
            if event.trace_name is not None
        ]


def _parse_with_calls(records: Any) -> list[Any]:
    profile = sys._getframe(1).f_locals.get("self")
    calls, _this_thread.calls = _this_thread.calls, []
    with_shapes, with_memory = (getattr(profile, name, False) for name in ("record_shapes", "profile_memory"))
    return _merge(_parse(records), calls, with_shapes, with_memory)


def _merge(events: list[Any], calls: list[CallRecord], with_shapes: bool, with_memory: bool) -> list[Any]:
    by_marker = {call.marker: call for call in calls}
    for event in list(events) if calls else ():
        event.node_id = calls[0].worker_id
        if (call := by_marker.get(event.name)) is None:
            continue
        start_us = event.time_range.start
        event.name = event.trace_name = call.name
        if (end_us := start_us + call.duration_us) > event.time_range.end:
            event.time_range.end, event.is_async = end_us, True
        for fields in call.remote_events:
            name = call.name + _REMOTE_OP + fields["name"]
            here = {
                "name": name,
                "trace_name": name,
                "start_us": start_us + fields["start_us"],
                "end_us": start_us + fields["end_us"],
                "input_shapes": fields["input_shapes"] if with_shapes else [],
                "cpu_memory_usage": fields["cpu_memory_usage"] if with_memory else 0,
            }
            events.append(
                FunctionEvent(id=event.id, stack=[], is_remote=True, is_legacy=True, **fields | here)
            )
    return sorted(events, key=lambda event: (event.time_range.start, -event.time_range.end))
