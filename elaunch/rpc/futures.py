"""Futures, with the methods of `torch.futures`."""

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable, Generator, Iterable
from types import TracebackType
from typing import Any, Generic, NoReturn, TypeVar

from elaunch.locks import Lock
from elaunch.rpc.errors import timed_out
from elaunch.rpc.gradients import contexts
from elaunch.rpc.options import to_limit
from elaunch.rpc.runtime.pool import blocking

__all__ = ["Future", "collect_all", "wait_all"]

log = logging.getLogger("elaunch.rpc")

T = TypeVar("T")
S = TypeVar("S")
Callback = tuple[Callable[[Any], Any], "Future[Any] | None"]  # and the future that takes its result


class Future(Generic[T]):
    """A value or an error that is yet to come. Callbacks run on the thread that completes the future."""

    __slots__ = ("__weakref__", "_callbacks", "_done", "_error", "_lock", "_sleepers", "_traceback", "_value")

    def __init__(self) -> None:
        self._lock = Lock()
        self._done = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._traceback: TracebackType | None = None
        self._callbacks: tuple[Callback, ...] | list[Callback] = ()
        self._sleepers: tuple[threading.Lock | _Watcher, ...] = ()

    def done(self) -> bool:
        return self._done

    def wait(self, timeout: float = 0) -> T:
        """Returns the value, or raises the error. A `timeout` in seconds ends this wait only, not the future."""
        limit_s = to_limit(timeout) if timeout else 0
        if not self._done and not self._wait(limit_s):
            raise timed_out("waiting for a future", limit_s)
        return self.value()

    def value(self) -> T:
        """Returns the value, or raises the error, of a future that is done."""
        if not self._done:
            raise not_done()
        if self._error is not None:
            raise self._error.with_traceback(self._traceback)
        value: T = self._value
        return value

    def set_result(self, result: T) -> None:
        self._complete(result, None)

    def set_exception(self, result: BaseException) -> None:
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception, not {type(result).__name__}")
        self._complete(None, result)

    def then(self, callback: "Callable[[Future[T]], S]") -> "Future[S]":
        """Returns a future for `callback(self)`, which runs once this one is done."""
        child: Future[S] = Future()
        self._add_callback(callback, child)
        return child

    def add_done_callback(self, callback: "Callable[[Future[T]], object]") -> None:
        """Calls `callback(self)` once this future is done. Its result is dropped, and an exception is logged."""
        self._add_callback(callback, None)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        if not self._done:
            loop, done = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(done.set)

            self.add_done_callback(wake)
            yield from done.wait().__await__()
        return self.value()

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "Can not pickle a Future. Send its value, or return it from a function that is marked with "
            "@rpc.functions.async_execution."
        )

    def _pybind11_conduit_v1_(self, *_: object) -> NoReturn:
        """Refuses torch's functions. pybind11 calls this when one is given this future in place of torch's own."""
        raise TypeError(
            "torch's functions take only torch's futures, and this one is from elaunch.rpc. "
            "Use rpc.wait_all and rpc.collect_all in place of those in torch.futures."
        )

    def _has_failed(self) -> bool:
        return self._error is not None

    def _wait(self, limit_s: float) -> bool:
        with blocking():
            return self._sleep(limit_s)

    def _wait_for_dependent(self, dependent: "Future[Any]") -> None:
        """Waits for a future that this one, or others like it, will complete."""
        dependent._wait(0)

    def _watch(self, notice: "Callable[[Future[T]], object]") -> None:
        """Has whichever thread completes this future call `notice` at once. It must not block or raise."""
        with self._lock:
            if not self._done:
                self._sleepers += (_Watcher(notice, self),)
                return
        notice(self)

    def _sleep(self, limit_s: float) -> bool:
        wakeup = threading.Lock()
        wakeup.acquire()
        with self._lock:
            if self._done:
                return True
            self._sleepers += (wakeup,)
        if not wakeup.acquire(timeout=limit_s or -1):
            with self._lock:
                self._sleepers = tuple(other for other in self._sleepers if other is not wakeup)
        return self._done

    def _add_callback(self, callback: Callable[[Any], Any], child: "Future[Any] | None") -> None:
        if not callable(callback):
            raise TypeError(f"a callback must be callable, and {callback!r} is not")
        if (context := contexts.active.get()) is not None:
            callback = contexts.bound_to(context, callback)
        with self._lock:
            if not self._done:
                if isinstance(self._callbacks, tuple):
                    self._callbacks = []
                self._callbacks.append((callback, child))
                return
        run_callbacks(self, [(callback, child)])

    def _settle(self, value: Any, error: BaseException | None) -> Iterable[Callback] | None:
        """Marks it done, and returns the callbacks to run, or None if it was done already."""
        with self._lock:
            if self._done:
                return None
            self._value = value
            if error is not None:
                self._error, self._traceback = error, error.__traceback__
            self._done = True
            callbacks, self._callbacks = self._callbacks, ()
            sleepers, self._sleepers = self._sleepers, ()
        for wakeup in sleepers:
            wakeup.release()
        return callbacks

    def _complete(self, value: Any, error: BaseException | None) -> None:
        callbacks = self._settle(value, error)
        if callbacks is None:
            raise RuntimeError("Future can only be marked completed once.")
        if callbacks:
            run_callbacks(self, callbacks)


