"""Under elaunch: the node's holder lends the memory, and does all the rest in the background."""

import contextlib
import mmap
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from elaunch.checkpoint import wire
from elaunch.checkpoint.backend import Copy, FileCopy, Found
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import Blob, CheckpointError, CheckpointId, Damaged, RankShare
from elaunch.checkpoint.schedule import Decision
from elaunch.checkpoint.storage import Storage
from elaunch.worker import folder

T = TypeVar("T")

_ATTEMPTS = 3  # the agent replaces a holder that has died
_STOP_AGREEMENT_S = 4.0


class _HolderCall:
    """It waits without a time-out: the holder has one for each thing that it waits for, and the agent watches it."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.fds: list[int] = []

    def ask(self, message: object, reply_type: Any) -> Any:
        body = msgspec.msgpack.encode(message)
        self._socket.sendall(len(body).to_bytes(4) + body, socket.MSG_NOSIGNAL)
        first, fds, _, _ = socket.recv_fds(self._socket, 1, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
        self.fds += fds
        data = self._read(int.from_bytes(first + self._read(3)))
        error, reply = msgspec.msgpack.decode(data, type=tuple[str, msgspec.Raw])
        if error:
            raise CheckpointError(error)
        return msgspec.msgpack.decode(reply, type=reply_type)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("it hung up")
            data += more
        return data


class HolderClient:
    def __init__(self, rank: int, world_size: int, round: int) -> None:
        self.rank, self.world_size, self._round = rank, world_size, round
        self._address = "\0" + os.environ[folder.CHECKPOINT_SOCKET_VARIABLE]
        self._folder = Path(os.environ[folder.VARIABLE])
        self._maps: dict[int, mmap.mmap] = {}  # by inode; a mapping that is reused is ten times as fast

    def forget_mappings(self) -> None:
        self._maps = {}

    def latest(self, saves: int) -> Found | None:
        chosen = self._ask(wire.Latest(self._round, saves), wire.Chosen | None)
        if chosen is None:
            return None
        return Found(chosen.checkpoint, chosen.shares, chosen.folder and Path(os.fsdecode(chosen.folder)))

    def save(self, serial: int, step: int, payload: Payload, began_at: float, last: bool) -> None:
        # Holding such a worker here until the nodes have agreed makes its very next should_stop() true.
        awaits_stop = last and self._read_stop_cells()[0] > 0

        def save(call: _HolderCall) -> None:
            grant: wire.BufferGrant = call.ask(
                wire.Save(self._round, serial, step, payload.share), wire.BufferGrant
            )
            once_s = grant.reserving_s
            if call.fds:
                mapping_began_at = time.monotonic()
                buffer = self._map(call.fds[0], grant.buffers)
                once_s += time.monotonic() - mapping_began_at
                payload.copy_to(memoryview(buffer))
            elif grant.storage:
                self._maps = {}
                _write_to_storage(os.fsdecode(grant.storage), grant, payload)
            call.ask(wire.CommitSave(time.monotonic() - began_at - once_s, awaits_stop), None)

        self._call(save)
        deadline = time.monotonic() + _STOP_AGREEMENT_S
        while awaits_stop and not self._read_stop_cells()[1] and time.monotonic() < deadline:
            time.sleep(0.002)

    def decide(self, call: int, saves: int) -> Decision:
        decision: Decision = self._ask(wire.Due(self._round, call, saves), Decision)
        return decision

    def copies(
        self, checkpoint: CheckpointId, share: RankShare, blob: Blob, whole: bool
    ) -> Iterator[AbstractContextManager[Copy]]:
        start = next(offset for each, offset in share.layout() if each is blob)
        request = wire.Locate(self._round, checkpoint, share.rank, whole, [])

        def locate(call: _HolderCall) -> tuple[wire.Location | None, int]:
            return call.ask(request, wire.Location | None), call.fds.pop() if call.fds else -1

        while True:
            location, fd = self._call(locate)
            if location is None:
                return
            if location.kind == "memory":
                yield FileCopy(fd, start)
            elif location.kind == "peer":
                yield contextlib.nullcontext(_PeerCopy(self, checkpoint, share.rank, start))
            else:
                path = Storage(os.fsdecode(location.root)).path(checkpoint, share.rank, blob)
                yield FileCopy(os.open(path, os.O_RDONLY))
            request.failed.append(location.kind)

    def read_range(self, checkpoint: CheckpointId, rank: int, target: memoryview, offset: int) -> None:
        def read(call: _HolderCall) -> None:
            call.ask(wire.ReadRange(self._round, checkpoint, rank, offset, len(target)), None)
            with FileCopy(call.fds.pop()) as copy:
                copy.read_into(target, 0)

        self._call(read)

    def has_room(self, size: int) -> bool:
        return bool(self._ask(wire.HasRoom(self._round, size), bool))

    def scratch(self) -> Path:
        return self._folder.parent

    def _read_stop_cells(self) -> tuple[int, int]:
        """The calls of should_stop() so far, and the call from which it is true, or 0."""
        try:
            calls, stop_at = struct.unpack("qq", (self._folder / folder.STOP).read_bytes())
        except (OSError, struct.error):
            return 0, 0
        return calls, stop_at

    def _map(self, fd: int, alive: list[int]) -> mmap.mmap:
        self._maps = {inode: mapped for inode, mapped in self._maps.items() if inode in alive}
        if (inode := os.fstat(fd).st_ino) not in self._maps:
            self._maps[inode] = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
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


class _PeerCopy:
    def __init__(self, client: HolderClient, checkpoint: CheckpointId, rank: int, start: int) -> None:
        self._client, self._checkpoint, self._rank, self._start = client, checkpoint, rank, start

    def read_into(self, target: memoryview, offset: int) -> None:
        try:
            for done in range(0, len(target), wire.MAX_RANGE_BYTES):
                part = target[done : done + wire.MAX_RANGE_BYTES]
                self._client.read_range(self._checkpoint, self._rank, part, self._start + offset + done)
        except CheckpointError as error:
            raise Damaged(str(error)) from None


def _write_to_storage(root: str, grant: wire.BufferGrant, payload: Payload) -> None:
    try:
        Storage(root).write(grant.checkpoint, grant.run, payload.share, payload.chunks)
    except OSError as error:
        raise CheckpointError(
            f"step {grant.checkpoint.step} fits neither in memory nor in {root} ({error.strerror}). Make room there."
        ) from None
