"""The switches of a mesh."""

import os
from dataclasses import dataclass, field

from elaunch.parsing import parse_seconds, parse_truth

_DEFAULT_HEARTBEAT_S = 30


def _flag(variable: str, default: bool) -> bool:
    text = os.environ.get(variable, "").strip()
    return parse_truth(text, variable) if text else default


def _heartbeat_s(value: object) -> float:
    source = "the heartbeat limit (ELAUNCH_LINK_TIMEOUT)"
    return parse_seconds(value, source, _DEFAULT_HEARTBEAT_S, least=0.1, most=86_400)


def _default_heartbeat_s() -> float:
    return _heartbeat_s(os.environ.get("ELAUNCH_LINK_TIMEOUT", "").strip() or _DEFAULT_HEARTBEAT_S)


@dataclass(frozen=True)
class LinkOptions:
    """Says how a mesh's links behave. Each default comes from an environment variable."""

    # Off: links between hosts are still authenticated, but travel in clear.
    encrypt: bool = field(default_factory=lambda: _flag("ELAUNCH_LINK_ENCRYPT", True))
    # On: peers on this host are treated like those on any other.
    tcp_only: bool = field(default_factory=lambda: _flag("ELAUNCH_LINK_TCP_ONLY", False))
    # A peer that answers nothing for this long is lost. Holding the GIL does not count.
    heartbeat_timeout_s: float = field(default_factory=_default_heartbeat_s)

    def __post_init__(self) -> None:
        _heartbeat_s(self.heartbeat_timeout_s)
