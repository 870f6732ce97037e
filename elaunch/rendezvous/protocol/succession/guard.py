"""Stands between a host's keys and their readers, and carries out `Open` and `Serve`.

Invariants:
- Nothing that follows a change of a replica's records is shown before `Serve` has named that change's revision.
- What is shown is shown in the order in which it happened.
"""

import math
from collections import deque
from collections.abc import Callable

import msgspec

from elaunch.rendezvous.coordinators.contract import Entry, Put, Txn
from elaunch.rendezvous.coordinators.keyspace import Keyspace
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.succession.messages import Replica, Serve, Stored


class Guard:
    """Fills an empty keyspace from the replica. `now` is on the clock of the keyspace's leases."""

    def __init__(
        self, keys: Keyspace, replica: Replica, settings: Settings, now: float, post: Callable[[Stored], None]
    ) -> None:
        self.serves_until = -math.inf
        self._keys, self._settings, self._opened, self._post = keys, settings, replica.opened, post
        self._changed_revision, self._shown_revision = 0, 0.0
        self._held_back: deque[tuple[int, Callable[[], object]]] = deque()
        if job := replica.job:
            records = ((settings.keys.job, msgspec.json.encode(job)), *replica.kept)
            keys.grant(job.run, settings.run_ttl_s, now)
            keys.commit(Txn(puts=tuple(Put(key, value, job.run) for key, value in records)))
        # The reports of a large round would swell the replica. Without one, its node counts as lost.
        self._kept = tuple(f"{settings.keys.kept}{rank}" for rank in range(settings.max_listed_nodes))
        self._copied = {settings.keys.job, *self._kept}
        keys.watch("", keys.revision, self._note)  # The first watcher hears of a change before any other.

    def show(self, send: Callable[[], object]) -> None:
        if self._changed_revision > self._shown_revision:
            self._held_back.append((self._changed_revision, send))
        else:
            send()

    def serve(self, order: Serve) -> None:
        self.serves_until, self._shown_revision = order.until, order.revision
        while self._held_back and self._held_back[0][0] <= order.revision:
            self._held_back.popleft()[1]()

    def _note(self, changes: list[Entry]) -> None:
        if any(entry.key in self._copied for entry in changes):
            entries, self._changed_revision = self._keys.entries, self._keys.revision
            job = entries.get(self._settings.keys.job)
            kept = tuple((key, entries[key].value or b"") for key in self._kept if key in entries)
            self._post(Stored(self._opened, self._changed_revision, job.value if job else None, kept))
