"""Waiting from asyncio: for blocking calls, and with a deadline."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, on a daemon thread: a call that hangs holds up neither other calls nor exit."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


async def within(work: Awaitable[T], timeout_s: float | None) -> T:
    """In place of `asyncio.wait_for`, which on Python 3.11 loses a cancellation that comes as the work ends."""
    async with asyncio.timeout(timeout_s):
        return await work
