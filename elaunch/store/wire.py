"""The store's protocol.

It opens with the handshake of `elaunch.net.handshake`. The greeting's note is the name of the server's Unix
socket, on which a client of the same host starts over. Then each message is a frame of `elaunch.codec`.
"""

import socket

from elaunch.endpoints import probe_when_idle
from elaunch.store.base import MAX_MESSAGE_BYTES

MAGIC = b"elaunch-store-1\n"
# A message's data, and the few bytes that msgpack puts before each of its values.
MAX_REPLY_BYTES = 2 * MAX_MESSAGE_BYTES
# Below malloc's threshold for mmap, which would cost two system calls for each read.
READ_BYTES = 65536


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
