"""The interface of collectives on small values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from elaunch.store.base import Timeout, Value


class ControlCollectives(ABC):
    """Every rank makes the matching call with the same key. A key works once per instance.

    Values are str or bytes, and come back as bytes in rank order. Any rank may be the root.
    """

    @abstractmethod
    def barrier(self, key: str, timeout: Timeout | None = None, block: bool = True) -> None:
        """Counts this rank as arrived and, with `block`, waits for all the others."""

    @abstractmethod
    def broadcast_send(self, key: str, data: Value, timeout: Timeout | None = None) -> None:
        """Leaves the root's `data` for the other ranks, without waiting for them."""

    @abstractmethod
    def broadcast_recv(self, key: str, timeout: Timeout | None = None) -> bytes:
        """Returns the root's data. All other ranks call it."""

    @abstractmethod
    def gather_send(self, key: str, data: Value, timeout: Timeout | None = None) -> None:
        """Leaves `data` for the root, without waiting for it. All other ranks call it."""

    @abstractmethod
    def gather_recv(self, key: str, data: Value, timeout: Timeout | None = None) -> list[bytes]:
        """Returns every rank's data to the root, its own included."""

    @abstractmethod
    def scatter_send(self, key: str, data: Sequence[Value], timeout: Timeout | None = None) -> bytes:
        """Leaves the root's `data[rank]` for each rank, and returns the root's own share."""

    @abstractmethod
    def scatter_recv(self, key: str, timeout: Timeout | None = None) -> bytes:
        """Returns this rank's share. All ranks but the root call it."""

    @abstractmethod
    def all_gather(self, key: str, data: Value, timeout: Timeout | None = None) -> list[bytes]:
        """Returns every rank's data."""

    @abstractmethod
    def all_sum(self, key: str, data: int, timeout: Timeout | None = None) -> int:
        """Returns the sum of every rank's integer."""
