"""A node's copy of the keys under one prefix.

Invariants:
- It is always the whole prefix as of one revision. Watches and replies overtake each other, so older news is dropped.
- Its revision never falls. Any sign that the coordinator has lost history sets `contradicted` for good.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from elaunch import __version__
from elaunch.errors import ConfigError
from elaunch.rendezvous.coordinators.contract import Entry
from elaunch.rendezvous.protocol.messages import Changed, Turn, Unwatch, Watch
from elaunch.rendezvous.protocol.records import FORMAT_VERSION

_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Versioned(msgspec.Struct):
    version: int
    release: str = ""


class View:
    def __init__(self, turn: Turn, watch: Watch, kind_of: Callable[[str], type | None]) -> None:
        self.watch = watch
        self.revision = 0  # no change up to here is missing; 0 before the first snapshot
        self.records: dict[str, Any] = {}  # in order of creation
        self.problem = ""
        self.contradicted = False  # the coordinator has lost history, as when it is started from a copy
        self._entries: dict[str, Entry] = {}
        self._changed: dict[str, None] = {}
        self._advanced_at = -math.inf
        self._watched_revision = 0  # how far the watch itself has come; replies may be ahead of it
        self._kind_of = kind_of
        turn.do(watch)

    def close(self, turn: Turn) -> None:
        turn.do(Unwatch(self.watch))

    def created(self, key: str) -> int:
        return self._entries[key].created if key in self._entries else 0

    def modified(self, key: str) -> int:
        return self._entries[key].modified if key in self._entries else 0

    def pop_changed_keys(self) -> Iterable[str]:
        """Returns the keys that have changed since the last call."""
        changed, self._changed = self._changed, {}
        return changed

    def take(self, change: Changed, now: float) -> None:
        if change.watch is not self.watch:
            return
        if change.snapshot_at is not None:
            self.contradicted |= change.snapshot_at < self._watched_revision
            self._watched_revision = change.snapshot_at
            self.take_snapshot(change.entries, change.snapshot_at, change.asked_at, now)
        else:
            # We have seen past such a change, and still hold the version before it.
            self.contradicted |= any(
                0 < self.modified(e.key) < e.modified <= self.revision for e in change.entries
            )
            self._watched_revision = change.entries[-1].modified
            self._apply(change.entries)
            self._advance(self._watched_revision, now)

    def take_snapshot(self, entries: Iterable[Entry], revision: int, asked_at: float, now: float) -> None:
        if revision < self.revision:
            self.contradicted |= asked_at > self._advanced_at  # a read is never older than what preceded it
            return
        present = {
            entry.key: entry
            for entry in entries
            if entry.key.startswith(self.watch.prefix) and self._kind_of(entry.key)
        }
        # Other users of a restored etcd may have pushed its revision past ours already.
        self.contradicted |= any(
            entry.modified <= self.revision and entry != self._entries.get(key)
            for key, entry in present.items()
        )
        self._apply([Entry(key, None, 0, revision) for key in self._entries if key not in present])
        self._apply(sorted(present.values(), key=lambda entry: entry.created))
        self._advance(revision, now)

    def _advance(self, revision: int, now: float) -> None:
        if revision > self.revision:
            self.revision, self._advanced_at = revision, now

    def _apply(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            kind = self._kind_of(entry.key)
            if entry.modified <= self.revision or kind is None:
                continue
            self._changed[entry.key] = None
            if entry.value is None or entry.created != self.created(entry.key):
                self._entries.pop(entry.key, None)
                self.records.pop(entry.key, None)
            if entry.value is None:
                continue
            self._entries[entry.key] = entry
            try:
                self.records[entry.key] = decode(entry.key, entry.value, kind)
            except ConfigError as error:
                self.records.pop(entry.key, None)
                self.problem = str(error)


def decode(key: str, value: bytes, kind: type) -> Any:
    try:
        record: Any = msgspec.json.decode(value, type=kind)
    except _UNREADABLE:
        try:
            record = msgspec.json.decode(value, type=_Versioned)
        except _UNREADABLE:
            record = _Versioned(0)
    if record.version > FORMAT_VERSION:
        writer = f"elaunch {record.release}" if getattr(record, "release", "") else "a later elaunch"
        raise ConfigError(
            f"the key {key} has format {record.version} of {writer}, and this is elaunch {__version__}. "
            "Upgrade elaunch on this node, or choose another --rdzv-id."
        )
    if not isinstance(record, kind):
        raise ConfigError(f"the key {key} is no elaunch record. Delete it, or choose another --rdzv-id.")
    return record
