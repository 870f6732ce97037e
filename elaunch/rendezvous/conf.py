"""The keys of --rdzv-conf, read and checked."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from elaunch.auth import load_secret
from elaunch.errors import ConfigError
from elaunch.parsing import parse_seconds, parse_truth, parse_whole, quoted, split_list, warn
from elaunch.rendezvous.handler import RendezvousParameters
from elaunch.rendezvous.ports import DEFAULT_PORTS

MAX_NODES = 16384
MAX_LISTED_SIZES = 64  # The list is in every node's record.
MAX_LEASE_TTL_S = 10**6
MIN_SECRET_BYTES = 16
MIN_PORTS = 5  # one for agents, and two each for this round and the next

ETCD_ACCESS_KEYS = ("protocol", "ca_cert", "ssl_cert", "ssl_cert_key", "user", "password_file")

_KEYS = (
    *("join_timeout", "last_call_timeout", "quiet_window", "lease_ttl", "takeover_delay", "cool_down"),
    *("keep_alive_interval", "keep_alive_max_attempt", "is_host", "etcd_prefix"),
    *ETCD_ACCESS_KEYS,
    *("rank", "nnodes", "node_unit", "node_name", "ports", "token_file"),  # these have flags too
    *("close_timeout", "heartbeat_timeout", "read_timeout", "store_type"),  # torchrun's, of no use here
)
_ALIASES = {"timeout": "join_timeout", "cacert": "ca_cert", "cert": "ssl_cert", "key": "ssl_cert_key"}
_FLAGS = {"rank": "--node-rank", "node_unit": "--node-unit"}

# For torchrun's keys, the back ends under which it reads them. Under the others, no value may stop a job.
_READ_BY_TORCHRUN = {
    "timeout": ("static", "etcd"),
    "join_timeout": ("c10d", "etcd-v2"),
    "last_call_timeout": ("c10d", "etcd", "etcd-v2"),
    "keep_alive_interval": ("c10d", "etcd-v2"),
    "keep_alive_max_attempt": ("c10d", "etcd-v2"),
    "is_host": ("c10d",),
    "rank": ("static",),
}

_Value = TypeVar("_Value")


def parse_pairs(text: str, flag: str) -> dict[str, str]:
    """Reads `k=v,k=v`. Semicolons and line ends also separate."""
    pairs = {}
    for pair in filter(str.strip, re.split(r"[,;\n]", text)):
        key, _, value = map(str.strip, pair.partition("="))
        if not key or not value:
            raise ConfigError(
                f"{flag} has {quoted(pair.strip())}. Write KEY=VALUE pairs with commas between them."
            )
        pairs[key] = value
    return pairs


def parse_ports(text: str | None, least: int = MIN_PORTS) -> range:
    if text is None:
        return DEFAULT_PORTS
    match = re.fullmatch(r"\s*(\d{1,5})\s*[-:–]\s*(\d{1,5})\s*", text)
    ports = range(int(match[1]), int(match[2]) + 1) if match else range(0)
    if len(ports) < least or ports[0] < 1 or ports[-1] > 65535:
        raise ConfigError(f"--ports is {quoted(text)}. Give a range of {least} or more, such as 29510-29519.")
    return ports


def parse_sizes(value: object) -> tuple[int, ...]:
    """Reads a list of numbers of nodes, or its text, and returns them from the smallest up."""
    words = value if isinstance(value, list | tuple) else split_list(str(value))
    if not 1 <= len(words) <= MAX_LISTED_SIZES:
        raise ConfigError(
            f"--nnodes lists {len(words)} sizes. Give 1 to {MAX_LISTED_SIZES}, or MIN:MAX with --node-unit."
        )
    return tuple(sorted({parse_whole(word, "a size in --nnodes", 1, MAX_NODES) for word in words}))


class Conf:
    """Reads the settings. A bad value is an error, or only a warning where torchrun would never look at it."""

    def __init__(self, params: RendezvousParameters) -> None:
        self._backend = params.backend.strip().lower()
        self._given = {_normalized(key): value for key, value in params.config.items()}
        self._values = known_settings(params.config)
        for key in self._given:
            if key not in _KEYS and key not in _ALIASES:
                _warn_of_unknown(key)

    def text(self, key: str) -> str | None:
        return None if self._values.get(key) is None else str(self._values[key])

    def switch(self, key: str) -> bool | None:
        return self._read(key, parse_truth)

    def whole(self, key: str, least: int, most: int) -> int | None:
        return self._read(key, lambda value, source: parse_whole(value, source, least, most))

    def sizes(self) -> tuple[int, ...]:
        return self._read("nnodes", lambda value, _: parse_sizes(value)) or ()

    def seconds(self, key: str, default: float) -> float:
        seconds = self._read(key, lambda value, source: parse_seconds(value, source, 30))
        return default if seconds is None else seconds

    def lease_ttl_s(self, default: int) -> int:
        """Returns the lease's length. torchrun's keep-alive settings give one too: when a node counts as lost."""
        if self._values.keys() & {"keep_alive_interval", "keep_alive_max_attempt"}:
            attempts = self.whole("keep_alive_max_attempt", 1, 10**9) or 3
            product_s = math.ceil(self.seconds("keep_alive_interval", 5) * attempts)
            default = min(max(2, product_s), MAX_LEASE_TTL_S)
        return self.whole("lease_ttl", 2, MAX_LEASE_TTL_S) or default  # etcd grants no shorter lease

    def secret(self) -> bytes | None:
        secret = load_secret(self.text("token_file"))
        if secret and len(secret) < MIN_SECRET_BYTES:
            warn(
                f"the job's secret is shorter than {MIN_SECRET_BYTES} characters, so it may be guessed. "
                "Make one with: head -c 32 /dev/urandom | base64"
            )
        return secret

    def _read(self, key: str, parse: Callable[[Any, str], _Value]) -> _Value | None:
        if self._values.get(key) is None:
            return None
        typed = next(
            name for name in (key, *_ALIASES) if name in self._given and _ALIASES.get(name, name) == key
        )
        try:
            return parse(self._values[key], _FLAGS.get(key) or f"{typed} in --rdzv-conf")
        except ConfigError as error:
            if typed not in _READ_BY_TORCHRUN or self._backend in _READ_BY_TORCHRUN[typed]:
                raise
            warn(f"{error} It is ignored, as under torchrun.")
            return None


def known_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with each key in its one spelling, and without unknown keys."""
    values: dict[str, Any] = {}
    for given, value in config.items():
        key = _normalized(given)
        if key in _KEYS:
            values[key] = value
        elif key in _ALIASES:
            values.setdefault(_ALIASES[key], value)
    return values


def _normalized(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _warn_of_unknown(key: str) -> None:
    import difflib

    nearest = difflib.get_close_matches(key[:80], [*_KEYS, *_ALIASES], 1, cutoff=0)[0]
    warn(f"--rdzv-conf has no key {quoted(key)}, so it is ignored. Did you mean {nearest!r}?")
