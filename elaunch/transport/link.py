"""The sending end of one channel to one peer."""

import contextlib
import os
import secrets
import sys
import threading
from collections.abc import Callable

import zmq

# Its exit hook frees lent data, so it must be registered before those that close the links, to run after them.
import zmq.utils.garbage

from elaunch.codec import Buffer
from elaunch.locks import Lock
from elaunch.transport import security, wire
from elaunch.transport.cards import Card, unix_endpoint
from elaunch.transport.encryption import Encryptor, LinkKeys
from elaunch.transport.ring import RingWriter
from elaunch.transport.security import Socket
from elaunch.transport.wire import PREFIX, SMALL_BYTES, WINDOW_BYTES, cost_of

ESTABLISHED = zmq.EVENT_HANDSHAKE_SUCCEEDED
REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_BROKEN = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_LARGEST_COST = cost_of(wire.CHUNK_BYTES, wire.MAX_HEADER_BYTES)
_SLOWEST_BYTES_PER_S = 4 << 20
_HANDSHAKE_LINGER_S = 5.0
# The base class's method: pyzmq's wrapper around it only serves draft socket types.
_send: Callable[..., object] = zmq.backend.Socket.send


class OutgoingLink:
    """Sends from any thread. It never reconnects, as messages may have been lost: `monitor` tells of a break."""

    def __init__(
        self,
        context: zmq.Context[Socket],
        key: bytes,
        own: Card,
        peer: Card,
        channel: int,
        heartbeat_s: float | None = None,
        link_keys: LinkKeys | None = None,
    ) -> None:
        """With `heartbeat_s` the link is for watching the peer, and carries no bulk data.

        Any other link between hosts that encrypt needs `link_keys`.
        """
        self.established = False
        self._id = secrets.randbits(64)
        self._lock = Lock()
        self._room = threading.Condition(self._lock)
        self._position = self._acknowledged = self._lent_until = 0
        self._failure: Callable[[], Exception] | None = None
        self._hello = own.sign(key, peer.incarnation, channel, self._id)
        self._encryptor: Encryptor | None = None
        if heartbeat_s is None and own.encrypts_with(peer):
            assert link_keys is not None
            self._encryptor = Encryptor(link_keys.for_link(peer, own, peer, channel, self._id))
        self._ring: RingWriter | None = None
        if heartbeat_s is None and own.shares_processes(peer):
            with contextlib.suppress(OSError):  # the socket serves instead
                self._ring = RingWriter(self._id, peer.pid)

        self._socket = socket = context.socket(zmq.PUSH)
        socket.sndhwm = 0  # the window bounds the queue
        socket.reconnect_ivl = -1
        socket.ipv6 = ":" in peer.address
        socket.handshake_ivl = 0
        if heartbeat_s is not None:
            limit_ms = int(heartbeat_s * 1000)
            socket.connect_timeout = socket.handshake_ivl = limit_ms
            # Silence is counted from the next ping, so the two together must stay under the limit.
            socket.heartbeat_ivl, socket.heartbeat_timeout = limit_ms // 5, limit_ms * 7 // 10
        else:
            socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60  # firewalls forget quiet connections
        nearby = own.shares_network(peer)
        if heartbeat_s is not None and peer.encrypted and not nearby:
            security.present_curve(socket, key, peer.incarnation)
        else:
            fds = (self._ring.memory_fd, self._ring.pipe_fd) if self._ring else (-1, -1)
            security.present_ticket(socket, key, peer.incarnation, self._id, own.pid, fds)
        self.monitor = socket.get_monitor_socket(ESTABLISHED | REFUSED | _BROKEN, f"inproc://link-{self._id}")
        socket.connect(unix_endpoint(peer.incarnation, channel) if nearby else peer.tcp_endpoint(channel))

    def introduce(self) -> None:
        self.signal(wire.HELLO, body=self._hello)

    def signal(self, kind: int, position: int = 0, number: int = 0, body: bytes = b"") -> None:
        """Sends one of the transport's own messages as it is, outside the window. It cannot fail or block."""
        with self._lock:
            if self._failure is None:
                self._put(PREFIX.pack(self._id, position, number, kind) + body)

    def send(self, header: bytes, data: Buffer, timeout_s: float | None, lend: bool = False) -> bool:
        """Sends, or returns False if the window stays full for `timeout_s`. With `lend`, `data` is read later."""
        size = len(data)
        lend = lend and self._encryptor is None  # encrypting makes a copy, so nothing need be waited for
        cost = cost_of(size, len(header))
        with self._lock:
            # Room for twice the cost covers what wrapping around the ring may skip.
            full = self._position + 2 * cost - self._acknowledged > WINDOW_BYTES
            if full and not self._room.wait_for(lambda: self._has_room(2 * cost), timeout_s):
                return False
            if self._failure is not None:
                raise self._failure()
            if self._ring is not None:
                self._position = self._ring.write(self._position, header, data, cost)
                # Also the memory barrier. Ctrl-C could strike on the way into a function.
                os.write(self._ring.pipe_fd, b"\0")
                return True
            self._position = end = self._position + cost
            if size <= SMALL_BYTES:
                self._put_message(PREFIX.pack(self._id, end, size, wire.INLINE), b"".join((data, header)))
            else:
                kind = wire.LENT if lend else wire.FRAMED
                self._put_message(PREFIX.pack(self._id, end, size, kind), header, data, lend)
                if lend:
                    self._lent_until = end
        return True

    def wait_for_room(self, timeout_s: float | None) -> bool:
        with self._lock:
            return self._room.wait_for(lambda: self._has_room(2 * _LARGEST_COST), timeout_s)

    def wait_for_loans(self, timeout_s: float | None) -> bool:
        with self._lock:
            due = self._lent_until
            return self._room.wait_for(
                lambda: self._failure is not None or self._acknowledged >= due, timeout_s
            )

    def _has_room(self, cost: int) -> bool:
        return self._failure is not None or self._position + cost - self._acknowledged <= WINDOW_BYTES

    def _put_message(
        self, prefix: bytes, body: bytes, data: Buffer | None = None, lend: bool = False
    ) -> None:
        if (encryptor := self._encryptor) is None:
            first, second = prefix + body, data
        else:
            (first, second), lend = encryptor.encrypt(prefix, body, data), True  # nobody else has this copy
        if second:
            self._put_pair(first, second, lend)
        else:
            self._put(first)
        if encryptor is not None:
            encryptor.mark_sent()

    def _put(self, frame: Buffer, flags: int = _NOBLOCK, copy: bool = True) -> bool:
        try:
            _send(self._socket, frame, flags, copy)
        except zmq.Again:
            return False  # the connection has broken, and the monitor is about to say so
        return True

    def _put_pair(self, first: bytes, second: Buffer, lend: bool) -> None:
        try:
            if self._put(first, _MORE):
                self._put(second, copy=not lend)
        except BaseException:  # such as Ctrl-C
            self._put(b"")  # else the next message could become this one's second half
            raise

    def acknowledge(self, position: int) -> None:
        with self._lock:
            self._acknowledged = position
            self._room.notify_all()

    def close(self, failure: Callable[[], Exception], flush: bool = False, end: bool = False) -> None:
        """Makes every send raise `failure()`. Only the thread that reads `monitor` may call this.

        `flush` lets what was sent arrive, and `end` tells the peer that nothing follows it.
        """
        with self._lock:
            if self._failure is not None:
                return
            self._failure = failure
            self._room.notify_all()
            if end and self._ring is not None:
                self._ring.write_end(self._position)
                os.write(self._ring.pipe_fd, b"\0")
            elif end:
                self._put_message(PREFIX.pack(self._id, 0, 0, wire.END), b"")
            linger_s = 0.5 if self.established else _HANDSHAKE_LINGER_S
            linger_s += (self._position - self._acknowledged) / _SLOWEST_BYTES_PER_S
            self._socket.disable_monitor()  # first: ZeroMQ would block on an event that nobody can receive
            self.monitor.close(0)
            self._socket.close(int(linger_s * 1000) if flush else 0)

    def release_ring(self) -> None:
        """Frees the shared memory. Call it after `close`, once the peer has opened the ring or never will."""
        ring, self._ring = self._ring, None
        if ring is not None:
            ring.close()

    def next_event(self) -> int:
        return int.from_bytes(self.monitor.recv_multipart()[0][:2], sys.byteorder)
