"""The keys of --rdzv-conf, read and checked."""

import math
import re
from collections.abc import Mapping
from typing import Any

from elaunch.errors import ConfigError
from elaunch.parsing import parse_seconds
from elaunch.rendezvous.handler import RendezvousParameters
from elaunch.rendezvous.ports import DEFAULT_PORTS

MIN_PORTS = 5  # one for agents, and two each for this round and the next

ETCD_ACCESS_KEYS = ("protocol", "ca_cert", "ssl_cert", "ssl_cert_key", "user", "password_file")

_KEYS = (
    *("join_timeout", "last_call_timeout", "quiet_window", "lease_ttl", "takeover_delay", "cool_down"),
    *("keep_alive_interval", "keep_alive_max_attempt", "is_host", "etcd_prefix"),
    *ETCD_ACCESS_KEYS,
    *("rank", "node_unit", "node_name", "ports", "token_file"),  # these have flags too
    *("close_timeout", "heartbeat_timeout", "read_timeout", "store_type"),  # torchrun's, of no use here
)
_ALIASES = {"timeout": "join_timeout", "cacert": "ca_cert", "cert": "ssl_cert", "key": "ssl_cert_key"}


def parse_pairs(text: str, flag: str) -> dict[str, str]:
    """Reads `k=v,k=v`. Semicolons and line ends also separate."""
    pairs = {}
    for pair in filter(str.strip, re.split(r"[,;\n]", text)):
        key, _, value = map(str.strip, pair.partition("="))
        if not key or not value:
            raise ConfigError(f"{flag} has {pair.strip()!r}. Write KEY=VALUE pairs with commas between them.")
        pairs[key] = value
    return pairs


def parse_ports(text: str | None, least: int = MIN_PORTS) -> range:
    if text is None:
        return DEFAULT_PORTS
    match = re.fullmatch(r"\s*(\d{1,5})\s*[-:–]\s*(\d{1,5})\s*", text)
    ports = range(int(match[1]), int(match[2]) + 1) if match else range(0)
    if len(ports) < least or ports[0] < 1 or ports[-1] > 65535:
        raise ConfigError(f"--ports is {text!r}. Give a range of {least} or more, such as 29510-29519.")
    return ports


class Conf:
    def __init__(self, params: RendezvousParameters) -> None:
        self._values = known_settings(params.config)
        self._params = RendezvousParameters("", "", "", 1, 1, **self._values)

    def text(self, key: str) -> str | None:
        return None if self._values.get(key) is None else str(self._values[key])

    def switch(self, key: str) -> bool | None:
        return self._params.get_as_bool(key)

    def whole(self, key: str, least: int) -> int | None:
        number = self._params.get_as_int(key)
        if number is not None and number < least:
            raise ConfigError(f"{key} in --rdzv-conf is {number}. Give {least} or more.")
        return number

    def seconds(self, key: str, default: float) -> float:
        return parse_seconds(self._values.get(key, default), f"{key} in --rdzv-conf", 30)

    def lease_ttl_s(self, default: int) -> int:
        """torchrun's two keep-alive settings give the time after which a node counts as lost, as the lease does."""
        if self._values.keys() & {"keep_alive_interval", "keep_alive_max_attempt"}:
            attempts = self.whole("keep_alive_max_attempt", 1) or 3
            default = max(2, math.ceil(self.seconds("keep_alive_interval", 5) * attempts))
        return self.whole("lease_ttl", 2) or default  # etcd grants no shorter lease


def known_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """With each key in its one spelling."""
    values: dict[str, Any] = {}
    for given, value in config.items():
        key = given.strip().lower().replace("-", "_")
        if key in _KEYS:
            values[key] = value
        elif key in _ALIASES:
            values.setdefault(_ALIASES[key], value)
        else:
            import difflib

            nearest = difflib.get_close_matches(key, [*_KEYS, *_ALIASES], 1, cutoff=0)[0]
            raise ConfigError(f"--rdzv-conf has no key {given!r}. Did you mean {nearest!r}?")
    return values
