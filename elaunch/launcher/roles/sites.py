"""The ports that this node holds for a site."""

import contextlib

from elaunch.endpoints import is_loopback, listen
from elaunch.launcher.roles.rules.records import Ports, Site
from elaunch.rendezvous.ports import PortClaim
from elaunch.store.server import StoreServer


def open_site(
    site: Site, ports: range, key: bytes | None, has_store: bool
) -> tuple[Ports, contextlib.ExitStack]:
    """Claims the ports, and returns them with what releases them. Raises `ConfigError` or `OSError`."""
    with contextlib.ExitStack() as stack:
        taken = []
        for _ in range(3 if has_store else 2):
            taken.append((claim := PortClaim.take(ports)).port)
            stack.callback(claim.release)
        if has_store:
            listener = listen(site.address if is_loopback(site.address) else "", taken[2])
            stack.callback(StoreServer(listener, key).close)
        return Ports(taken[0], taken[1], taken[-1]), stack.pop_all()
