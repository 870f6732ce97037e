"""Has the root pick a save, have every node copy it, and then let go of the one before.

Invariants:
- A checkpoint is called safe only after every node has confirmed its copies, or once it is in storage (promise 2).
- The safe one, the newest whole one and the one being stored are in every `Sync`'s list of what to keep. So are the
  last finite one and those of --checkpoint-keep-every, until they are stored.

Other saves that come in meanwhile are skipped. Nothing here goes through the coordinator.
"""

from collections.abc import Callable

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holdings import blanks_by_rank, merge_blanks, order_of
from elaunch.agent.checkpoints.rules.member import Member
from elaunch.agent.checkpoints.rules.placement import partners
from elaunch.agent.checkpoints.rules.state import HolderState, LocalWork, Round
from elaunch.agent.checkpoints.rules.survey import Whereabouts, reaches
from elaunch.checkpoint.records import CheckpointError, CheckpointId
from elaunch.checkpoint.rules.catalog import describe_other_steps
from elaunch.checkpoint.rules.tasks import Lock, settled

_PAUSE_S = 0.2  # after a node gave no answer
_MAX_LEAD = 1024
_RECOPY_DELAY_S = 1.0  # workers are loading, and a save of theirs may make the copying needless


class Replicator:
    def __init__(
        self, state: HolderState, round: Round, member: Member, on_cost: Callable[[float | None], None]
    ) -> None:
        self.turn = Lock(state.tasks)  # a choice for latest() must not cross with letting go
        self.given: set[CheckpointId] = set()  # by latest(), or to fall back on
        self.whole: Whereabouts | None = None
        self.finite: Whereabouts | None = None  # the newest whole one that is not marked
        self.multiples: list[Whereabouts] = []  # the whole ones that --checkpoint-keep-every keeps
        self.storing: CheckpointId | None = None
        self.is_copying = False
        self._state, self._tasks, self._round, self._member = state, state.tasks, round, member
        self._on_cost = on_cost
        self._safe: CheckpointId | None = None
        self._copies = self._missed = 0
        self._blanks: list[m.Blank] = []  # of `whole`
        self._announced: tuple[object, ...] = ()

    async def run(self, plan: m.ResumePlan, work: LocalWork) -> None:
        state, round = self._state, self._round
        self._resume(plan)
        # Ranks that save faster than they can be asked have to be told a number ahead: the lead.
        number = tried = lead = furthest = 0
        wanted: int | None = None
        self._announced = self._news()
        while not round.over:
            reached = work.reached() if work.reached() < m.NEVER else max(tried + 1, furthest)
            if wanted is None and reached > tried:
                wanted = reached + lead
            self.is_copying = wanted is not None and wanted <= reached
            if wanted is None and self._announced == self._news():
                await self._wait_for_news(work, tried)
                continue
            wanted = wanted and min(wanted, self._next_multiple(plan, tried))
            async with self.turn.held():
                news, number = self._news(), number + 1
                reply = await settled(self._member.sync(self._request(number, wanted)))
            if isinstance(reply, CheckpointError) or not reply.complete:
                await state.while_in(round, bool, _PAUSE_S)
                continue
            self._announced, furthest = news, reply.furthest
            if wanted is None or self._next_multiple(plan, tried) < wanted:
                continue
            if reply.missed:
                self._on_cost(None)
                reached = min(work.reached(), furthest)
                if furthest > wanted:  # or else a rank has skipped it, and none is running ahead
                    lead = min(_MAX_LEAD, max(2 * lead, 1, furthest - reached + 1))
                else:
                    lead //= 2
                self._missed, tried, wanted = wanted, min(wanted, reached), None
            elif not reply.pending or len(reply.steps) > 1:
                if not self._take(plan, work, wanted, reply):
                    return
                tried, lead, wanted = wanted, lead * 3 // 4, None
            elif wanted > furthest > tried:  # they have stopped short of it
                wanted = furthest

    @property
    def last_finite(self) -> Whereabouts | None:
        """Return the last finite checkpoint, if later ones are not finite and it is still to be stored."""
        finite, stored = self.finite, self._state.memory.status.stored
        return (
            finite if finite and finite is not self.whole and not reaches(stored, finite.checkpoint) else None
        )

    def let_go(self, checkpoint: CheckpointId) -> None:
        """Stop keeping a checkpoint that has been stored, or never can be."""
        self.finite = None if self.finite and self.finite.checkpoint == checkpoint else self.finite
        self.multiples = [each for each in self.multiples if each.checkpoint != checkpoint]

    def _next_multiple(self, plan: m.ResumePlan, tried: int) -> int:
        """Return the serial of the next save that may not be skipped."""
        own = (each for each in self._state.memory.multiples if order_of(each)[:2] == plan.lineage.order)
        return min((each.serial for each in own if each.serial > tried), default=m.NEVER)

    def has_announced(self, stored: CheckpointId | None) -> bool:
        """Return whether every member has been told that this checkpoint is stored."""
        return any(isinstance(each, CheckpointId) and reaches(each, stored) for each in self._announced[:1])

    async def _wait_for_news(self, work: LocalWork, tried: int) -> None:
        await self._state.while_in(
            self._round, lambda: work.reached() > tried or self._news() != self._announced
        )

    def _news(self) -> tuple[object, ...]:
        return (
            self._state.memory.status.stored,
            self._safe,
            self._copies,
            self._missed,
            len(self.multiples),
            self.whole and self.whole.checkpoint,
        )

    def _resume(self, plan: m.ResumePlan) -> None:
        self.given.update(plan.keep)
        if plan.chosen and not plan.start:
            holders = {rank: [plan.members[each[0]]] for rank, each in enumerate(plan.holders) if each}
            blanks = blanks_by_rank(self._state.holdings.blanks.get(plan.chosen, ()), plan.chosen.world_size)
            self.whole = Whereabouts(plan.chosen, holders, blanks)
            self.finite = self.finite if any(share.non_finite for share in plan.shares) else self.whole
            self._safe, self._copies = plan.chosen, plan.status.copies
            self._tasks.start(self._copy_again(plan))

    def _request(self, number: int, serial: int | None) -> m.Sync:
        memory, order = self._state.memory, self._round.plans[0].lineage.order
        stored = memory.status.stored
        if stored and (stored.generation, stored.round) == order and (not self._safe or stored > self._safe):
            self._make_safe(stored, 0)
        whole = self.whole.checkpoint if self.whole else None
        finite = self.last_finite.checkpoint if self.last_finite else None
        multiples = [each.checkpoint for each in self.multiples]
        keep = sorted({*self.given, *multiples, *filter(None, (self._safe, whole, finite, self.storing))})
        is_new = whole and (whole.generation, whole.round) == order
        status = m.SafeStatus(self._safe, self._copies, stored)
        return m.Sync(
            self._round.key,
            number,
            keep,
            status,
            whole if is_new else None,
            self._blanks,
            memory.cost_s,
            serial,
            finite,
            multiples,
            self._missed,
        )

    def _take(self, plan: m.ResumePlan, work: LocalWork, serial: int, reply: m.Synced) -> bool:
        """Note a save that every rank has made. Return False if no rank is left that saves."""
        state, settings = self._state, self._state.settings
        work.unpaired = len(reply.steps) > 1
        if work.unpaired:
            state.say_once("pairing", f"a checkpoint is dropped: {describe_other_steps(*reply.steps[:2])}")
        if len(reply.steps) != 1:
            return bool(reply.steps)
        checkpoint = CheckpointId(
            *plan.lineage.order, serial, plan.lineage.run.id, reply.steps[0], work.world_size
        )
        blanks = blanks_by_rank(reply.blanks, work.world_size)
        owners = ((rank, peer) for peer in plan.members for rank in range(peer.ranks[0], sum(peer.ranks)))
        holders = {rank: [peer] for rank, peer in owners if rank not in blanks}
        self.whole, self._blanks = (
            Whereabouts(checkpoint, holders, blanks, reply.spilled),
            merge_blanks(reply.blanks),
        )
        self.finite = self.finite if reply.non_finite else self.whole
        if checkpoint in state.memory.multiples:
            self.multiples.append(self.whole)
        state.note_non_finite(checkpoint, reply.non_finite)
        self._on_cost(reply.cost_s)
        if reply.copied and not reply.spilled:
            self._make_safe(checkpoint, min(settings.copies, len(plan.members)) if settings.has_secret else 1)
        return True

    def _make_safe(self, checkpoint: CheckpointId, copies: int) -> None:
        self.given = {each for each in self.given if each >= checkpoint}
        self._safe, self._copies = checkpoint, copies

    async def _copy_again(self, plan: m.ResumePlan) -> None:
        """Bring the checkpoint that the round resumes from back to its number of copies."""
        state, wanted = self._state, min(self._state.settings.copies, len(plan.members))
        if not (state.settings.has_secret and plan.chosen and 0 < self._copies < wanted):
            return
        if (
            await state.while_in(self._round, lambda: self._safe != plan.chosen, _RECOPY_DELAY_S)
            or self._round.over
        ):
            return
        fetches: dict[tuple[int, int], m.Fetch] = {}
        for rank, holders in enumerate(plan.holders):
            lacking = (
                [each for each in partners(plan.hosts, holders[0], wanted) if each not in holders]
                if holders
                else []
            )
            for partner in lacking[: max(0, wanted - len(holders))]:
                fetch = m.Fetch(plan.chosen, [], [], plan.members[holders[0]], plan.lineage)
                fetches.setdefault((partner, holders[0]), fetch).shares.append((rank, plan.shares[rank]))
        errors = await self._tasks.each(
            state.call(plan.members[key[0]], fetch) for key, fetch in fetches.items()
        )
        if self._safe == plan.chosen and not any(errors):
            self._copies = wanted
