"""The root has the newest whole checkpoint written to storage now and then. A write outlasts its round."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.holdings import order_of
from elaunch.agent.checkpoints.state import WORK_TIMEOUT_S, HolderState
from elaunch.checkpoint.records import CheckpointError, CheckpointId
from elaunch.checkpoint.storage import Listing, is_whole
from elaunch.endpoints import describe_network_error
from elaunch.net.calls import PeerError, call_each

RETRY_S = 10.0


class WholeCheckpoint(NamedTuple):
    checkpoint: CheckpointId
    holders: dict[m.HolderNode, list[int]]  # who has which ranks' shares
    spilled: bool = False  # some went straight to storage, so the rest must follow


class Persister:
    def __init__(self, state: HolderState) -> None:
        self.current: WholeCheckpoint | None = None
        self.stored: CheckpointId | None = None
        self.wanted_from: tuple[int, int, int] | None = None  # by elaunchctl: a generation, round and serial
        self.problem = ""  # with the last write
        self._state = state
        self._not_before = 0.0

    def is_due(self, whole: WholeCheckpoint | None) -> bool:
        state, now = self._state, time.monotonic()
        if not state.disk or not whole or self.current or whole.checkpoint == self.stored:
            return False
        if self._is_wanted(whole):
            return True
        return now >= self._not_before and (whole.spilled or now >= state.stored_at + state.setup.every_s)

    def consider(self, whole: WholeCheckpoint | None, lineage: m.Lineage) -> None:
        if whole and self.is_due(whole):
            if self._is_wanted(whole):
                self.wanted_from = None
            self.current = whole
            self._state.scope.start(self._store(whole, lineage))

    def _is_wanted(self, whole: WholeCheckpoint) -> bool:
        return self.wanted_from is not None and order_of(whole.checkpoint) >= self.wanted_from

    async def _store(self, whole: WholeCheckpoint, lineage: m.Lineage) -> None:
        state, step = self._state, whole.checkpoint.step
        try:
            await self._write(whole, lineage)
            self.stored, self.problem, state.stored_at = whole.checkpoint, "", time.monotonic()
            state.may_say_again("storage")
        except OSError as error:  # a node that is lost is announced as such
            why = describe_network_error(error)
            self.problem = f"step {step} is not in storage, since a node did not answer ({why})"
        except CheckpointError as error:
            self.problem = f"step {step} is not in storage: {error}"
            state.say_once("storage", f"{self.problem}. The job goes on, and elaunch keeps trying.")
        finally:
            self._not_before = time.monotonic() + min(RETRY_S, state.setup.every_s) if self.problem else 0.0
            self.current = None
            state.changed()

    async def _write(self, whole: WholeCheckpoint, lineage: m.Lineage) -> None:
        state, checkpoint = self._state, whole.checkpoint
        replies = await call_each(
            whole.holders,
            lambda peer: state.call(
                peer, "store", m.Persist(checkpoint, whole.holders[peer], lineage.run), None, WORK_TIMEOUT_S
            ),
        )
        for peer, reply in zip(whole.holders, replies, strict=True):
            if isinstance(reply, PeerError):
                raise CheckpointError(f"on node {peer.name}, {reply}")
            if isinstance(reply, OSError):
                raise reply
        if not is_stored(checkpoint, await finish_storing(state, checkpoint, lineage)):
            raise CheckpointError(
                "not all its shares are there. Is --checkpoint-dir a folder that all nodes share?"
            )


def ranks_found(inventories: Iterable[m.Inventory], listing: Listing) -> dict[CheckpointId, set[int]]:
    """Of each checkpoint, the ranks whose shares are in memory or in storage."""
    found = {checkpoint: set(entry.ranks) for checkpoint, entry in listing.items()}
    for inventory in inventories:
        for checkpoint, ranks in inventory.shares:
            found.setdefault(checkpoint, set()).update(ranks)
    return found


def is_stored(checkpoint: CheckpointId, listing: Listing) -> bool:
    return checkpoint in listing and is_whole(checkpoint, listing[checkpoint].ranks)


async def finish_storing(state: HolderState, checkpoint: CheckpointId, lineage: m.Lineage) -> Listing:
    """Deletes what is now old, and reports the new one."""
    assert state.disk
    # Workers may be reading the one that they resumed from.
    in_use = [lineage.resumed] if lineage.resumed and state.round and not state.round.ended_at else []
    listing = await state.disk.prune(lineage.run, set(lineage.spared), in_use)
    if is_stored(checkpoint, listing):
        where = str(state.disk.storage.folder(checkpoint)).encode(errors="replace").decode()
        state.tell_agent(m.LogEvent({"action": "stored", "step": checkpoint.step, "where": where}))
    for other, entry in listing.items():
        if entry.run and other.generation >= lineage.run.generation and other.run != lineage.run.id:
            state.say_once(
                "shared",
                f"job {entry.run.job or other.run} also writes to {state.disk.root}. Neither job loads or deletes "
                "the other's new checkpoints, but a later run may resume from either. Give each its own folder.",
            )
    return listing
