"""Saves and loads through the node's holder, which lends the memory and does the rest in the background."""

import math
import mmap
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

import msgspec

from elaunch import codec
from elaunch.checkpoint import non_finite, unplaced, wire
from elaunch.checkpoint.backend import Answer, Copy, Found, StoredCopy, WaitNotice, say
from elaunch.checkpoint.commands import run_rules
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.places import default_parent, writer_of
from elaunch.checkpoint.records import Blob, CheckpointError, CheckpointId, RankShare, Unavailable
from elaunch.checkpoint.rules import direct
from elaunch.checkpoint.rules.folder import FolderRules, Place
from elaunch.checkpoint.rules.tasks import Tasks
from elaunch.worker import folder, section

T = TypeVar("T")

_ATTEMPTS = 3  # the agent replaces a holder that has died
_STOP_AGREEMENT_S = 4.0
_MAX_REPLY_BYTES = 2**30


class _HolderCall:
    """One call. Its deadline is the holder's, and the agent kills a holder that does not answer."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.fds: list[int] = []

    def ask(self, message: object, reply_type: Any) -> Any:
        self._socket.sendall(codec.frame(message), socket.MSG_NOSIGNAL)
        first, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
        self.fds += fds
        size = codec.body_size(first + self._read(codec.HEADER.size - len(first)), _MAX_REPLY_BYTES)
        error, may_pass, reply = codec.decode(self._read(size), tuple[str, bool, msgspec.Raw])
        if error:
            raise (Unavailable if may_pass else CheckpointError)(error)
        return codec.decode(reply, reply_type)

    def _read(self, size: int) -> memoryview:
        return codec.receive_into(self._socket, memoryview(bytearray(size)))


class HolderClient:
    def __init__(self, rank: int, world_size: int, round: int) -> None:
        self.rank, self.world_size, self._caller = rank, world_size, (round, rank)
        self._address = "\0" + os.environ[folder.CHECKPOINT_SOCKET_VARIABLE]
        self._folder = Path(os.environ[folder.VARIABLE])
        self._maps: dict[int, mmap.mmap] = {}  # by inode; a mapping that is reused is ten times as fast
        self._saves = 0

    def forget_mappings(self) -> None:
        self._maps = {}

    def latest(self) -> Found | None:
        with section("finding the checkpoint", math.inf):  # the holder's waits have their own deadlines
            chosen = self._ask(wire.Latest(*self._caller), wire.Chosen | None)
        if chosen is None:
            return None
        stored = Path(os.fsdecode(chosen.folder)) if chosen.folder else None
        return Found(chosen.checkpoint, chosen.shares, stored, chosen.was_chosen)

    def save(self, step: int, payload: Payload, began_at: float, last: bool) -> None:
        self._saves += 1
        # Holding such a worker here until the nodes have agreed makes its very next should_stop() true.
        awaits_stop = last and self._read_stop_cells()[0] > 0
        request = wire.Save(*self._caller, _new_ticket(), step, payload.share, _is_in_sigterm_handler())

        def save(call: _HolderCall) -> None:
            try:
                grant: wire.BufferGrant = call.ask(request, wire.BufferGrant)
            except CheckpointError as error:
                non_finite.judge(payload)
                named = os.environ.get(folder.CHECKPOINT_FOLDER_VARIABLE, "").partition("\n")[2]
                place = Place(os.fsencode(named or default_parent()))
                unplaced.rescue(place, None, (self._saves, step, self.world_size), payload, error)
            once_s = grant.reserving_s
            if call.fds:
                mapping_began_at = time.monotonic()
                buffer = self._map(call.fds[0], grant)
                once_s += time.monotonic() - mapping_began_at
                payload.copy_to(memoryview(buffer))
            elif grant.spill:
                self._maps = {}
                non_finite.judge(payload)
                _spill(grant.checkpoint, grant.spill, payload)
            call.ask(
                wire.CommitSave(time.monotonic() - began_at - once_s, awaits_stop, payload.share.non_finite),
                None,
            )

        self._call(save)
        deadline = time.monotonic() + _STOP_AGREEMENT_S
        while awaits_stop and not self._read_stop_cells()[1] and time.monotonic() < deadline:
            time.sleep(0.002)

    def skip_save(self) -> None:
        self._saves += 1
        self._ask(wire.SkipSave(*self._caller, _new_ticket()), None)

    def decide(self, calls: int) -> Answer:
        answer: Answer = self._ask(wire.Due(*self._caller, _new_ticket(), calls), Answer)
        return answer

    def copies(self, checkpoint: CheckpointId, rank: int) -> Iterator[Copy]:
        request = wire.Locate(*self._caller, checkpoint, rank, [])

        def locate(call: _HolderCall) -> tuple[wire.Location | None, int]:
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
        def read(call: _HolderCall) -> None:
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

    def _map(self, fd: int, grant: wire.BufferGrant) -> mmap.mmap:
        self._maps = {inode: mapped for inode, mapped in self._maps.items() if inode in grant.buffers}
        if (inode := os.fstat(fd).st_ino) not in self._maps:
            self._maps[inode] = mmap.mmap(fd, grant.capacity, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return self._maps[inode]

    def _ask(self, request: wire.Request, reply_type: Any) -> Any:
        return self._call(lambda call: call.ask(request, reply_type))

    def _call(self, talk: Callable[[_HolderCall], T]) -> T:
        for _ in range(_ATTEMPTS):
            with socket.socket(socket.AF_UNIX) as sock:
                call = _HolderCall(sock)
                try:
                    sock.settimeout(None)  # the script may have set a default
                    sock.connect(self._address)
                    if not wire.is_own_user(sock):
                        raise ConnectionRefusedError("another user has its socket")
                    return talk(call)
                except ConnectionError as error:
                    problem = error
                finally:
                    for fd in call.fds:
                        os.close(fd)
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


def _spill(checkpoint: CheckpointId, spill: wire.Spill, payload: Payload) -> None:
    async def write(tasks: Tasks) -> None:
        rules = FolderRules(tasks, spill.place, writer_of(None))
        rules.claimed = spill.run if spill.is_claimed else None
        share, content = payload.share, payload.chunks
        await direct.write(
            rules, checkpoint, spill.run, share, content, spill.spared, spill.in_use, WaitNotice(), say
        )

    run_rules(write)


def _is_in_sigterm_handler() -> bool:
    code = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
    return code is not None and any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def _new_ticket() -> int:
    return int.from_bytes(os.urandom(7))
