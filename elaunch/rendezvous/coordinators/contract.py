"""All that the protocol needs from a coordinator: transactions, leases and watches, with etcd's meaning."""

from collections.abc import AsyncGenerator
from typing import Literal, Protocol

from msgspec import Struct

from elaunch.endpoints import Endpoint


class Entry(Struct, frozen=True, array_like=True):
    key: str
    value: bytes | None  # None: deleted
    created: int
    modified: int


class Compare(Struct, frozen=True, array_like=True):
    """An absent key has revision 0. `none_created_after` speaks of every key under the prefix `key`."""

    key: str
    test: Literal["created_at", "modified_at", "none_created_after"]
    revision: int


class Put(Struct, frozen=True, array_like=True):
    key: str
    value: bytes | None  # None deletes
    lease: int = 0


class Txn(Struct, frozen=True, array_like=True):
    """Writes if all compares hold. Reads the prefixes afterwards either way."""

    compares: tuple[Compare, ...] = ()
    puts: tuple[Put, ...] = ()
    reads: tuple[str, ...] = ()


class TxnResult(Struct, frozen=True, array_like=True):
    succeeded: bool
    revision: int
    entries: tuple[Entry, ...] = ()


class Unreachable(Exception):
    """The request failed. It may have been carried out all the same, now or later."""


class OverQuota(Unreachable):
    """The coordinator is full. It takes no writes, but still renews leases."""


class Coordinator(Protocol):
    """Calls raise `Unreachable`, or `ConfigError` when the settings are wrong."""

    @property
    def local_address(self) -> str | None:
        """The address from which this node reached the coordinator."""

    @property
    def hosted_here(self) -> bool: ...

    @property
    def endpoint(self) -> Endpoint | None:
        """Where an agent of the job serves it. None for etcd."""

    async def grant(self, lease: int, ttl_s: int, timeout_s: float) -> None:
        """Makes the lease with this id, unless it exists."""

    async def keep_alive(self, lease: int, timeout_s: float) -> bool:
        """Renews the lease. Returns False if it is dead."""

    async def revoke(self, lease: int, timeout_s: float) -> None: ...

    async def commit(self, txn: Txn, timeout_s: float) -> TxnResult: ...

    def watch(self, prefix: str, after_revision: int) -> AsyncGenerator[list[Entry], None]:
        """Yields changes in order and without gaps. It may end at any time: read again, then watch anew."""

    async def close(self, linger_s: float = 0) -> None:
        """Hangs up. A coordinator hosted here gives the other nodes `linger_s` to read the verdict and go."""
