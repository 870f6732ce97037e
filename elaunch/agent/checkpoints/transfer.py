"""Moves bytes between holders, on threads: after the agents' handshake, as chunks under AES-GCM."""

import asyncio
import socket
from collections.abc import Callable

from msgspec import Struct

from elaunch.checkpoint.records import CheckpointId, Count, in_chunks
from elaunch.codec import receive_into
from elaunch.endpoints import Endpoint
from elaunch.net.calls import SERVICE
from elaunch.net.channel import Channel
from elaunch.net.cipher import TAG_BYTES, Cipher
from elaunch.threads import in_thread

VERB = "read"
STALL_S = 10.0

_KEY_BITS = 256


class Read(Struct):
    checkpoint: CheckpointId
    rank: Count
    offset: Count = 0
    size: Count = 0


async def send(channel: Channel, data: memoryview, is_current: Callable[[], bool]) -> None:
    """Send the data, and hang up before any chunk that was read after its buffer was used again."""
    sock, key, _ = channel.detach()
    await in_thread(lambda: _send(sock, key, data, is_current))


async def receive(source: Endpoint, secret: bytes, request: Read, target: memoryview) -> None:
    """Fill the target, or raise `OSError`."""
    async with asyncio.timeout(STALL_S):
        channel = await Channel.connect(source, SERVICE, secret)
    channel.send((VERB, request))
    sock, _, key = channel.detach()
    await in_thread(lambda: _receive(sock, key, target))


def _send(sock: socket.socket, key: bytes, data: memoryview, is_current: Callable[[], bool]) -> None:
    cipher = Cipher(key, _KEY_BITS)
    with sock:
        sock.settimeout(STALL_S)
        for number, chunk in enumerate(in_chunks(data)):
            sealed = cipher.encrypt(number, chunk)
            if not is_current():
                return
            sock.sendall(sealed)


def _receive(sock: socket.socket, key: bytes, target: memoryview) -> None:
    cipher, sealed = Cipher(key, _KEY_BITS), memoryview(b"")
    with sock:
        sock.settimeout(STALL_S)
        for number, chunk in enumerate(in_chunks(target)):
            if len(sealed) != len(chunk) + TAG_BYTES:
                sealed = memoryview(bytearray(len(chunk) + TAG_BYTES))
            try:
                receive_into(sock, sealed)
            except ConnectionResetError:
                raise ConnectionResetError("it no longer has that share") from None
            chunk[:] = cipher.decrypt(number, sealed)
