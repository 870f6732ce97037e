"""The switches of a mesh."""

import math
import os
from dataclasses import dataclass, field

from elaunch.errors import ConfigError
from elaunch.parsing import parse_truth

MIN_HEARTBEAT_S, MAX_HEARTBEAT_S = 0.1, 86_400.0


def _flag(variable: str, default: bool) -> bool:
    text = os.environ.get(variable, "").strip()
    return parse_truth(text, variable) if text else default


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        return float(text) if text else default
    except ValueError:
        raise ConfigError(f"{variable} is {text!r}. Set it to a number of seconds, such as 30.") from None


@dataclass(frozen=True)
class LinkOptions:
    """Each default comes from an environment variable."""

    # Off: links between hosts are still authenticated, but travel in clear.
    encrypt: bool = field(default_factory=lambda: _flag("ELAUNCH_LINK_ENCRYPT", True))
    # On: peers on this host are treated like those on any other.
    tcp_only: bool = field(default_factory=lambda: _flag("ELAUNCH_LINK_TCP_ONLY", False))
    # A peer that answers nothing for this long is lost. Holding the GIL does not count.
    heartbeat_timeout_s: float = field(default_factory=lambda: _seconds("ELAUNCH_LINK_TIMEOUT", 30.0))

    def __post_init__(self) -> None:
        limit = self.heartbeat_timeout_s
        if math.isnan(limit) or not MIN_HEARTBEAT_S <= limit <= MAX_HEARTBEAT_S:
            raise ConfigError(
                f"the heartbeat limit (ELAUNCH_LINK_TIMEOUT) is {limit}. "
                f"Give {MIN_HEARTBEAT_S} to {MAX_HEARTBEAT_S:.0f} seconds."
            )
