"""Who may open a link. ZeroMQ delivers nothing from a connection until `Authenticator` has admitted it.

Links are one-way, so the connecting side never reads what a false listener might say. Every credential is
derived from the key and the listener's incarnation, so none outlives the listener.

A link shows a ticket through PLAIN: a MAC of the link's random id, good for one connection. Whoever overhears a
ticket learns nothing of the key and cannot use the ticket again. `encryption` then protects its data. The watch
link between hosts uses CURVE instead, which is slow for bulk data but also covers ZeroMQ's own heartbeats.
"""

import hmac
import logging
import struct

import zmq
from zmq.utils import z85

from elaunch.auth import derive_key
from elaunch.transport.ring import RingReader

log = logging.getLogger("elaunch.transport")

Socket = zmq.Socket[bytes]
ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_CLAIM = struct.Struct("<Qiii")  # link id; the sender's pid, and its ring's two descriptors or -1


def _curve_pair(key: bytes, incarnation: int, side: str) -> tuple[bytes, bytes]:
    secret = z85.encode(derive_key(key, "curve", side, incarnation))
    return zmq.curve_public(secret), secret


def _ticket(key: bytes, incarnation: int, claim: bytes) -> bytes:
    return derive_key(key, "ticket", incarnation, claim.hex()).hex().encode()


def present_curve(socket: Socket, key: bytes, listener: int) -> None:
    socket.curve_publickey, socket.curve_secretkey = _curve_pair(key, listener, "client")
    socket.curve_serverkey = _curve_pair(key, listener, "server")[0]


def present_ticket(
    socket: Socket, key: bytes, listener: int, link_id: int, pid: int, fds: tuple[int, int]
) -> None:
    claim = _CLAIM.pack(link_id, pid, *fds).hex().encode()
    socket.plain_username = claim
    socket.plain_password = _ticket(key, listener, claim)


def demand(socket: Socket, key: bytes, incarnation: int, curve: bool) -> None:
    """Sets what the socket's next `bind` asks of those who connect."""
    socket.zap_domain = b"elaunch"
    if curve:
        socket.curve_secretkey = _curve_pair(key, incarnation, "server")[1]
        socket.curve_server = True
    else:
        socket.plain_server = True


class Authenticator:
    """Answers ZeroMQ's authentication requests (ZAP, RFC 27). It must exist before anything listens."""

    def __init__(self, context: zmq.Context[Socket], key: bytes, incarnation: int) -> None:
        self._key = key
        self._incarnation = incarnation
        self.rings: dict[int, RingReader] = {}  # by link id, until their inbox takes them
        self._client_key = z85.decode(_curve_pair(key, incarnation, "client")[0])
        self._spent: set[bytes] = set()
        self.refused = 0
        self.socket = context.socket(zmq.REP)
        self.socket.bind(ZAP_ENDPOINT)

    def answer(self) -> None:
        version, request, _, address, _, mechanism, *credentials = self.socket.recv_multipart()
        admitted = self._admits(mechanism, credentials)
        if not admitted:
            self.refused += 1
            if self.refused.bit_count() == 1:  # a flood must not fill the log
                origin = address.decode(errors="replace") or "this host"
                log.warning("refused a link from %s: wrong key or round (%d so far)", origin, self.refused)
        self.socket.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])

    def _admits(self, mechanism: bytes, credentials: list[bytes]) -> bool:
        if mechanism == b"CURVE":
            return hmac.compare_digest(credentials[0], self._client_key)
        if mechanism != b"PLAIN":
            return False
        claim, ticket = credentials
        if claim in self._spent or not hmac.compare_digest(
            ticket, _ticket(self._key, self._incarnation, claim)
        ):
            return False
        self._spent.add(claim)
        try:
            link_id, pid, memory_fd, pipe_fd = _CLAIM.unpack(bytes.fromhex(claim.decode()))
            # Mapping the ring now keeps its data readable even if the sender exits before we get to it.
            if memory_fd >= 0:
                self.rings[link_id] = RingReader(link_id, pid, memory_fd, pipe_fd)
        except (ValueError, struct.error, OSError):
            return False
        return True
