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
        """On the root: leaves `data` for the other ranks, without waiting for them."""

    @abstractmethod
    def broadcast_recv(self, key: str, timeout: Timeout | None = None) -> bytes:
        """On the other ranks: the root's data."""

    @abstractmethod
    def gather_send(self, key: str, data: Value, timeout: Timeout | None = None) -> None:
        """On the other ranks: leaves `data` for the root, without waiting for it."""

    @abstractmethod
    def gather_recv(self, key: str, data: Value, timeout: Timeout | None = None) -> list[bytes]:
        """On the root: every rank's data, its own included."""

    @abstractmethod
    def scatter_send(self, key: str, data: Sequence[Value], timeout: Timeout | None = None) -> bytes:
        """On the root: leaves `data[rank]` for each rank, and returns its own share."""

    @abstractmethod
    def scatter_recv(self, key: str, timeout: Timeout | None = None) -> bytes:
        """On the other ranks: this rank's share."""

    @abstractmethod
    def all_gather(self, key: str, data: Value, timeout: Timeout | None = None) -> list[bytes]:
        """Every rank's data."""

    @abstractmethod
    def all_sum(self, key: str, data: int, timeout: Timeout | None = None) -> int:
        """The sum of every rank's integer."""
