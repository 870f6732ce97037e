"""The root's loop: it picks a save, has every node copy it, and then lets go of the one before.

Saves that come in meanwhile are skipped. Nothing here goes through the coordinator.
"""

import asyncio
import time
from collections.abc import Callable

from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.member import REPLICATE_WAIT_S, RoundMember
from elaunch.agent.checkpoints.persistence import Persister, WholeCheckpoint
from elaunch.agent.checkpoints.placement import partners
from elaunch.agent.checkpoints.state import WORK_TIMEOUT_S, HolderRound, HolderState
from elaunch.checkpoint.records import CheckpointId
from elaunch.net.calls import call_each

_GATHER_TIMEOUT_S = 2 * REPLICATE_WAIT_S + 5
_PAUSE_S = 0.2  # after a node gave no answer
_MAX_LEAD = 1024
_SILENT_RANK_S = 30.0
_RECOPY_DELAY_S = 1.0  # workers are loading, and a save of theirs may make the copying needless


class Replicator:
    def __init__(
        self,
        state: HolderState,
        round: HolderRound,
        member: RoundMember,
        persister: Persister,
        on_cost: Callable[[float], None],
    ) -> None:
        self.turn = asyncio.Lock()  # a choice for latest() must not cross with letting go
        self.given: set[CheckpointId] = set()  # by latest(), or to fall back on
        self.safe: WholeCheckpoint | None = None
        self.whole: WholeCheckpoint | None = None
        self._state, self._round, self._member, self._persister = state, round, member, persister
        self._on_cost = on_cost
        self._copies = 0
        self._only_rank_0 = False

    async def run(self, plan: m.ResumePlan) -> None:
        state, round = self._state, self._round
        self.given.update(plan.keep)
        self._persister.stored = plan.status.stored
        if plan.chosen:
            self.whole = self.safe = WholeCheckpoint(plan.chosen, _first_holders(plan))
            self._copies = plan.status.copies
            round.scope.start(self._copy_again(plan))
        tried, lead = 0, 0  # ranks that save faster than they can be asked need to be told a number ahead

        def has_news() -> bool:
            return round.all_reached() > tried or self._persister.stored != state.status.stored

        while True:
            await state.until(has_news, REPLICATE_WAIT_S)
            if round.all_reached() > tried:
                serial, reply = await self._replicate(round.all_reached() + lead, tried)
                if reply.missed:
                    lead = min(_MAX_LEAD, max(2 * lead, 1, reply.furthest - round.all_reached() + 1))
                    tried = min(serial, round.all_reached())
                    continue
                tried, lead = serial, lead * 3 // 4
                self._take(plan, serial, reply)
            elif state.status == self._status() and not self._persister.is_due(self.whole):
                continue
            self._persister.consider(self.whole, plan.lineage)
            await self._retain()

    async def _replicate(self, serial: int, tried: int) -> tuple[int, m.Replicated]:
        state, began_at = self._state, time.monotonic()
        while True:
            reply, _, gaps = await state.tree.gather(
                self._member.replicate, m.Replicate(serial), _GATHER_TIMEOUT_S
            )
            if gaps:
                await asyncio.sleep(_PAUSE_S)
            elif reply.missed or not reply.pending or len(reply.steps) > 1:
                return serial, reply
            elif serial > reply.furthest > tried:  # they have stopped short of it
                serial = reply.furthest
            elif not reply.newest and time.monotonic() > began_at + _SILENT_RANK_S:
                state.say_once("pairing", describe_silent_rank(reply.slowest_rank))
            self._persister.consider(self.whole, self._round.plans[0].lineage)

    def _take(self, plan: m.ResumePlan, serial: int, reply: m.Replicated) -> None:
        state, run = self._state, plan.lineage.run
        if len(reply.steps) > 1:
            state.say_once(
                "pairing",
                f"a checkpoint is dropped: one rank saved step {reply.steps[0]} where another saved step "
                f"{reply.steps[1]}. Every rank must make the same calls of save(), with None if it has nothing to add.",
            )
            return
        checkpoint = CheckpointId(
            *plan.lineage.order, serial, run.id, reply.steps[0], self._round.began.world_size
        )
        holders = {peer: list(range(peer.ranks[0], sum(peer.ranks))) for peer in plan.members}
        self.whole, self._only_rank_0 = WholeCheckpoint(checkpoint, holders, reply.spilled), reply.only_rank_0
        self._on_cost(reply.cost_s)
        if reply.copied and not reply.spilled:
            self._make_safe(
                self.whole, min(state.setup.copies, len(plan.members)) if state.setup.secret else 1
            )

    def _make_safe(self, whole: WholeCheckpoint, copies: int) -> None:
        if self.safe and self.safe.checkpoint < whole.checkpoint:
            self.given = {each for each in self.given if each >= whole.checkpoint}
        self.safe, self._copies = whole, copies

    def _status(self) -> m.SafeStatus:
        stored, safe = self._persister.stored, self.safe
        if stored and (not safe or stored > safe.checkpoint) and self._is_of_this_round(stored):
            self._make_safe(WholeCheckpoint(stored, {}), 0)
        return m.SafeStatus(self.safe and self.safe.checkpoint, self._copies, stored)

    def _is_of_this_round(self, checkpoint: CheckpointId) -> bool:
        return (checkpoint.generation, checkpoint.round) == self._round.plans[0].lineage.order

    async def _retain(self) -> None:
        state = self._state
        async with self.turn:
            status = self._status()
            keep = {
                *self.given,
                *(each.checkpoint for each in (self.safe, self.whole, self._persister.current) if each),
            }
            whole = (
                self.whole.checkpoint
                if self.whole and self._is_of_this_round(self.whole.checkpoint)
                else None
            )
            request = m.Retain(list(keep), status, whole, self._only_rank_0, state.cost_s)
            await state.tree.gather(self._member.retain, request, _GATHER_TIMEOUT_S)

    async def _copy_again(self, plan: m.ResumePlan) -> None:
        """Brings the checkpoint that the round resumes from back to its number of copies."""
        state, resumed = self._state, self.safe
        wanted = min(state.setup.copies, len(plan.members))
        if not (state.setup.secret and plan.chosen and 0 < self._copies < wanted):
            return
        await asyncio.sleep(_RECOPY_DELAY_S)
        requests: dict[tuple[int, int], m.Fetch] = {}
        for share, holders in zip(plan.shares, plan.holders, strict=True):
            first = holders[0]
            lacking = [each for each in partners(plan.hosts, first, wanted) if each not in holders]
            for partner in lacking[: max(0, wanted - len(holders))]:
                fetch = m.Fetch(plan.chosen, [], plan.members[first], plan.lineage)
                requests.setdefault((partner, first), fetch).shares.append(share)
        if self.safe is resumed:
            errors = await call_each(
                requests,
                lambda key: state.call(plan.members[key[0]], "fetch", requests[key], None, WORK_TIMEOUT_S),
            )
            if self.safe is resumed and not any(errors):
                self._copies = wanted


def describe_silent_rank(rank: int) -> str:
    return (
        f"no checkpoint is whole, since rank {rank} has not saved. "
        "Every rank must call save(), with None if it has nothing to add."
    )


def _first_holders(plan: m.ResumePlan) -> dict[m.HolderNode, list[int]]:
    ranks: dict[m.HolderNode, list[int]] = {}
    for rank, holders in enumerate(plan.holders):
        if holders:
            ranks.setdefault(plan.members[holders[0]], []).append(rank)
    return ranks
