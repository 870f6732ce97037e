"""The holder of group rank 0 decides for its round: which checkpoint to resume from, and when a save is due."""

import asyncio
import time

from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.holdings import order_of
from elaunch.agent.checkpoints.member import RoundMember
from elaunch.agent.checkpoints.persistence import Persister
from elaunch.agent.checkpoints.replication import Replicator
from elaunch.agent.checkpoints.selection import Selection, Unanswered
from elaunch.agent.checkpoints.state import HolderRound, HolderState, shared
from elaunch.checkpoint.records import CheckpointError
from elaunch.checkpoint.schedule import Decision, Schedule
from elaunch.net.calls import PeerError, call_each

_CHOICE_TIMEOUT_S = 120.0  # for members that do not answer, and yet are not lost
_RETRY_S = 0.1
_REMEMBERED_PLANS = 4
_REMEMBERED_DECISIONS = 100_000  # ranks that never wait for each other may be far apart


class Root:
    """Of one round."""

    def __init__(
        self, state: HolderState, round: HolderRound, member: RoundMember, persister: Persister
    ) -> None:
        self._state, self._round, self._persister = state, round, persister
        self._replicator = Replicator(state, round, member, persister, self._note_cost)
        self._schedule = Schedule()
        self._plans: dict[int, asyncio.Task[m.ResumePlan | CheckpointError]] = {}
        self._decisions: dict[int, Decision] = {}
        self._wanted = self._stopping = False
        self._wanted_at: int | None = None  # the serial of the save that was asked for, once it is due
        self._last_at: int | None = None
        persister.wanted_from = None

    def begin_plan(self, saves: int) -> "asyncio.Task[m.ResumePlan | CheckpointError]":
        if saves not in self._plans:
            self._plans[saves] = self._round.scope.start(self._make_plan(saves))
            if len(self._plans) > _REMEMBERED_PLANS:
                del self._plans[min(each for each in self._plans if each)]
        return self._plans[saves]

    async def plan(self, request: m.AskPlan) -> m.ResumePlan:
        if isinstance(plan := await shared(self.begin_plan(request.saves)), CheckpointError):
            raise plan
        return plan

    async def decide(self, request: m.AskDue) -> Decision:
        if request.call not in self._decisions:
            if len(self._decisions) >= _REMEMBERED_DECISIONS:
                del self._decisions[next(iter(self._decisions))]
            last = self._stopping and self._last_at is None
            self._decisions[request.call] = self._schedule.decide(
                request.call, time.monotonic(), self._wanted, last
            )
            if last:
                self._last_at = request.saves + 1
            if self._wanted:
                self._wanted, self._wanted_at = False, request.saves + 1
                self._persister.wanted_from = (*self._round.plans[0].lineage.order, self._wanted_at)
        return self._decisions[request.call]

    async def save_soon(self, request: m.AskSave) -> m.SafeStatus:
        state, round = self._state, self._round
        if not self._decisions:
            raise CheckpointError("no worker has called checkpoint.due() in this round")
        if request.last:
            self._stopping = True
        elif not self._wanted:
            self._wanted, self._wanted_at, self._persister.problem = True, None, ""

        def is_done() -> bool:
            serial = self._last_at if request.last else self._wanted_at
            if serial is None or round.whole_serial < serial:
                return False
            stored, order = state.status.stored, (*round.plans[0].lineage.order, serial)
            is_stored = stored is not None and order_of(stored) >= order
            return request.last or not state.disk or is_stored or bool(self._persister.problem)

        await state.until(lambda: is_done() or round.ended_at, None)
        if not is_done():
            raise CheckpointError("the round ended before the checkpoint was done")
        if self._persister.problem and not request.last:
            raise CheckpointError(self._persister.problem)
        return state.status

    def _note_cost(self, cost_s: float) -> None:
        self._schedule.saved(cost_s, time.monotonic())
        self._state.cost_s = self._schedule.cost_s

    async def _make_plan(self, saves: int) -> m.ResumePlan | CheckpointError:
        state, round, deadline = self._state, self._round, time.monotonic() + _CHOICE_TIMEOUT_S
        await state.until(lambda: round.roster, None)
        while True:
            try:
                async with self._replicator.turn:
                    plan = await Selection(state, round, saves).make()
                    self._replicator.given.update(filter(None, [plan.chosen]))
                break
            except Unanswered as error:
                if time.monotonic() > deadline:
                    return CheckpointError(f"{error}. Check that the nodes reach each other's ports.")
            except CheckpointError as error:
                return error
            await asyncio.sleep(_RETRY_S)
        if not saves:
            self._schedule = Schedule(plan.cost_s)
            # One that misses it asks for it.
            await call_each(plan.members, lambda peer: state.call(peer, "adopt", plan, None, 10))
            round.scope.start(self._replicator.run(plan))
        return plan


class Roots:
    """Offers the root's verbs, which go to the root of the round that they name."""

    def __init__(self, state: HolderState, member: RoundMember) -> None:
        self._state, self._member, self._persister = state, member, Persister(state)
        self._root: Root | None = None
        state.offer("plan", m.AskPlan, self._plan)
        state.offer("due", m.AskDue, self._decide)
        state.offer("save", m.AskSave, self._save_soon)

    def round_began(self, round: HolderRound) -> None:
        self._root = (
            Root(self._state, round, self._member, self._persister) if not round.began.group_rank else None
        )
        if self._root:
            self._root.begin_plan(0)  # while the workers are still starting

    async def _plan(self, request: m.AskPlan) -> m.ResumePlan:
        return await (await self._root_of(request.key)).plan(request)

    async def _decide(self, request: m.AskDue) -> Decision:
        root = await self._root_of(request.key)
        await root.plan(m.AskPlan(request.key, 0))
        return await root.decide(request)

    async def _save_soon(self, request: m.AskSave) -> m.SafeStatus:
        return await (await self._root_of(request.key)).save_soon(request)

    async def _root_of(self, key: m.RoundKey) -> Root:
        await self._state.enter(key)
        if not self._root:
            raise PeerError("it does not have group rank 0")
        return self._root
