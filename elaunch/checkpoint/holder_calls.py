"""Makes one call from a worker to its holder. The call of a save lasts until its share has been copied."""

import os
import socket
from typing import Any

import msgspec

from elaunch import codec
from elaunch.checkpoint import non_finite, wire
from elaunch.checkpoint.backend import WaitNotice, say
from elaunch.checkpoint.commands import run_rules
from elaunch.checkpoint.mappings import Mapping
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.places import writer_of
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Unavailable
from elaunch.checkpoint.rules import direct
from elaunch.checkpoint.rules.folder import FolderRules
from elaunch.checkpoint.rules.tasks import Tasks

_MAX_REPLY_BYTES = 2**30


class HolderCall:
    """Its deadline is the holder's, and the agent kills a holder that does not answer."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._socket.settimeout(None)  # the script may have set a default
        self.fds: list[int] = []

    def connect(self, address: str) -> None:
        self._socket.connect(address)
        if not wire.is_own_user(self._socket):
            raise ConnectionRefusedError("another user has its socket")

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

    def duplicate(self) -> "HolderCall":
        return HolderCall(self._socket.dup())

    def close(self) -> None:
        self._socket.close()
        while self.fds:
            os.close(self.fds.pop())

    def _read(self, size: int) -> memoryview:
        return codec.receive_into(self._socket, memoryview(bytearray(size)))


class OpenSave:
    """Is a save that the holder has granted. Fill its buffer if it has one, `describe` it, and `commit` it."""

    def __init__(
        self,
        call: HolderCall,
        grant: wire.BufferGrant,
        buffer: Mapping | None,
        payload: Payload,
        baseline: non_finite.Baseline,
        mapping_s: float,
    ) -> None:
        self._call, self._grant, self._payload, self._baseline = call, grant, payload, baseline
        self.buffer = buffer
        self._once_s = grant.reserving_s + mapping_s  # later saves reuse the buffer

    def kept_open(self) -> "OpenSave":
        """Let this outlast the call in which it was granted. It must then be closed."""
        self._call = self._call.duplicate()
        return self

    def describe(self) -> None:
        """Give the share its baseline. If there was no memory for the share, write it to storage."""
        payload = self._payload
        if self.buffer:
            self._baseline.attach(payload, payload.share.content_in(self.buffer.data))
        elif self._grant.spill:
            non_finite.judge(payload, self._baseline)
            _spill(self._grant.checkpoint, self._grant.spill, payload)

    def commit(self, stall_s: float, awaits_stop: bool = False, is_tentative: bool = False) -> None:
        cost_s = max(0.0, stall_s - self._once_s)
        self._call.ask(wire.CommitSave(cost_s, awaits_stop, self._payload.share, is_tentative), None)

    def withdraw(self) -> None:
        self._call.ask(wire.CommitSave(0.0, False, None), None)

    def close(self) -> None:
        self._call.close()


def _spill(checkpoint: CheckpointId, spill: wire.Spill, payload: Payload) -> None:
    async def write(tasks: Tasks) -> None:
        rules = FolderRules(tasks, spill.place, writer_of(None))
        rules.claimed = spill.run if spill.is_claimed else None
        share, content = payload.share, payload.chunks
        await direct.write(
            rules, checkpoint, spill.run, share, content, spill.spared, spill.in_use, WaitNotice(), say
        )

    run_rules(write)
