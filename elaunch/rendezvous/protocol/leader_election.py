"""Claims the lead when it is vacant, and does the lead's work while this node holds it."""

import math
import random

from msgspec.structs import replace

from elaunch.rendezvous.protocol.leader_decisions import Steward
from elaunch.rendezvous.protocol.messages import Answered, Say, Turn
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Job, Lead, Ledger
from elaunch.rendezvous.protocol.registration import Presence
from elaunch.rendezvous.protocol.run import Run
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.shared_keys import Board

_CLAIM_STAGGER_S = 0.05  # the first members claim a vacant lead in order of rank
_CLAIM_PLACES = 8
_COUNT_AFTER_QUIET_S = 0.5  # every node hears of each new count, so none is sent while nodes pour in


class Office:
    def __init__(self, settings: Settings, presence: Presence, run: Run, rng: random.Random) -> None:
        self._settings, self._presence, self._run, self._rng = settings, presence, run, rng
        self._steward: Steward | None = None
        self._claim_at: float | None = None
        self._ignored = ""

    def take(self, event: Answered, now: float) -> None:
        if self._steward and self._steward.takeover:
            self._steward.takeover.take(event, now)

    def advance(self, turn: Turn) -> None:
        run, board, node = self._run, self._run.board, self._presence.record.id
        if not board or not board.shared.revision or run.problem:
            return
        lead = board.lead
        if lead is None:
            self._claim(turn, board)
        else:
            self._claim_at = None
        if lead is None or lead.node != node:
            board.unwatch_nodes(turn)
            return
        if board.nodes is None or self._steward is None:
            board.watch_nodes(turn)
            self._steward = Steward(self._settings, node, turn.now)
        elif board.nodes.problem != self._ignored:
            self._ignored = board.nodes.problem
            if self._ignored:
                turn.do(Say(f"ignoring a node: {self._ignored}"))
        if not board.sees_nodes:
            return
        if run.id is None:
            self._start_run(turn, board, self._steward)
        elif run.job and run.current and not run.job.verdict:
            self._lead(turn, board, self._steward, lead, run.job)

    def _claim(self, turn: Turn, board: Board) -> None:
        if self._claim_at is None:
            self._claim_at = turn.now + self._claim_delay_s()
        if turn.reached(self._claim_at):
            board.write_lead(turn, Lead(FORMAT_VERSION, self._presence.record.id, self._run.id))

    def _claim_delay_s(self) -> float:
        """Spares the coordinator a stampede: a few claim at once, and the rest only if those do not."""
        job, nodes = self._run.job, self._settings.size.max_nodes
        crowd_s = 0.0
        if nodes > _CLAIM_PLACES:  # exponential, so that the number of claims within a round trip stays small
            crowd_s = min(1.0, nodes / 256) * max(0.0, 1 + math.log(1 - self._rng.random(), nodes))
        if not job or not job.members:
            return crowd_s
        rank = job.group_rank(self._presence.record.id)
        if rank is not None and rank < _CLAIM_PLACES:
            return rank * _CLAIM_STAGGER_S
        return _CLAIM_PLACES * _CLAIM_STAGGER_S + crowd_s

    def _lead(self, turn: Turn, board: Board, steward: Steward, lead: Lead, job: Job) -> None:
        board.keep_run_lease(turn, job.run)
        job = replace(job, clock_s=self._run.clock_s(turn.now))
        if not turn.reached(turn.now + job.hold_until_s - job.clock_s):
            return
        live, own = board.live(), self._presence.record
        if own.bridging and own.id in live:  # the write that says so may still be on its way
            live[own.id] = replace(live[own.id], bridging=True)
        if decided := steward.decide(turn, job, live, board.kept()):
            absent = job.phase != "forming" and any(member.id not in live for member in job.members)
            decided = replace(decided, serial=job.serial + 1, hold_until_s=0.0)
            board.write_job_as_lead(turn, decided, counts_nodes_absent=absent)
        elif steward.should_resign(turn, job, live):
            board.write_lead(turn, None)
        else:
            joined = steward.ready_count if job.phase == "forming" else lead.joined
            wanted = replace(lead, run=job.run, joined=joined)
            if wanted != lead and turn.reached(steward.last_arrival_at + _COUNT_AFTER_QUIET_S):
                board.write_lead(turn, wanted)

    def _start_run(self, turn: Turn, board: Board, steward: Steward) -> None:
        """Once no node of an earlier run under this id is left."""
        settings, old = self._settings, board.job
        last_round = settings.first_round - 1
        if old and board.has_nodes_of(old):
            return
        if old and old.phase in ("running", "ending"):
            if not steward.may_take_over(turn, old):
                board.keep_run_lease(turn, old.run)  # or its expiry would cut the wait short
                return
            if steward.takeover and not steward.takeover.all_gone(old):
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
            ledger=Ledger(restarts=settings.restarts_spent),
        )
        board.write_job_as_lead(turn, job, counts_nodes_absent=old is not None)
