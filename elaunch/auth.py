"""The job's secret, and the keys that links derive from it."""

import hmac
import os

from elaunch.errors import ConfigError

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
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(MAX_SECRET_LENGTH + 1)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot read the {what} file {path} ({error}). Give a readable UTF-8 text file."
        ) from None
    if not text.strip() or len(text) > MAX_SECRET_LENGTH:
        raise ConfigError(
            f"the {what} file {path} is empty or too long. Put up to {MAX_SECRET_LENGTH} characters in it."
        )
    return text.strip()


def derive_key(secret: bytes, *purpose: object) -> bytes:
    """A 32-byte key that reveals nothing about the secret or about keys for other purposes."""
    return hmac.digest(secret, "\0".join(map(str, ("elaunch", *purpose))).encode(), "sha256")


def worker_key() -> bytes | None:
    """The key for links between workers: the round's under the launcher, else one from ELAUNCH_TOKEN."""
    if round_key := os.environ.get(ROUND_KEY_VARIABLE):
        return bytes.fromhex(round_key)
    secret = load_secret()
    return derive_key(secret, "workers") if secret else None
