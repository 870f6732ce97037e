"""A node's copy of the keys under one prefix."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from elaunch.errors import ConfigError
from elaunch.rendezvous.coordinators.contract import Entry
from elaunch.rendezvous.protocol.messages import Changed, Turn, Unwatch, Watch
from elaunch.rendezvous.protocol.records import FORMAT_VERSION

_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Versioned(msgspec.Struct):
    version: int


class View:
    """Always the whole prefix as of one revision. Watches and replies overtake each other, so older news is dropped."""

    def __init__(self, turn: Turn, prefix: str, kind_of: Callable[[str], type | None]) -> None:
        self.watch = Watch(prefix)
        self.revision = 0  # no change up to here is missing; 0 before the first snapshot
        self.records: dict[str, Any] = {}  # in order of creation
        self.problem = ""
        self._entries: dict[str, Entry] = {}
        self._kind_of = kind_of
        turn.do(self.watch)

    def close(self, turn: Turn) -> None:
        turn.do(Unwatch(self.watch))

    def created(self, key: str) -> int:
        return self._entries[key].created if key in self._entries else 0

    def modified(self, key: str) -> int:
        return self._entries[key].modified if key in self._entries else 0

    def take(self, change: Changed) -> None:
        if change.watch is not self.watch:
            return
        if change.snapshot_at is not None:
            self.take_snapshot(change.entries, change.snapshot_at)
        else:
            self._apply(change.entries)
            self._advance(change.entries[-1].modified)

    def take_snapshot(self, entries: Iterable[Entry], revision: int) -> None:
        present = {entry.key: entry for entry in entries if entry.key.startswith(self.watch.prefix)}
        self._apply([Entry(key, None, 0, revision) for key in self._entries if key not in present])
        self._apply(sorted(present.values(), key=lambda entry: entry.created))
        self._advance(revision)

    def _advance(self, revision: int) -> None:
        self.revision = max(self.revision, revision)

    def _apply(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            kind = self._kind_of(entry.key)
            if entry.modified <= self.revision or kind is None:
                continue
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
        raise ConfigError(
            f"the key {key} has format {record.version}, and this elaunch reads up to {FORMAT_VERSION}. "
            "Upgrade elaunch on this node, or choose another --rdzv-id."
        )
    if not isinstance(record, kind):
        raise ConfigError(f"the key {key} is no elaunch record. Delete it, or choose another --rdzv-id.")
    return record
