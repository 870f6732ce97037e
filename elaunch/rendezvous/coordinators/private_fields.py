"""Encrypts the fields of a record that may quote the user's program, for a coordinator that others can read.

The other fields stay readable, so that a node with another secret or release can say why it does not fit. A record
is JSON, in which a quote inside a string is escaped, so a field can be found without parsing the record.
"""

import binascii
import os
import re

from elaunch.auth import derive_key
from elaunch.net.cipher import Cipher, Tampered, load_cipher

# An encrypted field is this tag, which is its format's version, and then a salt and the text in base64.
_TAG = b"encrypt1"
_SALT_BYTES = 16
_FIELD = rb'("(summary|detail|why|problem|error_file|arguments)":")'
_CLEAR = re.compile(_FIELD + rb'((?:[^"\\]++|\\.)++)(?=")')
_ENCRYPTED = re.compile(_FIELD + _TAG + rb'((?:[\w+/]{4}|[\w+/]{2}[\w+/=]=){11,}+)(?=")')
_HIDDEN = b"(hidden without the job's secret)"


class PrivateFields:
    def __init__(self, secret: bytes | None) -> None:
        self._secret = secret

    async def encrypt(self, record: bytes) -> bytes:
        if not self._secret or not _CLEAR.search(record):
            return record
        await load_cipher()
        return _CLEAR.sub(self._encrypt, record)

    async def decrypt(self, record: bytes) -> bytes:
        """Returns the record as it was given to `encrypt`, with a placeholder for what another secret hides."""
        if _TAG not in record:
            return record
        await load_cipher()
        return _ENCRYPTED.sub(self._decrypt, record)

    def _encrypt(self, field: re.Match[bytes]) -> bytes:
        salt = os.urandom(_SALT_BYTES)
        sealed = self._cipher(salt).encrypt(0, field[3], clear=field[2])
        return field[1] + _TAG + binascii.b2a_base64(salt + sealed, newline=False)

    def _decrypt(self, field: re.Match[bytes]) -> bytes:
        try:
            data = binascii.a2b_base64(field[3])
            return field[1] + self._cipher(data[:_SALT_BYTES]).decrypt(0, data[_SALT_BYTES:], clear=field[2])
        except (Tampered, binascii.Error):
            return field[1] + (b"" if field[2] == b"arguments" else _HIDDEN)

    def _cipher(self, salt: bytes) -> Cipher:
        return Cipher(derive_key(self._secret or b"", "record", salt.hex()), 256)
