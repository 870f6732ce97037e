"""Messages between agents: typed, bounded, and authenticated one by one. Nothing here is unpickled.

With a secret, messages between hosts are also encrypted.
"""

import asyncio
import socket
from socket import socket as Socket
from typing import Any

from elaunch import __version__, codec
from elaunch.auth import SIGNATURE_BYTES, derive_key, sign, verify
from elaunch.endpoints import Endpoint, leaves_host
from elaunch.net.cipher import Duplex, Tampered, load_cipher
from elaunch.net.handshake import GREETING, HELLO, MAGIC_BYTES, PROOF_BYTES, REFUSAL, FoundSecret, Handshake

PROTOCOL_VERSION = 4
MAX_MESSAGE_BYTES = 16 * 2**20
MAX_UNSENT_BYTES = 64 * 2**20

_NAME = b"elaunch"


class WrongService(ConnectionError):
    """Something else listens on that port."""


class WrongSecret(ConnectionError):
    """The two ends hold different secrets, or only one holds any."""


class Closed(ConnectionResetError):
    """The other end has closed the connection in order, so all that it sent has arrived."""


class OtherVersion(ConnectionError):
    """The other end is an elaunch that speaks another version of the protocol."""

    def __init__(self, version: int) -> None:
        theirs = "elaunch 0.1.0" if version <= 2 else f"an elaunch that speaks protocol {version}"
        super().__init__(f"it is {theirs}, and this is elaunch {__version__}")


class Channel:
    """An authenticated connection. Any fault in it is an `OSError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._send_key = self._receive_key = b""
        self._sent = self._received = 0
        self._cipher: Duplex | None = None

    @classmethod
    async def connect(cls, endpoint: Endpoint, service: str, secret: bytes | None) -> "Channel":
        channel = cls(*await asyncio.open_connection(endpoint.host, endpoint.port))
        await channel.shake_hands(service, secret, dialled=True)
        return channel

    @property
    def socket(self) -> socket.socket:
        sock: socket.socket = self._writer.get_extra_info("socket")
        return sock

    @property
    def unsent_bytes(self) -> int:
        """What the kernel has not taken yet, and would be lost with this process."""
        return self._writer.transport.get_write_buffer_size()

    async def shake_hands(self, service: str, secret: bytes | None, *, dialled: bool) -> None:
        """Has both ends prove the secret without sending it, and closes the channel if that fails."""
        # The blank line makes a web server answer.
        magic = _NAME + bytes([PROTOCOL_VERSION]) + derive_key(b"", service)[:4] + b"\r\n\r\n"
        try:
            handshake = Handshake(magic, secret, leaves_host(self.socket))
            self._writer.write(magic if dialled else handshake.greet())
            await self._expect_magic(magic, service)
            if dialled:
                _, has_key, nonce, _ = GREETING.unpack(magic + await self._read(GREETING.size - MAGIC_BYTES))
                if isinstance(secret, FoundSecret) and has_key != bool(secret):
                    if secret:
                        raise WrongSecret("it holds no secret")
                    handshake = Handshake(magic, secret.request_key)
                self._writer.write(handshake.answer_greeting(nonce)[MAGIC_BYTES:])
                proved = handshake.is_servers_proof(await self._read(PROOF_BYTES))
            else:
                answer = handshake.answer_hello(hello := magic + await self._read(HELLO.size - MAGIC_BYTES))
                if answer == REFUSAL and handshake.may_give_key_up(hello):
                    raise ConnectionResetError("this node may give its secret up")  # The caller dials again.
                self._writer.write(answer)
                proved = answer != REFUSAL
            if not proved:
                raise WrongSecret("it holds another secret")
            self._send_key, self._receive_key = handshake.keys(dialled=dialled)
            if handshake.encrypts:
                await load_cipher()
                self._cipher = Duplex(self._send_key, self._receive_key)
        except BaseException:
            self._writer.close()
            raise

    def send(self, message: object) -> None:
        """Queues the message without waiting. A peer that lets too much pile up is cut off."""
        if self.unsent_bytes > MAX_UNSENT_BYTES:
            self._writer.transport.abort()
        if not self._writer.is_closing():
            body = self._seal(codec.encode(message))
            self._writer.write(codec.HEADER.pack(len(body)) + body)

    async def receive(self, kind: Any) -> Any:
        size = codec.body_size(await self._read(codec.HEADER.size), MAX_MESSAGE_BYTES + SIGNATURE_BYTES)
        body = self._open(await self._read(size))
        if body is None:
            raise codec.Malformed("a message failed authentication")
        try:
            return codec.decode(body, kind)
        except codec.Malformed as error:
            raise codec.Malformed(f"a message is malformed: {error}") from None

    def detach(self) -> tuple[Socket, bytes, bytes]:
        """Hands over the connection, with new keys to send and to receive. Nothing may be on its way to this end."""
        sock = self.socket.dup()
        self._writer.close()
        return sock, derive_key(self._send_key, "detached"), derive_key(self._receive_key, "detached")

    def close(self) -> None:
        self._writer.close()

    def _seal(self, body: bytes) -> bytes:
        if self._cipher:
            return self._cipher.encrypt(body)
        self._sent += 1
        return sign(self._send_key, body, self._sent.to_bytes(8))

    def _open(self, sealed: bytes) -> bytes | None:
        if self._cipher:
            try:
                return self._cipher.decrypt(sealed)
            except Tampered:
                return None
        self._received += 1
        return verify(self._receive_key, sealed, self._received.to_bytes(8))

    async def _expect_magic(self, magic: bytes, service: str) -> None:
        # Byte by byte, since a stranger may send little and then wait.
        for place, expected in enumerate(magic):
            (found,) = await self._read(1)
            if found != expected and place == len(_NAME):
                raise OtherVersion(found)
            if found != expected:
                raise WrongService(f"it is no elaunch {service}")

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise Closed("the connection was closed") from None
