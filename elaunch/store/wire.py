"""The store's protocol.

It opens with the handshake of `elaunch.net.handshake`. The greeting's note is the name of the server's Unix
socket, on which a client of the same host starts over. Then each message is a frame of `elaunch.codec`.
Between hosts and with a key, the stream of frames travels in encrypted pieces, each behind its own length.
"""

import socket
from collections.abc import Iterator

from elaunch import codec
from elaunch.endpoints import probe_when_idle
from elaunch.net.cipher import TAG_BYTES, Duplex
from elaunch.store.base import MAX_MESSAGE_BYTES

MAGIC = b"elaunch-store-2\n"
# A message's data, and the few bytes that msgpack puts before each of its values.
MAX_REPLY_BYTES = 2 * MAX_MESSAGE_BYTES
# Below malloc's threshold for mmap, which would cost two system calls for each read.
READ_BYTES = 65536


class Encryption:
    """Encrypts a piece at a time, so that a large reply to many slow ranks is still held only once."""

    def __init__(self, send_key: bytes, receive_key: bytes) -> None:
        self._cipher = Duplex(send_key, receive_key)
        self._unread = bytearray()

    def pieces(self, frame: bytes) -> Iterator[bytes]:
        view = memoryview(frame)
        for start in range(0, len(frame), READ_BYTES):
            sealed = self._cipher.encrypt(view[start : start + READ_BYTES])
            yield codec.HEADER.pack(len(sealed)) + sealed

    def decrypt(self, received: bytes) -> bytes:
        """Returns what the pieces that are now whole hold. Raises `ConnectionError` for a forged one."""
        self._unread += received
        return b"".join(map(self._cipher.decrypt, codec.take_bodies(self._unread, READ_BYTES + TAG_BYTES)))


def unix_address(name: bytes) -> str:
    # An abstract name: there is no file to clean up.
    return f"\0elaunch-store-{name.hex()}"


def tune(sock: socket.socket) -> None:
    """Sends small messages without delay, and has a vanished host noticed in about a minute."""
    sock.setblocking(False)
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    probe_when_idle(sock, after_s=30, every_s=5, probes=8)
