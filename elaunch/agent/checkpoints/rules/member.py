"""Takes the root's plans, copies this node's saves, and passes its workers' questions up to the root."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holdings import Held, blanks_by_rank, merge_blanks, order_of
from elaunch.agent.checkpoints.rules.placement import partners
from elaunch.agent.checkpoints.rules.shares import Shares
from elaunch.agent.checkpoints.rules.state import SILENCE_S, HolderState, LocalWork, Round
from elaunch.agent.checkpoints.rules.survey import reaches
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Unavailable
from elaunch.checkpoint.rules.folder import READ_PATIENCE_S
from elaunch.checkpoint.rules.tasks import Outcome, settled
from elaunch.checkpoint.rules.upkeep import DO_WITHOUT_AFTER_S, SAY_SILENT_AFTER_S
from elaunch.checkpoint.schedule import Decision
from elaunch.net.tree import neighbours_of

SYNC_WAIT_S = 1.0

_REMEMBERED_PLANS = 4
_REMEMBERED_ANSWERS = 64


class Member:
    def __init__(self, state: HolderState, shares: Shares) -> None:
        self._state, self._tasks, self._shares, self._holdings = state, state.tasks, shares, state.holdings
        self._copying: tuple[CheckpointId, Outcome[bool]] | None = None
        self._asked: dict[m.AskPlan | m.AskDue, Outcome[Any]] = {}

    async def plan(self, round: Round, saves: int) -> m.ResumePlan:
        if saves in round.plans:
            return round.plans[saves]
        request = m.AskPlan(round.key, saves)
        plan: m.ResumePlan = await self._once(request, lambda: self.ask_root(round, request, m.ResumePlan))
        await self.adopt(plan)
        return plan

    async def decide(self, round: Round, request: m.AskDue) -> Decision:
        """Ask the parent in the tree, once for all who ask this holder."""
        members, rank = (await self.plan(round, 0)).members, round.began.group_rank
        parent = members[neighbours_of(rank, len(members))[0]]

        def ask() -> Awaitable[Decision]:
            return self._until_answered(round, lambda: self._state.call(parent, request, Decision))

        decision: Decision = await self._once(request, ask)
        return decision

    async def ask_root(self, round: Round, request: m.PeerRequest, reply_type: Any) -> Any:
        state = self._state

        async def ask() -> Any:
            if round.began.group_rank == 0:
                return await state.serve(request)
            if round.plans:
                return await state.call(round.plans[0].members[0], request, reply_type)
            root = await state.find_holder(
                m.HolderNode("", "of group rank 0", round.began.root), True, SILENCE_S
            )
            return await state.call(root, request, reply_type)

        return await self._until_answered(round, ask)

    async def adopt(self, plan: m.ResumePlan) -> None:
        state, memory = self._state, self._state.memory
        round = await state.enter(plan.lineage.key)
        if plan.saves in round.plans or (plan.saves and not round.plans):
            return
        round.plans[plan.saves] = plan
        if len(round.plans) > _REMEMBERED_PLANS:
            del round.plans[min(saves for saves in round.plans if saves)]
        if plan.saves:
            return
        memory.lineage, memory.plan, memory.cost_s = plan.lineage, plan, plan.cost_s
        work = memory.work = LocalWork(round.began.ranks, round.began.world_size)
        if round.succeeded:
            memory.work.excuse(plan, have_finished=True)
        self._holdings.keep, self._holdings.lasting = set(plan.keep), set()
        memory.multiples[:] = [each for each in memory.multiples if each in plan.keep]
        for held in self._holdings.all():
            if plan.lineage.run.passes_over(held.checkpoint) and held.checkpoint != plan.chosen:
                self._holdings.drop(held)
        if plan.chosen:
            blanks = ((rank, share.content) for rank, share in enumerate(plan.shares))
            self._holdings.add_blanks(
                plan.chosen, [m.Blank(r, r + 1, kind) for r, kind in blanks if kind in ("nothing", "absent")]
            )
            for held in self._holdings.of(plan.chosen):
                # A copy that arrived too late to be in the plan stays, since it may become the only one.
                is_unchecked = plan.start and not held.is_loaded
                if held.is_damaged or is_unchecked or not plan.keep:
                    self._holdings.drop(held)
        self._holdings.drop_spares(keep=lambda _, writer: writer in work.own_ranks)
        self._holdings.trim()
        state.set_status(plan.status)
        state.show_status()
        memory.stored_at = self._tasks.now - plan.unstored_s
        if plan.warning:
            state.say(plan.warning)

    async def sync(self, request: m.Sync) -> m.Synced:
        """Take the root's word, pass it down the tree, and combine the answers."""
        state = self._state
        round = await state.enter(request.key)
        members, rank = (await self.plan(round, 0)).members, round.began.group_rank
        children = [members[each] for each in neighbours_of(rank, len(members)) if each > rank]
        below = self._tasks.attempt(
            self._tasks.each(state.call(peer, request, m.Synced) for peer in children)
        )
        own = await self._sync_here(round, request)
        replies = [
            each if isinstance(each, m.Synced) else m.Synced(False) for each in await self._tasks.join(below)
        ]
        return _combine([own, *replies]) if replies else own

    async def watch_pairing(self, round: Round, work: LocalWork) -> None:
        """Tell the root if this node keeps saving and nothing becomes whole. It is started at the first save."""
        state, began_at = self._state, self._tasks.now
        for wait_s, do_without in ((SAY_SILENT_AFTER_S, False), (DO_WITHOUT_AFTER_S, True)):
            await state.while_in(round, lambda: round.whole_serial, began_at + wait_s - self._tasks.now)
            patience_s = began_at + DO_WITHOUT_AFTER_S - self._tasks.now
            await state.while_in(round, lambda: round.whole_serial or work.furthest() > 1, patience_s)
            if round.whole_serial or round.over:
                return
            await settled(self.ask_root(round, m.ReportWait(round.key, do_without), None))

    async def _sync_here(self, round: Round, request: m.Sync) -> m.Synced:
        state, holdings, plan, work = self._state, self._holdings, round.plans[0], self._state.memory.work
        assert work
        if request.number <= round.synced or round.over:
            return m.Synced(False)
        round.synced, state.memory.cost_s = request.number, request.cost_s
        target = holdings.target = None if request.serial is None else (*plan.lineage.order, request.serial)
        holdings.keep_only(request.keep)
        memory, known = state.memory, request.whole or plan.chosen
        memory.last_finite = request.last_finite
        memory.multiples[:] = [*request.multiples, *(e for e in memory.multiples if not reaches(known, e))]
        if request.whole:
            round.whole_serial = request.whole.serial
            holdings.add_blanks(request.whole, request.blanks)
        for rank, share in list(holdings.newest.items()):
            # Such a save may have the worker's last free buffer, and the worker would then skip all later ones.
            if share.checkpoint.serial <= request.missed and not reaches(work.newest, share.checkpoint):
                del holdings.newest[rank]
        holdings.trim()
        state.set_status(request.status)
        if (serial := request.serial) is None:
            return m.Synced(furthest=work.furthest())
        arrived = await state.while_in(round, lambda: work.reached() >= serial, SYNC_WAIT_S)
        if round.over or holdings.target != target:
            return m.Synced(False)
        reply, held = self._describe_save(work, serial)
        reply.pending = not arrived
        if reply.pending or reply.missed or len(reply.steps) != 1:
            return reply
        checkpoint = CheckpointId(
            *plan.lineage.order, serial, plan.lineage.run.id, reply.steps[0], work.world_size
        )
        holdings.add_blanks(checkpoint, reply.blanks)
        if not self._copying or self._copying[0] != checkpoint:
            self._copying = checkpoint, self._tasks.attempt(self._copy(round, checkpoint, held))
        copying = self._copying[1]
        await self._tasks.until(lambda: copying.done, SYNC_WAIT_S)
        reply.pending, reply.copied = not copying.done, copying.done and copying.result()
        found = (share.info.non_finite for share in held)
        reply.non_finite = reply.non_finite or max(found, default="")
        return reply

    def _describe_save(self, work: LocalWork, serial: int) -> tuple[m.Synced, list[Held]]:
        """Say what this node's workers have left of the save that is the target."""
        holdings = self._holdings
        steps: dict[int, int] = {}
        held, blanks = [], list(work.excused.values())
        for each in (each for each in holdings.checkpoints() if order_of(each) == holdings.target):
            own = [share for share in holdings.of(each) if share.rank in work.own_ranks]
            known = blanks_by_rank(holdings.blanks.get(each, ()), each.world_size)
            own_blanks = [known[rank] for rank in work.own_ranks if rank in known and rank in work.begun]
            steps |= dict.fromkeys(
                [*(share.rank for share in own), *(b.start for b in own_blanks)], each.step
            )
            held += own
            blanks += own_blanks
        spilled = {
            rank: each.step for rank, each in work.spilled.items() if order_of(each) == holdings.target
        }
        steps |= spilled
        return m.Synced(
            furthest=work.furthest(),
            missed=any(count >= serial and rank not in steps for rank, count in work.saves.items()),
            steps=sorted(set(steps.values())),
            spilled=bool(spilled),
            blanks=merge_blanks(blanks),
            cost_s=max(work.costs_s.values(), default=0.0),
            non_finite=max((work.non_finite[rank] for rank in spilled), default=""),
        ), held

    async def _copy(self, round: Round, checkpoint: CheckpointId, held: list[Held]) -> bool:
        state, plan = self._state, round.plans[0]
        await self._shares.inspect(held)
        if not state.settings.has_secret:
            return True
        peers = [plan.members[r] for r in partners(plan.hosts, round.began.group_rank, state.settings.copies)]
        errors = await self._tasks.each(self._shares.copy_to(peer, checkpoint, held) for peer in peers)
        for peer, error in zip(peers, errors, strict=True):
            if (
                error and not isinstance(error, m.Unanswered) and not round.over
            ):  # a lost node is announced as such
                state.say_once("copy", f"step {checkpoint.step} has no copy on node {peer.name}: {error}")
        return not any(errors)

    async def _once(self, request: m.AskPlan | m.AskDue, ask: Callable[[], Awaitable[Any]]) -> Any:
        if request not in self._asked:
            self._asked[request] = self._tasks.attempt(ask())
            if len(self._asked) > _REMEMBERED_ANSWERS:
                del self._asked[next(iter(self._asked))]
        try:
            return await self._tasks.join(self._asked[request])
        except CheckpointError:
            self._asked.pop(request, None)
            raise

    async def _until_answered(self, round: Round, ask: Callable[[], Awaitable[Any]]) -> Any:
        """Ask again while the round lasts, since a holder that has died is replaced."""

        async def attempt() -> Any:
            if round.over:
                raise CheckpointError(f"round {round.key[1]} has ended")
            return await ask()

        try:
            return await self._tasks.retry(attempt, READ_PATIENCE_S)
        except Unavailable as error:
            raise CheckpointError(f"{error}. Check that the nodes reach each other's ports.") from None


def _combine(replies: Sequence[m.Synced]) -> m.Synced:
    return m.Synced(
        all(reply.complete for reply in replies),
        max(reply.furthest for reply in replies),
        any(reply.pending for reply in replies),
        any(reply.missed for reply in replies),
        sorted({step for reply in replies for step in reply.steps})[:2],
        all(reply.copied for reply in replies),
        any(reply.spilled for reply in replies),
        merge_blanks(blank for reply in replies for blank in reply.blanks),
        max(reply.cost_s for reply in replies),
        max(reply.non_finite for reply in replies),
    )
