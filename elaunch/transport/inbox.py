"""The receiving end of one channel, for all peers."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import zmq

from elaunch.errors import ConfigError
from elaunch.locks import Lock
from elaunch.net.cipher import Tampered
from elaunch.transport import security, wire
from elaunch.transport.cards import tcp_endpoint, unix_endpoint
from elaunch.transport.encryption import Decryptor
from elaunch.transport.errors import MeshClosed, PeerLost
from elaunch.transport.poller import Poller
from elaunch.transport.ring import RingReader
from elaunch.transport.security import Socket
from elaunch.transport.wire import ACK_BYTES, PREFIX

_BODY = PREFIX.size
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_MAX_DRAIN_S = 0.25
_TAMPERED = "a message from it was altered, repeated or lost on the way"


class Message(NamedTuple):
    peer: int
    header: bytes
    data: memoryview  # read-only, and valid only until the channel's next `receive`


@dataclass(slots=True, eq=False)
class _Source:
    rank: int
    ring: RingReader | None
    decryptor: Decryptor | None
    acknowledged: int = 0


# A frame and the one that follows it, or a source that has a message in its ring.
_Arrival = tuple[bytes, memoryview | None] | _Source


def listen(
    context: zmq.Context[Socket],
    key: bytes,
    incarnation: int,
    channel: int,
    address: str,
    *,
    curve: bool,
    unix: bool,
) -> tuple[Socket, int]:
    """Returns a socket that only holders of the key can reach, and its TCP port."""
    socket = context.socket(zmq.PULL)
    socket.rcvhwm = 0  # the senders' windows bound the queue
    socket.maxmsgsize = wire.CHUNK_BYTES + wire.MAX_HEADER_BYTES  # also binds strangers, during the handshake
    socket.backlog = 4096
    socket.handshake_ivl = 600_000  # the authenticator needs the GIL, which the program may hold for long
    socket.ipv6 = ":" in address
    if unix:
        security.demand(socket, key, incarnation, curve=False)
        socket.bind(unix_endpoint(incarnation, channel))
    security.demand(socket, key, incarnation, curve)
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
        greet: Callable[[bytes], tuple[int, Decryptor | None] | None],
        rings: dict[int, RingReader],
        acknowledge: Callable[[int, int], None],
        drop: Callable[[int, str], None],
        poll_s: float,
    ) -> None:
        self._socket = socket
        self._greet = greet
        self._rings = rings  # by link id, as the authenticator has opened them
        self._acknowledge = acknowledge
        self._drop = drop
        self._lock = Lock()
        self._sources: dict[int, _Source] = {}
        self._reported: set[int] = set()
        self._losses: deque[PeerLost] = deque()
        self._backlog: deque[_Arrival | PeerLost] = deque()
        self._due: tuple[int, int] | None = None  # to acknowledge once the caller is done with the data
        self._closed = False
        self._poller = Poller(poll_s)
        self._poller.add(socket.fileno())
        self._pipes: dict[int, _Source] = {}
        self._turns: deque[_Source] = deque()
        self._socket_ready = True  # its descriptor signals changes only, so it must be read until empty

        endpoint = f"inproc://inbox-{id(self)}"
        socket.bind(endpoint)
        self._waker_lock = Lock()
        self._waker = socket.context.socket(zmq.PUSH)
        self._waker.connect(endpoint)
        self._woken = False

    def wake(self) -> None:
        with self._waker_lock:
            if not self._woken and not self._waker.closed:
                self._woken = True
                self._waker.send(PREFIX.pack(0, 0, 0, wire.WAKE))

    def report(self, loss: PeerLost) -> None:
        self._losses.append(loss)
        self.wake()

    def receive(self, timeout_s: float | None) -> Message | PeerLost | None:
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        with self._lock:
            if self._closed:
                raise MeshClosed
            if self._due is not None:
                self._acknowledge(*self._due)
                self._due = None
            try:
                while (
                    item := self._backlog.popleft() if self._backlog else self._next(deadline)
                ) is not None:
                    if isinstance(item, _Source):
                        found = self._open_record(item)
                    elif isinstance(item, PeerLost):
                        found = self._retire(item)
                    elif item[0][wire.KIND_OFFSET] != wire.WAKE:
                        found = self._open_frame(*item)
                    else:
                        self._woken = False
                        if self._closed:
                            raise MeshClosed
                        if self._losses:
                            self._queue_losses()
                        return None  # the wake-up may have been for a loss and a `wake` at once
                    if found is not None:
                        return found
            except BaseException:
                self._recover()
                raise
            return None

    def _recover(self) -> None:
        """Repairs the state after Ctrl-C at any point. That may cost a message, but must not hold up later ones."""
        for source in self._pipes.values():
            if (ring := source.ring) is not None:
                ring.count_bytes()
                queued = self._turns.count(source) + self._backlog.count(source)
                self._backlog.extendleft([source] * (ring.num_unread - queued))
        for source in self._sources.values():
            if source.decryptor is not None:
                source.decryptor.allow_gap()
        while self._socket.rcvmore:
            self._socket.recv()
        self._socket_ready, self._woken = True, False
        if self._losses:
            self.wake()

    def _open_record(self, source: _Source) -> Message | PeerLost | None:
        if (ring := source.ring) is None:  # retired
            return None
        if (record := ring.read()) is None:
            return self._retire(PeerLost(source.rank, "it has shut down", orderly=True))
        self._advance(source, ring.position)
        return Message(source.rank, *record)

    def _open_frame(self, frame: bytes, framed: memoryview | None) -> Message | PeerLost | None:
        link_id, end, size, kind = PREFIX.unpack_from(frame)
        if (source := self._sources.get(link_id)) is None:
            return None
        if kind in (wire.FRAMED, wire.LENT) and not framed:  # its sender was interrupted between the two
            return None
        if source.decryptor is not None:
            try:
                frame, framed = source.decryptor.decrypt(frame, framed)
            except Tampered:
                self._drop(source.rank, _TAMPERED)
                return self._retire(PeerLost(source.rank, _TAMPERED))
        if kind == wire.END:
            return self._retire(PeerLost(source.rank, "it has shut down", orderly=True))
        self._advance(source, end, at_once=kind == wire.LENT)
        if kind == wire.INLINE:
            return Message(source.rank, frame[_BODY + size :], memoryview(frame)[_BODY : _BODY + size])
        return Message(source.rank, frame[_BODY:], framed) if framed and len(framed) == size else None

    def _advance(self, source: _Source, position: int, at_once: bool = False) -> None:
        if at_once or position - source.acknowledged >= ACK_BYTES:
            source.acknowledged = position
            self._due = (source.rank, position)

    def _next(self, deadline: float) -> _Arrival | None:
        """Returns the next arrival. The rings and the socket take turns, so that neither can starve the other."""
        while not self._turns:
            events = self._poller.wait(0 if self._socket_ready else deadline)
            if not events and not self._socket_ready:
                return None
            for fd, _ in events:
                if (source := self._pipes.get(fd)) is not None and source.ring is not None:
                    self._turns += [source] * source.ring.take_count()
                else:
                    self._socket_ready = True
            if self._socket_ready and (item := self._read_socket()) is not None:
                if item[0][wire.KIND_OFFSET] != wire.HELLO:
                    return item
                self._admit(item[0])
        return self._turns.popleft()

    def _read_socket(self) -> tuple[bytes, memoryview | None] | None:
        socket = self._socket
        while cast(int, socket.get(_EVENTS)) & _POLLIN:
            if len(frame := socket.recv()) < _BODY:
                continue
            if frame[wire.KIND_OFFSET] in (wire.FRAMED, wire.LENT) and socket.rcvmore:
                return frame, socket.recv(copy=False).buffer.toreadonly()
            return frame, None
        self._socket_ready = False
        return None

    def _admit(self, hello: bytes) -> None:
        link_id = PREFIX.unpack_from(hello)[0]
        if link_id in self._sources:  # a replay would start the link's numbers over
            return
        greeted, ring = self._greet(hello), self._rings.pop(link_id, None)
        if greeted is None or greeted[0] in self._reported:
            if ring is not None:
                ring.close()
            return
        self._sources[link_id] = source = _Source(greeted[0], ring, greeted[1])
        if ring is not None:
            self._pipes[ring.pipe_fd] = source
            self._poller.add(ring.pipe_fd)

    def _queue_losses(self) -> None:
        """Puts losses behind what has already arrived, which may be the peer's last messages."""
        losses = [self._losses.popleft() for _ in range(len(self._losses))]
        deadline = time.monotonic() + _MAX_DRAIN_S
        while time.monotonic() < deadline and (item := self._next(0)) is not None:
            self._backlog.append(item)
        self._backlog.extend(losses)

    def _retire(self, loss: PeerLost) -> PeerLost | None:
        if loss.rank in self._reported:
            return None
        self._reported.add(loss.rank)
        for link_id in [link_id for link_id, source in self._sources.items() if source.rank == loss.rank]:
            self._forget(link_id)
        return loss

    def _forget(self, link_id: int) -> None:
        source = self._sources.pop(link_id)
        ring, source.ring = source.ring, None
        if ring is not None:
            self._poller.remove(ring.pipe_fd)
            del self._pipes[ring.pipe_fd]
            ring.close()

    def close(self) -> None:
        self._closed = True
        self.wake()
        with self._lock, self._waker_lock:
            for link_id in list(self._sources):
                self._forget(link_id)
            self._poller.close()
            self._waker.close(0)
            self._socket.close(0)
            self._backlog.clear()
