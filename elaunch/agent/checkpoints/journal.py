"""The holder's latest snapshot, in memory that its agent owns. It has two slots, so a death in mid-write loses none."""

import os
import struct

import msgspec
from msgspec.structs import replace

from elaunch.agent.checkpoints.rules.holder import Snapshot
from elaunch.agent.checkpoints.rules.messages import ResumePlan
from elaunch.checkpoint.records import digest_of

_HEADER = struct.Struct("QQ32s")  # the number of the write, the size, and the digest
_SLOT_BYTES = 2**30  # the file is sparse


class Journal:
    def __init__(self, fd: int) -> None:
        self._fd, self._number, self._written = fd, 0, b""
        self._plan: tuple[ResumePlan | None, msgspec.Raw] = None, msgspec.Raw(msgspec.msgpack.encode(None))

    def read(self) -> Snapshot | None:
        for slot in (0, _SLOT_BYTES):
            if len(header := os.pread(self._fd, _HEADER.size, slot)) == _HEADER.size:
                number, size, digest = _HEADER.unpack(header)
                text = os.pread(self._fd, size, slot + _HEADER.size)
                if number > self._number and digest_of([text]).encode() == digest:
                    self._number, self._written = number, text
        if not self._written:
            return None
        snapshot, plan = msgspec.msgpack.decode(self._written, type=tuple[Snapshot, ResumePlan | None])
        return replace(snapshot, memory=replace(snapshot.memory, plan=plan))

    def write(self, snapshot: Snapshot) -> None:
        # A large job's plan is long and rarely changes, so it is encoded once.
        if (plan := snapshot.memory.plan) is not self._plan[0]:
            self._plan = plan, msgspec.Raw(msgspec.msgpack.encode(plan))
        rest = replace(snapshot, memory=replace(snapshot.memory, plan=None))
        if (text := msgspec.msgpack.encode((rest, self._plan[1]))) != self._written:
            self._number, self._written = self._number + 1, text
            header = _HEADER.pack(self._number, len(text), digest_of([text]).encode())
            os.pwritev(self._fd, [header, text], self._number % 2 * _SLOT_BYTES)