class _Watcher:
    """Stands among a future's sleepers and calls `notice` when woken, so that other futures pay nothing for it."""

    __slots__ = ("_future", "_notice")

    def __init__(self, notice: Callable[[Any], object], future: Future[Any]) -> None:
        self._notice, self._future = notice, future

    def release(self) -> None:
        self._notice(self._future)


def not_done() -> RuntimeError:
    return RuntimeError("The future is not done yet. Call wait(), or use value() in a callback.")


def run_callbacks(future: Future[Any], callbacks: Iterable[Callback]) -> None:
    # A stack of our own, since a chain of `then` can be longer than Python's recursion limit.
    stack = [(future, iter(callbacks))]
    while stack:
        parent, remaining = stack[-1]
        if (entry := next(remaining, None)) is None:
            stack.pop()
            continue
        callback, child = entry
        value, failure = None, None
        try:
            value = callback(parent)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            if child is None:
                log.exception("a future's callback failed")
            failure = _callback_failure(error)
        if child is not None and (more := child._settle(value, failure)):
            stack.append((child, iter(more)))


class _CallbackError(RuntimeError):
    pass


def _callback_failure(error: BaseException) -> RuntimeError:
    if isinstance(error, _CallbackError):  # passed down a chain: the text must not grow with each link
        failure = _CallbackError(*error.args)
        failure.__cause__ = error.__cause__
        return failure
    failure = _CallbackError(f"A callback raised {''.join(traceback.format_exception_only(error)).strip()}")
    failure.__cause__ = error
    return failure


def collect_all(futures: Iterable[Future[Any]]) -> Future[list[Future[Any]]]:
    """Returns a future for the list of `futures`, done when all are. The first to fail gives it its error at once."""
    members = _members(futures)
    collected: Future[list[Future[Any]]] = Future()
    countdown = iter(range(len(members), -1, -1))

    def count(member: Future[Any] | None) -> None:
        try:
            if member is not None:
                member.wait()
        except Exception as error:
            run_callbacks(collected, collected._settle(None, error) or ())
        else:
            if next(countdown) == 0:
                collected.set_result(members)

    for member in members:
        member.add_done_callback(count)
    count(None)
    return collected


def wait_all(futures: Iterable[Future[T]]) -> list[T]:
    """Returns the values in order, or raises the error of the first to fail without waiting for the others."""
    members = _members(futures)
    if len(members) > 1:
        outcome: Future[Future[T] | None] = Future()  # the one that failed
        countdown = iter(range(len(members) - 1, -1, -1))

        def count(member: Future[T]) -> None:
            if member._has_failed() if isinstance(member, Future) else _raises(member):
                outcome._settle(member, None)
            elif next(countdown) == 0:
                outcome._settle(None, None)

        for member in members:
            if isinstance(member, Future):
                member._watch(count)
            else:
                member.add_done_callback(count)
        if not outcome._done:
            ours = (member for member in reversed(members) if isinstance(member, Future))
            next(ours, outcome)._wait_for_dependent(outcome)
        if (failed := outcome.value()) is not None:
            failed.wait()
    elif members and not isinstance(members[0], Future):
        with blocking():
            return [members[0].wait()]
    return [member.wait() for member in members]


def _raises(torch_future: Any) -> bool:
    try:
        torch_future.wait()
    except Exception:
        return True
    return False


def _members(futures: Iterable[Future[T]]) -> list[Future[T]]:
    members = list(futures)
    for member in members:
        if not hasattr(member, "add_done_callback"):
            raise RuntimeError(f"Expected a future, and got {member!r}.")
    return members
