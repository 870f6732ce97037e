"""A card says who a worker is and how to reach it. Cards are signed, so the store need not be trusted."""

import ipaddress
import os
import socket
from pathlib import Path

import msgspec

from elaunch import auth, codec
from elaunch.errors import ConfigError

FORMAT = 4


class Card(msgspec.Struct, frozen=True):
    rank: int
    incarnation: int  # random, new with each mesh
    info: bytes  # whatever the mesh's user wants peers to know
    address: str
    ports: tuple[int, ...]  # one for each channel, then the watch channel's
    encrypted: bool
    network: str  # equal where Unix sockets connect; empty to say "TCP only"
    processes: str  # equal where process ids mean the same
    pid: int
    public_key: bytes  # X25519, new with each mesh
    format: int = FORMAT

    def sign(self, key: bytes, *link: int) -> bytes:
        """Signs the card for the store, or for the one link that its listener's incarnation, channel and id name.

        Without that tie, a card that was overheard could pass a stranger off as a peer on this host.
        """
        return auth.sign(auth.derive_key(key, "card", *link), codec.encode(self))

    @staticmethod
    def verify(key: bytes, signed: bytes, *link: int) -> "Card | None":
        """Returns the card, or None if it was signed with another key or for another link, or has another format."""
        if (body := auth.verify(auth.derive_key(key, "card", *link), signed)) is None:
            return None
        try:
            card: Card = codec.decode(body, Card)
        except codec.Malformed:
            return None
        return card if card.format == FORMAT else None

    def shares_network(self, other: "Card") -> bool:
        return bool(self.network) and self.network == other.network

    def encrypts_with(self, other: "Card") -> bool:
        return (self.encrypted or other.encrypted) and not self.shares_network(other)

    def shares_processes(self, other: "Card") -> bool:
        return self.shares_network(other) and self.processes == other.processes

    def tcp_endpoint(self, channel: int) -> str:
        return tcp_endpoint(self.address, self.ports[channel])


def card_key(rank: int) -> str:
    return f"card/{rank}"


def tcp_endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def unix_endpoint(incarnation: int, channel: int) -> str:
    # An abstract name: there is no file to clean up.
    return f"ipc://@elaunch-{incarnation:016x}-{channel}"


def host_identity() -> tuple[str, str]:
    """Returns a card's `network` and `processes`."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network, processes = (os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("net", "pid"))
    return f"{boot}/{network}", f"{processes}/{os.geteuid()}"


def local_address(toward: str | None = None) -> str:
    """Returns the address to publish: ELAUNCH_LOCAL_ADDR, else the one that reaches `toward`, else loopback."""
    chosen = os.environ.get("ELAUNCH_LOCAL_ADDR", "").strip().strip("[]")
    host = chosen or toward or "127.0.0.1"
    try:
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        family, _, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if chosen:
            return str(target[0])
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(target)  # picks a route and sends nothing
            return str(route.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot find this host's address from {host!r}: {error}. "
            "Set ELAUNCH_LOCAL_ADDR to an address of this host that its peers can reach."
        ) from None


def check_reachable(own: Card, peer: Card) -> None:
    """Refuses a pair whose settings keep them from talking over TCP."""
    if own.shares_network(peer):
        return
    if own.encrypted != peer.encrypted:
        raise ConfigError(
            f"ranks {own.rank} and {peer.rank} disagree on encryption. "
            "Give ELAUNCH_LINK_ENCRYPT the same value on every node."
        )
    for card in (own, peer):
        if own.network and peer.network and ipaddress.ip_address(card.address).is_loopback:
            raise ConfigError(
                f"ranks {own.rank} and {peer.rank} are on different hosts, but rank {card.rank} listens on "
                f"{card.address}. Set ELAUNCH_LOCAL_ADDR there to an address that its peers can reach."
            )
