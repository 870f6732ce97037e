"""Defines what the calls need from the node's holder under elaunch, and from a folder outside it."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from elaunch.checkpoint.commands import carry_out, open_storage
from elaunch.checkpoint.layout import ShareRecord
from elaunch.checkpoint.non_finite import Baseline
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import Blob, CheckpointId, Damaged, RankShare, ShareInfo
from elaunch.checkpoint.repository import READ_BYTES, Repository
from elaunch.checkpoint.rules.folder import CallStorage, Place
from elaunch.checkpoint.storage import map_ahead
from elaunch.text import printable


class Copy(Protocol):
    """Reads one copy of one rank's share."""

    share: RankShare

    def read_into(self, blob: Blob, target: memoryview, offset: int) -> None:
        """Fill the target from that offset in the blob, or raise `Damaged` or `Unavailable`."""

    def fill(self, blob: Blob, targets: Iterable[memoryview]) -> Iterator[memoryview]:
        """Read the whole blob into these, one after another, and yield each once it is full."""
        offset = 0
        for target in targets:
            self.read_into(blob, target, offset)
            offset += len(target)
            yield target


class Found(NamedTuple):
    """Describes a checkpoint that has been verified."""

    checkpoint: CheckpointId
    shares: list[ShareInfo]  # by rank
    folder: Path | None  # in a mounted folder, if all of it was verified there
    was_chosen: bool  # the user named it, and so takes its values for good if it is marked


class Answer(NamedTuple):
    """Answers due(), and says how many calls after this one are false without asking."""

    due: bool
    quiet_calls: int
    last: bool  # the round ends after this save
    keep_every: int  # steps that are multiples of this stay in storage
    is_awaited: bool = False  # a user has asked for this save


class CheckpointBackend(Protocol):
    """Keeps a rank's checkpoints, and counts its saves and calls of due(), by which ranks pair theirs."""

    rank: int
    world_size: int

    def latest(self) -> Found | None:
        """Return the newest checkpoint, up to this rank's last save."""

    def save(self, step: int, payload: Payload, baseline: Baseline, began_at: float, last: bool) -> None: ...

    def skip_save(self) -> None:
        """Count a save that failed early, so that this rank's later ones still pair with the others'."""

    def decide(self, calls: int) -> Answer:
        """Say whether a save is due. `calls` counts the calls of due() since the last that asked."""

    def copies(self, checkpoint: CheckpointId, rank: int) -> Iterator[Copy]:
        """Yield the copies of a share, the nearest first."""

    def note_unreadable(self) -> None:
        """Record that a load could not read, so that a failure now is not held against the checkpoint."""

    def has_room(self, size: int) -> bool:
        """Return whether this process may take so much more memory."""

    def scratch(self) -> Path:
        """Return a folder that is removed when the round ends. Under elaunch, the node's ranks share it."""


class StoredCopy(Copy):
    def __init__(self, place: Place, checkpoint: CheckpointId, rank: int) -> None:
        self._place = place
        self.record: ShareRecord = carry_out(CallStorage(place, Repository.record, (checkpoint, rank)))
        self.share = self.record.share

    def read_into(self, blob: Blob, target: memoryview, offset: int) -> None:
        for _ in self._fill(blob, [target], offset, offset + len(target)):
            pass

    def fill(self, blob: Blob, targets: Iterable[memoryview]) -> Iterator[memoryview]:
        return self._fill(blob, targets, 0, blob.size)

    def _fill(self, blob: Blob, targets: Iterable[memoryview], start: int, stop: int) -> Iterator[memoryview]:
        def read(offset: int) -> memoryview:
            arguments = (self.record.key_of(blob), offset, size := min(READ_BYTES, stop - offset))
            if len(data := carry_out(CallStorage(self._place, Repository.read, arguments))) < size:
                raise Damaged(f"{blob.name} is cut short")
            return memoryview(data)

        parts = map_ahead(read, range(start, stop, READ_BYTES), open_storage(self._place).concurrency)
        part = memoryview(b"")
        for target in targets:
            done = 0
            while done < len(target):
                part = part or next(parts)
                size = min(len(part), len(target) - done)
                target[done : done + size], part, done = part[:size], part[size:], done + size
            yield target


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a log that is full or closed must not cost a save
        print(f"elaunch: {printable(text)}", file=sys.stderr, flush=True)


class WaitNotice:
    """Says once that a call failed and is being tried again."""

    _said = False

    def __call__(self, error: Exception) -> None:
        if not self._said:
            self._said = True
            say(f"{error}; trying again")
