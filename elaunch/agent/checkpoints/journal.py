"""Keeps the holder's latest snapshot in memory that its agent owns. A write never touches the one before."""

import os
import struct

import msgspec
from msgspec.structs import replace

from elaunch import codec
from elaunch.agent.checkpoints.rules.holder import Snapshot
from elaunch.agent.checkpoints.rules.messages import ResumePlan
from elaunch.checkpoint.records import digest_of

_HEADER = struct.Struct("QQQ32s")  # the number of the write, and the offset, size and digest of its text
_TEXTS_START = 2 * _HEADER.size
_Written = tuple[Snapshot, ResumePlan | None]


class Journal:
    def __init__(self, fd: int) -> None:
        self._fd, self._number, self._written = fd, 0, b""
        self._offset = _TEXTS_START
        self._plan: tuple[ResumePlan | None, msgspec.Raw] = None, codec.raw(None)

    def read(self) -> Snapshot | None:
        for slot in (0, _HEADER.size):
            if len(header := os.pread(self._fd, _HEADER.size, slot)) == _HEADER.size:
                number, offset, size, digest = _HEADER.unpack(header)
                text = os.pread(self._fd, size, offset)
                if number > self._number and digest_of([text]).encode() == digest:
                    self._number, self._offset, self._written = number, offset, text
        if not self._written:
            return None
        written: _Written = codec.decode(self._written, _Written)
        snapshot, plan = written
        return replace(snapshot, memory=replace(snapshot.memory, plan=plan))

    def write(self, snapshot: Snapshot) -> None:
        # A large job's plan is long and rarely changes, so it is encoded once.
        if (plan := snapshot.memory.plan) is not self._plan[0]:
            self._plan = plan, codec.raw(plan)
        rest = replace(snapshot, memory=replace(snapshot.memory, plan=None))
        if (text := codec.encode((rest, self._plan[1]))) != self._written:
            fits_before = _TEXTS_START + len(text) <= self._offset
            self._offset = _TEXTS_START if fits_before else self._offset + len(self._written)
            self._number, self._written = self._number + 1, text
            header = _HEADER.pack(self._number, self._offset, len(text), digest_of([text]).encode())
            os.pwrite(self._fd, text, self._offset)
            os.pwrite(self._fd, header, self._number % 2 * _HEADER.size)
