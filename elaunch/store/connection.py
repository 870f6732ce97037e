"""One authenticated connection to a store server, used by one thread at a time."""

import select
import socket
import time

from msgspec import msgpack

from elaunch import codec
from elaunch.endpoints import leaves_host
from elaunch.errors import ConfigError
from elaunch.net.handshake import GREETING, PROOF_BYTES, Handshake
from elaunch.store import wire
from elaunch.store.requests import GiveUp, Reply

# How long a server may take to answer once the caller's own time-out has passed.
GRACE_S = 5.0
_LONGEST_POLL_S = 86400.0
_GIVE_UP = codec.frame(GiveUp())

_decode = msgpack.Decoder(Reply).decode


class Connection:
    """Makes one call at a time. It raises OSError when it breaks, and is then of no further use."""

    def __init__(self, sock: socket.socket) -> None:
        self._readable = select.poll()
        self._encryption: wire.Encryption | None = None
        self._use(sock)

    def authenticate(self, key: bytes | None, endpoint: str, deadline: float, tcp_only: bool = False) -> None:
        """Proves the key. With `tcp_only`, a server on this host is treated like one on any other."""
        magic = bytes(self._read(len(wire.MAGIC), deadline))
        if magic != wire.MAGIC:
            raise ConfigError(
                f"{endpoint} is not an elaunch store of this version. "
                "Check the address, and install the same elaunch on every node."
            )
        _, has_key, server_nonce, name = GREETING.unpack(self._read(GREETING.size, deadline, magic))
        if not tcp_only and self._move_to_unix(name):
            self.authenticate(key, endpoint, deadline)
            return
        if has_key != bool(key):
            who = (
                "has a secret and this process has none" if has_key else "has no secret and this process has"
            )
            raise ConfigError(f"the store at {endpoint} {who}. Give both the same ELAUNCH_TOKEN or key.")
        handshake = Handshake(magic, key, tcp_only or leaves_host(self.sock))
        self._write(handshake.answer_greeting(server_nonce), deadline)
        if not handshake.is_servers_proof(self._read(PROOF_BYTES, deadline)):
            raise ConfigError(
                f"the store at {endpoint} has another secret, or belongs to another round. "
                "Give both sides the same ELAUNCH_TOKEN or key."
            )
        if handshake.encrypts:
            self._encryption = wire.Encryption(*handshake.keys(dialled=True))

    def call(self, frame: bytes, timeout_s: float) -> Reply:
        deadline = time.monotonic() + timeout_s
        write = self._write_encrypted if self._encryption else self._write
        write(frame, deadline + GRACE_S)
        # Nearly every answer comes in the first poll, which needs no look at the clock.
        first_wait_ms = 1000 if timeout_s > 1 else 0
        if not self._readable.poll(first_wait_ms) and not _ready(self._readable, deadline):
            deadline = time.monotonic() + GRACE_S
            write(_GIVE_UP, deadline)
            if not _ready(self._readable, deadline):
                raise TimeoutError(f"no answer in {timeout_s + GRACE_S:g} s")
        if self._encryption:
            return self._read_encrypted(self._encryption, deadline + GRACE_S)
        data: bytes | bytearray = self.sock.recv(wire.READ_BYTES)
        if len(data) < 4:
            data = self._read(4, deadline + GRACE_S, data)
        (size_bytes,) = codec.HEADER.unpack_from(data)
        if len(data) != 4 + size_bytes:
            if not len(data) < 4 + size_bytes <= wire.MAX_REPLY_BYTES:
                raise ConnectionError("its answer is malformed")
            return _decode(memoryview(self._read(4 + size_bytes, deadline + GRACE_S, data))[4:])
        return _decode(data[4:])

    def _use(self, sock: socket.socket) -> None:
        self.sock = sock
        wire.tune(sock)
        self._readable.register(sock, select.POLLIN)

    def _move_to_unix(self, name: bytes) -> bool:
        """Switches to the server's Unix socket if that is in reach, since it costs half as much as TCP."""
        if self.sock.family == socket.AF_UNIX or self.sock.getsockname()[0] != self.sock.getpeername()[0]:
            return False
        unix = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if unix.connect_ex(wire.unix_address(name)):  # a tunnel to another host, or a full backlog
            unix.close()
            return False
        self._readable.unregister(self.sock)
        self.sock.close()
        self._use(unix)
        return True

    def _write_encrypted(self, data: bytes, deadline: float) -> None:
        assert self._encryption
        for piece in self._encryption.pieces(data):
            self._write(piece, deadline)

    def _read_encrypted(self, encryption: wire.Encryption, deadline: float) -> Reply:
        """Reads a reply whose first bytes have arrived."""
        data = bytearray()
        while received := self.sock.recv(wire.READ_BYTES):
            data += encryption.decrypt(received)
            if len(data) >= 4 and len(data) >= 4 + codec.body_size(data, wire.MAX_REPLY_BYTES):
                return _decode(memoryview(data)[4:])
            if not _ready(self._readable, deadline):
                raise TimeoutError("no answer in time")
        raise ConnectionError("it closed the connection")

    def _write(self, data: bytes, deadline: float) -> None:
        rest: bytes | memoryview = data
        while True:
            try:
                sent = self.sock.send(rest, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            if sent == len(rest):
                return
            rest = memoryview(rest)[sent:]
            writable = select.poll()
            writable.register(self.sock, select.POLLOUT)
            if not _ready(writable, deadline):
                raise TimeoutError("it stopped reading")

    def _read(self, size_bytes: int, deadline: float, start: bytes | bytearray = b"") -> bytearray:
        data = bytearray(size_bytes)
        filled = len(start)
        data[:filled] = start
        while filled < size_bytes:
            if not _ready(self._readable, deadline):
                raise TimeoutError("no answer in time")
            if not (count := self.sock.recv_into(memoryview(data)[filled:])):
                raise ConnectionError("it closed the connection")
            filled += count
        return data


def _ready(poller: "select.poll", deadline: float) -> bool:
    while (left_s := deadline - time.monotonic()) > _LONGEST_POLL_S:
        if poller.poll(_LONGEST_POLL_S * 1000):
            return True
    return bool(poller.poll(left_s * 1000 if left_s > 0 else 0))
