"""The receiving end of one channel, for all peers."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import zmq

from elaunch.errors import ConfigError
from elaunch.transport import security, wire
from elaunch.transport.cards import tcp_endpoint, unix_endpoint
from elaunch.transport.errors import MeshClosed, PeerLost
from elaunch.transport.security import Socket
from elaunch.transport.wire import ACK_BYTES, PREFIX, WINDOW_BYTES

_BODY = PREFIX.size
_RCVTIMEO = int(zmq.RCVTIMEO)
_MAX_WAIT_MS = 2**31 - 1
_MAX_DRAIN_S = 0.25


class Message(NamedTuple):
    peer: int
    header: bytes
    data: memoryview  # read-only, and valid only until the channel's next `receive`


@dataclass(slots=True)
class _Source:
    rank: int
    ring: memoryview | None
    acknowledged: int = 0


def listen(
    context: zmq.Context[Socket],
    key: bytes,
    incarnation: int,
    channel: int,
    address: str,
    *,
    encrypted: bool,
    unix: bool,
) -> tuple[Socket, int]:
    """A socket that only holders of the key can reach, and its TCP port."""
    socket = context.socket(zmq.PULL)
    socket.rcvhwm = 0  # the senders' windows bound the queue
    socket.maxmsgsize = wire.CHUNK_BYTES + wire.MAX_HEADER_BYTES  # also binds strangers, during the handshake
    socket.backlog = 4096
    socket.handshake_ivl = 600_000  # the gate needs the GIL, which the program may hold for long
    socket.ipv6 = ":" in address
    if unix:
        security.demand(socket, key, incarnation, encrypted=False)
        socket.bind(unix_endpoint(incarnation, channel))
    security.demand(socket, key, incarnation, encrypted)
    try:
        socket.bind(tcp_endpoint(address, "*"))
    except zmq.ZMQError as error:
        raise ConfigError(
            f"cannot listen on {address}: {error}. Set ELAUNCH_LOCAL_ADDR to an address of this host."
        ) from None
    return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


class Inbox:
    def __init__(
        self,
        socket: Socket,
        greet: Callable[[bytes], int | None],
        take_ring: Callable[[int], memoryview | None],
        acknowledge: Callable[[int, int], None],
    ) -> None:
        self._socket = socket
        self._greet = greet
        self._take_ring = take_ring
        self._acknowledge = acknowledge
        self._lock = threading.Lock()
        self._wait_ms = -1
        self._sources: dict[int, _Source] = {}
        self._reported: set[int] = set()
        self._losses: deque[PeerLost] = deque()
        self._backlog: deque[tuple[bytes, memoryview | None] | PeerLost] = deque()
        self._due: tuple[int, int] | None = None  # to acknowledge once the caller is done with the data
        self._closed = False

        endpoint = f"inproc://inbox-{id(self)}"
        socket.bind(endpoint)
        self._bell_lock = threading.Lock()
        self._bell = socket.context.socket(zmq.PUSH)
        self._bell.connect(endpoint)
        self._rung = False

    def wake(self) -> None:
        with self._bell_lock:
            if not self._rung and not self._bell.closed:
                self._rung = True
                self._bell.send(PREFIX.pack(0, 0, 0, wire.WAKE))

    def report(self, loss: PeerLost) -> None:
        self._losses.append(loss)
        self.wake()

    def receive(self, timeout_s: float | None) -> Message | PeerLost | None:
        wait_ms = -1 if timeout_s is None else min(max(int(timeout_s * 1000 + 0.999), 0), _MAX_WAIT_MS)
        with self._lock:
            if self._closed:
                raise MeshClosed("the links are closed")
            if self._due is not None:
                self._acknowledge(*self._due)
                self._due = None
            while (item := self._backlog.popleft() if self._backlog else self._read(wait_ms)) is not None:
                if isinstance(item, PeerLost):
                    if self._retire(item.rank):
                        return item
                    continue
                frame, framed = item
                link_id, end, size, kind = PREFIX.unpack_from(frame)
                source = self._sources.get(link_id)
                if kind <= wire.SHARED and source is not None:
                    if end - source.acknowledged >= ACK_BYTES:
                        source.acknowledged = end
                        self._due = (source.rank, end)
                    if kind == wire.INLINE:
                        stop = _BODY + size
                        return Message(source.rank, frame[stop:], memoryview(frame)[_BODY:stop])
                    if kind == wire.SHARED and source.ring is not None:
                        start = (end - wire.padded(size)) % WINDOW_BYTES
                        return Message(source.rank, frame[_BODY:], source.ring[start : start + size])
                    if framed is not None and len(framed) == size:
                        return Message(source.rank, frame[_BODY:], framed)
                elif kind == wire.HELLO:
                    rank, ring = self._greet(frame[_BODY:]), self._take_ring(link_id)
                    if rank is not None and rank not in self._reported:
                        self._sources[link_id] = _Source(rank, ring)
                elif kind == wire.END and source is not None:
                    self._backlog.appendleft(PeerLost(source.rank, "it has shut down", orderly=True))
                elif kind == wire.WAKE:
                    self._rung = False
                    if self._closed:
                        raise MeshClosed("the links are closed")
                    if self._losses:
                        self._queue_losses()
                    # The ring may have been for a loss and a `wake` at once, so return in any case.
                    return None
            return None

    def _read(self, wait_ms: int) -> tuple[bytes, memoryview | None] | None:
        socket = self._socket
        if wait_ms != self._wait_ms:
            socket.set(_RCVTIMEO, wait_ms)
            self._wait_ms = wait_ms
        try:
            while len(frame := socket.recv()) < _BODY:
                pass
        except zmq.Again:
            return None
        if frame[wire.KIND_OFFSET] == wire.FRAMED and socket.rcvmore:
            return frame, socket.recv(copy=False).buffer.toreadonly()
        return frame, None

    def _queue_losses(self) -> None:
        """Puts losses behind what has already arrived, which may be the peer's last words."""
        losses = [self._losses.popleft() for _ in range(len(self._losses))]
        deadline = time.monotonic() + _MAX_DRAIN_S
        while time.monotonic() < deadline and (item := self._read(0)) is not None:
            self._backlog.append(item)
        self._backlog.extend(losses)

    def _retire(self, rank: int) -> bool:
        if rank in self._reported:
            return False
        self._reported.add(rank)
        self._sources = {link: source for link, source in self._sources.items() if source.rank != rank}
        return True

    def close(self) -> None:
        self._closed = True
        self.wake()
        with self._lock, self._bell_lock:
            self._bell.close(0)
            self._socket.close(0)
            self._sources.clear()
            self._backlog.clear()
