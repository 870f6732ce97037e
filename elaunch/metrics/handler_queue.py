"""A queue and a thread for each handler, so that an event loop need not wait for it.

No item is dropped. Any other publisher waits for the handler, as under torch, so a fatal signal finds nothing queued.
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
MAX_LAG_S = (
    1.0  # A publisher waits this long for its own item, since the handler may need a lock that it holds.
)
EXIT_TIMEOUT_S = 15.0  # At exit, a handler that takes no item for this long counts as stuck.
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
        self._items: deque[tuple[object, float]] = deque()  # each with the time at which it was published
        self._running = self._holds_batch = False
        self._taken = 0  # This counts the items that the handler has finished.
        self._taken_at = 0.0  # This is when the handler was given the item that it has now.

    def is_behind(self) -> bool:
        with self._changed:
            lag_s = time.monotonic() - self._items[0][1] if self._items else 0
            return self._running and (len(self._items) >= MAX_QUEUED or lag_s > MAX_LAG_S)

    def put(self, item: object, may_wait: bool = True) -> None:
        with self._changed:
            may_wait = may_wait and not _must_not_wait()
            if may_wait and self.is_behind():
                self.warn("slow", "cannot keep up, so publishing waits for it", ending="")
                while self.is_behind():
                    self._changed.wait()
            if not self._items:
                self._taken_at = time.monotonic()
            self._items.append((item, time.monotonic()))
            self._holds_batch = self._batches and item is not _SEND_BATCH
            self._changed.notify_all()
            self._start_thread()
            if may_wait and self._running:
                due = self._taken + len(self._items)
                self._changed.wait_for(lambda: self._taken >= due, MAX_LAG_S)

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
            if self.flush(taken_at + EXIT_TIMEOUT_S):
                return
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
                if not self._changed.wait_for(lambda: self._items, _LINGER_S):
                    self._running = False
                    return
                item = self._items[0][0]
            try:
                if item is _SEND_BATCH and isinstance(self.handler, BatchingMetricHandler):
                    self.handler.flush()
                else:
                    self.handler.emit(item)
            except BaseException as error:  # Even sys.exit() in a handler ends nothing.
                self.warn("raised", f"raised {error!r}, and its further errors are not shown")
            with self._changed:
                self._items.popleft()
                self._taken += 1
                self._taken_at = time.monotonic()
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
