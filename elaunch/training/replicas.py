"""Splits the arrays that all ranks have alike between the ranks, and checks at each save that they still are alike.

Rank 0 assumes that they are, and gives each an owner, who stores it for all. Afterwards, in the background, it
publishes its digests, and the others compare. A difference costs that save, and from then on each rank stores its own.
"""

import contextlib
import json
import os
from functools import cached_property

from elaunch.store import Store, StoreError, connect

_MAX_OWNERS = 16  # a resume reads from each
_MIN_PART_BYTES = 2**20
_TIMEOUT_S = 30

Digests = dict[str, str]


class Replicas:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.differing: set[str] = set()
        self.is_usable = True  # until a rank fails to answer, as when it has left the loop

    def assign(self, sizes: dict[str, int], other_bytes: int) -> dict[str, int]:
        """Return each array's owner. Every node fetches an owner's whole share, so that must be mostly such arrays."""
        total = sum(sizes.values())
        count = max(1, min(self._world_size, _MAX_OWNERS, total // max(_MIN_PART_BYTES, other_bytes)))
        loads = {number * self._world_size // count: 0 for number in range(count)}
        owners = {}
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            owners[name] = owner = min(loads, key=loads.__getitem__)
            loads[owner] += sizes[name]
        return owners

    def new_topic(self) -> str:
        return f"elaunch.training/{os.urandom(8).hex()}"

    def confirm(self, topic: str, digests: Digests | None) -> bool:
        """On rank 0, return whether all other ranks have made their part of the save. Give None if it has not."""
        keys = [f"{topic}/{name}" for name in ("digests", "done", "replies", "count")]
        try:
            self._store.set(keys[0], json.dumps(digests))
            self._store.get(keys[1])
            replies = [json.loads(line) for line in self._store.get(keys[2]).splitlines()]
            for key in keys:
                self._store.delete_key(key)
        except StoreError:
            self.is_usable = False
            return False
        self.differing.update(name for _, names in replies for name in names)
        return all(counts for counts, _ in replies)

    def first_digests(self, topic: str) -> Digests | None:
        try:
            digests: Digests | None = json.loads(self._store.get(f"{topic}/digests"))
        except StoreError:
            return None
        return digests

    def reply(self, topic: str, counts: bool, differing: list[str]) -> None:
        with contextlib.suppress(StoreError):  # rank 0 then gives the save up
            self._store.append(f"{topic}/replies", json.dumps([counts, differing]) + "\n")
            if self._store.add(f"{topic}/count", 1) == self._world_size - 1:
                self._store.set(f"{topic}/done", "")

    @cached_property
    def _store(self) -> Store:
        return connect(_TIMEOUT_S)
