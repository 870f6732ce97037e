"""One node's part in the protocol: it joins, enters rounds, reports on them and leaves.

Invariants:
- The node is in one round at most, and enters one only while it is free and its lease has time to run.
- It never enters the same round twice, even if a restored coordinator shows it again.
- `Finished` is its last command, and comes only after its workers are gone.
"""

import math
import random
from typing import TYPE_CHECKING, Literal

import msgspec

from elaunch.rendezvous.protocol.gate import Gate
from elaunch.rendezvous.protocol.joining.rank_conflict import RankConflict
from elaunch.rendezvous.protocol.joining.readiness import Readiness
from elaunch.rendezvous.protocol.joining.run import Run
from elaunch.rendezvous.protocol.joining.waiting import Waiting
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.lead.election import LeaderElection
from elaunch.rendezvous.protocol.member.membership import Membership
from elaunch.rendezvous.protocol.member.suspicions import Suspicions
from elaunch.rendezvous.protocol.messages import (
    Answer,
    Answered,
    Asked,
    AwaitCompany,
    Changed,
    Checked,
    Finished,
    JobChanged,
    LinkChanged,
    Message,
    Prepared,
    Replied,
    RestartFileSeen,
    Revoke,
    Say,
    SendAnswer,
    StartRound,
    Turn,
)
from elaunch.rendezvous.protocol.records import (
    FORMAT_VERSION,
    Alarm,
    Amendment,
    Job,
    Node,
    Order,
    Reason,
    Report,
)
from elaunch.rendezvous.protocol.settings import Settings

if TYPE_CHECKING:
    from elaunch.rendezvous.protocol.succession.rules import Succession

GOODBYE_TIMEOUT_S = 1.0


