"""The embedded coordinator's data: keys with revisions and leases. No I/O and no clock of its own.

Invariants:
- Every commit or revocation that changes a key gets the next revision, and watchers hear of them in that order.
- A key under a lease goes when the lease does. A transaction that raises has changed nothing.
"""

import bisect
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Struct, field

from elaunch.rendezvous.coordinators.contract import Compare, Entry, Txn, TxnResult, Unreachable

Watcher = Callable[[list[Entry]], None]

HISTORY_REVISIONS = 4096
MAX_BYTES = 256 * 2**20
MAX_LEASES = 100_000
_ENTRY_OVERHEAD_BYTES = 256


class _Lease(Struct):
    ttl_s: int
    expires_at: float
    keys: dict[str, None] = field(default_factory=dict)  # ordered, so that simulations replay


class Keyspace:
    def __init__(self, revision: int = 1) -> None:
        self.revision = revision
        self.entries: dict[str, Entry] = {}
        self.leases: dict[int, _Lease] = {}
        self._lease_of: dict[str, int] = {}
        self._history: deque[list[Entry]] = deque(maxlen=HISTORY_REVISIONS)
        self._sorted_keys: list[str] = []
        # A heap. A lease that was renewed is put back when it is due.
        self._expiries: list[tuple[float, int]] = []
        self._prefix_of: dict[Watcher, str] = {}
        self._watchers: dict[str, dict[Watcher, None]] = {}  # by prefix, of which a job has two
        self._bytes = 0

    def grant(self, lease: int, ttl_s: int, now: float) -> None:
        if len(self.leases) >= MAX_LEASES:
            raise Unreachable(f"the coordinator holds its limit of {MAX_LEASES} leases")
        if lease not in self.leases:
            self.leases[lease] = _Lease(ttl_s, now + ttl_s)
            heapq.heappush(self._expiries, (now + ttl_s, lease))

    def keep_alive(self, lease: int, now: float) -> bool:
        if held := self.leases.get(lease):
            held.expires_at = now + held.ttl_s
        return held is not None

    def renew_all(self, now: float) -> None:
        """Renews every lease, since nobody is to blame for a keep-alive missed while the coordinator was away."""
        for lease in self.leases:
            self.keep_alive(lease, now)

    def revoke(self, lease: int) -> None:
        if held := self.leases.get(lease):
            self._publish([self._write(key, None, 0) for key in list(held.keys)])
            del self.leases[lease]
        if len(self._expiries) > 2 * MAX_LEASES:  # revoked leases stay in the heap until they are due
            self._expiries = sorted((held.expires_at, lease) for lease, held in self.leases.items())

    def expire(self, now: float) -> float:
        """Ends overdue leases, and says when the next may be due."""
        while self._expiries and self._expiries[0][0] <= now:
            _, lease = heapq.heappop(self._expiries)
            if (held := self.leases.get(lease)) and held.expires_at > now:
                heapq.heappush(self._expiries, (held.expires_at, lease))
            else:
                self.revoke(lease)
        return self._expiries[0][0] if self._expiries else math.inf

    def commit(self, txn: Txn) -> TxnResult:
        succeeded = all(map(self._holds, txn.compares))
        if succeeded:
            if any(put.lease and put.lease not in self.leases for put in txn.puts):
                raise Unreachable("requested lease not found")
            if self._bytes + sum(_size(put.key, put.value) for put in txn.puts) > MAX_BYTES:
                raise Unreachable(f"the coordinator holds its limit of {MAX_BYTES} bytes")
            puts = [put for put in txn.puts if put.value is not None or put.key in self.entries]
            self._publish([self._write(put.key, put.value, put.lease) for put in puts])
        found = {entry.key: entry for prefix in txn.reads for entry in self._under(prefix)}
        return TxnResult(succeeded, self.revision, tuple(found.values()))

    def watch(self, prefix: str, after_revision: int, watcher: Watcher) -> bool:
        """Adds a watcher and sends it what it missed. Returns False if the history does not reach back that far."""
        if not self.revision - len(self._history) <= after_revision <= self.revision:
            return False
        missed = list(itertools.islice(reversed(self._history), self.revision - after_revision))[::-1]
        if backlog := [entry for changes in missed for entry in changes if entry.key.startswith(prefix)]:
            watcher(backlog)
        self._prefix_of[watcher] = prefix
        self._watchers.setdefault(prefix, {})[watcher] = None
        return True

    def unwatch(self, watcher: Watcher) -> None:
        if (prefix := self._prefix_of.pop(watcher, None)) is not None:
            del self._watchers[prefix][watcher]
            if not self._watchers[prefix]:
                del self._watchers[prefix]

    def _under(self, prefix: str) -> Iterator[Entry]:
        keys = self._sorted_keys
        for place in range(bisect.bisect_left(keys, prefix), len(keys)):
            if not keys[place].startswith(prefix):
                return
            yield self.entries[keys[place]]

    def _holds(self, compare: Compare) -> bool:
        if compare.test == "none_created_after":
            return all(entry.created <= compare.revision for entry in self._under(compare.key))
        entry = self.entries.get(compare.key)
        if entry is None:
            return compare.revision == 0
        return compare.revision == (entry.created if compare.test == "created_at" else entry.modified)

    def _write(self, key: str, value: bytes | None, lease: int) -> Entry:
        revision = self.revision + 1
        old = self.entries.pop(key, None)
        self._bytes += _size(key, value) - (_size(key, old.value) if old else 0)
        if old_lease := self._lease_of.pop(key, 0):
            del self.leases[old_lease].keys[key]
        if value is None:
            if old:
                del self._sorted_keys[bisect.bisect_left(self._sorted_keys, key)]
            return Entry(key, None, 0, revision)
        if not old:
            bisect.insort(self._sorted_keys, key)
        if lease:
            self._lease_of[key] = lease
            self.leases[lease].keys[key] = None
        self.entries[key] = Entry(key, value, old.created if old else revision, revision)
        return self.entries[key]

    def _publish(self, changes: list[Entry]) -> None:
        if not changes:
            return
        self.revision += 1
        self._history.append(changes)
        for prefix, watchers in list(self._watchers.items()):
            if matching := [entry for entry in changes if entry.key.startswith(prefix)]:
                for watcher in list(watchers):
                    watcher(matching)


def _size(key: str, value: bytes | None) -> int:
    return 0 if value is None else len(key) + len(value) + _ENTRY_OVERHEAD_BYTES
