"""Messages between agents: typed, bounded, and authenticated one by one. Nothing here is unpickled."""

import asyncio
import contextlib
import hmac
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from elaunch.auth import derive_key
from elaunch.endpoints import Endpoint

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_UNSENT_BYTES = 64 * 2**20
HANDSHAKE_TIMEOUT_S = 10.0

_MAGIC = b"elaunch\x01"
_NONCE_BYTES = 16
_TAG_BYTES = 32


class WrongService(ConnectionError):
    """Something else listens on that port."""


class WrongSecret(ConnectionError):
    """The two ends hold different secrets, or only one holds any."""


class Channel:
    """One connection. Any fault in it is an `OSError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._send_key = self._receive_key = b""
        self._sent = self._received = 0

    @classmethod
    async def connect(cls, endpoint: Endpoint, service: str, secret: bytes | None) -> "Channel":
        channel = cls(*await asyncio.open_connection(endpoint.host, endpoint.port))
        await channel.shake_hands(service, secret, dialled=True)
        return channel

    @property
    def socket(self) -> socket.socket:
        sock: socket.socket = self._writer.get_extra_info("socket")
        return sock

    async def shake_hands(self, service: str, secret: bytes | None, *, dialled: bool) -> None:
        """Both ends prove the secret without sending it. Closes the channel on failure."""
        try:
            greeting = _MAGIC + derive_key(b"", service)[:8]
            ours = os.urandom(_NONCE_BYTES)
            self._writer.write(greeting + ours + b"\r\n\r\n")  # the blank line makes a web server answer
            for expected in greeting:  # byte by byte, since a stranger may send little and then wait
                if await self._read(1) != bytes([expected]):
                    raise WrongService(f"it is no elaunch {service}")
            theirs = (await self._read(_NONCE_BYTES + 4))[:_NONCE_BYTES]
            self._send_key = derive_key(secret or b"", service, dialled, ours.hex(), theirs.hex())
            self._receive_key = derive_key(secret or b"", service, not dialled, theirs.hex(), ours.hex())
            self._writer.write(derive_key(self._send_key, "proof"))
            if not hmac.compare_digest(await self._read(_TAG_BYTES), derive_key(self._receive_key, "proof")):
                raise WrongSecret("it holds another secret")
        except BaseException:
            self._writer.close()
            raise

    def send(self, message: object) -> None:
        """Never waits. A peer that lets too much pile up is cut off."""
        if self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self._writer.transport.abort()
        if not self._writer.is_closing():
            body = msgspec.msgpack.encode(message)
            self._writer.write(len(body).to_bytes(4) + body + _tag(self._send_key, self._sent, body))
            self._sent += 1

    async def receive(self, kind: Any) -> Any:
        size = int.from_bytes(await self._read(4))
        if size > MAX_MESSAGE_BYTES:
            raise ConnectionError(f"a message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        body = await self._read(size)
        if not hmac.compare_digest(
            await self._read(_TAG_BYTES), _tag(self._receive_key, self._received, body)
        ):
            raise ConnectionError("a message failed authentication")
        self._received += 1
        try:
            return msgspec.msgpack.decode(body, type=kind)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConnectionError(f"a message is malformed: {error}") from None

    def close(self) -> None:
        self._writer.close()

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection was closed") from None


def _tag(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + body, "sha256")


async def _stop_accepting(server: asyncio.Server) -> None:
    """asyncio takes a few passes to hand over a connection, and forgets it if the server closes meanwhile."""
    for sock in server.sockets:
        server.get_loop().remove_reader(sock.fileno())
    for _ in range(3):
        await asyncio.sleep(0)


class Listener:
    """Serves each authenticated connection with `serve`. A bad one is dropped, and the first is reported."""

    def __init__(
        self,
        service: str,
        secret: bytes | None,
        serve: Callable[[Channel], Awaitable[None]],
        say: Callable[[str], None],
    ) -> None:
        self._service, self._secret, self._serve, self._say = service, secret, serve, say
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self._warned = False

    async def start(self, sock: socket.socket) -> None:
        self._server = await asyncio.start_server(self._accept, sock=sock, backlog=socket.SOMAXCONN)

    async def close(self, linger_s: float = 0) -> None:
        """Gives clients `linger_s` to hang up first."""
        if self._server:
            with contextlib.closing(self._server):
                await _stop_accepting(self._server)
        if self._connections and linger_s:
            await asyncio.wait(self._connections, timeout=linger_s)
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._run(Channel(reader, writer), writer.get_extra_info("peername")))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _run(self, channel: Channel, peer: Any) -> None:
        try:
            if channel.socket.family != socket.AF_UNIX:
                channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await channel.shake_hands(self._service, self._secret, dialled=False)
            await self._serve(channel)
        except OSError as error:
            if type(error) in (ConnectionError, WrongService, WrongSecret) and not self._warned:
                self._warned = True
                self._say(
                    f"dropped a connection from {peer[0] if peer else 'this host'} to the {self._service} "
                    f"port: {error}. The job is not affected; further ones are dropped silently."
                )
