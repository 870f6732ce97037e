"""Collectives on small values, through a store."""

import operator
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any, Self

from elaunch.collectives.control import ControlCollectives
from elaunch.collectives.key_collectives import KeyCollectives
from elaunch.collectives.ranks import check_rank, rank_from_env
from elaunch.errors import ConfigError
from elaunch.locks import Lock
from elaunch.store import Store, StoreError, StoreTimeout, connect
from elaunch.store.base import DEFAULT_TIMEOUT, Timeout, Value, listed, to_bytes, to_key, to_seconds
from elaunch.store.prefix import unwrap
from elaunch.store.requests import FROM_ROOT, Collective, CollectiveCall, pack_int, unpack_int
from elaunch.store.tablestore import TableStore


class StoreCollectives(ControlCollectives):
    """Runs collectives on any store, torch's too. Without a time-out of its own, a call uses the store's."""

    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        check_rank(0, world_size)
        self.rank = operator.index(rank)  # As in torch, only the collectives that use it check it.
        self.world_size = int(world_size)
        self._used = _UsedKeys()
        inner, prefix = unwrap(store)
        # A table runs a whole collective in one request. Any other store needs a few keys.
        self._backend: TableStore | KeyCollectives
        self._backend, self._prefix = (
            (inner, prefix) if isinstance(inner, TableStore) else (KeyCollectives(store), "")
        )

    @classmethod
    def from_env(cls, timeout: Timeout = DEFAULT_TIMEOUT) -> Self:
        """Makes collectives among all workers of this round."""
        rank, world_size = rank_from_env()
        return cls(connect(timeout), rank, world_size)

    def barrier(self, key: str, timeout: Timeout | None = None, block: bool = True) -> None:
        self._run(key, "barrier", None, None, timeout, waits=bool(block))

    def broadcast_send(self, key: str, data: Value, timeout: Timeout | None = None) -> None:
        self._run(key, "broadcast", _one_value, data, timeout, is_root=True, waits=False)

    def broadcast_recv(self, key: str, timeout: Timeout | None = None) -> bytes:
        return self._run(key, "broadcast", None, None, timeout)[0]

    def gather_send(self, key: str, data: Value, timeout: Timeout | None = None) -> None:
        self._run(key, "gather", _one_value, data, timeout, waits=False)

    def gather_recv(self, key: str, data: Value, timeout: Timeout | None = None) -> list[bytes]:
        return self._run(key, "gather", _one_value, data, timeout, is_root=True)

    def scatter_send(self, key: str, data: Sequence[Value], timeout: Timeout | None = None) -> bytes:
        self._run(key, "scatter", self._shares, data, timeout, is_root=True, waits=False)
        return to_bytes(data[self.rank])

    def scatter_recv(self, key: str, timeout: Timeout | None = None) -> bytes:
        return self._run(key, "scatter", None, None, timeout)[0]

    def all_gather(self, key: str, data: Value, timeout: Timeout | None = None) -> list[bytes]:
        return self._run(key, "all_gather", _one_value, data, timeout)

    def all_sum(self, key: str, data: int, timeout: Timeout | None = None) -> int:
        return unpack_int(self._run(key, "all_sum", _one_integer, data, timeout)[0])

    def _shares(self, data: Sequence[Value]) -> list[bytes]:
        if isinstance(data, str | bytes) or len(data) != self.world_size:
            raise ConfigError(f"scatter_send needs a list of {self.world_size} values, one for each rank.")
        return [to_bytes(share) for share in data]

    def _run(
        self,
        key: str,
        collective: Collective,
        encode: Callable[[Any], list[bytes]] | None,
        data: object,
        timeout: Timeout | None,
        is_root: bool = False,
        waits: bool = True,
    ) -> list[bytes]:
        name = to_key(self._prefix + to_key(key)) if self._prefix else to_key(key)
        try:
            if collective != "broadcast":
                check_rank(self.rank, self.world_size)
            values = encode(data) if encode else []
            timeout_s = self._backend._timeout_s if timeout is None else to_seconds(timeout)
        except Exception:
            # A used key is the first complaint, and a call that is refused uses up no key.
            if key in self._used:
                raise _already_used(key) from None
            raise
        if not self._used.add(key):
            raise _already_used(key)
        request = CollectiveCall(name, collective, self.rank, self.world_size, is_root, waits, values)
        reply = self._backend._call(request, timeout_s)
        if reply.missing is None:
            return reply.values
        if collective in FROM_ROOT:
            raise StoreTimeout(f"Wait timeout after {timeout_s:g} s -- no rank sent the {collective} {key!r}")
        error = StoreTimeout(
            f"{'barrier' if collective == 'all_sum' else collective} failed -- "
            f"missing ranks: {listed(reply.missing)}"
        )
        error.add_note(f"Rank {self.rank} waited {timeout_s:g} s at the key {key!r}.")
        raise error


class _UsedKeys:
    """A set in which `step1`, `step2`, ... take the room of one key, however long the job runs."""

    def __init__(self) -> None:
        self._edges: dict[str, list[int]] = {}  # by stem: each run of numbers' start and stop, ascending
        self._others: set[str] = set()
        self._lock = Lock()

    def __contains__(self, key: str) -> bool:
        return self._holds(key, *_split(key))

    def add(self, key: str) -> bool:
        """Adds the key, or returns False if it was there already."""
        stem, number = _split(key)
        with self._lock:
            if self._holds(key, stem, number):
                return False
            edges = self._edges.get(stem)
            if number < (edges[-1] if edges else 0):
                self._others.add(key)
            elif edges and number == edges[-1]:
                edges[-1] += 1
            else:
                self._edges.setdefault(stem, []).extend((number, number + 1))
            return True

    def _holds(self, key: str, stem: str, number: int) -> bool:
        return key in self._others or bisect(self._edges.get(stem, ()), number) % 2 == 1


def _split(key: str) -> tuple[str, int]:
    """Splits the final number off the key. That is -1 if the key has none, or pads it with zeros."""
    stem = key.rstrip("0123456789")
    digits = key[len(stem) :]
    plain = digits == "0" or (0 < len(digits) < 19 and digits[0] != "0")
    return stem, int(digits) if plain else -1


def _one_value(data: Value) -> list[bytes]:
    return [to_bytes(data)]


def _one_integer(data: int) -> list[bytes]:
    return [to_bytes(pack_int(operator.index(data)))]


def _already_used(key: str) -> StoreError:
    return StoreError(f"Key {key} has already been used")
