"""The agent's own hold on the node's checkpoints, by which they outlive a holder that dies for any reason."""

import contextlib
import os
import weakref

from elaunch import linux
from elaunch.agent.checkpoints.buffers import SharedBuffer
from elaunch.agent.checkpoints.journal import Journal
from elaunch.agent.checkpoints.rules.commands import Buffer
from elaunch.agent.checkpoints.rules.holdings import blanks_by_rank
from elaunch.agent.checkpoints.rules.messages import Settings
from elaunch.agent.checkpoints.rules.survey import reaches
from elaunch.checkpoint.commands import carry_out
from elaunch.checkpoint.records import CheckpointError, RankShare
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules.folder import STALL_S, CallStorage
from elaunch.threads import in_thread

_SALVAGED = 2  # the newest checkpoint may lack another node's share, so the one before it is written too


class Custody:
    """Keeps a descriptor of each buffer, and the holder's journal. It maps none of them."""

    def __init__(self) -> None:
        self.journal_fd = linux.memfd_create("elaunch-journal")
        weakref.finalize(self, os.close, self.journal_fd)
        self._fds: dict[Buffer, int] = {}

    @property
    def bytes(self) -> int:
        return sum(buffer.capacity for buffer in self._fds)

    def paths(self) -> list[tuple[Buffer, str]]:
        return [(buffer, f"/proc/{os.getpid()}/fd/{fd}") for buffer, fd in self._fds.items()]

    def take(self, buffer: Buffer, path: str) -> bool:
        """Return whether the buffer is now held. The holder may have died, or this process be out of descriptors."""
        with contextlib.suppress(OSError):
            if os.stat(path).st_ino == buffer.id:
                self._fds[buffer] = fd = os.open(path, os.O_RDWR)
                if os.fstat(fd).st_ino != buffer.id:
                    self.release(buffer)
        return buffer in self._fds

    def release(self, *buffers: Buffer) -> None:
        """Close these on a thread, since the last close of a large buffer takes long."""
        if fds := [self._fds.pop(buffer) for buffer in buffers if buffer in self._fds]:
            in_thread(lambda: list(map(os.close, fds)))

    def release_all(self) -> None:
        self.release(*self._fds)

    def salvage(self, settings: Settings) -> str:
        """Write what is not in storage to a place on this node, when no holder can be kept alive. It blocks."""
        snapshot = Journal(self.journal_fd).read()
        if not snapshot or not (lineage := snapshot.memory.lineage):
            return ""
        status, multiples = (
            snapshot.memory.status,
            set(snapshot.memory.multiples) - {snapshot.memory.status.stored},
        )
        held = [
            e
            for e in snapshot.shares
            if e.checkpoint in multiples or not reaches(status.stored, e.checkpoint)
        ]
        wanted = {
            *sorted({each.checkpoint for each in held})[-_SALVAGED:],
            status.safe,
            snapshot.memory.last_finite,
            *multiples,
        }
        if not (held := [each for each in held if each.checkpoint in wanted and each.buffer in self._fds]):
            return ""
        problem = (
            f"step {held[-1].checkpoint.step} is not in storage, since the checkpoint holder keeps dying."
        )
        for place in settings.writer.elsewhere:
            with contextlib.suppress(CheckpointError, OSError):
                for each in held:
                    buffer = SharedBuffer(self._fds[each.buffer], each.buffer.capacity)
                    apart = each.checkpoint.world_size > 1
                    buffer.write(each.checkpoint, each.rank, place, lineage.run, STALL_S, apart=apart)
                for each in (
                    () if place.private else held
                ):  # another node that fails there may have removed it
                    carry_out(CallStorage(place, Repository.verify, (each.checkpoint, each.rank)))
                for checkpoint, blanks in (each for each in snapshot.blanks if each[0] in wanted):
                    for rank, blank in blanks_by_rank(blanks, checkpoint.world_size).items():
                        if blank.content == "absent":
                            carry_out(CallStorage(place, Repository.write_absent, (checkpoint, rank)))
                        else:
                            carry_out(
                                CallStorage(
                                    place, Repository.write, (checkpoint, lineage.run, RankShare(rank), None)
                                )
                            )
                return f"{problem} This node's part is in {place}. Copy all parts into the run's folder."
            with contextlib.suppress(CheckpointError):  # as in `FolderRules.rescue`
                for each in () if carry_out(CallStorage(place, Repository.claims, ())) else held:
                    arguments = (each.checkpoint, [each.rank])
                    carry_out(CallStorage(place, Repository.remove_unfinished_shares, arguments))
        return f"{problem} No other place on this node took it either."
