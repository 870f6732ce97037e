"""What a table needs of each client, and the limit on the memory that clients may fill."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from elaunch.store.base import StoreError
from elaunch.store.requests import Reply

ENTRY_BYTES = 200  # about what Python spends on an entry, so that empty values fill the store too


class Client(ABC):
    # Set while the client waits: takes it off the waiting list and says what is missing.
    withdraw: Callable[[], Reply] | None = None

    @abstractmethod
    def deliver(self, reply: Reply) -> None:
        """Sends the reply. It must neither block nor call back into the table."""

    def answer(self, reply: Reply) -> None:
        self.withdraw = None
        self.deliver(reply)

    def give_up(self) -> None:
        if self.withdraw is not None:
            self.answer(self.withdraw())


class ByteBudget:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._used_bytes = 0

    def take(self, size_bytes: int) -> None:
        if self._used_bytes + size_bytes > self._capacity_bytes:
            raise StoreError(
                f"the store is full: its limit is {self._capacity_bytes / 2**20:g} MiB. "
                "Delete keys that are no longer needed, and have every rank take part in each collective."
            )
        self._used_bytes += size_bytes

    def give_back(self, size_bytes: int) -> None:
        self._used_bytes -= size_bytes
