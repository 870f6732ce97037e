"""Moves bytes between holders, on threads: after the agents' handshake, as chunks under AES-GCM."""

import asyncio
import socket

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from elaunch.agent.checkpoints.messages import Read
from elaunch.checkpoint.records import in_chunks
from elaunch.endpoints import Endpoint
from elaunch.net.calls import SERVICE
from elaunch.net.channel import Channel
from elaunch.threads import in_thread

VERB = "read"
STALL_S = 10.0

_TAG_BYTES = 16


async def send(channel: Channel, data: memoryview) -> None:
    sock, key, _ = channel.detach()
    await in_thread(lambda: _send(sock, key, data))


async def receive(source: Endpoint, secret: bytes, request: Read, target: memoryview) -> None:
    """Raises `OSError`. If it is cancelled, the target may still be written to."""
    async with asyncio.timeout(STALL_S):
        channel = await Channel.connect(source, SERVICE, secret)
    channel.send((VERB, request))
    sock, _, key = channel.detach()
    await in_thread(lambda: _receive(sock, key, target))


def _send(sock: socket.socket, key: bytes, data: memoryview) -> None:
    cipher = AESGCM(key)
    with sock:
        sock.settimeout(STALL_S)
        # The key is this connection's alone, so a count serves as the nonce.
        for number, chunk in enumerate(in_chunks(data)):
            sock.sendall(cipher.encrypt(number.to_bytes(12), chunk, None))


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
