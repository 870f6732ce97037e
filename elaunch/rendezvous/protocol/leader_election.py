"""Claims the lead when it is vacant, and does the lead's work while this node holds it."""

import math
import random

from msgspec.structs import replace

from elaunch.rendezvous.protocol.leader_decisions import LeaderDecisions
from elaunch.rendezvous.protocol.messages import Answered, Say, Turn
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Job, Lead, RestartHistory
from elaunch.rendezvous.protocol.registration import Registration
from elaunch.rendezvous.protocol.run import Run
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.shared_keys import SharedKeys

_CLAIM_STAGGER_S = 0.05  # the first members claim a vacant lead in order of rank
_CLAIM_PLACES = 8
_COUNT_AFTER_QUIET_S = 0.5  # every node hears of each new count, so none is sent while nodes pour in


class LeaderElection:
    def __init__(self, settings: Settings, registration: Registration, run: Run, rng: random.Random) -> None:
        self._settings, self._registration, self._run, self._rng = settings, registration, run, rng
        self._decisions: LeaderDecisions | None = None
        self._claim_at: float | None = None
        self._ignored = ""

    def take(self, event: Answered, now: float) -> None:
        if self._decisions and self._decisions.takeover:
            self._decisions.takeover.take(event, now)

    def advance(self, turn: Turn) -> None:
        run, shared, node = self._run, self._run.shared, self._registration.record.id
        if not shared or not shared.view.revision or run.problem:
            return
        lead = shared.lead
        if lead is None:
            self._claim(turn, shared)
        else:
            self._claim_at = None
        if lead is None or lead.node != node:
            shared.unwatch_nodes(turn)
            return
        if shared.nodes is None or self._decisions is None:
            shared.watch_nodes(turn)
            self._decisions = LeaderDecisions(self._settings, node, turn.now)
        elif shared.nodes.problem != self._ignored:
            self._ignored = shared.nodes.problem
            if self._ignored:
                turn.do(Say(f"ignoring a node: {self._ignored}"))
        if not shared.sees_nodes:
            return
        if run.id is None:
            self._start_run(turn, shared, self._decisions)
        elif run.job and run.current and not run.job.verdict:
            self._lead(turn, shared, self._decisions, lead, run.job)

    def _claim(self, turn: Turn, shared: SharedKeys) -> None:
        if self._claim_at is None:
            self._claim_at = turn.now + self._claim_delay_s()
        if turn.reached(self._claim_at):
            shared.write_lead(turn, Lead(FORMAT_VERSION, self._registration.record.id, self._run.id))

    def _claim_delay_s(self) -> float:
        """Spares the coordinator a stampede: a few claim at once, and the rest only if those do not."""
        job, nodes = self._run.job, self._settings.size.max_nodes
        crowd_s = 0.0
        if nodes > _CLAIM_PLACES:  # exponential, so that the number of claims within a round trip stays small
            crowd_s = min(1.0, nodes / 256) * max(0.0, 1 + math.log(1 - self._rng.random(), nodes))
        if not job or not job.members:
            return crowd_s
        rank = job.group_rank(self._registration.record.id)
        if rank is not None and rank < _CLAIM_PLACES:
            return rank * _CLAIM_STAGGER_S
        return _CLAIM_PLACES * _CLAIM_STAGGER_S + crowd_s

    def _lead(self, turn: Turn, shared: SharedKeys, decisions: LeaderDecisions, lead: Lead, job: Job) -> None:
        shared.keep_run_lease(turn, job.run)
        job = replace(job, clock_s=self._run.clock_s(turn.now))
        if not turn.reached(turn.now + job.hold_until_s - job.clock_s):
            return
        live, own = shared.live(), self._registration.record
        if own.bridging and own.id in live:  # the write that says so may still be on its way
            live[own.id] = replace(live[own.id], bridging=True)
        if decided := decisions.decide(turn, job, live, shared.kept()):
            absent = job.phase != "forming" and any(member.id not in live for member in job.members)
            decided = replace(decided, serial=job.serial + 1, hold_until_s=0.0)
            shared.write_job_as_lead(turn, decided, counts_nodes_absent=absent)
        elif decisions.should_resign(turn, job, live):
            shared.write_lead(turn, None)
        else:
            joined = decisions.ready_count if job.phase == "forming" else lead.joined
            wanted = replace(lead, run=job.run, joined=joined)
            if wanted != lead and turn.reached(decisions.last_arrival_at + _COUNT_AFTER_QUIET_S):
                shared.write_lead(turn, wanted)

    def _start_run(self, turn: Turn, shared: SharedKeys, decisions: LeaderDecisions) -> None:
        """Once no node of an earlier run under this id is left."""
        settings, old = self._settings, shared.job
        last_round = settings.first_round - 1
        if old and shared.has_nodes_of(old):
            return
        if old and old.phase in ("running", "ending"):
            if not decisions.may_take_over(turn, old):
                shared.keep_run_lease(turn, old.run)  # or its expiry would cut the wait short
                return
            if decisions.takeover and not decisions.takeover.all_gone(old):
                last_round = old.round  # the round number must go on fencing them
        self._run.proposed = self._run.proposed or self._rng.randrange(1, 2**63)
        job = Job(
            FORMAT_VERSION,
            self._run.proposed,
            settings.size,
            settings.budget,
            settings.token_mark,
            replaces_run=old.run if old else None,
            round=last_round,
            ledger=RestartHistory(restarts=settings.restarts_spent),
        )
        shared.write_job_as_lead(turn, job, counts_nodes_absent=old is not None)
