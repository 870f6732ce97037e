"""Moves bytes between holders, on threads: after the agents' handshake, as chunks under AES-GCM."""

import asyncio
import socket
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from elaunch.checkpoint.records import CheckpointId, Count, in_chunks
from elaunch.endpoints import Endpoint
from elaunch.net.calls import SERVICE
from elaunch.net.channel import Channel
from elaunch.threads import in_thread

VERB = "read"
STALL_S = 10.0

_TAG_BYTES = 16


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
    cipher = AESGCM(key)
    with sock:
        sock.settimeout(STALL_S)
        # The key is this connection's alone, so a count serves as the nonce.
        for number, chunk in enumerate(in_chunks(data)):
            sealed = cipher.encrypt(number.to_bytes(12), chunk, None)
            if not is_current():
                return
            sock.sendall(sealed)


def _receive(sock: socket.socket, key: bytes, target: memoryview) -> None:
    cipher, sealed = AESGCM(key), memoryview(b"")
    with sock:
        sock.settimeout(STALL_S)
        for number, chunk in enumerate(in_chunks(target)):
            if len(sealed) != len(chunk) + _TAG_BYTES:
                sealed = memoryview(bytearray(len(chunk) + _TAG_BYTES))
            missing = sealed
            while len(missing):
                if not (count := sock.recv_into(missing)):
                    raise ConnectionResetError("it no longer has that share")
                missing = missing[count:]
            try:
                chunk[:] = cipher.decrypt(number.to_bytes(12), sealed, None)
            except InvalidTag:
                raise ConnectionError("a chunk failed authentication") from None
