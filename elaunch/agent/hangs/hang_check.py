"""Once this node's workers look hung: asks the other nodes, and fails the round or warns."""

import asyncio
import math
import time

from elaunch.agent.failures.diagnosis import shorten, summarise
from elaunch.agent.hangs import blame, stack_files
from elaunch.agent.hangs.survey import Survey
from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.look import Depth
from elaunch.agent.inspection.views import RankView
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode
from elaunch.rendezvous.protocol.records import Failure
from elaunch.rendezvous.protocol.restart_policy import name_nodes, rank_ranges
from elaunch.text import printable

HANG_STATUS = 124  # as timeout(1) exits

_FIRST_NODES = 4  # the others leave the work to these, so that not every node asks every other
_RETRY_S = 5.0


class HangCheck:
    """One round's."""

    def __init__(self, node: LocalNode, survey: Survey, round: LocalRound, silence_warning_s: float) -> None:
        self._node, self._survey, self._round = node, survey, round
        self._timeout_s = node.host.group.spec.hang_timeout
        self._limit_s = self._timeout_s or silence_warning_s
        self._not_before = {False: 0.0, True: 0.0}  # for a silence, and for an overdue section
        self._warned_at = -math.inf
        self._said_unreachable = False

    async def check(self, overdue: bool) -> None:
        if time.monotonic() < self._not_before[overdue]:
            return
        wait_s = await self._check(overdue)
        self._not_before[overdue] = time.monotonic() + wait_s

    async def _check(self, overdue: bool) -> float:
        """Returns how long there is no point in asking again."""
        retry_s = min(_RETRY_S, self._limit_s)
        if await self._earlier_node_will_check(overdue):
            return retry_s
        if not overdue:
            if not (views := await self._gather("progress", complete=True)):
                return retry_s
            quiet_s = _quiet_s(views)
            if quiet_s < self._limit_s:
                return self._limit_s - quiet_s if quiet_s else retry_s
            if time.monotonic() - quiet_s < self._warned_at:
                return self._limit_s  # it is still the silence that we warned of
        failing = overdue or self._timeout_s is not None
        if not (views := await self._gather("samples" if failing else "stacks", complete=not overdue)):
            return retry_s
        if overdue and (late := _most_overdue(views)):
            symptom = f"section {late.section!r} passed its limit of {late.section_timeout_s:g} s"
            await self._fail(views, symptom, late.quiet_s, late.section)
        elif not overdue and (quiet_s := _quiet_s(views)) >= self._limit_s:
            symptom = f"no rank made progress for {self._limit_s:g} s"
            await (self._fail(views, symptom, quiet_s) if failing else self._warn(views, symptom))
        return 0

    async def _earlier_node_will_check(self, overdue: bool) -> bool:
        for group_rank in range(min(_FIRST_NODES, self._round.start.group_rank)):
            answer = await self._survey.ask(self._round, group_rank, "progress")
            if answer and answer.view.state == "running":
                view = answer.view
                if _most_overdue(view.ranks) if overdue else view.hang_timeout_s == self._timeout_s:
                    return True
        return False

    async def _gather(self, depth: Depth, complete: bool) -> list[RankView]:
        """Empty while the round is starting or ending somewhere, or if `complete` and a node is missing."""
        answers = await self._survey.ask_all(self._round, depth)
        members = self._round.start.job.members
        missing = [member for member, answer in zip(members, answers, strict=True) if not answer]
        if missing and complete:
            # Its ranks may be the ones that make progress. If it is dead, its lease ends the round.
            if not self._said_unreachable and self._node.is_running:
                self._said_unreachable = True
                self._node.say(
                    f"the workers here are silent, but whether the job hangs is unknown: no answer from "
                    f"{name_nodes(missing)}. If a firewall is in the way, open a range and give it as --ports."
                )
            return []
        nodes = [answer.view for answer in answers if answer]
        if any(node.state == "between" for node in nodes):
            return []
        return [view for node in nodes for view in node.ranks]

    async def _fail(
        self, views: list[RankView], symptom: str, quiet_s: float, section: str | None = None
    ) -> None:
        if all(view.exitcode is not None for view in views):
            return
        began_at, odd = time.time() - quiet_s, blame.odd_ranks(views, section)
        if odd and odd[0].stopped:
            await self._take_stacks_of_stopped(odd)
        named, summary = blame.explain(views, odd, symptom)
        sentence = f"rank {named.rank} on {named.host} {summary}"
        path = await self._save("hang", views, odd, sentence)
        if not self._node.is_running:
            return
        if path:
            self._node.say(f"the round hangs; the stacks of all ranks are in {path}")
        self._record("elaunch.hang", views, odd, sentence, path)
        uncertain = not blame.is_certain(views, odd)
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
        """Only once the hang is certain and all other stacks are in, since the job may move when these ranks do."""
        nodes = {view.node for view in stopped}
        members = self._round.start.job.members
        asked = (
            self._survey.ask(self._round, n, "wake") for n, member in enumerate(members) if member.id in nodes
        )
        answers = [answer for answer in await asyncio.gather(*asked) if answer]
        threads = {view.rank: view.threads for answer in answers for view in answer.view.ranks}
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
    """Others may well be waiting for a rank that is within a section's limit."""
    return min(view.quiet_s if view.section_left_s is None else 0 for view in views)


def _most_overdue(views: list[RankView]) -> RankView | None:
    late = [view for view in views if view.section_left_s is not None and view.section_left_s <= 0]
    return min(late, key=lambda view: view.section_left_s or 0, default=None)
