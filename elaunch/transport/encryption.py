"""Encryption of the data links between hosts: AES-128-GCM, with a key for each link.

A link is one-way. Its key comes from the mesh's key and an X25519 exchange between the two ends, whose key pairs
last as long as their meshes: a secret that leaks later does not open recorded traffic. Messages are numbered, and
the number is the nonce, so one that is altered, repeated, reordered or left out is noticed.
"""

import zmq
from zmq.utils import z85

from elaunch.auth import derive_key
from elaunch.codec import Buffer
from elaunch.net.cipher import Cipher, Tampered
from elaunch.transport.cards import Card
from elaunch.transport.wire import PREFIX, SEAL, SEAL_OFFSET

_KEY_BITS = 128
_MAX_UNSURE = 0xFFFF


class LinkKeys:
    """One mesh's key pair. It loads `cryptography` only once a link needs it."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.public, self._private = map(z85.decode, zmq.curve_keypair())

    def for_link(self, other: Card, sender: Card, receiver: Card, channel: int, link_id: int) -> bytes:
        """Returns the key of one link. `other` is whichever end this mesh is not."""
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

        own = X25519PrivateKey.from_private_bytes(self._private)
        shared = own.exchange(X25519PublicKey.from_public_bytes(other.public_key))
        return derive_key(
            self._key, "link", shared.hex(), sender.incarnation, receiver.incarnation, channel, link_id
        )


class Encryptor:
    """Numbers and encrypts a link's messages, on one thread at a time."""

    def __init__(self, key: bytes) -> None:
        self._encrypt = Cipher(key, _KEY_BITS).encrypt
        self._number = self._last_sent = 0

    def encrypt(self, prefix: bytes, body: bytes, data: Buffer | None = None) -> tuple[bytes, bytes]:
        """Returns two frames, of which the second is empty without `data`. Call `mark_sent` once they have gone."""
        self._number = number = self._number + 1  # first: after Ctrl-C a nonce may go unused, never twice
        prefix = prefix[:SEAL_OFFSET] + SEAL.pack(min(number - self._last_sent - 1, _MAX_UNSURE), number)
        first = prefix + self._encrypt(number, body, 0, prefix)
        return first, b"" if data is None else self._encrypt(number, data, 1)

    def mark_sent(self) -> None:
        self._last_sent = self._number


class Decryptor:
    """Decrypts a link's messages and checks their order, on one thread at a time."""

    def __init__(self, key: bytes) -> None:
        self._decrypt = Cipher(key, _KEY_BITS).decrypt
        self._last_read, self._may_skip = 0, False

    def decrypt(self, first: bytes, second: memoryview | None) -> tuple[bytes, memoryview | None]:
        """Returns the frames as they were before `encrypt`, or raises `Tampered`."""
        prefix = first[: PREFIX.size]
        num_unsure, number = SEAL.unpack_from(first, SEAL_OFFSET)
        num_skipped = number - self._last_read - 1
        if num_skipped < 0 or (num_skipped > num_unsure and not self._may_skip):
            raise Tampered
        body = self._decrypt(number, memoryview(first)[PREFIX.size :], 0, prefix)
        data = None if second is None else memoryview(self._decrypt(number, second, 1))
        self._last_read, self._may_skip = number, False
        return prefix + body, data

    def allow_gap(self) -> None:
        """Accepts a gap before the next message, since Ctrl-C may have cost this side one."""
        self._may_skip = True
