"""AES-GCM for a one-way stream of numbered messages, such as a link between workers or a checkpoint's transfer."""

import struct
from typing import Any

from elaunch.auth import derive_key
from elaunch.codec import Buffer

TAG_BYTES = 16

_NONCE = struct.Struct("<QI")  # the message's number, and the part's
_MESSAGES_PER_KEY = 1 << 16  # so that a key covers little more than 64 GiB


_is_loaded = False


async def load_cipher() -> None:
    """Imports the library on a thread, so that making a `Cipher` opens no file on the agent's loop."""
    global _is_loaded
    if not _is_loaded:
        from elaunch.threads import in_thread

        await in_thread(lambda: Cipher(b"", 256))
        _is_loaded = True


class Tampered(ConnectionError):
    """What arrived is not the stream's next message."""


class Cipher:
    """Encrypts or decrypts one stream, on one thread at a time.

    The key must be this stream's alone, and no pair of `number` and `part` may be encrypted twice.
    """

    def __init__(self, key: bytes, key_bits: int) -> None:
        # The library is slow to import, and most jobs encrypt nothing.
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._aes_gcm, self._invalid_tag = AESGCM, InvalidTag
        self._key, self._key_bytes = key, key_bits // 8
        self._current: tuple[int, Any] = (-1, None)

    def encrypt(self, number: int, data: Buffer, part: int = 0, clear: bytes | None = None) -> bytes:
        """Returns the encrypted data and its tag. The tag also covers `clear`, which travels unencrypted."""
        sealed: bytes = self._for(number).encrypt(_NONCE.pack(number, part), data, clear)
        return sealed

    def decrypt(self, number: int, sealed: Buffer, part: int = 0, clear: bytes | None = None) -> bytes:
        try:
            data: bytes = self._for(number).decrypt(_NONCE.pack(number, part), sealed, clear)
        except self._invalid_tag:
            raise Tampered("a message failed authentication") from None
        return data

    def _for(self, number: int) -> Any:
        if (epoch := number // _MESSAGES_PER_KEY) != self._current[0]:
            self._current = epoch, self._aes_gcm(derive_key(self._key, epoch)[: self._key_bytes])
        return self._current[1]


class Duplex:
    """Encrypts both directions of a connection that delivers every message, in order."""

    def __init__(self, send_key: bytes, receive_key: bytes) -> None:
        self._sending, self._receiving = Cipher(send_key, 256), Cipher(receive_key, 256)
        self._sent = self._received = 0

    def encrypt(self, data: Buffer) -> bytes:
        self._sent += 1
        return self._sending.encrypt(self._sent, data)

    def decrypt(self, sealed: Buffer) -> bytes:
        self._received += 1
        return self._receiving.decrypt(self._received, sealed)
