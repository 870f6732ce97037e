"""Waiting from asyncio: for calls that may block, and with a deadline."""

import asyncio
import contextlib
import importlib
import os
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from elaunch.timing import AwakeClock

__all__: list[str] = []

T = TypeVar("T")

FILE_TIMEOUT_S = 1.0

_RESERVED_THREADS = 2
_RETRY_START_S = 0.1
_WAIT_STEPS = 4
_NO_ANSWER = "the file system does not answer"


class _Pool:
    """Runs calls on as many daemon threads as it takes, so that one that hangs holds up neither others nor the exit."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls: deque[Callable[[], None]] = deque()
        self._idle = self._reserved = 0

    def submit(self, call: Callable[[], None]) -> None:
        with self._changed:
            self._calls.append(call)
            self._changed.notify()
        self._serve_queue()

    def reserve(self, change: int) -> bool:
        """Raises or lowers the number of idle threads that stay. Returns False if one could not be started."""
        with self._changed:
            self._reserved += change
            self._changed.notify_all()
        return all(self._start_thread() for _ in range(change))

    def _serve_queue(self) -> None:
        with self._changed:
            needs_thread = len(self._calls) > self._idle
        if needs_thread and not self._start_thread():
            asyncio.get_running_loop().call_later(_RETRY_START_S, self._serve_queue)

    def _start_thread(self) -> bool:
        try:
            threading.Thread(target=self._run, name="elaunch calls", daemon=True).start()
        except RuntimeError:  # the workers have used up `ulimit -u`
            return False
        return True

    def _run(self) -> None:
        while True:
            with self._changed:
                while not self._calls:
                    if self._idle >= self._reserved:
                        return
                    self._idle += 1
                    self._changed.wait()
                    self._idle -= 1
                call = self._calls.popleft()
            call()
            del call  # an idle thread must not keep a large result alive


_pool = _Pool()
os.register_at_fork(after_in_child=partial(_Pool.__init__, _pool))


def _submit(call: Callable[[], T]) -> "Future[T]":
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    _pool.submit(run)
    return future


class _Executor(ThreadPoolExecutor):
    """Lends the pool to asyncio, which looks up host names in it and accepts no other kind of executor."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        return _submit(partial(fn, *args, **kwargs))


@contextlib.contextmanager
def reserved_threads() -> Iterator[None]:
    """Keeps threads ready for the running loop, since the workers may leave no room to start one later."""
    asyncio.get_running_loop().set_default_executor(_Executor())
    try:
        if not _pool.reserve(_RESERVED_THREADS):
            raise RuntimeError("can't start new thread")
        yield
    finally:
        _pool.reserve(-_RESERVED_THREADS)


def in_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Runs the call on a thread, as `asyncio.to_thread` does. While none can be started, the call waits for one."""
    return asyncio.wrap_future(_submit(call))


def on_this_loop(callback: Callable[[], object]) -> Callable[[], None]:
    """Returns a function with which any thread has the running loop call `callback`, unless that loop has closed."""
    loop = asyncio.get_running_loop()

    def call() -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)

    return call


async def within(work: Awaitable[T], timeout_s: float | None) -> T:
    """Awaits the work with a time-out. On Python 3.11, `asyncio.wait_for` can lose a cancellation."""
    async with asyncio.timeout(timeout_s):
        return await work


async def preload(module: str) -> None:
    """Imports the module on a thread, since its file system may hang. Await it before a late `import` on the loop."""
    loaded = sys.modules.get(module)
    if loaded is None or getattr(loaded.__spec__, "_initializing", False):
        await in_thread(partial(importlib.import_module, module))


class FileCalls:
    """Makes calls to one file system that may hang. While one is overdue, the others fail at once."""

    def __init__(self) -> None:
        self._overdue: set[asyncio.Future[Any]] = set()

    async def run(self, call: Callable[[], T], timeout_s: float = FILE_TIMEOUT_S) -> T:
        """Runs the call on a thread, or raises `TimeoutError`, an `OSError`. The call may then still take effect."""
        if self._overdue:
            raise TimeoutError(_NO_ANSWER)
        future, clock = in_thread(call), AwakeClock(timeout_s / _WAIT_STEPS)
        future.add_done_callback(self._forget)
        while True:
            await asyncio.wait([future], timeout=clock.step_s)
            if future.done():
                return future.result()
            if clock.tick() >= timeout_s:
                self._overdue.add(future)
                raise TimeoutError(_NO_ANSWER)

    def _forget(self, future: "asyncio.Future[Any]") -> None:
        self._overdue.discard(future)
        if not future.cancelled():
            future.exception()  # nobody may be waiting any more, and asyncio would log it
