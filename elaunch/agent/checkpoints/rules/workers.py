"""Answers this node's workers.

The holder counts each rank's saves and calls of due(), so that they pair up across all the programs that a rank runs.
"""

from typing import NamedTuple

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.commands import Buffer, ShareIn
from elaunch.agent.checkpoints.rules.holdings import Held
from elaunch.agent.checkpoints.rules.member import Member
from elaunch.agent.checkpoints.rules.shares import Shares
from elaunch.agent.checkpoints.rules.state import HolderState, LocalWork, Round
from elaunch.agent.checkpoints.rules.storing import Storing
from elaunch.agent.checkpoints.rules.survey import Whereabouts, newest
from elaunch.checkpoint import wire
from elaunch.checkpoint.backend import Answer
from elaunch.checkpoint.layout import step_name
from elaunch.checkpoint.records import CheckpointError, CheckpointId, ShareInfo, describe_size
from elaunch.checkpoint.rules.folder import Place
from elaunch.checkpoint.rules.tasks import settled
from elaunch.checkpoint.schedule import Decision

_MAX_WAITING_MULTIPLES = 3  # each takes as much memory as the state
_ROUND_WAIT_S = 60.0
_BUFFER_WAIT_S = 30.0
_WHOLE_WAIT_S = 30.0


class Grant(NamedTuple):
    """Describes a save that has begun. It must be committed or abandoned."""

    round: Round
    checkpoint: CheckpointId
    rank: int
    info: ShareInfo
    buffer: Buffer | None
    spill: wire.Spill | None


