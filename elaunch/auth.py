"""The job's secret, and the keys that links derive from it."""

import hmac
import os

from elaunch.errors import ConfigError

__all__: list[str] = []

TOKEN_VARIABLE = "ELAUNCH_TOKEN"
ROUND_KEY_VARIABLE = "ELAUNCH_ROUND_KEY"
MAX_TOKEN_BYTES = 4096


def load_secret(token_file: str | None = None) -> bytes | None:
    """The secret from the file, else from the environment. Surrounding white space is no part of it."""
    if token_file is None:
        return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip()) or None
    try:
        with open(token_file, encoding="utf-8-sig") as file:
            text = file.read(MAX_TOKEN_BYTES + 1)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot read the token file {token_file}: {error}. Give --token-file a readable UTF-8 text file."
        ) from None
    if not text.strip() or len(text) > MAX_TOKEN_BYTES:
        raise ConfigError(
            f"the token file {token_file} must hold 1 to {MAX_TOKEN_BYTES} characters. "
            f"Make one with: openssl rand -hex 32 > {token_file}"
        )
    return text.strip().encode()


def derive_key(secret: bytes, *purpose: object) -> bytes:
    """A 32-byte key that reveals nothing about the secret or about keys for other purposes."""
    return hmac.digest(secret, "\0".join(map(str, ("elaunch", *purpose))).encode(), "sha256")


def worker_key() -> bytes | None:
    """The key for links between workers: the round's under the launcher, else one from ELAUNCH_TOKEN."""
    if round_key := os.environ.get(ROUND_KEY_VARIABLE):
        return bytes.fromhex(round_key)
    secret = load_secret()
    return derive_key(secret, "workers") if secret else None
