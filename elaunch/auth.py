"""The job's secret, the keys that links derive from it, signatures, and the identity of a local peer."""

import hmac
import os
import socket
import struct
from typing import NamedTuple

from elaunch.errors import ConfigError
from elaunch.files import read_text

__all__: list[str] = []

TOKEN_VARIABLE = "ELAUNCH_TOKEN"
ROUND_KEY_VARIABLE = "ELAUNCH_ROUND_KEY"
MAX_SECRET_LENGTH = 4096
SIGNATURE_BYTES = 32

_CREDENTIALS = struct.Struct("iII")


def load_secret(token_file: str | None = None) -> bytes | None:
    """Returns the secret from the file, else from the environment. Surrounding white space is no part of it."""
    if token_file is None:
        return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip()) or None
    return read_secret_file(token_file, "token").encode()


def read_secret_file(path: str, what: str) -> str:
    secret = read_text(path, f"{what} file", MAX_SECRET_LENGTH).strip()
    if not secret:
        raise ConfigError(f"the {what} file {path} is empty. Put the {what} in it.")
    return secret


def derive_key(secret: bytes, *purpose: object) -> bytes:
    """Returns a 32-byte key that reveals nothing about the secret or about keys for other purposes."""
    return hmac.digest(secret, "\0".join(map(str, ("elaunch", *purpose))).encode(), "sha256")


def sign(key: bytes, data: bytes, context: bytes = b"") -> bytes:
    """Returns a signature followed by the data. It holds only for this `context`, which is not sent."""
    return _signature(key, data, context) + data


def verify(key: bytes, signed: bytes, context: bytes = b"") -> bytes | None:
    """Returns the data that was given to `sign`, or None if the signature is wrong."""
    signature, data = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
    return data if hmac.compare_digest(signature, _signature(key, data, context)) else None


def _signature(key: bytes, data: bytes, context: bytes) -> bytes:
    return hmac.digest(key, len(context).to_bytes(4) + context + data, "sha256")


class LocalPeer(NamedTuple):
    pid: int  # 0 if the process is outside this pid namespace and those nested in it
    uid: int
    gid: int


def peer_of(sock: socket.socket) -> LocalPeer:
    """Asks the kernel who is at the other end of a Unix socket. Anyone can reach one with an abstract name."""
    answer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return LocalPeer(*_CREDENTIALS.unpack(answer))


def worker_key() -> bytes | None:
    """Returns the key for links between workers: the round's under the launcher, else one from ELAUNCH_TOKEN."""
    if round_key := os.environ.get(ROUND_KEY_VARIABLE):
        return bytes.fromhex(round_key)
    secret = load_secret()
    return derive_key(secret, "workers") if secret else None


def refuse_open_listener(what: str) -> None:
    """Raises for a listener that other hosts could use without a key. In a job, the agent answers for that."""
    if "ELAUNCH_ROUND" not in os.environ:
        raise ConfigError(
            f"{what} would be open to anyone who reaches this host. Give all its processes the same {TOKEN_VARIABLE} "
            "or key=, or pass key=None if you trust the network."
        )
