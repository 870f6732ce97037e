"""The job's secret, and the keys that links derive from it."""

import hmac
import os

from elaunch.errors import ConfigError
from elaunch.files import read_text

__all__: list[str] = []

TOKEN_VARIABLE = "ELAUNCH_TOKEN"
ROUND_KEY_VARIABLE = "ELAUNCH_ROUND_KEY"
MAX_SECRET_LENGTH = 4096


def load_secret(token_file: str | None = None) -> bytes | None:
    """The secret from the file, else from the environment. Surrounding white space is no part of it."""
    if token_file is None:
        return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip()) or None
    return read_secret_file(token_file, "token").encode()


def read_secret_file(path: str, what: str) -> str:
    secret = read_text(path, f"{what} file", MAX_SECRET_LENGTH).strip()
    if not secret:
        raise ConfigError(f"the {what} file {path} is empty. Put the {what} in it.")
    return secret


def derive_key(secret: bytes, *purpose: object) -> bytes:
    """A 32-byte key that reveals nothing about the secret or about keys for other purposes."""
    return hmac.digest(secret, "\0".join(map(str, ("elaunch", *purpose))).encode(), "sha256")


def worker_key() -> bytes | None:
    """The key for links between workers: the round's under the launcher, else one from ELAUNCH_TOKEN."""
    if round_key := os.environ.get(ROUND_KEY_VARIABLE):
        return bytes.fromhex(round_key)
    secret = load_secret()
    return derive_key(secret, "workers") if secret else None


def refuse_open_listener(what: str) -> None:
    """Raise for a listener that other hosts could use without a key. In a job, the agent answers for that."""
    if "ELAUNCH_ROUND" not in os.environ:
        raise ConfigError(
            f"{what} would be open to anyone who reaches this host. Give all its processes the same {TOKEN_VARIABLE} "
            "or key=, or pass key=None if you trust the network."
        )