class Participant:
    """Give it events with `take`, then call `advance`; call that again at the turn's `wake_at`."""

    def __init__(self, settings: Settings, rng: random.Random, gate: Gate | None = None) -> None:
        self.settings = s = settings
        self._gate = gate = gate or Gate()
        id = f"{rng.getrandbits(48):012x}"
        record = Node(
            FORMAT_VERSION,
            id,
            s.name,
            s.size,
            s.workers,
            s.role,
            s.token_mark,
            s.node_rank,
            lease_ttl_s=s.lease_ttl_s,
            gate=gate.flag,
            release=s.release,
        )
        self._registration = Registration(settings, record, rng)
        self.run = Run(settings, self._registration)
        self.waiting = Waiting(settings, self._registration, self.run, gate)
        self._election = LeaderElection(settings, self._registration, self.run, gate, rng)
        self._readiness = Readiness(settings, self._registration)
        self._suspicions = Suspicions(settings, self._registration)
        self._rank_conflict = RankConflict(settings, self._registration)
        self._succession: Succession | None = None
        if settings.movable:
            from elaunch.rendezvous.protocol.succession import rules  # One node never needs these.

            self._succession = rules.Succession(settings, self._registration, self.run)
        self._answers: list[SendAnswer] = []
        self._membership: Membership | None = None
        self._last_membership: Membership | None = None
        self._announced: Job | None = None
        self._ever_registered = False
        self._goodbye_by = math.inf
        self._result: Finished | None = None
        self._revoke: Revoke | None = None
        self._revoked = self._finished = False

    @property
    def record(self) -> Node:
        return self._registration.record

    @property
    def has_workers(self) -> bool:
        return self._membership is not None and self._membership.has_workers

    @property
    def lacks_coordinator(self) -> bool:
        """Whether the job has had a round, and the coordinator that may move is out of this node's reach."""
        return self._succession is not None and self._succession.has_begun and bool(self._registration.error)

    @property
    def keeper_deadline(self) -> float:
        """When the workers must die even if these rules get no further turn. It can change at each turn."""
        return self._membership.fence.keeper_deadline if self._membership and self.has_workers else math.inf

    @property
    def member_until(self) -> float:
        """Until when no round forms without this node. Between rounds that is while its lease holds."""
        if self.has_workers:
            return self.keeper_deadline
        job, record = self.run.job, self.record
        was_in_last_round = job and (job.run, job.round) == (record.run, record.round)
        return self._registration.valid_until if was_in_last_round else -math.inf

    def take(self, event: Message, now: float) -> None:
        if isinstance(event, Replied):
            self._registration.take(event, now)
            self._suspicions.take_reply(event)
            self._election.take_reply(event)
            self._ever_registered |= bool(self._registration.created)
            self._revoked |= event.request is self._revoke
            if event.misconfigured and not self._ever_registered:
                self.fail(event.error)
        elif isinstance(event, Prepared):
            self._readiness.take(event, now, in_round=self._membership is not None)
        elif isinstance(event, Answered):
            self._election.take(event, now)
            self._rank_conflict.take(event)
            if self._membership:
                self._membership.confirmations.take(event)
        elif isinstance(event, Asked):
            if answer := self._answer(event, now):
                self._answers.append(SendAnswer(event, answer))
        elif isinstance(event, LinkChanged):
            self._suspicions.take_link(event, now)
        elif isinstance(event, RestartFileSeen):
            self._registration.update(sees_restart_file=event.exists)
        elif isinstance(event, Checked):
            self._registration.update(gate_result=msgspec.to_builtins(event.result))
        elif isinstance(event, AwaitCompany):
            self.run.alone_from = max(self.run.alone_from, event.until)
        elif isinstance(event, Changed):
            self._gate.take(event, now)
        elif self._succession:
            self._succession.take(event, now)
        if self.run.shared and isinstance(event, (Replied, Changed)):
            self.run.shared.take(event, now)

    def raise_alarm(self, reason: Reason, detail: str, amendment: Amendment | None = None) -> None:
        """Asks to end the round that this node is in."""
        if self._membership:
            self._membership.raise_alarm(reason, detail, amendment)

    def give_order(self, order: Order) -> None:
        self._registration.update(order=order)

    def stop_without_coordinator(self, detail: str) -> None:
        """Ends the job on every node that this one can reach, if its coordinator is of the kind that moves."""
        if self._succession:
            self._succession.stop_job(detail)

    def run_out_of_time(self) -> None:
        """Asks to end the job, whether or not it is in a round."""
        self._registration.update(out_of_time=True)

    def count_stop_calls(self, calls: int) -> None:
        self._registration.update(stop_calls=calls)

    def report(self, report: Report) -> None:
        """Reports how the round ended here. Call it when the round's workers are all gone."""
        assert self._membership
        self._membership.report(report)
        self._readiness.prepare_again(check_health=report.failure is not None)

    def leave(self) -> None:
        self._registration.update(leaving=True)
        if self.has_workers:
            self.raise_alarm("leave", f"node {self.record.name} left")

    def fail(self, why: str, problem: Literal["config", "node", "timeout"] = "config") -> None:
        """Leaves because of this node's own settings or time limit, or because the node is broken."""
        self._result = self._result or Finished(problem=problem, why=why)

    def fenced_by_keeper(self) -> None:
        """Notes that the workers were killed at `keeper_deadline`, while this process stood still."""
        if self._membership:
            self._membership.fenced_by_keeper()

    def advance(self, turn: Turn) -> None:
        if self._finished:
            return
        if self._answers:
            turn.commands += self._answers
            self._answers = []
        if self._succession:
            self._succession.advance(turn, may_host=self._result is None)
            self._suspicions.note_ends(self._succession.ended)
        if self._result is None:
            self._take_part(turn)
        if self._result and not self.has_workers:
            self._say_goodbye(turn, self._result)
            return
        if self._result and self._membership:
            self._membership.order_stop(turn)
        elif not self._result:
            self._election.advance(
                turn, promising=self._membership is not None and self._membership.promising
            )
            self._rank_conflict.advance(turn)
        self._registration.advance(turn)

    def _answer(self, asked: Asked, now: float) -> Answer | None:
        if asked.question.node != self.record.id:
            return Answer("absent")
        if not self._membership or self._result:
            return Answer("stopping" if self.has_workers else "gone")
        return self._membership.answer(asked, now)

    def _take_part(self, turn: Turn) -> None:
        run = self.run
        run.observe(turn)
        job = run.job if run.current and run.id is not None else None
        if self._succession and (outcome := self._succession.outcome) and not (job and job.verdict):
            is_in_touch = turn.now < self._registration.valid_until
            is_in_round = job is not None and job.phase in ("running", "ending") and is_in_touch
            if is_in_round and outcome.verdict and outcome.verdict.outcome == "stopped":
                # A node without a coordinator was told to stop the job. Ours has one, so its workers can save first.
                self.raise_alarm("stop", outcome.verdict.why)
            else:
                job = run.job = outcome
        if job and job is not self._announced:
            self._announce(turn, job)
        problem = run.problem or self._rank_conflict.found
        if problem or (job and job.verdict):
            self._result = problem or Finished(job.verdict if job else None)
            return
        self._suspicions.advance(turn, run.shared, job)
        if self._membership:
            self._membership.guard(turn, run, self._suspicions.fence_at)
        self._readiness.advance(turn)
        if not self.has_workers:
            self._get_free()
            self._keep_report(job)
        if not self._membership and run.current:
            self._follow(turn, job)
        self._gate.advance(turn, self.record, self._registration.created)
        if self.has_workers:
            self.waiting.reset()
        else:
            self._result = self._wait(turn)

    def _announce(self, turn: Turn, job: Job) -> None:
        last, self._announced = self._announced, job
        if last and job.roster and job.restores != last.restores:
            self._registration.write_again()  # the pages may be lost, and then the lead goes by our record
        if last and (last.run, last.serial) == (job.run, job.serial):
            return
        if job.replaces_run and job.round < 1 and not (last and last.run == job.run):
            turn.do(Say(f"starting a new run of job {self.settings.job_id}: an earlier run used that id"))
        turn.do(JobChanged(job))

    def _get_free(self) -> None:
        if self._membership and self._membership.over and (self._readiness.prepared or self.record.leaving):
            self._membership = None
            self._registration.update(free=True)

    def _keep_report(self, job: Job | None) -> None:
        """Has the report of a node that finished or left outlast its key, so that it does not void the round."""
        last, record = self._last_membership, self.record
        if not (last and job and last.is_round_of(job) and record.report):
            self._registration.keep(None)
        elif record.report.outcome == "succeeded" or (record.leaving and record.free):
            self._registration.keep((f"{self.settings.keys.kept}{last.group_rank}", job.run))

    def _follow(self, turn: Turn, job: Job | None) -> None:
        """Has a free node say which run it belongs to, and enter a round that names it."""
        registration, record = self._registration, self.record
        if job and self.run.reads_placement:
            return
        run_id = job.run if job else None
        has_new_round = job and job.phase != "forming" and (job.round > record.round or run_id != record.run)
        placement = self.run.placement if has_new_round else None
        # Before the first round a run has nothing worth keeping, and each node is spared a write.
        if run_id != record.run and (record.run or (job and job.node_count)):
            # Where a seal is shown late, the lead may have changed since, and needs a write to know the run alive.
            is_implied = placement is not None and not registration.coordinator_moves
            write = registration.note if is_implied else registration.update
            write(run=run_id, round=-1, group_rank=None, alarm=None, report=None)
        if job is None or placement is None:
            return
        # An etcd that is started from a copy can show a round that this node has been through.
        been_in = self._last_membership is not None and self._last_membership.is_round_of(job)
        if job.phase == "ending" or record.leaving or not record.healthy or been_in:
            alarm = Alarm("leave", f"node {record.name} left") if job.phase == "running" else None
            registration.update(
                round=job.round,
                group_rank=placement.rank,
                alarm=alarm,
                stop_calls=None,
                report=Report("stopped"),
            )
        elif turn.now < registration.valid_until - self.settings.fence_margin_s:
            self._membership = self._last_membership = Membership(self.settings, registration, job, placement)
            self._suspicions.enter_round(job, placement)
            self._suspicions.advance(turn, self.run.shared, job)
            self._membership.guard(turn, self.run, self._suspicions.fence_at)
            turn.do(StartRound(job, placement, job.restarts_left(job.clock_s)))

    def _wait(self, turn: Turn) -> Finished | None:
        registration, membership = self._registration, self._membership
        if not self.record.leaving:
            return self.waiting.advance(
                turn, membership.confirmations.peer_running_at if membership else -math.inf
            )
        self._goodbye_by = min(self._goodbye_by, turn.now + GOODBYE_TIMEOUT_S)
        told = registration.published and not membership
        return Finished() if told or not registration.created or turn.wait_until(self._goodbye_by) else None

    def _say_goodbye(self, turn: Turn, result: Finished) -> None:
        if self._registration.lease and self._revoke is None:
            self._revoke = Revoke(self._registration.lease, GOODBYE_TIMEOUT_S)
            turn.do(self._revoke)
        if self._revoke and not self._revoked:
            return
        if not self._succession or self._succession.leave(turn, self.run.job if result.verdict else None):
            self._finished = True
            turn.do(result)
