"""Once this node's workers look hung: asks the other nodes, and fails the round or warns."""

import asyncio
import math
import random
import time

from elaunch.agent.failures.diagnosis import shorten, summarise
from elaunch.agent.failures.symptoms import UNCERTAIN
from elaunch.agent.hangs import HangOptions, blame, stack_files
from elaunch.agent.hangs.survey import Concern, Survey, quiet_s_of
from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.look import Depth
from elaunch.agent.inspection.views import RankView
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode
from elaunch.agent.types import HANG_STATUS
from elaunch.rendezvous.protocol.policy.restarts import name_nodes, rank_ranges
from elaunch.rendezvous.protocol.records import Failure
from elaunch.text import printable

_RETRY_S = 5.0
_SPREAD_S_PER_NODE = 0.002


class HangCheck:
    def __init__(self, node: LocalNode, survey: Survey, round: LocalRound, silence_warning_s: float) -> None:
        self._node, self._survey, self._round = node, survey, round
        self._timeout_s = node.host.options(HangOptions).hang_timeout
        self._limit_s = self._timeout_s or silence_warning_s
        self._not_before = {False: 0.0, True: 0.0}  # for a silence, and for an overdue section
        self._warned_at = -math.inf
        self._said_unreachable = False

    async def check(self, overdue: bool) -> None:
        if time.monotonic() >= self._not_before[overdue]:
            wait_s = await self._check(overdue)
            self._not_before[overdue] = time.monotonic() + wait_s

    async def _check(self, overdue: bool) -> float:
        """Returns how long there is no point in asking again."""
        retry_s = min(_RETRY_S, self._limit_s)
        concern = Concern(overdue, None if overdue else self._timeout_s)
        if await self._other_node_will_check(concern, retry_s):
            return retry_s
        if not overdue:
            if not (views := await self._gather("progress", concern)):
                return retry_s
            quiet_s = _quiet_s(views)
            if quiet_s < self._limit_s:
                return self._limit_s - quiet_s if quiet_s else retry_s
            if time.monotonic() - quiet_s < self._warned_at:
                return self._limit_s  # it is still the silence that we warned of
        failing = overdue or self._timeout_s is not None
        if not (views := await self._gather("samples" if failing else "stacks", concern)):
            return retry_s
        if overdue and (late := _most_overdue(views)):
            symptom = f"section {late.section!r} passed its limit of {late.section_timeout_s:g} s"
            await self._fail(views, symptom, late.quiet_s, late.section)
        elif not overdue and (quiet_s := _quiet_s(views)) >= self._limit_s:
            symptom = f"no rank made progress for {self._limit_s:g} s"
            await (self._fail(views, symptom, quiet_s) if failing else self._warn(views, symptom))
        return 0

    async def _other_node_will_check(self, concern: Concern, retry_s: float) -> bool:
        """Returns whether another node shares the concern. In a hang all do, and one survey is enough."""
        if self._round.start.group_rank == 0:
            return False
        parent = await self._survey.ask_parent(self._round)
        if parent and parent.state == "running":
            shares_concern = (
                _most_overdue(parent.ranks) if concern.overdue else parent.hang_timeout_s == self._timeout_s
            )
            if shares_concern:
                return True
        # Many nodes may get here at one moment. The first to ask is heard by the rest before they do.
        spread_s = min(_RETRY_S, _SPREAD_S_PER_NODE * self._round.start.job.node_count)
        await asyncio.sleep(random.SystemRandom().uniform(0, spread_s))
        return time.monotonic() < self._survey.asked_by_earlier_node_at(concern) + retry_s

    async def _gather(self, depth: Depth, concern: Concern) -> list[RankView]:
        """Returns all ranks' views, or none while a round starts or ends, or if a silence lacks a node's answer."""
        views, missing = await self._survey.ask_all(self._round, depth, concern)
        if missing and not concern.overdue:
            # Its ranks may be the ones that make progress. If it is dead, its lease ends the round.
            if not self._said_unreachable and self._node.is_running:
                self._said_unreachable = True
                self._node.say(
                    f"the workers here are silent, but whether the job hangs is unknown: no answer from "
                    f"{name_nodes(missing)}. If a firewall is in the way, open a range and give it as --ports."
                )
            return []
        return views

    async def _fail(
        self, views: list[RankView], symptom: str, quiet_s: float, section: str | None = None
    ) -> None:
        if all(view.exitcode is not None for view in views):
            return
        began_at, odd = time.time() - quiet_s, blame.odd_ranks(views, section)
        if odd and odd[0].stopped:
            await self._take_stacks_of_stopped(odd)
        named, summary = blame.explain(views, odd, symptom)
        uncertain = not blame.is_certain(views, odd)
        sentence = f"rank {named.rank} on {named.host} {summary}{UNCERTAIN if odd and uncertain else ''}"
        path = await self._save("hang", views, odd, sentence)
        if not self._node.is_running:
            return
        if path:
            self._node.say(f"the round hangs; the stacks of all ranks are in {path}")
        self._record("elaunch.hang", views, odd, sentence, path)
        self._node.declare_failure(
            self._round,
            Failure(
                named.rank,
                named.local_rank,
                named.node if odd else "",  # no node gets a strike for a hang that all share
                named.host,
                named.pid,
                HANG_STATUS,
                began_at,
                summarise(summary, uncertain=uncertain),
                shorten(blame.show_odd_first(views, odd, all_threads=False)),
                uncertain=uncertain,
                warm=any(worker.warm for worker in self._round.context.workers),
            ),
        )

    async def _take_stacks_of_stopped(self, stopped: list[RankView]) -> None:
        """Wakes stopped ranks for their stacks. Call it last, since the job may move when these ranks do."""
        woken, _ = await self._survey.ask_all(self._round, "wake", only_nodes={view.node for view in stopped})
        threads = {view.rank: view.threads for view in woken}
        for view in stopped:
            view.threads = threads.get(view.rank, [])

    async def _warn(self, views: list[RankView], symptom: str) -> None:
        self._warned_at = time.monotonic()
        self._limit_s *= 2  # a job that is quiet by nature is warned less and less
        odd = blame.odd_ranks(views)
        finding = "no rank stands out"
        if odd and odd[0].exitcode is not None:
            finding = f"{stacks.name_ranks(odd)} exited"
        elif odd:
            finding = f"rank {odd[0].rank} on {odd[0].host} is at {stacks.where(odd[0])}"
            if not blame.is_certain(views, odd):
                finding += UNCERTAIN
        summary = f"{symptom}; {finding}"
        path = await self._save("silence", views, odd, summary)
        saved = (
            f"The stacks are in {path}" if path else "The stacks could not be saved: see elaunchctl stacks"
        )
        self._node.say(printable(f"{summary}. {saved}. The job goes on; --hang-timeout would end the round."))
        self._record("elaunch.silence", views, odd, summary, path)

    async def _save(self, kind: str, views: list[RankView], odd: list[RankView], title: str) -> str | None:
        def text() -> str:
            return f"{time.strftime('%F %T')} {title}\n\n{blame.show_odd_first(views, odd, all_threads=True)}"

        return await stack_files.saved_path(stack_files.save(self._round, kind, text))

    def _record(
        self, name: str, views: list[RankView], odd: list[RankView], summary: str, path: str | None
    ) -> None:
        facts = {
            "rank": odd[0].rank if odd else None,
            "ranks": rank_ranges(view.rank for view in odd),
            "host": odd[0].host if odd else None,
            "summary": summary,
            "stacks": shorten(blame.show_odd_first(views, odd, all_threads=False)),
            "stacks_file": path,
        }
        self._node.publish(self._round, name, facts)


def _quiet_s(views: list[RankView]) -> float:
    return min(map(quiet_s_of, views))


def _most_overdue(views: list[RankView]) -> RankView | None:
    late = [view for view in views if view.section_left_s is not None and view.section_left_s <= 0]
    return min(late, key=lambda view: view.section_left_s or 0, default=None)
