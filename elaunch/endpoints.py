"""`host:port` as people type it, and the socket calls that every layer makes with one."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple

from elaunch.errors import ConfigError
from elaunch.parsing import split_list

__all__: list[str] = []

LOOPBACK = "127.0.0.1"
BACKLOG = 4096
ETCD_PORT = 2379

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
    return [parse_endpoint(part, default_port) for part in split_list(text) or [""]]


def is_address(host: str) -> bool:
    """Returns whether this is a literal address rather than a name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return host.lower() == "localhost" or (is_address(host) and ipaddress.ip_address(host).is_loopback)


def leaves_host(sock: socket.socket) -> bool:
    """Returns whether the connection's packets go beyond the loopback interface."""
    if sock.family == socket.AF_UNIX:
        return False
    peer = sock.getpeername()[0]
    return peer != sock.getsockname()[0] and not is_loopback(peer.removeprefix("::ffff:"))


def listen(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on an address or localhost. The empty host means all, in both families."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in host else socket.AF_INET
    address = LOOPBACK if host.lower() == "localhost" else host
    return socket.create_server((address, port), family=family, backlog=BACKLOG, dualstack_ipv6=dual)


def probe_when_idle(sock: socket.socket, after_s: int, every_s: int, probes: int) -> None:
    """Has the kernel end the connection once the other host has vanished. A busy peer's kernel still answers."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, after_s)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, every_s)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)


def describe_network_error(error: BaseException) -> str:
    """Returns why a connection failed. asyncio's own words, "Connect call failed", hide the reason."""
    if not isinstance(error, OSError):  # the other end has said why
        return str(error)
    if (error.errno or 0) > 1:  # name look-ups have negative numbers, and TLS has 1
        return os.strerror(error.errno or 0)
    return error.strerror or str(error) or "no answer"
