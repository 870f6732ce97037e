"""The lead's part in preflight: when a pass begins and ends, and which nodes may enter a round.

Invariants:
- A node enters a round only if it has passed, or was merely slow.
- One pass is under way at a time, and none of its nodes enters a round before it ends.
- The job record holds only the bad nodes, so that it stays small. A new lead takes the last round's members to have
  passed, and tests all other nodes again.
"""

import itertools
import math
import os
import random
import zlib
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from elaunch.agent.preflight.rules.findings import Findings
from elaunch.agent.preflight.rules.records import (
    Pair,
    PairPage,
    PairResult,
    bad_nodes,
    describe_broken,
    last_result,
)
from elaunch.rendezvous.coordinators.contract import Compare, Put
from elaunch.rendezvous.protocol.gate import GateLead
from elaunch.rendezvous.protocol.keys.batch_writer import BatchWriter
from elaunch.rendezvous.protocol.keys.census import Census
from elaunch.rendezvous.protocol.messages import Replied, Slot, Turn
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Job, Member, Node, Verdict
from elaunch.rendezvous.protocol.settings import Settings

RESULT_MARGIN_S = 60.0  # beyond the test's own time-out, for the nodes to meet and clean up
MAX_RECORDED_NODES = 32


def page_key(settings: Settings, node: str) -> str:
    """Returns the key under which a node learns of its partner. It watches only that one, whatever the job's size."""
    pages = -(-settings.size.max_nodes // settings.page_nodes)
    return f"{settings.keys.root}preflight/{zlib.crc32(node.encode()) % pages:05}"


@dataclass
class _Pass:
    id: int
    pairs: list[Pair]
    awaited: list[Pair]  # taken from the end, so that each result costs the lead a constant time
    unwritten: list[Put]  # its pages
    holds_up_round: bool  # a restart does not wait for tests that began beside the last round
    due_at: float = math.inf


class PreflightLead(GateLead):
    def __init__(self, settings: Settings, test_timeout_s: float, rng: random.Random) -> None:
        self._settings, self._test_timeout_s, self._rng = settings, test_timeout_s, rng
        self._writer = BatchWriter(f"{settings.keys.root}preflight/last", settings.write_timeout_s)
        self._findings = Findings(settings.cool_down_s)
        self._pass: _Pass | None = None
        self._run: int | None = None
        self._doubted_round = -1  # the last whose failure took back its members' results
        self._tested_after_round: int | None = None
        self._newcomers_due_at = math.inf

    @property
    def bad_nodes(self) -> Collection[str]:
        return self._findings.bad

    def count_unfit(self, census: Census) -> int:
        return sum(id in census.ready and not bad.slow for id, bad in self._findings.bad.items())

    def follow(self, job: Job, census: Census) -> None:
        if job.run != self._run:
            self._run, self._pass, self._doubted_round = job.run, None, -1
            self._findings = Findings(self._settings.cool_down_s, census.ranks.keys() - job.bad_nodes.keys())
            self._findings.bad.update(bad_nodes(job))
        end = job.last_end if job.phase == "forming" else None
        if end and end.failure and end.failure.uncertain and end.round > self._doubted_round:
            self._doubted_round = end.round
            self._findings.forget(census.ranks)

    def record(self, job: Job, decided: Job | None) -> Job | None:
        bad = self._findings.bad
        if decided and decided.phase == "running" and job.phase != "running":
            members = {member.id for member in decided.listed}
            bad.update({id: replace(node, in_round=id in members) for id, node in bad.items()})
        recorded = dict(itertools.islice(bad.items(), MAX_RECORDED_NODES))
        if recorded == bad_nodes(job):
            return decided
        return replace(decided or job, bad_nodes=msgspec.to_builtins(recorded))

    def delays_restart(self, judged: Job, census: Census) -> bool:
        self.follow(judged, census)
        has_grown = judged.last_end and judged.last_end.reason == "grow"
        if any(self._findings.is_pending(id) and (has_grown or id in census.ranks) for id in census.ready):
            return True
        retests = (self._findings.bad[id] for id in self._worth_retesting(judged, census))
        return any(bad.uncertain or bad.retest_at_s <= judged.clock_s for bad in retests)

    def check_before_round(self, turn: Turn, job: Job, census: Census, *, gathered: bool) -> bool:
        if self._conclude(turn, job, census) and gathered:
            self._forget_departed(census)
            # Spares can be tested beside the round.
            if self._findings.suspects or self._has_room(job, census):
                free = census.ready_by_arrival()
                if self._begin(job, free, self._worth_retesting(job, census)):
                    self._tested_after_round = job.round
        return not (self._pass and self._pass.holds_up_round)

    def check_newcomers(self, turn: Turn, job: Job, census: Census, last_arrival_at: float) -> bool:
        """Tests the newcomers that arrive together in one pass."""
        if not self._conclude(turn, job, census):
            return False
        settings = self._settings
        self._newcomers_due_at = min(self._newcomers_due_at, turn.now + settings.last_call_timeout_s)
        if not turn.wait_until(min(last_arrival_at + settings.quiet_window_s, self._newcomers_due_at)):
            return False
        self._newcomers_due_at = math.inf
        self._forget_departed(census)
        return not self._begin(job, census.newcomers.values(), census.newcomers)

    def admit(self, census: Census, ready: Sequence[Node]) -> list[Node]:
        """Returns those that may enter a round. None may while a member of the last one has yet to be tested."""
        findings, pairs = self._findings, self._pass.pairs if self._pass else []
        unsettled = {node.id for pair in pairs for node in pair}
        unsettled.update(node.id for node in ready if findings.is_pending(node.id))
        if any(id in census.ranks and id in census.ready for id in unsettled):
            return []
        return [node for node in ready if node.id not in unsettled and not findings.is_broken(node.id)]

    def end_if_hopeless(self, turn: Turn, job: Job, census: Census, last_arrival_at: float) -> Job | None:
        quiet_at = last_arrival_at + self._settings.quiet_window_s
        if job.size.max_nodes > 1 and not turn.wait_until(quiet_at):
            return None
        is_full = len(census.ready) >= job.size.fit(job.size.max_nodes)
        # A job that has run waits for a replacement, as for a lost node.
        if job.node_count or not is_full or self._can_form(job, census):
            return None
        bad = describe_broken(self._findings.bad)
        why = f"{bad}. Too few nodes are left for {job.size}. Repair or replace the nodes that failed."
        return replace(job, phase="done", verdict=Verdict("failed", os.EX_TEMPFAIL, why))

    def write(self, turn: Turn, still_leading: Compare) -> None:
        if self._pass:
            self._writer.write(turn, self._pass.unwritten, (still_leading,))

    def take(self, reply: Replied) -> None:
        self._writer.take(reply)

    def _can_form(self, job: Job, census: Census) -> bool:
        return bool(job.size.fit(len(census.ready) - self.count_unfit(census)))

    def _has_room(self, job: Job, census: Census) -> bool:
        passed = sum(id in self._findings.passed for id in census.ready)
        members_pending = any(id in census.ready and self._findings.is_pending(id) for id in census.ranks)
        return members_pending or job.size.fit(passed) < job.size.fit(job.size.max_nodes)

    def _worth_retesting(self, job: Job, census: Census) -> set[str]:
        """Returns the bad nodes to test again. A round that can form waits for one such pass, if it has room."""
        bad = {id for id in self._findings.bad if id in census.ready}
        if not bad or not self._can_form(job, census):
            return bad
        if self._pass or self._tested_after_round == job.round or not self._has_room(job, census):
            return set()
        return bad - census.ranks.keys()

    def _begin(self, job: Job, free: Iterable[Node], may_retest: Container[str]) -> bool:
        pairs = self._findings.plan(list(map(Member.of, free)), may_retest, job.clock_s)
        if not pairs:
            return False
        pass_id, pages = self._rng.getrandbits(48), dict[str, list[Pair]]()
        for pair in pairs:
            for key in dict.fromkeys(page_key(self._settings, node.id) for node in pair):
                pages.setdefault(key, []).append(pair)
        puts = [
            Put(key, msgspec.json.encode(PairPage(FORMAT_VERSION, pass_id, tuple(page))), job.run)
            for key, page in pages.items()
        ]
        self._pass = _Pass(pass_id, pairs, list(pairs), puts, job.phase == "forming")
        self._writer.slot = Slot()
        return True

    def _conclude(self, turn: Turn, job: Job, census: Census) -> bool:
        """Returns whether no pass is under way any more."""
        if not (current := self._pass):
            return True
        if current.unwritten:
            return False
        current.due_at = min(current.due_at, turn.now + self._test_timeout_s + RESULT_MARGIN_S)
        overdue = turn.wait_until(current.due_at)

        def result_of(id: str) -> PairResult | None:
            result = last_result(census.ready[id]) if id in census.ready else None
            if result and result.pass_id == current.id:
                return result
            late = overdue and id in census.ready
            return PairResult(current.id, problem="it gave no result in time", local=True) if late else None

        while current.awaited:
            ids = [node.id for node in current.awaited[-1]]
            if all(id in census.ready for id in ids) and not all(map(result_of, ids)):
                return False
            current.awaited.pop()
        results = {
            node.id: result for pair in current.pairs for node in pair if (result := result_of(node.id))
        }
        self._findings.conclude(current.pairs, results, job.clock_s)
        self._pass = None
        return True

    def _forget_departed(self, census: Census) -> None:
        findings = self._findings
        known = [*findings.bad, *findings.suspects]
        if len(findings.passed) > 2 * (len(census.ready) + len(census.live)):
            known += findings.passed
        findings.forget([id for id in known if id not in census.ready and id not in census.live])
        for id, suspect in findings.suspects.items():
            partners = tuple(partner for partner in suspect.failed_with if partner in census.ready)
            findings.suspects[id] = suspect._replace(failed_with=partners)
