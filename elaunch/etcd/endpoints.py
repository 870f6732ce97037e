"""`host:port` as people type it, and why one cannot be reached."""

import ipaddress
import os
import re
from typing import NamedTuple

from elaunch.errors import ConfigError

_ENDPOINT = re.compile(
    r"(?:(?P<scheme>https?|tcp)://)?(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?/?",
    re.IGNORECASE | re.ASCII,
)


class Endpoint(NamedTuple):
    host: str
    port: int
    scheme: str = ""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoint(text: str, default_port: int | None = None) -> Endpoint:
    """Reads `[scheme://]host[:port]`. A missing host is localhost."""
    match = _ENDPOINT.fullmatch(text.strip())
    if match:
        port = int(match["port"]) if match["port"] else default_port
        host = match["ipv6"] or match["host"] or "localhost"
        labels_fit = all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))
        if port is not None and port < 65536 and labels_fit:
            return Endpoint(host, port, (match["scheme"] or "").lower())
    raise ConfigError(f"{text!r} is not an endpoint. Write HOST:PORT, or [ADDRESS]:PORT for IPv6.")


def parse_endpoints(text: str, default_port: int | None = None) -> list[Endpoint]:
    """Reads a list split by commas, semicolons or white space."""
    return [parse_endpoint(part, default_port) for part in re.findall(r"[^,;\s]+", text) or [""]]


def is_address(host: str) -> bool:
    """Whether this is a literal address rather than a name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return host.lower() == "localhost" or (is_address(host) and ipaddress.ip_address(host).is_loopback)


def describe_network_error(error: OSError) -> str:
    """asyncio words a failed connection as "Connect call failed", which hides the reason."""
    if (error.errno or 0) > 1:  # name look-ups have negative numbers, and TLS has 1
        return os.strerror(error.errno or 0)
    return error.strerror or str(error) or "no answer"
