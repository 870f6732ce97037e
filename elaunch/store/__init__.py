"""Key-value stores for workers, with the method names of torch's."""

from elaunch.store.base import Store, StoreError, StoreTimeout, StoreUnavailable
from elaunch.store.local import HashStore
from elaunch.store.prefix import PrefixStore
from elaunch.store.tcp import TCPStore, connect

__all__ = [
    "HashStore",
    "PrefixStore",
    "Store",
    "StoreError",
    "StoreTimeout",
    "StoreUnavailable",
    "TCPStore",
    "connect",
]
