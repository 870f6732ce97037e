"""Saves and loads through the node's holder, which lends the memory and does the rest in the background."""

import contextlib
import math
import os
import signal
import socket
import struct
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from elaunch.checkpoint import non_finite, unplaced, wire
from elaunch.checkpoint.backend import Answer, Copy, Found, StoredCopy
from elaunch.checkpoint.copying import Copying
from elaunch.checkpoint.holder_calls import HolderCall, OpenSave
from elaunch.checkpoint.mappings import Mappings
from elaunch.checkpoint.non_finite import Baseline
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.places import default_parent
from elaunch.checkpoint.records import Blob, CheckpointError, CheckpointId, RankShare, Unavailable
from elaunch.checkpoint.rules.folder import Place
from elaunch.worker import folder, section

T = TypeVar("T")

_ATTEMPTS = 3  # the agent replaces a holder that has died
_STOP_AGREEMENT_S = 4.0


class HolderClient:
    def __init__(self, rank: int, world_size: int, round: int) -> None:
        self.rank, self.world_size, self._caller = rank, world_size, (round, rank)
        self._address = "\0" + os.environ[folder.CHECKPOINT_SOCKET_VARIABLE]
        self._folder = Path(os.environ[folder.VARIABLE])
        self._mappings = Mappings()
        self._saves = 0

    def forget_mappings(self) -> None:
        self._mappings = Mappings()

    def latest(self) -> Found | None:
        with section("finding the checkpoint", math.inf):  # the holder's waits have their own deadlines
            chosen = self._ask(wire.Latest(*self._caller), wire.Chosen | None)
        if chosen is None:
            return None
        stored = Path(os.fsdecode(chosen.folder)) if chosen.folder else None
        return Found(chosen.checkpoint, chosen.shares, stored, chosen.was_chosen)

    def save(self, step: int, payload: Payload, baseline: Baseline, began_at: float, last: bool) -> None:
        # Holding such a worker here until the nodes have agreed makes its very next should_stop() true.
        awaits_stop = last and self._read_stop_cells()[0] > 0
        request = self._next_save(step, payload, None)

        def save(call: HolderCall) -> None:
            opened = self._open(call, request, payload, baseline)
            assert opened
            Copying(payload, opened.buffer).wait_for_gpus()
            opened.describe()
            opened.commit(time.monotonic() - began_at, awaits_stop)

        self._call(save)
        deadline = time.monotonic() + _STOP_AGREEMENT_S
        while awaits_stop and not self._read_stop_cells()[1] and time.monotonic() < deadline:
            time.sleep(0.002)

    def open_save(self, step: int, payload: Payload, baseline: Baseline, may_skip: bool) -> OpenSave | None:
        """Begin a save that the caller ends. With `may_skip`, it is skipped unless `prepare` has a buffer ready."""
        request = self._next_save(step, payload, self._mappings.inodes() if may_skip else None)

        def begin(call: HolderCall) -> OpenSave | None:
            opened = self._open(call, request, payload, baseline)
            return opened and opened.kept_open()

        return self._call(begin)

    def prepare(self, size: int | None, gpu: str | None) -> bool:
        """Get one more buffer ready for saves of that size, or of the last round's. Return whether there was one."""

        def prepare(call: HolderCall) -> bool:
            if capacity := call.ask(wire.Prepare(*self._caller, size, self._mappings.inodes()), int | None):
                self._mappings.get(call.fds[0], capacity, gpu, gradually=True)
            return bool(capacity)

        return self._call(prepare)

    @property
    def ready_buffers(self) -> int:
        return len(self._mappings.inodes())

    def _next_save(self, step: int, payload: Payload, ready: list[int] | None) -> wire.Save:
        self._saves += 1
        return wire.Save(*self._caller, _new_ticket(), step, payload.share, _is_in_sigterm_handler(), ready)

    def _open(
        self, call: HolderCall, request: wire.Save, payload: Payload, baseline: Baseline
    ) -> OpenSave | None:
        try:
            grant: wire.BufferGrant | None = call.ask(request, wire.BufferGrant | None)
        except CheckpointError as error:
            non_finite.judge(payload, baseline)
            named = os.environ.get(folder.CHECKPOINT_FOLDER_VARIABLE, "").partition("\n")[2]
            place = Place(os.fsencode(named or default_parent()))
            unplaced.rescue(place, None, (self._saves, request.step, self.world_size), payload, error)
        if not grant:
            return None
        mapping_began_at = time.monotonic()
        if call.fds or grant.spill:
            self._mappings.keep_only(grant.buffers if call.fds else ())
        buffer = self._mappings.get(call.fds[0], grant.capacity, payload.gpu) if call.fds else None
        return OpenSave(call, grant, buffer, payload, baseline, time.monotonic() - mapping_began_at)

    def skip_save(self) -> None:
        self._saves += 1
        self._ask(wire.SkipSave(*self._caller, _new_ticket()), None)

    def decide(self, calls: int) -> Answer:
        answer: Answer = self._ask(wire.Due(*self._caller, _new_ticket(), calls), Answer)
        return answer

    def copies(self, checkpoint: CheckpointId, rank: int) -> Iterator[Copy]:
        request = wire.Locate(*self._caller, checkpoint, rank, [])

        def locate(call: HolderCall) -> tuple[wire.Location | None, int]:
            return call.ask(request, wire.Location | None), call.fds.pop() if call.fds else -1

        while (found := self._call(locate))[0]:
            location, fd = found[0], found[1]
            if location.place:
                yield StoredCopy(location.place, checkpoint, rank)
            elif location.share and location.kind == "memory":
                yield _MemoryCopy(location.share, fd, location.stamp)
            elif location.share:
                yield _PeerCopy(location.share, self, checkpoint)
            request.failed.append(location.kind)

    def read_range(self, checkpoint: CheckpointId, rank: int, target: memoryview, offset: int) -> None:
        def read(call: HolderCall) -> None:
            call.ask(wire.ReadRange(*self._caller, checkpoint, rank, offset, len(target)), None)
            _read_from(call.fds[0], target, 0)

        self._call(read)

    def note_unreadable(self) -> None:
        self._ask(wire.Unreadable(*self._caller), None)

    def has_room(self, size: int) -> bool:
        return bool(self._ask(wire.HasRoom(*self._caller, size), bool))

    def scratch(self) -> Path:
        return self._folder.parent

    def _read_stop_cells(self) -> tuple[int, int]:
        """Return the calls of should_stop() so far, and the call from which it is true, or 0."""
        try:
            calls, stop_at = struct.unpack("qq", (self._folder / folder.STOP).read_bytes())
        except (OSError, struct.error):
            return 0, 0
        return calls, stop_at

    def _ask(self, request: wire.Request, reply_type: Any) -> Any:
        return self._call(lambda call: call.ask(request, reply_type))

    def _call(self, talk: Callable[[HolderCall], T]) -> T:
        for _ in range(_ATTEMPTS):
            try:
                with contextlib.closing(HolderCall(socket.socket(socket.AF_UNIX))) as call:
                    call.connect(self._address)
                    return talk(call)
            except ConnectionError as error:
                problem = error
        raise CheckpointError(
            f"cannot reach this node's checkpoint holder ({problem.strerror or problem}). "
            "See the agent's messages, and run workers in the agent's network namespace."
        )


