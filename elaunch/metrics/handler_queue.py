"""Gives each handler its items one at a time, and in order. No item is dropped.

A publisher calls the handler itself, as under torch, so a fatal signal finds nothing queued, and the handler may
use the publisher's reentrant locks. An event loop must not wait, and leaves its items to the handler's thread.
"""

import atexit
import os
import sys
import threading
import time
from collections import deque
from typing import Any, Protocol
from weakref import WeakValueDictionary

from elaunch.metrics.handlers import BatchingMetricHandler, print_line

MAX_QUEUED = 10_000
MAX_LAG_S = 1.0
STUCK_S = 15.0  # A handler that has had one item for this long counts as stuck.
_LINGER_S = 5.0
_SEND_BATCH = object()
_this_thread = threading.local()


class Handler(Protocol):
    def emit(self, item: Any, /) -> object: ...


class HandlerQueue:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self._batches = isinstance(handler, BatchingMetricHandler)
        self._warned: set[str] = set()
        self.reset()

    def reset(self) -> None:
        # The lock is reentrant, so a signal handler may publish too.
        self._changed = threading.Condition()
        self._items: deque[tuple[object, float]] = deque()  # each with the time at which it was published
        self._running = self._holds_batch = False
        self._emitter: int | None = None  # the thread that is calling the handler
        self._taken = 0  # This counts the items that the handler has finished.
        self._taken_at = 0.0  # This is when the handler was given the item that it has now.

    def is_behind(self) -> bool:
        with self._changed:
            lag_s = time.monotonic() - self._items[0][1] if self._items else 0
            return self._running and (len(self._items) >= MAX_QUEUED or lag_s > MAX_LAG_S)

    def put(self, item: object, may_wait: bool = True) -> None:
        with self._changed:
            if not self._items:
                self._taken_at = time.monotonic()
            self._items.append((item, time.monotonic()))
            self._holds_batch = self._batches and item is not _SEND_BATCH
            due = self._taken + len(self._items)
        _flush_at_exit()
        try:
            if may_wait and not _must_not_wait():
                self._emit_until(due)
        finally:
            with self._changed:
                if self._taken < due:
                    self._changed.notify_all()
                    self._start_thread()

    def _emit_until(self, due: int) -> None:
        """Returns once the handler has taken that many items, or is stuck on another thread."""
        while self._taken < due:
            if self._emit_next(Exception):  # Ctrl-C, and an exit by a signal handler, must reach the caller.
                continue
            with self._changed:
                # That thread may need a lock that this one holds, and it stands still in Python's teardown.
                is_stuck = time.monotonic() > self._taken_at + STUCK_S
                if sys.is_finalizing() or (is_stuck and len(self._items) < MAX_QUEUED):
                    return
                self._changed.wait_for(lambda: self._taken >= due or not self._emitter, MAX_LAG_S)

    def _emit_next(self, survives: type[BaseException]) -> bool:
        """Gives the handler the oldest item, unless there is none or another thread is at it."""
        me = threading.get_ident()
        try:
            with self._changed:
                if self._emitter or not self._items:
                    return False
                _this_thread.is_emitting = True
                self._emitter, item = me, self._items[0][0]
            if item is _SEND_BATCH and isinstance(self.handler, BatchingMetricHandler):
                self.handler.flush()
            else:
                self.handler.emit(item)
        except survives as error:
            self.warn("raised", f"raised {error!r}, and its further errors are not shown")
        finally:
            with self._changed:
                if self._emitter == me:
                    self._items.popleft()
                    self._emitter, self._taken, self._taken_at = None, self._taken + 1, time.monotonic()
                    self._changed.notify_all()
                _this_thread.is_emitting = False
        return True

    def _start_thread(self) -> None:
        """Starts the thread. If the process may have no more, the next item or flush tries again."""
        if not self._running:
            self._running = True
            try:
                threading.Thread(target=self._run, name="elaunch metrics", daemon=True).start()
            except (RuntimeError, MemoryError):
                self._running = False

    def send_batch(self) -> None:
        if self._holds_batch:
            self.put(_SEND_BATCH, may_wait=False)

    def flush(self, deadline: float) -> bool:
        with self._changed:
            if self._items:
                self._start_thread()
                if not self._running:
                    return False
            timeout_s = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
            return self._changed.wait_for(lambda: not self._items, timeout_s)

    def finish(self) -> None:
        """Waits at exit for as long as the handler takes items, and says how many a stuck one has missed."""
        taken_at = None
        while taken_at != self._taken_at:
            taken_at = self._taken_at
            if self.flush(taken_at + STUCK_S):
                return
            if not self._running:  # Python 3.12 starts no thread at exit.
                self._emit_next(BaseException)
        self.warn("unfinished", f"had not taken its last {len(self._items)} items at exit")

    def warn(self, kind: str, problem: str, ending: str = "; the job goes on") -> None:
        if kind not in self._warned and self is not _warnings:
            self._warned.add(kind)
            _warnings.put(
                f"elaunch: handler {type(self.handler).__qualname__} {problem}{ending}", may_wait=False
            )

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._items and not self._emitter, _LINGER_S)
                if not self._items:
                    self._running = False
                    return
            self._emit_next(BaseException)


def _must_not_wait() -> bool:
    """Returns whether this thread is inside a handler, or runs an event loop, as the agent's does."""
    asyncio = sys.modules.get("asyncio")
    return getattr(_this_thread, "is_emitting", False) or bool(asyncio and asyncio._get_running_loop())


class _WarningPrinter:
    def emit(self, text: str) -> None:
        print_line(text, sys.stderr)


# Warnings have a thread too, since stderr may be what is stuck.
_warnings = HandlerQueue(_WarningPrinter())
_queues: WeakValueDictionary[int, HandlerQueue] = WeakValueDictionary()
_exit_hook_pid = 0


def queue_for(handler: Handler) -> HandlerQueue:
    """Returns the handler's one queue, however often it is configured, so that `emit` never runs twice at once."""
    if isinstance(handler, type) or not callable(getattr(handler, "emit", None)):
        raise TypeError(f"{handler!r} is not a handler: pass an instance of a class with an emit() method")
    return _queues.setdefault(id(handler), HandlerQueue(handler))


def flush(timeout_s: float) -> bool:
    """Waits until every handler has taken what is queued, for `timeout_s` at most. Returns whether all have."""
    queues, deadline = _all_queues(), time.monotonic() + timeout_s
    for queue in queues:
        queue.send_batch()
    emptied = [queue.flush(deadline) for queue in queues]
    return all(emptied)


def _all_queues() -> list[HandlerQueue]:
    alive = [queue for reference in _queues.valuerefs() if (queue := reference())]
    return [*alive, _warnings]


def _last_flush() -> None:
    queues = _all_queues()
    for queue in queues:
        queue.send_batch()
    for queue in queues:  # The warnings come last.
        queue.finish()


def _flush_at_exit() -> None:
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        atexit.register(_last_flush)
        # The children that multiprocessing forks skip atexit, and run its finalizers instead.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, _last_flush, exitpriority=0)


def _after_fork() -> None:
    # The threads are gone, a lock may be held, and the parent delivers what was queued.
    for queue in _all_queues():
        queue.reset()


os.register_at_fork(after_in_child=_after_fork)
