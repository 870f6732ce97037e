"""The loop of the mesh's one thread, which admits links, passes on acknowledgements and notices losses."""

import contextlib
import heapq
import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import zmq

from elaunch.locks import Lock
from elaunch.transport.security import Socket

log = logging.getLogger("elaunch.transport")


class EventLoop:
    """Runs callbacks on its own thread. Any thread may use `call`; the other methods are for callbacks."""

    def __init__(self) -> None:
        self._poller = zmq.Poller()
        self._readers: dict[Socket | int, Callable[[], None]] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._calls: deque[Callable[[], None]] = deque()
        self._lock = Lock()
        self._stopped = False
        self._wake_read_fd, self._wake_write_fd = os.pipe()
        os.set_blocking(self._wake_write_fd, False)
        self.add_reader(self._wake_read_fd, self._run_calls)
        self._thread = threading.Thread(target=self._run, name="elaunch-links", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, callback: Callable[[], None]) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if not self._stopped:
                self._calls.append(callback)
                os.write(self._wake_write_fd, b"\0")

    def stop(self) -> None:
        """Ends the thread. Afterwards the caller may use the sockets that it read."""
        self.call(partial(setattr, self, "_stopped", True))
        if self._thread.is_alive():
            self._thread.join()
        with self._lock:
            self._stopped = True
            os.close(self._wake_read_fd)
            os.close(self._wake_write_fd)

    def add_reader(self, source: Socket | int, callback: Callable[[], None]) -> None:
        self._readers[source] = callback
        self._poller.register(source, zmq.POLLIN)

    def remove_reader(self, source: Socket | int) -> None:
        if self._readers.pop(source, None) is not None:
            self._poller.unregister(source)

    def after(self, delay_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._order), callback))

    def _run_calls(self) -> None:
        os.read(self._wake_read_fd, 4096)
        while self._calls:
            _run_safely(self._calls.popleft())

    def _run(self) -> None:
        while not self._stopped:
            wait_ms = (
                max(0, int((self._timers[0][0] - time.monotonic()) * 1000) + 1) if self._timers else None
            )
            for source, _ in self._poller.poll(wait_ms):
                if callback := self._readers.get(source):
                    _run_safely(callback)
            while self._timers and self._timers[0][0] <= time.monotonic():
                _run_safely(heapq.heappop(self._timers)[2])


def _run_safely(callback: Callable[[], None]) -> None:
    try:
        callback()
    except Exception:  # such as running out of descriptors: the other peers must still be watched
        log.exception("looking after a link failed")