class _MemoryCopy(Copy):
    """Reads a share from a buffer of this node's holder, and closes the descriptor when it is freed."""

    def __init__(self, share: RankShare, fd: int, stamp: tuple[int, bytes]) -> None:
        self.share, self._fd, self._stamp = share, fd, stamp
        self._starts = {blob.name: offset for blob, offset in share.layout()}
        weakref.finalize(self, os.close, fd)

    def read_into(self, blob: Blob, target: memoryview, offset: int) -> None:
        _read_from(self._fd, target, self._starts[blob.name] + offset)
        stamp_offset, stamp = self._stamp
        if os.pread(self._fd, len(stamp), stamp_offset) != stamp:
            raise Unavailable("its memory has been used again")


class _PeerCopy(Copy):
    def __init__(self, share: RankShare, client: HolderClient, checkpoint: CheckpointId) -> None:
        self.share, self._client, self._checkpoint = share, client, checkpoint
        self._starts = {blob.name: offset for blob, offset in share.layout()}

    def read_into(self, blob: Blob, target: memoryview, offset: int) -> None:
        for done in range(0, len(target), wire.MAX_RANGE_BYTES):
            part, start = target[done : done + wire.MAX_RANGE_BYTES], self._starts[blob.name] + offset + done
            self._client.read_range(self._checkpoint, self.share.rank, part, start)


def _read_from(fd: int, target: memoryview, offset: int) -> None:
    while len(target):
        if not (count := os.preadv(fd, [target], offset)):
            raise Unavailable("its memory has been freed")
        target, offset = target[count:], offset + count


def _is_in_sigterm_handler() -> bool:
    code = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
    return code is not None and any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def _new_ticket() -> int:
    return int.from_bytes(os.urandom(7))
