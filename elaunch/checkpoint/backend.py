"""Defines what the calls need from the node's holder under elaunch, and from a folder outside it."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from elaunch.checkpoint.commands import carry_out
from elaunch.checkpoint.layout import ShareRecord
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import Blob, CheckpointId, Damaged, RankShare, ShareInfo
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules.folder import CallStorage, Place
from elaunch.text import printable


class Copy(Protocol):
    """Reads one copy of one rank's share."""

    share: RankShare

    def read_into(self, blob: Blob, target: memoryview, offset: int) -> None:
        """Fill the target from that offset in the blob, or raise `Damaged` or `Unavailable`."""


class Found(NamedTuple):
    """Describes a checkpoint that has been verified."""

    checkpoint: CheckpointId
    shares: list[ShareInfo]  # by rank
    folder: Path | None  # in storage, if all of it was verified there


class Answer(NamedTuple):
    """Answers due(), and says how many calls after this one are false without asking."""

    due: bool
    quiet_calls: int
    last: bool  # the round ends after this save


class CheckpointBackend(Protocol):
    """Keeps a rank's checkpoints, and counts its saves and calls of due(), by which ranks pair theirs."""

    rank: int
    world_size: int

    def latest(self) -> Found | None:
        """Return the newest checkpoint, up to this rank's last save."""

    def save(self, step: int, payload: Payload, began_at: float, last: bool) -> None: ...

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


class StoredCopy:
    def __init__(self, place: Place, checkpoint: CheckpointId, rank: int) -> None:
        self._place = place
        self.record: ShareRecord = carry_out(CallStorage(place, Repository.record, (checkpoint, rank)))
        self.share = self.record.share

    def read_into(self, blob: Blob, target: memoryview, offset: int) -> None:
        arguments = (self.record.key_of(blob), offset, len(target))
        data = carry_out(CallStorage(self._place, Repository.read, arguments))
        if len(data) < len(target):
            raise Damaged(f"{blob.name} is cut short")
        target[:] = data


def say(text: str) -> None:
    print(f"elaunch: {printable(text)}", file=sys.stderr, flush=True)


class WaitNotice:
    """Says once that a call failed and is being tried again."""

    _said = False

    def __call__(self, error: Exception) -> None:
        if not self._said:
            self._said = True
            say(f"{error}; trying again")
