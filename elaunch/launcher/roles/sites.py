"""The ports that this node holds for a site."""

import contextlib

from elaunch.endpoints import is_loopback, listen
from elaunch.launcher.roles.rules.records import Ports, Site
from elaunch.rendezvous.ports import PortClaim
from elaunch.store.server import StoreServer


class OpenedSite:
    """Claims the ports, or raises `ConfigError`."""

    def __init__(self, site: Site, ports: range, has_store: bool) -> None:
        self._host = site.address if is_loopback(site.address) else ""
        self._has_store = has_store
        self._store: StoreServer | None = None
        with contextlib.ExitStack() as stack:
            taken = []
            for _ in range(3 if has_store else 2):
                taken.append((claim := PortClaim.take(ports)).port)
                stack.callback(claim.release)
            self.ports, self._claims = Ports(taken[0], taken[1], taken[-1]), stack.pop_all()

    def serve_empty_store(self, key: bytes | None) -> None:
        """Raises `OSError`."""
        if self._store:
            self._store.close()
        if self._has_store:
            self._store = StoreServer(listen(self._host, self.ports.store), key)

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._claims.close()
