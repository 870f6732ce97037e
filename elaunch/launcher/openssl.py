"""Spares a job that stays on one host the loading of OpenSSL, which is an eighth of the agent's memory.

asyncio and hmac load it as they are imported, which is before the flags are read. Both also work without it: asyncio
then has no TLS, and hmac gives the same digests through Python's own, slower hashes.
"""

import importlib
import importlib.util
import sys

_LOADERS = ("ssl", "_hashlib")


def postpone() -> None:
    """Imports asyncio, hashlib and hmac as a Python without OpenSSL would. Later imports may load it as usual."""
    has_own_hashes = importlib.util.find_spec("_md5")  # Red Hat's builds leave them out.
    if not has_own_hashes or any(name in sys.modules for name in _LOADERS):
        return
    sys.modules.update(dict.fromkeys(_LOADERS))  # type: ignore[arg-type]
    try:
        for name in ("asyncio", "hashlib", "hmac"):
            importlib.import_module(name)
    finally:
        for name in _LOADERS:
            del sys.modules[name]


def load() -> None:
    """Undoes `postpone`. Call it before the agent runs."""
    if vars(sys.modules["asyncio.sslproto"])["ssl"] is None:
        for name in ("hashlib", "hmac", "asyncio.sslproto"):
            importlib.reload(sys.modules[name])
        for name in ("asyncio.base_events", "asyncio.selector_events"):
            vars(sys.modules[name])["ssl"] = sys.modules["ssl"]
