"""The root's answer to latest(): the newest checkpoint of which every share has a copy that has just been verified."""

import os
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from elaunch.agent.checkpoints import fallback
from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.holdings import order_of
from elaunch.agent.checkpoints.persistence import ranks_found
from elaunch.agent.checkpoints.share_server import SURVEY_WAIT_S
from elaunch.agent.checkpoints.state import (
    OUTSIDER_TIMEOUT_S,
    WORK_TIMEOUT_S,
    HolderRound,
    HolderState,
)
from elaunch.checkpoint.records import CheckpointError, CheckpointId, RankShare, WritingRun
from elaunch.checkpoint.storage import Listing, begin_run, is_whole, usable_by
from elaunch.endpoints import describe_network_error
from elaunch.net.calls import PeerError, call_each

_QUICK_SCAN_S = 2.0  # for storage, when memory has a checkpoint that is no older
_MAX_SPARED = 32
_MAX_NOTES = 3


class Unanswered(Exception):
    """A node fell silent, so the choice has to be made again."""


@dataclass
class _Copies:
    """Of one checkpoint, as verified."""

    shares: dict[int, RankShare] = field(default_factory=dict)
    holders: dict[int, list[m.HolderNode]] = field(default_factory=dict)


class Selection:
    """One attempt. `saves` is how many saves the callers of latest() have made in this round."""

    def __init__(self, state: HolderState, round: HolderRound, saves: int) -> None:
        assert round.roster
        self._state, self._round, self._saves = state, round, saves
        self._members, self._others = round.roster.members, round.roster.others
        self._inventories: dict[m.HolderNode, m.Inventory] = {}
        self._listing: Listing = {}
        self._notes: list[str] = []
        self._damaged: list[CheckpointId] = []

    async def make(self) -> m.ResumePlan:
        """Raises `Unanswered` or `CheckpointError`."""
        await self._survey()
        inventories = list(self._inventories.values())
        earlier = max(
            (each.lineage for each in inventories if each.lineage),
            key=lambda lineage: lineage.order,
            default=None,
        )
        stored = max((each.status.stored for each in inventories if each.status.stored), default=None)
        await self._scan_storage(stored)
        lineage = self._begin_lineage(earlier)
        whole = self._whole_checkpoints(lineage)
        if lineage is not earlier:
            ran_s = [each.ran_s for each in inventories if each.lineage == earlier and each.ran_s is not None]
            after = fallback.fallback_after(earlier, max(ran_s, default=None), self._round.began, whole)
            lineage = replace(lineage, failures=after.failures, passed_over=after.passed_over)
        plan = m.ResumePlan(
            self._saves,
            lineage,
            self._members,
            [self._inventories[peer].host for peer in self._members],
            m.SafeStatus(),
            min(each.unstored_s for each in inventories if each.lineage or not earlier),
            [],
            cost_s=max((each.cost_s for each in inventories if each.cost_s), default=None),
        )
        passed_over = () if self._saves else lineage.passed_over
        for checkpoint in sorted(whole, key=lambda each: each in passed_over):
            if copies := await self._verify(checkpoint, lineage):
                plan.chosen, ranks = checkpoint, range(checkpoint.world_size)
                plan.shares = [copies.shares[rank] for rank in ranks]
                group_ranks = {peer: rank for rank, peer in enumerate(self._members)}
                plan.holders = [
                    [group_ranks[peer] for peer in copies.holders.get(rank, [])] for rank in ranks
                ]
                break
        self._complete(plan, whole, earlier)
        return plan

    async def _survey(self) -> None:
        """Outsiders come first: one that is leaving hands its shares to a member before it goes."""
        state = self._state
        outsiders = await state.find_holders(self._others) if not self._saves else []
        outside = await state.survey(outsiders, m.TakeInventory(), OUTSIDER_TIMEOUT_S)
        inside = await state.survey(
            self._members, m.TakeInventory(self._round.key, self._saves), SURVEY_WAIT_S + 10
        )
        if silent := [peer.name for peer in self._members if peer not in inside]:
            raise Unanswered(f"the checkpoint holder of node {silent[0]} does not answer")
        self._inventories = inside | outside

    async def _scan_storage(self, stored: CheckpointId | None) -> None:
        if not (disk := self._state.disk):
            return
        in_memory = [each for each, ranks in self._ranks_found().items() if is_whole(each, ranks)]
        can_do_without = bool(in_memory) and (stored is None or max(in_memory) >= stored)
        try:
            if not (can_do_without and disk.hangs):
                self._listing = await disk.scan(_QUICK_SCAN_S if can_do_without else None)
        except CheckpointError as error:
            if not can_do_without:
                raise CheckpointError(
                    f"{error}. It may hold a checkpoint, so mend it or give another folder."
                ) from None
            self._state.say_once("storage", f"{error}; checkpoints are only in memory until it is back")

    def _begin_lineage(self, earlier: m.Lineage | None) -> m.Lineage:
        key = self._round.key
        if earlier and earlier.key == key:
            return earlier
        run_id = f"{key[0]:016x}"[-8:]
        if earlier and earlier.run.id == run_id:
            return m.Lineage(key, earlier.run, max(key[1], earlier.round + 1), spared=earlier.spared)
        run = begin_run(
            run_id, os.fsdecode(self._state.setup.job).encode(errors="replace").decode(), self._listing
        )
        if earlier:  # these nodes were in a run whose record the coordinator has lost
            found = [each for each in self._ranks_found() if each.generation <= earlier.run.generation]
            generation = max(run.generation, earlier.run.generation + 1)
            run = WritingRun(run_id, generation, run.job, earlier.run.series, max(found, default=None))
        return m.Lineage(key, run, key[1])

    def _whole_checkpoints(self, lineage: m.Lineage) -> list[CheckpointId]:
        """Newest first."""
        self._listing = usable_by(lineage.run, self._listing)
        limit = (*lineage.order, self._saves)
        found = self._ranks_found().items()
        whole = (each for each, ranks in found if is_whole(each, ranks))
        return sorted((each for each in whole if order_of(each) <= limit), reverse=True)

    def _ranks_found(self) -> dict[CheckpointId, set[int]]:
        return ranks_found(self._inventories.values(), self._listing)

    def _stored_ranks(self, checkpoint: CheckpointId) -> frozenset[int]:
        return self._listing[checkpoint].ranks if checkpoint in self._listing else frozenset()

    async def _verify(self, checkpoint: CheckpointId, lineage: m.Lineage) -> _Copies | None:
        copies = _Copies()
        holders = [peer for peer, inventory in self._inventories.items() if inventory.ranks_of(checkpoint)]
        for peer, verified in await self._ask("verify", {peer: m.Verify(checkpoint) for peer in holders}):
            self._note_problems(checkpoint, peer, verified)
            for share in verified.shares:
                copies.shares[share.rank] = share
                copies.holders.setdefault(share.rank, []).append(peer)
        missing = [rank for rank in range(checkpoint.world_size) if rank not in copies.shares]
        if not self._stored_ranks(checkpoint).issuperset(missing):
            return None
        requests = {peer: m.Verify(checkpoint, ranks) for peer, ranks in self._by_reader(missing).items()}
        for peer, verified in await self._ask("verify", requests):
            self._note_problems(checkpoint, None, verified)
            copies.shares.update((share.rank, share) for share in verified.shares)
            if (
                verified.problems
                and peer is not self._members[0]
                and not await self._root_agrees(requests[peer])
            ):
                raise CheckpointError(
                    f"node {peer.name} cannot read step {checkpoint.step}, which node {self._members[0].name} can. "
                    "Give --checkpoint-dir a folder that all nodes share."
                )
        if not is_whole(checkpoint, copies.shares):
            self._damaged.append(checkpoint)
            return None
        return copies if await self._bring_within_reach(checkpoint, copies, lineage) else None

    async def _root_agrees(self, request: m.Verify) -> bool:
        [(_, verified)] = await self._ask("verify", {self._members[0]: request})
        return bool(verified.problems)

    async def _bring_within_reach(
        self, checkpoint: CheckpointId, copies: _Copies, lineage: m.Lineage
    ) -> bool:
        """Afterwards only members hold shares for this round, since other nodes may go without ending it."""
        state, members = self._state, set(self._members)
        outside = {rank: peers[0] for rank, peers in copies.holders.items() if members.isdisjoint(peers)}
        copies.holders = {rank: [p for p in peers if p in members] for rank, peers in copies.holders.items()}
        if not state.setup.secret and not state.disk and not self._each_has_its_own(checkpoint, copies):
            self._notes.append(
                f"step {checkpoint.step} is on other nodes, and this job has neither a secret nor --checkpoint-dir"
            )
            return False
        for reader, ranks in self._by_reader(list(outside)).items():
            for source in {outside[rank] for rank in ranks}:
                shares = [copies.shares[rank] for rank in ranks if outside[rank] is source]
                if state.setup.secret and await self._fetched(
                    reader, m.Fetch(checkpoint, shares, source, lineage)
                ):
                    copies.holders.update((share.rank, [reader]) for share in shares)
                elif state.disk:
                    await self._ask(
                        "store", {source: m.Persist(checkpoint, [s.rank for s in shares], lineage.run)}
                    )
                else:
                    self._notes.append(f"step {checkpoint.step} could not be fetched from node {source.name}")
                    return False
        return True

    async def _fetched(self, reader: m.HolderNode, request: m.Fetch) -> bool:
        try:
            await self._ask("fetch", {reader: request})
        except CheckpointError:
            if not await self._state.survey([request.source], m.TakeInventory(), OUTSIDER_TIMEOUT_S):
                raise Unanswered(f"node {request.source.name} has gone") from None
            return False
        return True

    def _each_has_its_own(self, checkpoint: CheckpointId, copies: _Copies) -> bool:
        filled = [rank for rank, share in copies.shares.items() if share.size]
        if len(self._members) > 1 and (
            filled == [0] or checkpoint.world_size != self._round.began.world_size
        ):
            return False
        return all(
            reader in copies.holders[rank]
            for reader, ranks in self._by_reader(filled).items()
            for rank in ranks
        )

    def _by_reader(self, ranks: list[int]) -> dict[m.HolderNode, list[int]]:
        """The node that now has each rank, which is likeliest to read its share."""
        node_of = [peer for peer in self._members for _ in range(peer.ranks[1])]
        grouped: dict[m.HolderNode, list[int]] = {}
        for rank in ranks:
            grouped.setdefault(node_of[rank % len(node_of)], []).append(rank)
        return grouped

    async def _ask(
        self, verb: str, requests: dict[m.HolderNode, Any]
    ) -> list[tuple[m.HolderNode, m.Verified]]:
        reply_type = m.Verified if verb == "verify" else None

        async def call(peer: m.HolderNode) -> Any:
            return await self._state.call(peer, verb, requests[peer], reply_type, WORK_TIMEOUT_S)

        replies: list[tuple[m.HolderNode, Any]] = list(
            zip(requests, await call_each(requests, call), strict=True)
        )
        for peer, reply in replies:
            if isinstance(reply, OSError):
                raise Unanswered(
                    f"the checkpoint holder of node {peer.name} does not answer ({describe_network_error(reply)})"
                )
            if isinstance(reply, PeerError):
                raise CheckpointError(f"on node {peer.name}: {reply}")
        return replies

    def _note_problems(
        self, checkpoint: CheckpointId, peer: m.HolderNode | None, verified: m.Verified
    ) -> None:
        where = f" on node {peer.name}" if peer else ""
        self._notes += [f"of step {checkpoint.step}, {problem}{where}" for problem in verified.problems]

    def _complete(self, plan: m.ResumePlan, whole: list[CheckpointId], earlier: m.Lineage | None) -> None:
        chosen, lineage = plan.chosen, plan.lineage
        in_storage = [
            each for each in whole if is_whole(each, self._stored_ranks(each)) and each not in self._damaged
        ]
        stored = next((each for each in in_storage if chosen and each <= chosen), None)
        plan.status = m.SafeStatus(chosen, min(map(len, plan.holders), default=0), stored)
        before = [each for each in whole if chosen and each < chosen][:1]
        plan.keep = [*filter(None, [chosen]), *lineage.passed_over, *before]
        if self._saves:
            if self._notes:
                self._state.say(
                    self._with_notes(f"latest() gives {f'step {chosen.step}' if chosen else 'nothing'}")
                )
            return
        spared = tuple(dict.fromkeys((*lineage.spared, *self._damaged, *lineage.passed_over)))[-_MAX_SPARED:]
        plan.lineage = replace(lineage, resumed=chosen, spared=spared)
        self._note_what_is_missed(chosen, lineage)
        if chosen:
            source = self._describe_source(plan)
            self._state.say(self._with_notes(f"resuming from step {chosen.step}, {source}"))
            self._state.tell_agent(m.LogEvent({"action": "resumed", "step": chosen.step, "where": source}))
        elif self._notes or (lineage.key[1] > 0 and not earlier):
            plan.warning = self._with_notes(
                "no checkpoint is left to resume from, so the job starts from the beginning"
            )

    def _note_what_is_missed(self, chosen: CheckpointId | None, lineage: m.Lineage) -> None:
        if chosen and lineage.passed_over and chosen not in lineage.passed_over:
            self._notes.append(f"rounds kept failing right after loading step {lineage.passed_over[-1].step}")
        known = [each.status.safe for each in self._inventories.values() if each.status.safe]
        newest = max(known or self._ranks_found(), default=None) if not chosen else max(known, default=None)
        if newest and not self._notes and (not chosen or newest > chosen):
            self._notes.append(f"some shares of step {newest.step} are {'lost' if known else 'missing'}")

    def _describe_source(self, plan: m.ResumePlan) -> str:
        assert plan.chosen
        in_memory = [
            bool(holders) for holders, share in zip(plan.holders, plan.shares, strict=True) if share.size
        ]
        if not self._state.disk or (all(in_memory) and any(plan.holders)):
            return "in memory"
        text = f"in memory and {self._state.disk.root}" if any(in_memory) else f"in {self._state.disk.root}"
        entry = self._listing.get(plan.chosen)
        if entry and entry.run and entry.run.job not in ("", plan.lineage.run.job):
            text += f", saved by job {entry.run.job}"
        return text

    def _with_notes(self, text: str) -> str:
        return f"{text}: {'; '.join(self._notes[:_MAX_NOTES])}" if self._notes else text
