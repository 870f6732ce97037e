"""A group's background thread, which serves peers while the program computes."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from elaunch import codec
from elaunch.collectives.records import Record
from elaunch.locks import Lock
from elaunch.transport import Mesh, MeshClosed, Message, PeerLost

COLLECTIVES_CHANNEL, SERVICE_CHANNEL = 0, 1
RETRY_S = 0.002  # nothing announces that a full link has room again
_FLUSH_S = 1.0


class RecordHandler(Protocol):
    def on_record(self, peer: int, record: Record, data: memoryview) -> None: ...

    def on_loss(self, loss: PeerLost) -> None: ...

    def work(self) -> float:
        """Does what is due, and returns the monotonic time at which more will be."""


class ServiceThread:
    """Sends and receives records. It never blocks on a peer, since two ranks that send must both go on reading."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._lock = Lock()
        # Records that met a full link. The limit on pending transfers bounds them.
        self._held: dict[int, deque[bytes]] = {}

    def start(self, handlers: Sequence[RecordHandler], on_crash: Callable[[BaseException], None]) -> None:
        threading.Thread(
            target=self._run, args=(handlers, on_crash), name="elaunch-group", daemon=True
        ).start()

    def post(self, peer: int, record: Record) -> None:
        """Sends to a pinned peer, now or later, in order. Any thread may call it."""
        header = codec.encode(record)
        with self._lock:
            if peer in self._held or not self._send(peer, header, b""):
                self._held.setdefault(peer, deque()).append(header)
                self.wake()

    def try_send(self, peer: int, record: Record, data: memoryview) -> bool:
        """Sends now, or returns False if the link is full."""
        with self._lock:
            return peer not in self._held and self._send(peer, codec.encode(record), data)

    def wake(self) -> None:
        self._mesh.wake(SERVICE_CHANNEL)

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_S
        while self._send_held() and time.monotonic() < deadline:
            time.sleep(RETRY_S)

    def _send(self, peer: int, header: bytes, data: bytes | memoryview) -> bool:
        try:
            self._mesh.send(peer, SERVICE_CHANNEL, header, data, 0)
        except TimeoutError:
            return False
        except (PeerLost, MeshClosed):
            pass  # the handlers are told of both separately
        return True

    def _send_held(self) -> bool:
        """Sends the records that met a full link, and returns whether some are left."""
        with self._lock:
            for peer, headers in list(self._held.items()):
                while headers and self._send(peer, headers[0], b""):
                    headers.popleft()
                if not headers:
                    del self._held[peer]
            return bool(self._held)

    def _run(self, handlers: Sequence[RecordHandler], on_crash: Callable[[BaseException], None]) -> None:
        try:
            with suppress(MeshClosed):
                while True:
                    self._step(handlers)
        except BaseException as error:
            on_crash(error)
            raise

    def _step(self, handlers: Sequence[RecordHandler]) -> None:
        wait_s = min(handler.work() for handler in handlers) - time.monotonic()
        if self._held and self._send_held():
            wait_s = min(wait_s, RETRY_S)
        item = self._mesh.receive(SERVICE_CHANNEL, None if wait_s == math.inf else max(wait_s, 0))
        if isinstance(item, Message):
            try:
                record = codec.decode(item.header, Record)
            except codec.Malformed:
                return
            for handler in handlers:
                handler.on_record(item.peer, record, item.data)
        elif item is not None:
            for handler in handlers:
                handler.on_loss(item)