class Workers:
    def __init__(self, state: HolderState, member: Member, shares: Shares, storing: Storing) -> None:
        self._state, self._tasks, self._holdings = state, state.tasks, state.holdings
        self._member, self._shares, self._storing = member, shares, storing

    async def latest(self, request: wire.Latest) -> wire.Chosen | None:
        round, work = await self._enter(request)
        plan = await self._member.plan(round, work.saves.get(request.rank, 0))
        work.loaded_at = work.loaded_at or self._tasks.now
        if not plan.chosen:
            return None
        place = self._state.place_of(plan.chosen, plan.lineage)
        is_mounted = not place.is_bucket and not any(plan.holders)
        folder = place.path + b"/" + step_name(plan.chosen).encode() if is_mounted else None
        return wire.Chosen(plan.chosen, plan.shares, folder, bool(plan.start))

    async def due(self, request: wire.Due) -> Answer:
        round, work = await self._enter(request)
        if not round.due_was_called:
            round.due_was_called = True
            self._tasks.tell(m.DueCalled())
        ticket, call = work.calls.get(request.rank, (None, 0))
        call += request.calls if ticket != request.ticket else 0
        work.calls[request.rank] = request.ticket, call
        ask = m.AskDue(round.key, call, work.saves.get(request.rank, 0))
        decision: Decision = await self._state.serve(ask)
        quiet_calls, keep_every = decision.next_call - call - 1, round.plans[0].lineage.run.keep_every
        return Answer(decision.due, quiet_calls, decision.last, keep_every, decision.is_awaited)

    async def skip_save(self, request: wire.SkipSave) -> None:
        _, work = await self._enter(request)
        work.saves[request.rank] = self._count_save(work, request)

    async def prepare(self, request: wire.Prepare) -> Buffer | None:
        await self._enter(request)
        return await self._holdings.prepare(request.size, request.rank, request.known)

    async def begin_save(self, request: wire.Save) -> Grant | None:
        round, work = await self._enter(request)
        lineage, rank, info = round.plans[0].lineage, request.rank, request.share.info
        serial = self._count_save(work, request)
        work.is_final |= request.at_sigterm
        checkpoint = CheckpointId(*lineage.order, serial, lineage.run.id, request.step, work.world_size)
        if request.ready is not None:
            if ready := self._holdings.take_ready(info.size, rank, request.ready):
                self._holdings.note_filling(ready, rank)
                return Grant(round, checkpoint, rank, info, ready, None)
            work.saves[rank] = serial
            return None
        buffer = await self._take_buffer(round, rank, info.size) if info.has_data else None
        if buffer:
            self._holdings.note_filling(buffer, rank)
        if buffer or not info.has_data:
            return Grant(round, checkpoint, rank, info, buffer, None)
        folder, work.irregular = self._state.folder(lineage.first_run), True
        self._state.say_once(
            "spill",
            f"the state of rank {rank} takes {describe_size(info.size)}, which this node cannot spare: "
            f"such saves go straight to {folder.root}, and wait for it",
        )
        is_claimed = not await settled(folder.claim(lineage.run))  # or else the worker tries, and reports it
        in_use = list(filter(None, [lineage.resumed]))
        spill = wire.Spill(folder.place, lineage.run, is_claimed, list(lineage.spared), in_use)
        return Grant(round, checkpoint, rank, info, None, spill)

    async def commit_save(
        self, grant: Grant, cost_s: float, non_finite: str = "", is_tentative: bool = False
    ) -> None:
        state, checkpoint, rank, work = self._state, grant.checkpoint, grant.rank, self._state.memory.work
        if state.round is not grant.round or not work:
            return await self.abandon_save(grant)
        if not work.committed:
            self._tasks.tell(m.SaveMade())
            self._tasks.start(self._member.watch_pairing(grant.round, work))
        self._holdings.newest.pop(rank, None)
        if grant.buffer:
            self._holdings.add(
                held := Held(checkpoint, rank, grant.info, grant.buffer, rank, is_inspected=False)
            )
            self._holdings.newest[rank] = held
        elif grant.spill:
            work.spilled[rank], work.non_finite[rank] = checkpoint, non_finite
        else:
            self._holdings.add_blanks(checkpoint, [m.Blank(rank, rank + 1)])
        work.saves[rank], work.costs_s[rank] = max(checkpoint.serial, work.saves.get(rank, 0)), cost_s
        work.committed[rank] = checkpoint.serial
        if grant.spill or not is_tentative:
            work.newest = newest(work.newest, checkpoint)
        self._note_multiple(grant, work)
        return None

    def _note_multiple(self, grant: Grant, work: LocalWork) -> None:
        """Hold on to the first save at or after each multiple of --checkpoint-keep-every."""
        state, checkpoint, lineage = self._state, grant.checkpoint, grant.round.plans[0].lineage
        every, multiples = lineage.run.keep_every, state.memory.multiples
        before = work.steps.get(grant.rank, lineage.resumed.step if lineage.resumed else 0)
        work.steps[grant.rank] = checkpoint.step
        if not every or checkpoint.step // every <= before // every or checkpoint in multiples:
            return
        if len(multiples) < _MAX_WAITING_MULTIPLES:
            multiples.append(checkpoint)
        else:
            state.say_once(
                "multiple",
                f"storage is behind --checkpoint-keep-every, so step {checkpoint.step} and later multiples may not "
                "be kept. Give it a larger number.",
            )

    async def abandon_save(self, grant: Grant) -> None:
        """Take the buffer back from a worker that hung up. Its save counts as one that failed."""
        if grant.buffer:
            self._holdings.give_back(grant.buffer)
        if self._state.round is grant.round and (work := self._state.memory.work):
            work.saves[grant.rank] = max(grant.checkpoint.serial, work.saves.get(grant.rank, 0))
            work.had_trouble |= bool(grant.spill)

    async def withdraw_save(self, grant: Grant) -> None:
        """Skip a save whose copy must not be used, and keep its buffer for the worker's next."""
        if grant.buffer and self._state.round is grant.round:
            self._holdings.add_spare(grant.buffer, grant.rank)
            grant = grant._replace(buffer=None)
        await self.abandon_save(grant._replace(spill=None))

    async def wait_until_whole(self, grant: Grant) -> None:
        round = grant.round
        await self._state.while_in(
            round, lambda: round.whole_serial >= grant.checkpoint.serial, _WHOLE_WAIT_S
        )

    async def note_unreadable(self, request: wire.Unreadable) -> None:
        (await self._enter(request))[1].had_trouble = True

    async def locate(self, request: wire.Locate) -> ShareIn | list[m.HolderNode] | Place | None:
        """Return the nearest copy that has not failed: in memory here, on these other nodes, or in storage."""
        state, checkpoint, owner = self._state, request.checkpoint, request.owner
        plan, sources = await self.sources(request)
        held, has_secret = self._holdings.get(checkpoint, owner), state.settings.has_secret
        place, is_object = state.place_of(checkpoint, plan.lineage), plan.shares[owner].content == "object"
        if "memory" not in request.failed:
            # An object is read whole, so it is worth fetching once for all the ranks of this node.
            for source in sources if has_secret and is_object else ():
                await settled(self._shares.fetch(checkpoint, owner, plan.shares[owner], source))
            if place.is_bucket and is_object and not plan.holders[owner] and plan.keep:
                await settled(self._shares.load_once(checkpoint, owner, place))
            if held := self._holdings.get(checkpoint, owner):
                return held.share
        elif held:
            await self._shares.drop_if_damaged(held)
        if sources and has_secret and "peer" not in request.failed:
            return sources
        has_failed = "storage" in request.failed
        if (
            sources and not has_secret
        ):  # a stored copy that has failed is written again, for the worker's next try
            await self._storing.write_part(
                Whereabouts(checkpoint, {owner: sources}, {}), plan.lineage, has_failed
            )
        return None if has_failed else place

    async def sources(self, request: wire.Locate | wire.ReadRange) -> tuple[m.ResumePlan, list[m.HolderNode]]:
        """Return the other nodes that have a share. Nodes begin with different ones, to spread the load."""
        round, _ = await self._enter(request)
        plan = next(
            (plan for plan in reversed(round.plans.values()) if plan.chosen == request.checkpoint), None
        )
        if not plan:
            raise CheckpointError(
                f"step {request.checkpoint.step} was found in an earlier round. Call latest() again."
            )
        own = round.began.group_rank
        others = [plan.members[each] for each in plan.holders[request.owner] if each != own]
        first = own % len(others) if others else 0
        return plan, others[first:] + others[:first]

    async def _enter(self, request: wire.Request) -> tuple[Round, LocalWork]:
        state = self._state
        await self._tasks.until(lambda: state.round and state.round.key[1] == request.round, _ROUND_WAIT_S)
        if (round := state.round) and round.key[1] == request.round and not round.over:
            await self._member.plan(round, 0)
        if not round or round.key[1] != request.round or round.over or not (work := state.memory.work):
            raise CheckpointError(f"round {request.round} has ended")
        if request.rank not in work.own_ranks:
            raise CheckpointError(
                f"RANK is {request.rank}, which is no rank of this node. Leave it as elaunch set it."
            )
        return round, work

    def _count_save(self, work: LocalWork, request: wire.Save | wire.SkipSave) -> int:
        ticket, serial = work.begun.get(request.rank, (None, 0))
        serial += ticket != request.ticket
        work.begun[request.rank], work.began_at = (request.ticket, serial), self._tasks.now
        if work.excused.pop(request.rank, None):
            work.irregular = True
        return serial

    async def _take_buffer(self, round: Round, rank: int, size: int) -> Buffer | None:
        deadline = self._tasks.now + _BUFFER_WAIT_S
        while not (buffer := await self._holdings.take_buffer(size, rank)):
            if round.over or self._tasks.now >= deadline or not self._holdings.will_free(size, rank):
                break
            await self._wait_for_sync(round, deadline)
        return buffer

    async def _wait_for_sync(self, round: Round, deadline: float) -> None:
        synced = round.synced
        await self._state.while_in(round, lambda: round.synced != synced, deadline - self._tasks.now)
