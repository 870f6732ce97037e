"""A bounded queue and a thread for each handler, so that a slow one holds up neither the job nor another handler."""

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
BURST_WAIT_S = 1.0  # A handler that clears half of a full queue within this time is worth waiting for.
EXIT_TIMEOUT_S = 2.0  # At exit, a handler may take this long for one item.
EXIT_LIMIT_S = 30.0
_LINGER_S = 5.0
_THREAD_NAME = "elaunch metrics"
_SEND_BATCH = object()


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
        self._items: deque[object] = deque()
        self._running = self._holds_batch = self._is_slow = False
        self.outlasted_flush = False

    def put(self, item: object) -> None:
        with self._changed:
            if len(self._items) >= MAX_QUEUED and item is not _SEND_BATCH and not self._wait_for_room():
                self.warn("slow", "cannot keep up, so it misses some items")
                self._start_thread()
                return
            self._items.append(item)
            self._holds_batch = self._batches and item is not _SEND_BATCH
            self._changed.notify_all()
            self._start_thread()

    def _wait_for_room(self) -> bool:
        """Waits for the handler to catch up with a burst, and returns whether it has. If not, it never waits again."""
        if self._is_slow or not self._running or self is _warnings or _must_not_wait():
            return False
        self._is_slow = not self._changed.wait_for(lambda: len(self._items) <= MAX_QUEUED // 2, BURST_WAIT_S)
        return not self._is_slow

    def _start_thread(self) -> None:
        """Starts the thread. If the process may have no more, the next item or flush tries again."""
        if not self._running:
            self._running = True
            try:
                threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True).start()
            except (RuntimeError, MemoryError):
                self._running = False
            _flush_at_exit()

    def send_batch(self) -> None:
        if self._holds_batch:
            self.put(_SEND_BATCH)

    def flush(self, deadline: float) -> bool:
        with self._changed:
            if self._items:
                self._start_thread()
                if not self._running:
                    return False
            emptied = self._changed.wait_for(lambda: not self._items, deadline - time.monotonic())
            self.outlasted_flush = not emptied
            return emptied

    def finish(self, limit_at: float) -> None:
        """Waits at exit for as long as the handler takes items, and says how many it has missed."""
        left = len(self._items)
        while not self.flush(min(limit_at, time.monotonic() + EXIT_TIMEOUT_S)):
            left, before = len(self._items), left
            if left >= before or time.monotonic() >= limit_at:
                self.warn("unfinished", f"had not taken its last {left} items at exit")
                return

    def warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned and self is not _warnings:
            self._warned.add(kind)
            _warnings.put(f"elaunch: handler {type(self.handler).__qualname__} {problem}; the job goes on")

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._items, _LINGER_S):
                    self._running = False
                    return
                item = self._items[0]
            try:
                if item is _SEND_BATCH and isinstance(self.handler, BatchingMetricHandler):
                    self.handler.flush()
                else:
                    self.handler.emit(item)
            except BaseException as error:  # Even sys.exit() in a handler ends nothing.
                self.warn("raised", f"raised {error!r}, and its further errors are not shown")
            with self._changed:
                self._items.popleft()
                if not self._items:
                    self.outlasted_flush = self._is_slow = False
                if len(self._items) in (0, MAX_QUEUED // 2):
                    self._changed.notify_all()


def _must_not_wait() -> bool:
    """Returns whether this is a handler's own thread, or one that runs an event loop, as the agent's does."""
    asyncio = sys.modules.get("asyncio")
    return threading.current_thread().name == _THREAD_NAME or bool(asyncio and asyncio._get_running_loop())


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
    # A handler that has used up one flush's time does not get to delay the exit again.
    queues = [queue for queue in _all_queues() if not queue.outlasted_flush]
    limit_at = time.monotonic() + EXIT_LIMIT_S
    for queue in queues:
        queue.send_batch()
    for queue in queues:  # The warnings come last, and still get their time.
        queue.finish(max(limit_at, time.monotonic() + EXIT_TIMEOUT_S))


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
