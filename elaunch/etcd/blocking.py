"""The gateway client for code that blocks, from any thread."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from elaunch.endpoints import Endpoint
from elaunch.etcd.gateway import Credentials, Gateway, Json

T = TypeVar("T")


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Returns this process's loop. A forked child has lost its parent's thread, and gets one of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="elaunch-etcd", daemon=True).start()
    return loop


class BlockingGateway:
    def __init__(self, endpoints: Sequence[Endpoint], credentials: Credentials) -> None:
        self._gateway, self._loop = Gateway(endpoints, credentials), _loop_of(os.getpid())

    def post(self, path: str, body: Json, timeout_s: float) -> Json:
        return self._wait(self._gateway.post(path, body, timeout_s))

    def watch(self, create_request: Json, silence_s: float) -> Iterator[list[Json]]:
        stream = self._gateway.watch(create_request, silence_s)

        async def next_events() -> list[Json]:
            return await anext(stream, [])

        while events := self._wait(next_events()):  # the loop closes a stream that is dropped
            yield events

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._gateway.close)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C
