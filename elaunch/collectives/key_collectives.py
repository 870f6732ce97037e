"""Collectives made of plain keys, for stores that cannot run them themselves."""

import time

import msgspec

from elaunch import codec
from elaunch.store import Store, StoreError, StoreTimeout
from elaunch.store.base import to_seconds, to_timedelta
from elaunch.store.requests import DONE, FROM_ROOT, CollectiveCall, Reply, pack_int, unpack_int
from elaunch.timing import backoff


class _Entry(msgspec.Struct, array_like=True):
    collective: str
    world_size: int
    rank: int
    value: bytes
    gave_up: bool = False


class KeyCollectives:
    """Each rank writes an entry and reads those that it needs. The last one to leave deletes them all."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def _timeout_s(self) -> float:
        return to_seconds(self._store.timeout)

    def _call(self, request: CollectiveCall, timeout_s: float) -> Reply:
        deadline = time.monotonic() + timeout_s
        self._await_earlier_use(request, deadline)
        own_value = b"" if request.collective in FROM_ROOT else b"".join(request.values)
        if request.is_member:
            self._store.set(_slot(request, request.rank), _entry(request, own_value))
        if request.is_root:
            self._act_as_root(request)
        reply = self._collect(request, deadline) if request.waits else DONE
        if not request.is_member:
            return reply
        if reply.missing is not None:
            self._store.set(_slot(request, request.rank), _entry(request, own_value, gave_up=True))
        elif self._store.add(_slot(request, "left"), 1) == request.world_size:
            # The counter goes last: while it is full, a new use of the key waits.
            for name in (
                *_shares(request),
                *_entries(request),
                _slot(request, "root"),
                _slot(request, "left"),
            ):
                self._store.delete_key(name)
        return reply

    def _await_earlier_use(self, request: CollectiveCall, deadline: float) -> None:
        """Waits until the slowest rank is done with any earlier use of the key, by another instance."""
        store, own, pauses = self._store, _slot(request, request.rank), backoff(0.002, 0.1)
        while True:
            # A read that cannot block: a missing key comes back as the expected value.
            entry = store.compare_set(own, b"?", b"?")
            if entry != b"?" and codec.decode(entry, _Entry).gave_up:
                return
            if entry == b"?" and store.add(_slot(request, "left"), 0) < request.world_size:
                return
            if time.monotonic() >= deadline:
                raise StoreTimeout(
                    f"Wait timeout -- some ranks have not finished the last use of {request.key!r}"
                )
            time.sleep(next(pauses))  # a store cannot wait for a deletion

    def _act_as_root(self, request: CollectiveCall) -> None:
        root = int(self._store.compare_set(_slot(request, "root"), "", str(request.rank)))
        if root != request.rank:
            raise _disagreement(request, f"ranks {root} and {request.rank} are both the root")
        if request.collective in FROM_ROOT:
            for name, value in zip(_shares(request), request.values, strict=True):
                self._store.set(name, _entry(request, value))

    def _collect(self, request: CollectiveCall, deadline: float) -> Reply:
        if request.collective in FROM_ROOT:
            names = [_slot(request, f"share{request.rank if request.collective == 'scatter' else 0}")]
        else:
            names = _entries(request)
        try:
            self._store.wait(names, to_timedelta(deadline - time.monotonic()))
        except RuntimeError as error:  # torch's stores have no class for time-outs
            if isinstance(error, StoreError) and not isinstance(error, StoreTimeout):
                raise
            if missing := [rank for rank, name in enumerate(names) if not self._store.check([name])]:
                return Reply(missing=missing)
        entries = [codec.decode(value, _Entry) for value in self._store.multi_get(names)]
        for entry in entries:
            if (entry.collective, entry.world_size) != (request.collective, request.world_size):
                raise _disagreement(
                    request,
                    f"rank {entry.rank} called {entry.collective} with world size {entry.world_size}, "
                    f"rank {request.rank} called {request.collective} with world size {request.world_size}",
                )
        values = [entry.value for entry in entries]
        return Reply([pack_int(sum(map(unpack_int, values)))] if request.collective == "all_sum" else values)


def _slot(request: CollectiveCall, name: int | str) -> str:
    return f"collectives-v1/{name}/{request.key}"


def _entries(request: CollectiveCall) -> list[str]:
    return [_slot(request, rank) for rank in range(request.world_size)]


def _shares(request: CollectiveCall) -> list[str]:
    count = {"broadcast": 1, "scatter": request.world_size}.get(request.collective, 0)
    return [_slot(request, f"share{rank}") for rank in range(count)]


def _entry(request: CollectiveCall, value: bytes, gave_up: bool = False) -> bytes:
    return codec.encode(_Entry(request.collective, request.world_size, request.rank, value, gave_up))


def _disagreement(request: CollectiveCall, problem: str) -> StoreError:
    return StoreError(f"ranks disagree on key {request.key}: {problem}")
