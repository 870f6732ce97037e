"""Claims the lead when it is vacant, and does the lead's work while this node holds it.

Invariants:
- The lead is the node that the lead key names. That key is under its lease, and is claimed only while vacant.
- A new run starts only when no node of the last one under this id has a key, and those without one were waited for.
"""

import math
import random

from msgspec.structs import replace

from elaunch.rendezvous.protocol.gate import Gate
from elaunch.rendezvous.protocol.joining.run import Run
from elaunch.rendezvous.protocol.keys.census import Census
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.keys.shared_keys import SharedKeys
from elaunch.rendezvous.protocol.lead.decisions import LeaderDecisions
from elaunch.rendezvous.protocol.messages import Answered, Replied, Say, Turn
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Job, Lead, RestartHistory
from elaunch.rendezvous.protocol.settings import Settings

_CLAIM_STAGGER_S = 0.05  # the first members claim a vacant lead in order of rank
_CLAIM_PLACES = 8
_CLAIM_SPREAD_WRITES = 6
# Every node hears of each write of the lead key, so none is made while nodes pour in, and few in a large job.
_REWRITE_AFTER_QUIET_S = 0.5
_REWRITE_PAUSE_S_PER_NODE = 0.005


class LeaderElection:
    def __init__(
        self, settings: Settings, registration: Registration, run: Run, gate: Gate, rng: random.Random
    ) -> None:
        self._settings, self._registration, self._run, self._rng = settings, registration, run, rng
        self._gate = gate
        self._decisions: LeaderDecisions | None = None
        self._claim_at: float | None = None
        self._sign_of_life_at: float | None = None
        self._rewritten_at = -math.inf
        self._ignored = ""

    def take(self, event: Answered, now: float) -> None:
        if self._decisions:
            self._decisions.take(event, now)

    def take_reply(self, reply: Replied) -> None:
        if self._decisions:
            self._decisions.gate.take(reply)

    def advance(self, turn: Turn, *, promising: bool) -> None:
        run, shared, node = self._run, self._run.shared, self._registration.record.id
        run.awaits_takeover = False
        if not shared or not shared.view.revision or run.problem:
            return
        lead = shared.lead
        if lead is None:
            self._claim(turn, shared)
        else:
            self._claim_at = None
        if lead is None or lead.node != node:
            shared.unwatch_nodes(turn)
            self._show_life(turn, shared, lead)
            return
        if shared.nodes is None or self._decisions is None:
            shared.watch_nodes(turn)
            self._decisions = LeaderDecisions(self._settings, node, turn.now, self._gate.lead(self._rng))
        elif shared.nodes.problem != self._ignored:
            self._ignored = shared.nodes.problem
            if self._ignored:
                turn.do(Say(f"ignoring a node: {self._ignored}"))
        if not shared.sees_nodes:
            return
        if run.id is None:
            self._start_run(turn, shared, self._decisions)
        elif run.job and run.current and not run.job.verdict:
            self._lead(turn, shared, self._decisions, lead, run.job, promising)
            run.awaits_takeover = self._decisions.takeover is not None
            self._decisions.gate.write(turn, shared.still_leading())

    def _claim(self, turn: Turn, shared: SharedKeys) -> None:
        if self._claim_at is None:
            self._claim_at = turn.now + self._claim_delay_s()
        if turn.wait_until(self._claim_at):
            record = self._registration.record
            shared.write_lead(turn, Lead(FORMAT_VERSION, record.id, self._run.id, release=record.release))

    def _show_life(self, turn: Turn, shared: SharedKeys, lead: Lead | None) -> None:
        """Rewrites our record for a lead that has just come, and cannot tell our run from one that was killed."""
        run, job, registration = self._run, self._run.job, self._registration
        # One that seals a round as nodes still pour in knows the run, and has had no time to put it into its key.
        unaware = (
            lead and job and job.node_count and job.decided_by != lead.node and run.id not in (None, lead.run)
        )
        if not unaware or registration.modified > shared.view.created(self._settings.keys.lead):
            self._sign_of_life_at = None
            return
        if self._sign_of_life_at is None:
            self._sign_of_life_at = turn.now + _REWRITE_AFTER_QUIET_S + self._claim_delay_s()
        if turn.wait_until(self._sign_of_life_at) and registration.published:
            registration.write_again()

    def _claim_delay_s(self) -> float:
        """Spares the coordinator a stampede: a few claim at once, and the rest only if those do not."""
        job, rank, nodes = self._run.job, self._run.group_rank, self._settings.size.max_nodes
        spread_s = crowd_s = 0.0
        if nodes > _CLAIM_PLACES:  # exponential, so that the number of claims within a round trip stays small
            # A busy coordinator is slow to tell of the first claim.
            busy_s = min(_CLAIM_SPREAD_WRITES * self._registration.write_took_s, self._settings.lease_ttl_s)
            spread_s = max(min(1.0, nodes / 256), busy_s)
            crowd_s = spread_s * max(0.0, 1 + math.log(1 - self._rng.random(), nodes))
        if self._run.other_release:  # if any of its agents is alive, that one claims first
            return self._settings.lease_ttl_s / 2 + crowd_s
        if not job or not job.node_count:
            return crowd_s
        if rank is not None and rank < _CLAIM_PLACES:
            return rank * _CLAIM_STAGGER_S
        return _CLAIM_PLACES * _CLAIM_STAGGER_S + crowd_s + (spread_s if rank is None else 0)

    def _lead(
        self,
        turn: Turn,
        shared: SharedKeys,
        decisions: LeaderDecisions,
        lead: Lead,
        stored: Job,
        promising: bool,
    ) -> None:
        shared.keep_run_lease(turn, stored.run)
        job, census = replace(stored, clock_s=self._run.clock_s(turn.now)), shared.take_census(turn, stored)
        if not census or not self._wait_out_hold(turn, job, census):
            return
        if not shared.finish_job_write(turn):
            return
        decisions.needs_company = not job.node_count and not turn.wait_until(self._run.alone_from)
        if decided := decisions.decide(turn, job, census, promising=promising):
            absent = job.phase != "forming" and len(census.live) < job.node_count
            decided = replace(decided, serial=job.serial + 1, decided_by=self._registration.record.id)
            decided = replace(decided, hold_until_s=0.0, vacated=None)
            shared.write_job_as_lead(turn, decided, self._rng, counts_nodes_absent=absent)
        elif turn.wait_until(decisions.resign_at(job, census)):
            shared.write_lead(turn, None)
        else:
            self._rewrite_lead(turn, shared, lead, census, decisions)

    def _wait_out_hold(self, turn: Turn, job: Job, census: Census) -> bool:
        """Returns whether the lead may decide. After a move it need wait only for members that may still run."""
        if job.vacated is not None:
            gone = sum(id not in census.live and id not in census.reporters for id in job.vacated)
            if len(census.missing) <= gone:
                return True
        return turn.wait_until(turn.now + job.hold_until_s - job.clock_s)

    def _rewrite_lead(
        self, turn: Turn, shared: SharedKeys, lead: Lead, census: Census, decisions: LeaderDecisions
    ) -> None:
        """Rewrites the lead key, to tell waiting nodes how many they are and a newcomer that the run is alive."""
        job, revision = census.job, shared.view.modified(self._settings.keys.lead)
        joined = len(census.ready) - decisions.gate.count_unfit(census)
        wanted = replace(lead, run=job.run, joined=joined if job.phase == "forming" else lead.joined)
        if wanted == lead and census.stranger_came_at <= max(revision, shared.job_revision):
            return
        pause_s = _REWRITE_PAUSE_S_PER_NODE * max(job.node_count, len(census.ready))
        due_at = max(decisions.last_arrival_at + _REWRITE_AFTER_QUIET_S, self._rewritten_at + pause_s)
        if lead.run != job.run and job.node_count:
            due_at = turn.now  # or the members would go on showing that they are alive
        if turn.wait_until(due_at):
            self._rewritten_at = turn.now
            shared.write_lead(turn, wanted)

    def _start_run(self, turn: Turn, shared: SharedKeys, decisions: LeaderDecisions) -> None:
        """Writes the first record of a new run, once no node of an earlier run under this id is left."""
        settings, old = self._settings, shared.job
        last_round = settings.first_round - 1
        if old:
            census = shared.take_census(turn, old)
            if not census or census.followers:
                return
            held_until = turn.now + old.hold_until_s - self._run.clock_s(turn.now)
            if old.vacated is not None and not old.verdict and not turn.wait_until(held_until):
                return  # Its nodes are on their way to this coordinator.
            if old.phase in ("running", "ending"):
                self._run.awaits_takeover = True
                if not decisions.wait_for_takeover(turn, census):
                    shared.keep_run_lease(turn, old.run)  # or its expiry would cut the wait short
                    return
                if decisions.takeover and not decisions.takeover.all_gone:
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
            gate=self._gate.flag,
            release=settings.release,
        )
        shared.write_job_as_lead(turn, job, self._rng, counts_nodes_absent=old is not None)
