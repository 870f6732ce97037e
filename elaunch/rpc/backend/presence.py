"""Learns from the job's store which workers have ended. Their links show that only late if their node is silent."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from elaunch import roles
from elaunch.store import Store, StoreError
from elaunch.store.prefix import unwrap

_LOOK_EVERY_S = 0.5


class Presence:
    """Each worker has a key that the agents delete once it has ended. In any other store, nobody is known to end."""

    def __init__(self, store: Store) -> None:
        base, prefix = unwrap(store)
        self._store = base if isinstance(base, roles.JobStore) else None
        self._prefix = f"{roles.OWNED}{prefix}"
        self._closed = threading.Event()

    def announce(self, rank: int) -> None:
        if self._store:
            self._store.set(self._key(rank), roles.as_owned())

    def withdraw(self, rank: int) -> None:
        if self._store:
            with suppress(StoreError):
                self._store.delete_key(self._key(rank))

    def ended(self, ranks: Iterable[int]) -> set[int]:
        """Returns those that have ended, of workers whose announcements this node has had."""
        store, keys = self._store, {rank: self._key(rank) for rank in ranks}
        if not store or not keys or store.check(list(keys.values())):
            return set()
        return {rank for rank, key in keys.items() if not store.check([key])}

    def watch(self, peers: Callable[[], set[int]], earlier: set[int], lose: Callable[[int], None]) -> None:
        if self._store:
            threading.Thread(
                target=self._watch, args=(peers, earlier, lose), name="elaunch-rpc-presence", daemon=True
            ).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, peers: Callable[[], set[int]], seen: set[int], lose: Callable[[int], None]) -> None:
        # A node that has been out of touch may hear from a new worker before its copy of the store has that key.
        while not self._closed.wait(_LOOK_EVERY_S):
            with suppress(StoreError):
                ended = self.ended(live := peers())
                for rank in ended & seen:
                    lose(rank)
                seen = live - ended

    def _key(self, rank: int) -> str:
        return f"{self._prefix}{rank}"
