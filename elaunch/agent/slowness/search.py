"""Looks for what slows one round down, on its first node, and says what it finds."""

import shlex
from collections.abc import Collection, Mapping
from itertools import pairwise
from statistics import median

from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode
from elaunch.agent.slowness import MAX_SAMPLING_S, verdict
from elaunch.agent.slowness.queries import Queries
from elaunch.agent.slowness.records import Detail, Profile, Request
from elaunch.agent.slowness.sampling.trace import step_ends
from elaunch.agent.slowness.slowdown import Slowdown
from elaunch.agent.slowness.timings import find_straggler
from elaunch.agent.slowness.verdict import Finding
from elaunch.errors import ConfigError
from elaunch.rendezvous.coordinators.contract import Unreachable
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.policy.ranks import spares_among
from elaunch.rendezvous.protocol.records import Node
from elaunch.text import count, duration, printable

# A glance is cheap, and may be wrong. A rank is named when two closer looks then agree.
_GLANCE_S, _GLANCE_STEPS, _GLANCE_SAMPLES = 3.0, 3, 30
_LOOK_S, _LOOK_STEPS, _LOOK_SAMPLES = 5.0, 8, 150
_LOOK_WITHOUT_STEPS_S = 12.0
_SETTLING_STEPS = 50
_READ_TIMEOUT_S = 3.0


class Search:
    def __init__(self, node: LocalNode, queries: Queries, round: LocalRound) -> None:
        self._node, self._queries, self._round = node, queries, round
        self.is_settled = False  # The last glance saw many steps, and nothing odd in them.
        self._named: set[int | None] = set()  # None stands for a link between two nodes.
        self._current: Finding | None = None  # what has been named, and still holds

    async def check(self) -> None:
        profile = await self._sample(_GLANCE_S, _GLANCE_STEPS, _GLANCE_SAMPLES, "shares")
        self._current = found = await self._judge(profile, sure=False)
        steps = min((each.steps or 0 for each in profile.ranks), default=0)
        self.is_settled = not found and steps >= _SETTLING_STEPS
        if not found or _culprits(found) <= self._named:
            return
        self._current = None
        has_steps = all(each.steps is not None for each in profile.ranks)
        look = _LOOK_S if has_steps else _LOOK_WITHOUT_STEPS_S, _LOOK_STEPS, _LOOK_SAMPLES
        if not (first := await self._judge(await self._sample(*look, "lines"), sure=True)):
            return
        found = await self._judge(await self._sample(*look, "lines"), sure=True, among=first.hosts)
        if not found or not _culprits(found) <= _culprits(first):
            return
        self._current = found
        if not _culprits(found) <= self._named:
            self._named |= _culprits(found)
            facts = {"delay_s": found.delay_s, "step_s": found.step_s}
            await self._say("straggler", _sentence(found), found.hosts, facts)

    async def report(self, slowdown: Slowdown) -> None:
        summary = (
            f"the job has slowed down: for {duration(slowdown.lasted_s)}, a step has taken "
            f"{duration(slowdown.step_s)}, where it used to take {duration(slowdown.usual_step_s)}"
        )
        if self._round.start.job.world_size > 1:
            await self.check()
        if not (found := self._current):
            summary += "; `elaunchctl profile` shows where the time goes"
        elif found.hosts:
            summary += f"; the slowest {_verb(found)} {verdict.name_hosts(found.hosts)}"
        else:
            summary += f"; {found.reason}"
        await self._say("slowdown", summary, found.hosts if found else {}, slowdown._asdict())

    async def _sample(self, least_s: float, steps: int, samples: int, detail: Detail) -> Profile:
        duration_s = min(MAX_SAMPLING_S, max(least_s, steps * self._recent_step_s()))
        request = Request(self._round.number, duration_s, samples, detail, self._node.record.role)
        return await self._queries.sample_all(request)

    def _recent_step_s(self) -> float:
        """Returns 0 until there are a few steps, since the first may include minutes of compiling."""
        beats = next(filter(None, (worker.progress.steps() for worker in self._round.context.workers)), [])
        lengths_s = [after - before for before, after in pairwise(step_ends(beats)[-_LOOK_STEPS:])]
        return median(lengths_s) if len(lengths_s) >= _GLANCE_STEPS else 0

    async def _judge(self, profile: Profile, sure: bool, among: Collection[int] = ()) -> Finding | None:
        found = verdict.find_slow_ranks(profile, sure=sure, among=among) or verdict.find_slow_link(profile)
        if found or not any(worker.progress.beats for worker in self._round.context.workers):
            return found
        # Heartbeats also show a rank that nobody waits for, and one whose stacks cannot be read.
        beats = await self._queries.beats_of_all(self._round.number)
        late = find_straggler(beats.ranks, beats.clock_error_s)
        if not late or (late.in_lockstep and not verdict.bears_out_lateness(profile, late.rank, sure=sure)):
            return None
        odd = [each for each in profile.ranks if each.rank == late.rank]
        reason = f"{late}; {verdict.describe_excess(profile, odd)}" if odd else str(late)
        return Finding({late.rank: beats.hosts[late.rank]}, reason, late.delay_s, late.step_s)

    async def _say(
        self, kind: str, summary: str, hosts: Mapping[int, str], facts: Mapping[str, object]
    ) -> None:
        rank = min(hosts, default=None)
        host = None if rank is None else hosts[rank]
        summary += await self._advise_swap(hosts) if hosts else ""
        if self._node.is_running and self._node.round is self._round:
            self._node.say(printable(summary))
            about = {"rank": rank, "ranks": sorted(hosts), "host": host, "summary": summary}
            self._node.publish(self._round, f"elaunch.{kind}", about | dict(facts))

    async def _advise_swap(self, ranks: Collection[int]) -> str:
        """Returns the sentence that offers a spare, if there is one and the ranks share a node."""
        job, settings = self._node.job, self._node.facts.settings
        if not job or self._node.unit or settings.size.max_nodes == 1:
            return ""
        try:
            entries = await self._node.read_keys((settings.keys.live,), _READ_TIMEOUT_S)
            nodes: list[Node] = [decode(entry.key, entry.value or b"", Node) for entry in entries]
        except (Unreachable, ConfigError):
            return ""
        members = [each for each in nodes if (each.run, each.round) == (job.run, self._round.number)]
        members.sort(key=lambda each: each.group_rank or 0)
        by_rank = [member for member in members for _ in range(member.workers)]
        spares = [each for each in spares_among(job, nodes) if each.id not in job.bad_nodes]
        if len(by_rank) != job.world_size or not spares:
            return ""
        slow = by_rank[min(ranks)]
        if by_rank[max(ranks)] is not slow:
            return ""
        is_unique = sum(each.name.lower() == slow.name.lower() for each in nodes) == 1
        name = slow.name if is_unique and shlex.quote(slow.name) == slow.name else slow.id
        return (
            f". The job has {count(len(spares), 'spare')}, and `elaunchctl swap {name}` puts one in its place"
        )


def _culprits(found: Finding) -> set[int | None]:
    return set(found.hosts) or {None}


def _verb(found: Finding) -> str:
    return "is" if len(found.hosts) == 1 else "are"


def _sentence(found: Finding) -> str:
    if not found.hosts:
        return found.reason
    return f"{verdict.name_hosts(found.hosts)} {_verb(found)} steadily slower: {found.reason}"
