"""The sending end of one channel to one peer."""

import os
import secrets
import sys
import threading
from collections.abc import Callable

import zmq

from elaunch.transport import ring, security, wire
from elaunch.transport.cards import Card, unix_endpoint
from elaunch.transport.security import Socket
from elaunch.transport.wire import MESSAGE_COST_BYTES, PREFIX, SMALL_BYTES, WINDOW_BYTES, Buffer

ESTABLISHED = zmq.EVENT_HANDSHAKE_SUCCEEDED
REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_BROKEN = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_LARGEST_COST = wire.CHUNK_BYTES + wire.MAX_HEADER_BYTES + MESSAGE_COST_BYTES
_SLOWEST_BYTES_PER_S = 4 << 20
_HANDSHAKE_LINGER_S = 5.0
# The base class's method: pyzmq's wrapper around it only serves draft socket types.
_send = zmq.backend.Socket.send


class Link:
    """Thread-safe. It never reconnects, as messages may have been lost: `monitor` tells of a break."""

    def __init__(
        self,
        context: zmq.Context[Socket],
        key: bytes,
        own: Card,
        peer: Card,
        channel: int,
        heartbeat_s: float | None = None,
    ) -> None:
        """With `heartbeat_s` the link is for watching the peer, and carries no bulk data."""
        self.established = False
        self._id = secrets.randbits(64)
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._position = self._acknowledged = 0
        self._failure: Callable[[], Exception] | None = None
        self._ring_fd, self._ring = -1, None
        if heartbeat_s is None and own.shares_processes(peer):
            self._ring_fd, self._ring = ring.create(self._id, peer.pid) or (-1, None)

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
        if peer.encrypted and not nearby:
            security.present_curve(socket, key, peer.incarnation)
        else:
            security.present_ticket(socket, key, peer.incarnation, self._id, own.pid, self._ring_fd)
        self.monitor = socket.get_monitor_socket(ESTABLISHED | REFUSED | _BROKEN, f"inproc://link-{self._id}")
        socket.connect(unix_endpoint(peer.incarnation, channel) if nearby else peer.tcp_endpoint(channel))

    def signal(self, kind: int, position: int = 0, number: int = 0, body: bytes = b"") -> None:
        """Sends one of the transport's own messages, outside the window. It cannot fail or block."""
        with self._lock:
            if self._failure is None:
                self._put(PREFIX.pack(self._id, position, number, kind) + body)

    def send(self, header: bytes, data: Buffer, timeout_s: float | None) -> bool:
        """False if the window stayed full for `timeout_s`."""
        size = len(data)
        cost = (size + len(header) + MESSAGE_COST_BYTES + 63) & ~63
        with self._lock:
            # Room for twice the cost covers what wrapping around the ring may skip.
            full = self._position + 2 * cost - self._acknowledged > WINDOW_BYTES
            if full and not self._room.wait_for(lambda: self._has_room(2 * cost), timeout_s):
                return False
            if self._failure is not None:
                raise self._failure()
            self._position = end = self._position + cost
            if size <= SMALL_BYTES:
                self._put(b"".join((PREFIX.pack(self._id, end, size, wire.INLINE), data, header)))
            elif self._ring is None:
                self._put_pair(PREFIX.pack(self._id, end, size, wire.FRAMED) + header, data)
            else:
                span = wire.padded(size)
                if 0 < end % WINDOW_BYTES < span:
                    self._position = end = end - end % WINDOW_BYTES + span
                start = (end - span) % WINDOW_BYTES
                self._ring[start : start + size] = data
                self._put(PREFIX.pack(self._id, end, size, wire.SHARED) + header)
        return True

    def wait_for_room(self, timeout_s: float | None) -> bool:
        with self._lock:
            return self._room.wait_for(lambda: self._has_room(2 * _LARGEST_COST), timeout_s)

    def _has_room(self, cost: int) -> bool:
        return self._failure is not None or self._position + cost - self._acknowledged <= WINDOW_BYTES

    def _put(self, frame: Buffer, flags: int = _NOBLOCK) -> bool:
        try:
            _send(self._socket, frame, flags)
        except zmq.Again:
            return False  # the connection has broken, and the monitor is about to say so
        return True

    def _put_pair(self, first: bytes, second: Buffer) -> None:
        if self._put(first, _MORE):
            try:
                self._put(second)
            except KeyboardInterrupt:
                self._put(b"")  # else the next message would become this one's second half
                raise

    def acknowledge(self, position: int) -> None:
        with self._lock:
            self._acknowledged = position
            self._room.notify_all()

    def close(self, failure: Callable[[], Exception], flush: bool = False) -> None:
        """Makes every send raise `failure()`. Only the thread that reads `monitor` may call this."""
        with self._lock:
            if self._failure is not None:
                return
            self._failure = failure
            self._room.notify_all()
            linger_s = 0.5 if self.established else _HANDSHAKE_LINGER_S
            linger_s += (self._position - self._acknowledged) / _SLOWEST_BYTES_PER_S
            self._socket.disable_monitor()  # first: ZeroMQ would block on an event that nobody can receive
            self.monitor.close(0)
            self._socket.close(int(linger_s * 1000) if flush else 0)
            self._ring = None

    def release_ring(self) -> None:
        """Call once the peer has mapped the ring, or never will."""
        fd, self._ring_fd = self._ring_fd, -1
        if fd >= 0:
            os.close(fd)

    def next_event(self) -> int:
        return int.from_bytes(self.monitor.recv_multipart()[0][:2], sys.byteorder)
