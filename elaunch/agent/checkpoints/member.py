"""A holder's part in a round: it takes the root's plans, copies its workers' saves, and passes questions up."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.holdings import Held
from elaunch.agent.checkpoints.placement import partners
from elaunch.agent.checkpoints.share_server import ShareServer
from elaunch.agent.checkpoints.state import WORK_TIMEOUT_S, HolderRound, HolderState, shared
from elaunch.checkpoint.schedule import Decision
from elaunch.endpoints import describe_network_error
from elaunch.net.calls import PeerError, call_each
from elaunch.net.tree import Neighbour, Part, Position, Query, neighbours_of

REPLICATE_WAIT_S = 1.0

_REMEMBERED_PLANS = 4
_REMEMBERED_DECISIONS = 64
_ROOT_TIMEOUT_S = 300.0
_RETRY_S = 0.05


class RoundMember:
    def __init__(self, state: HolderState, shares: ShareServer) -> None:
        self._state, self._shares, self._holdings = state, shares, state.holdings
        self._copying: tuple[object, asyncio.Task[bool]] | None = None
        self._asked: dict[tuple[m.RoundKey, str, int], asyncio.Task[Any]] = {}
        self.replicate: Query[m.Replicate, m.Replicated] = Query(
            "replicate", m.Replicate, m.Replicated, self._replicate, _combine
        )
        self.retain: Query[m.Retain, None] = Query("retain", m.Retain, None, self._retain, lambda _: None)
        state.tree.offer(self.replicate)
        state.tree.offer(self.retain)
        state.offer("adopt", m.ResumePlan, self._adopt)
        state.offer("pass-due", m.AskDue, self._pass_due)

    async def plan(self, round: HolderRound, saves: int) -> m.ResumePlan:
        if saves not in round.plans:
            request = m.AskPlan(round.key, saves)
            plan: m.ResumePlan = await self._once(
                round, "plan", saves, lambda: self.ask_root(round, "plan", request, m.ResumePlan)
            )
            await self._adopt(plan)  # a holder that was started again has missed it
            return plan
        return round.plans[saves]

    async def decide(self, round: HolderRound, call: int, saves: int) -> Decision:
        """Each holder asks its parent in the tree, once."""
        members, rank = (await self.plan(round, 0)).members, round.began.group_rank
        parent = neighbours_of(rank, len(members))[0] if rank else 0
        request = m.AskDue(round.key, call, saves)

        async def ask() -> Any:
            if not parent:
                return await self.ask_root(round, "due", request, Decision)
            return await _until_answered(
                lambda: self._state.call(members[parent], "pass-due", request, Decision, 30)
            )

        decision: Decision = await self._once(round, "due", call, ask)
        return decision

    async def ask_root(self, round: HolderRound, verb: str, request: object, reply_type: Any) -> Any:
        state = self._state

        async def ask() -> Any:
            if round.began.group_rank == 0:
                root: m.HolderNode | None = m.HolderNode(state.setup.node, "", round.began.root)
            elif 0 in round.plans:
                root = round.plans[0].members[0]
            else:
                root = await state.find_holder(m.HolderNode("", "", round.began.root), True, 10)
            if not root:
                raise ConnectionRefusedError("it has no holder")
            return await state.call(root, verb, request, reply_type, WORK_TIMEOUT_S)

        return await _until_answered(ask)

    async def _once(
        self, round: HolderRound, kind: str, number: int, ask: Callable[[], Awaitable[Any]]
    ) -> Any:
        async def outcome() -> Any:
            try:
                return await ask()
            except PeerError as error:
                self._asked.pop(key, None)
                return error

        if (key := (round.key, kind, number)) not in self._asked:
            self._asked[key] = round.scope.start(outcome())
            if len(self._asked) > _REMEMBERED_DECISIONS:
                del self._asked[next(iter(self._asked))]
        if isinstance(result := await shared(self._asked[key]), PeerError):
            raise result
        return result

    async def _pass_due(self, request: m.AskDue) -> Decision:
        return await self.decide(await self._state.enter(request.key), request.call, request.saves)

    async def _adopt(self, plan: m.ResumePlan) -> None:
        state = self._state
        round = await state.enter(plan.lineage.key)
        if plan.saves in round.plans:
            return
        round.plans[plan.saves] = plan
        if len(round.plans) > _REMEMBERED_PLANS:
            del round.plans[min(saves for saves in round.plans if saves)]
        if plan.saves:
            return
        self._holdings.keep = set(plan.keep)
        state.lineage, state.members = plan.lineage, plan.members
        state.ran_s, state.cost_s = None, plan.cost_s
        state.set_status(plan.status)
        state.stored_at = time.monotonic() - plan.unstored_s
        rank = round.began.group_rank
        near = neighbours_of(rank, len(plan.members))
        neighbours = [Neighbour(each, plan.members[each].name, plan.members[each].endpoint) for each in near]
        state.tree.position = Position(round.key, rank, neighbours)
        if plan.warning:
            state.say(plan.warning)
        state.changed()

    def _running(self) -> tuple[HolderRound, m.ResumePlan]:
        round = self._state.round
        if not round or 0 not in round.plans:
            raise PeerError("it is between rounds")
        return round, round.plans[0]

    async def _replicate(self, request: m.Replicate) -> m.Replicated:
        round, plan = self._running()
        target = self._holdings.target = (*plan.lineage.order, request.serial)
        arrived = await self._state.until(lambda: round.all_reached() >= request.serial, REPLICATE_WAIT_S)
        slowest = min(round.ranks, key=lambda rank: round.reached.get(rank, 0))
        reply = m.Replicated(
            round.all_reached(), max(round.reached.values(), default=0), slowest, pending=not arrived
        )
        held = self._holdings.saved_at_target() if self._holdings.target == target else []
        reply.missed = len(held) < sum(round.reached.get(rank, 0) >= request.serial for rank in round.ranks)
        reply.steps = sorted({each.checkpoint.step for each in held})
        if reply.pending or reply.missed or len(reply.steps) > 1:
            return reply
        reply.spilled = any(each.spilled for each in held)
        reply.only_rank_0 = not any(each.share.blobs and each.share.rank for each in held)
        reply.cost_s = max(round.costs_s.values())
        if not self._copying or self._copying[0] != target:
            in_memory = [each for each in held if not each.spilled]
            self._copying = target, self._state.scope.start(self._copy(round, plan, in_memory))
        copying = self._copying[1]
        await asyncio.wait([copying], timeout=REPLICATE_WAIT_S)
        reply.pending, reply.copied = not copying.done(), copying.done() and copying.result()
        return reply

    async def _copy(self, round: HolderRound, plan: m.ResumePlan, held: list[Held]) -> bool:
        state, rank = self._state, round.began.group_rank
        if not held or not state.setup.secret:
            return True
        peers = [plan.members[each] for each in partners(plan.hosts, rank, state.setup.copies)]
        errors = await call_each(peers, lambda peer: self._shares.copy_to(peer, plan.members[rank], held))
        for peer, error in zip(peers, errors, strict=True):
            # A node that is lost is announced as such.
            if isinstance(error, PeerError) and not round.ended_at:
                step = held[0].checkpoint.step
                state.say_once(
                    "copy", f"step {step} has no copy on node {peer.name}: {describe_network_error(error)}"
                )
        return not any(errors)

    async def _retain(self, request: m.Retain) -> None:
        round, _ = self._running()
        self._holdings.keep, self._state.cost_s = set(request.keep), request.cost_s
        if request.whole:
            round.whole_serial = request.whole.serial
            if request.only_rank_0:
                self._holdings.note_empty_shares(request.whole)
        self._holdings.trim()
        self._state.set_status(request.status)
        self._state.changed()


async def _until_answered(ask: Callable[[], Awaitable[Any]]) -> Any:
    """A holder that has died is replaced, and if its node has died, the round is about to end."""
    deadline = time.monotonic() + _ROOT_TIMEOUT_S
    while True:
        try:
            return await ask()
        except OSError as error:
            if time.monotonic() > deadline:
                raise PeerError(
                    f"another node's checkpoint holder does not answer ({describe_network_error(error)})"
                ) from None
        await asyncio.sleep(_RETRY_S)


def _combine(parts: Sequence[Part[m.Replicated]]) -> m.Replicated:
    replies = [part.value for part in parts]
    slowest = min(replies, key=lambda reply: reply.newest)
    return m.Replicated(
        slowest.newest,
        max(reply.furthest for reply in replies),
        slowest.slowest_rank,
        any(reply.pending for reply in replies),
        any(reply.missed for reply in replies),
        sorted({step for reply in replies for step in reply.steps})[:2],
        all(reply.copied for reply in replies),
        any(reply.spilled for reply in replies),
        all(reply.only_rank_0 for reply in replies),
        max(reply.cost_s for reply in replies),
    )
