"""What the calls need from where checkpoints are kept: the node's holder under elaunch, and a folder outside it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import Blob, CheckpointId, Damaged, RankShare
from elaunch.checkpoint.schedule import Decision


class Copy(Protocol):
    """One copy of one blob."""

    def read_into(self, target: memoryview, offset: int) -> None:
        """Fills the target, or raises `Damaged` or `OSError`."""


class Found(NamedTuple):
    """A checkpoint that has been verified."""

    checkpoint: CheckpointId
    shares: list[RankShare]  # by rank
    folder: Path | None  # in storage, if all of it was verified there


class CheckpointBackend(Protocol):
    rank: int
    world_size: int

    def latest(self, saves: int) -> Found | None:
        """The newest, up to this process's save of that number."""

    def save(self, serial: int, step: int, payload: Payload, began_at: float, last: bool) -> None: ...

    def decide(self, call: int, saves: int) -> Decision: ...

    def copies(
        self, checkpoint: CheckpointId, share: RankShare, blob: Blob, whole: bool
    ) -> Iterator[AbstractContextManager[Copy]]:
        """The nearest first. `whole` says that the caller will read all of the blob."""

    def has_room(self, size: int) -> bool:
        """Whether this process may take so much more memory."""

    def scratch(self) -> Path:
        """A folder that is removed when the round ends. Under elaunch, the node's ranks share it."""


class FileCopy:
    """A blob that begins at `start` in a file. It owns the descriptor."""

    def __init__(self, fd: int, start: int = 0) -> None:
        self._fd, self._start = fd, start

    def __enter__(self) -> "FileCopy":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def read_into(self, target: memoryview, offset: int) -> None:
        while len(target):
            if not (count := os.preadv(self._fd, [target], self._start + offset)):
                raise Damaged("it is cut short")
            target, offset = target[count:], offset + count
