"""Encryption of the data links between hosts: AES-128-GCM, with a key for each link.

A link is one-way. Its key comes from the mesh's key and an X25519 exchange between the two ends, whose key pairs
last as long as their meshes: a secret that leaks later does not open recorded traffic. Messages are numbered, and
the number is the nonce, so one that is altered, repeated, reordered or left out is noticed.
"""

import struct
from typing import Any

import zmq
from zmq.utils import z85

from elaunch.auth import derive_key
from elaunch.transport.cards import Card
from elaunch.transport.wire import PREFIX, SEAL, SEAL_OFFSET, Buffer

_NONCE = struct.Struct("<QI")  # the message's number, and the frame's
_MESSAGES_PER_KEY = 1 << 16  # so that a key covers little more than 64 GiB
_KEY_BYTES = 16
_MAX_UNSURE = 0xFFFF


class Tampered(Exception):
    """What arrived is not the link's next message."""


class LinkKeys:
    """One mesh's key pair. It loads `cryptography` only once a link needs it."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.public, self._private = map(z85.decode, zmq.curve_keypair())

    def for_link(self, other: Card, sender: Card, receiver: Card, channel: int, link_id: int) -> bytes:
        """`other` is whichever end this mesh is not."""
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

        own = X25519PrivateKey.from_private_bytes(self._private)
        shared = own.exchange(X25519PublicKey.from_public_bytes(other.public_key))
        return derive_key(
            self._key, "link", shared.hex(), sender.incarnation, receiver.incarnation, channel, link_id
        )


class _End:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._current: tuple[int, Any] = (-1, None)

    def _cipher(self, number: int) -> Any:
        if (epoch := number // _MESSAGES_PER_KEY) != self._current[0]:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            self._current = epoch, AESGCM(derive_key(self._key, epoch)[:_KEY_BYTES])
        return self._current[1]


class Encryptor(_End):
    """For one thread at a time."""

    _number = _last_sent = 0

    def encrypt(self, prefix: bytes, body: bytes, data: Buffer | None = None) -> tuple[bytes, bytes]:
        """The two frames, of which the second is empty without `data`. Call `mark_sent` once they have gone."""
        self._number = number = self._number + 1  # first: after Ctrl-C a nonce may go unused, never twice
        prefix = prefix[:SEAL_OFFSET] + SEAL.pack(min(number - self._last_sent - 1, _MAX_UNSURE), number)
        encrypt = self._cipher(number).encrypt
        first = prefix + encrypt(_NONCE.pack(number, 0), body, prefix)
        return first, b"" if data is None else encrypt(_NONCE.pack(number, 1), data, None)

    def mark_sent(self) -> None:
        self._last_sent = self._number


class Decryptor(_End):
    """For one thread at a time."""

    _last_read = 0
    _may_skip = False

    def __init__(self, key: bytes) -> None:
        from cryptography.exceptions import InvalidTag

        super().__init__(key)
        self._invalid_tag = InvalidTag

    def decrypt(self, first: bytes, second: memoryview | None) -> tuple[bytes, memoryview | None]:
        """The frames as they were before `encrypt`."""
        prefix = first[: PREFIX.size]
        num_unsure, number = SEAL.unpack_from(first, SEAL_OFFSET)
        num_skipped = number - self._last_read - 1
        if num_skipped < 0 or (num_skipped > num_unsure and not self._may_skip):
            raise Tampered
        decrypt = self._cipher(number).decrypt
        try:
            body = decrypt(_NONCE.pack(number, 0), memoryview(first)[PREFIX.size :], prefix)
            data = None if second is None else memoryview(decrypt(_NONCE.pack(number, 1), second, None))
        except self._invalid_tag:
            raise Tampered from None
        self._last_read, self._may_skip = number, False
        return prefix + body, data

    def allow_gap(self) -> None:
        """Ctrl-C may have cost this side a message."""
        self._may_skip = True
