"""The holder of group rank 0 decides for its round: which checkpoint to resume from, and when a save is due."""

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.commands import ReadOthers
from elaunch.agent.checkpoints.rules.holdings import order_of
from elaunch.agent.checkpoints.rules.member import Member
from elaunch.agent.checkpoints.rules.persistence import Persister
from elaunch.agent.checkpoints.rules.replication import Replicator
from elaunch.agent.checkpoints.rules.selection import Selection, describe_failure
from elaunch.agent.checkpoints.rules.state import SILENCE_S, HolderState, Round
from elaunch.agent.checkpoints.rules.storing import Storing
from elaunch.checkpoint.records import CheckpointError, Unavailable
from elaunch.checkpoint.rules.catalog import describe_silent_rank
from elaunch.checkpoint.rules.folder import READ_PATIENCE_S
from elaunch.checkpoint.rules.tasks import Lock, Outcome
from elaunch.checkpoint.schedule import Decision, Schedule

_SAY_WAIT_AFTER_S = 1.0
_REMEMBERED_PLANS = 4
_REMEMBERED_DECISIONS = 100_000  # ranks that never wait for each other may be far apart


class Root:
    """Decides for one round. One that replaces a dead holder only keeps what there is, until the restart."""

    def __init__(self, state: HolderState, round: Round, member: Member, storing: Storing) -> None:
        self._state, self._tasks, self._round, self._member = state, state.tasks, round, member
        self._storing, self._is_replacement = storing, bool(round.plans)
        self._replicator = Replicator(state, round, member, self._note_cost)
        self._persister = Persister(state, round, storing, self._replicator)
        self._schedule = Schedule()
        self._plans: dict[int, Outcome[m.ResumePlan]] = {}
        self._decisions: dict[int, Decision] = {}
        self._wanted = self._stopping = False
        self._wanted_at: int | None = None  # the serial of the save that was asked for, once it is due
        self._last_at: int | None = None
        self._looking = Lock(state.tasks)
        self._waits_handled: set[bool] = set()
        if not self._is_replacement:
            self._plans[0] = self._tasks.attempt(self._make_plan(0))  # while the workers are still starting

    async def plan(self, saves: int) -> m.ResumePlan:
        if saves in self._round.plans:
            return self._round.plans[saves]
        if not (made := self._plans.get(saves)) or (made.done and isinstance(made.value, CheckpointError)):
            self._plans[saves] = self._tasks.attempt(self._make_plan(saves))
            if len(self._plans) > _REMEMBERED_PLANS:
                del self._plans[min(each for each in self._plans if each)]
        return await self._tasks.join(self._plans[saves])

    async def decide(self, request: m.AskDue) -> Decision:
        await self.plan(0)
        if self._is_replacement:
            return Decision(False, request.call + 1)
        if request.call not in self._decisions:
            if len(self._decisions) >= _REMEMBERED_DECISIONS:
                del self._decisions[next(iter(self._decisions))]
            last = self._stopping and self._last_at is None
            self._decisions[request.call] = self._schedule.decide(
                request.call, self._tasks.now, self._wanted, last, self._replicator.is_copying
            )
            if last:
                self._last_at = request.saves + 1
            if self._wanted:
                self._wanted, self._wanted_at = False, request.saves + 1
        return self._decisions[request.call]

    async def save_soon(self, last: bool) -> None:
        """Wait for the script's next save. The caller's own deadline, or the end of the round, ends the wait."""
        state, round = self._state, self._round
        if not self._decisions:
            raise CheckpointError("no worker has called checkpoint.due() in this round")
        if last:
            self._stopping = True
        elif not self._wanted:
            self._wanted, self._wanted_at = True, None

        def serial() -> int:
            return (self._last_at if last else self._wanted_at) or m.NEVER

        if not await state.while_in(round, lambda: round.whole_serial >= serial()):
            raise CheckpointError("the round ended before the checkpoint was done")
        if not last:
            await self._persister.store_now((*round.plans[0].lineage.order, serial()))
            stored = state.memory.status.stored
            await state.while_in(round, lambda: self._replicator.has_announced(stored), SILENCE_S)

    async def store_now(self) -> None:
        if not (whole := self._replicator.whole):
            raise Unavailable("the running round has no checkpoint yet")
        await self._persister.store_now(order_of(whole.checkpoint))

    async def look_for_silent_ranks(self, do_without: bool) -> None:
        state, round = self._state, self._round
        async with self._looking.held():
            if do_without in self._waits_handled or not round.plans:
                return
            self._waits_handled.add(do_without)
            members = round.plans[0].members
            works = (await state.survey(members, SILENCE_S)).works(round.plans[0].lineage)
            if silent := [rank for each in works for rank in each.silent]:
                state.say_once("pairing", f"no checkpoint is whole: {describe_silent_rank(min(silent))}")
                if do_without and state.memory.work:
                    state.memory.work.unpaired = True  # until a checkpoint is whole
                    await self._tasks.each(state.call(peer, m.Excuse(round.key)) for peer in members)

    def _note_cost(self, cost_s: float | None) -> None:
        self._schedule.saved(cost_s, self._tasks.now)
        self._state.memory.cost_s = self._schedule.cost_s

    async def _make_plan(self, saves: int) -> m.ResumePlan:
        state, round, began_at = self._state, self._round, self._tasks.now
        if not await state.while_in(round, lambda: round.roster, READ_PATIENCE_S) or not round.roster:
            raise CheckpointError(
                "not every node of the round has answered about its checkpoints. "
                "Check that the nodes reach each other's ports."
            )
        others, is_retry = round.roster.others, False

        async def attempt() -> m.ResumePlan:
            nonlocal others, is_retry
            if is_retry and others:
                others = [each for each in await self._tasks.do(ReadOthers()) if each in others]
            is_retry = True
            async with self._replicator.turn.held():
                if round.over:
                    raise CheckpointError(f"round {round.key[1]} has ended")
                plan = await (selection := Selection(state, self._storing, round, others, saves)).make()
                if not saves:
                    self._replicator.finite, self._replicator.multiples = (
                        selection.last_finite,
                        selection.multiples,
                    )
                self._replicator.given.update(filter(None, [plan.chosen]))
            return plan

        def say_why(error: Unavailable) -> None:
            if self._tasks.now >= began_at + _SAY_WAIT_AFTER_S and not round.over:
                state.say_once(
                    "waiting", f"{error}. Waiting for that, so as not to resume from an older step."
                )

        try:
            plan = await self._tasks.retry(attempt, READ_PATIENCE_S, say_why)
        except CheckpointError as error:
            raise describe_failure(error, "its folder") from None
        state.may_say_again("waiting")
        await self._member.adopt(plan)
        if not saves:
            assert state.memory.work
            self._schedule = Schedule(plan.cost_s, self._tasks.now, faults=state.faults)
            # A member that misses the plan asks for it.
            self._tasks.start(self._tasks.each(state.call(peer, plan) for peer in plan.members[1:]))
            self._tasks.start(self._replicator.run(plan, state.memory.work))
            self._tasks.start(self._persister.run(plan.lineage))
        return plan
