"""Key-value stores for workers, with the method names of torch's."""

from typing import TYPE_CHECKING

from elaunch.store.base import Store, StoreError, StoreTimeout, StoreUnavailable
from elaunch.store.local import HashStore
from elaunch.store.prefix import PrefixStore
from elaunch.store.tcp import TCPStore, connect

__all__ = [
    "EtcdStore",
    "HashStore",
    "PrefixStore",
    "Store",
    "StoreError",
    "StoreTimeout",
    "StoreUnavailable",
    "TCPStore",
    "connect",
]

if TYPE_CHECKING:
    from elaunch.store.etcd import EtcdStore
else:

    def __getattr__(name):
        """Loads the HTTP client only for those who use etcd."""
        if name != "EtcdStore":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from elaunch.store.etcd import EtcdStore

        return EtcdStore
