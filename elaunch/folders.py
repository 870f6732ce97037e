"""Reads a folder's path or a bucket's URL as a user types it, without touching either, since they may hang."""

import importlib.util
import os
import re

from elaunch.errors import ConfigError

_URL = r"(?ai)(s3|gs|az)://([a-z0-9][a-z0-9._-]*)(/[^?#]*)?"
_MAX_CHARACTERS = 700  # A key has at most 1,024 bytes, and a step's names need the rest.


def is_url(folder: str) -> bool:
    return "://" in folder


def named_folder(name: str, text: str) -> str:
    """Return the absolute path or the URL, or raise `ConfigError` about the setting `name`."""
    if is_url(text) or re.match(r"(?i)(s3a?|gs|gcs|az):/", text):  # pathlib makes one slash of two
        return _bucket_url(name, text)
    if "\0" in text:
        raise ConfigError(
            f"{name} is {text!r}. Give a folder that every node has mounted, or a bucket's URL."
        )
    return os.path.abspath(os.path.expanduser(text))


def _bucket_url(name: str, text: str) -> str:
    """Return the URL in its one spelling, or raise `ConfigError` about the setting `name`.

    The error never repeats the text, which may hold a password or a token.
    """
    if not (match := re.fullmatch(_URL, text)):
        raise ConfigError(
            f"{name} is no bucket's URL. Give s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or a folder, "
            "and put credentials and endpoints in the cloud's usual variables."
        )
    parts = [part for part in (match[3] or "").split("/") if part]
    if {".", ".."} & set(parts) or not text.isprintable() or len(text.encode()) > _MAX_CHARACTERS:
        raise ConfigError(
            f"{name} has a path that a bucket cannot hold. Give up to {_MAX_CHARACTERS} printable characters, "
            "with no part that is . or .."
        )
    scheme = match[1].lower()
    if not all(map(importlib.util.find_spec, ("obstore", "botocore") if scheme == "s3" else ("obstore",))):
        raise ConfigError(
            f"{name} is a bucket, which needs a client. Install it with: pip install obstore botocore"
        )
    return "/".join((f"{scheme}://{match[2]}", *parts))
