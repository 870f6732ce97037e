"""One node in one round, from the start of its workers until it is free for another.

Invariants:
- Unless the job is of one node, the workers run only while the lease or every other member's promise holds.
- The node becomes free only when its workers are gone and every promise of its own has ended.
- A node that is stopping promises nothing, and an order to kill is never taken back.
"""

import msgspec
from msgspec.structs import replace

from elaunch.rendezvous.protocol.joining.run import Run
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.member.confirmations import Confirmations
from elaunch.rendezvous.protocol.member.fence import Fence
from elaunch.rendezvous.protocol.messages import Answer, Asked, Say, StopRound, Turn
from elaunch.rendezvous.protocol.records import Alarm, Amendment, Job, Placement, Reason, Report
from elaunch.rendezvous.protocol.settings import Settings

_KILL = StopRound(None)
# A worker that only lost a peer is named as the cause only if no other failed, so few nodes send its traceback.
_NODES_WITH_WHOLE_DETAIL = 32
# The lead reads all nodes' records in one message. The embedded coordinator's holds 16 MiB, keys included.
_ALL_RECORDS_BYTES = 13 * 2**20


class Membership:
    def __init__(
        self, settings: Settings, registration: Registration, job: Job, placement: Placement
    ) -> None:
        self.group_rank = placement.rank
        self.has_workers = True
        self.promising = False  # it has promised another member to stay
        self.confirmations = Confirmations(settings, job, placement)
        self.fence = Fence(settings, self.confirmations, registration)
        self._settings, self._registration = settings, registration
        self._seal = _seal_of(job)
        self._node_count = job.node_count
        self._stop: StopRound | None = None
        self._fenced = self._keeper_has_killed = False
        # The lead knows that a member it has just sealed in is busy, so this needs no write.
        registration.note(
            round=job.round, group_rank=placement.rank, alarm=None, stop_calls=None, report=None, free=False
        )

    @property
    def stopping(self) -> bool:
        return self._stop is not None or self._registration.record.alarm is not None

    @property
    def over(self) -> bool:
        """Whether the workers are gone, the round is ending or this node leaving, and every promise has ended."""
        return (
            not self.has_workers
            and (self.stopping or self._registration.record.leaving)
            and not self.promising
        )

    def is_round_of(self, job: Job) -> bool:
        return _seal_of(job) == self._seal and job.phase != "forming"

    def answer(self, asked: Asked, now: float) -> Answer | None:
        """Answers a question, or returns None for a promise, whose answer follows those of the other neighbours."""
        question = asked.question
        if (question.run, question.round) != self.confirmations.round:
            return Answer("gone")
        if self.stopping:
            return Answer("stopping" if self.has_workers else "gone")
        if not self.confirmations.is_neighbour(question.asker):
            return Answer("running" if self.has_workers else "finished")
        self.confirmations.promise(asked, now)
        return None

    def raise_alarm(self, reason: Reason, detail: str, amendment: Amendment | None = None) -> None:
        """Asks to end the round. Bad news replaces a polite request, since that decides how others stop."""
        alarm = self._registration.record.alarm
        if alarm is None or (alarm.reason != "stop" and reason in ("lost", "stop")):
            self._registration.update(alarm=Alarm(reason, detail, amendment))

    def report(self, report: Report) -> None:
        registration = self._registration
        self.has_workers = False
        if report.outcome == "succeeded" and not self._fenced:
            registration.update(report=report)
            return
        if self.group_rank >= _NODES_WITH_WHOLE_DETAIL:
            report = self._shortened(report)
        registration.note(report=Report("fenced") if self._fenced else report)  # it goes out with `free`
        if not self._stop:
            reason: Reason = "failure" if report.failure else "restart"
            self.raise_alarm(reason, f"node {registration.record.name} stopped its workers")

    def _shortened(self, report: Report) -> Report:
        """Drops a follower's detail, and cuts any other to the end that fits this node's part of the lead's read."""
        record, most_bytes = self._registration.record, _ALL_RECORDS_BYTES // self._node_count
        while (failure := report.failure) and (detail := failure.detail):
            if failure.follower:
                return replace(report, failure=replace(failure, detail=""))
            if len(msgspec.json.encode(replace(record, report=report))) <= most_bytes:
                break
            report = replace(report, failure=replace(failure, detail=detail[len(detail) // 8 + 1 :]))
        return report

    def fenced_by_keeper(self) -> None:
        self._keeper_has_killed = True

    def order_stop(self, turn: Turn, order: StopRound = _KILL) -> None:
        if self._stop not in (order, _KILL):
            self._stop = order
            if self.has_workers:
                turn.do(order)

    def guard(self, turn: Turn, run: Run, evicted_at: float) -> None:
        """Stops the workers when the round ends, and kills them when it may have ended unknown to us."""
        fence, job, registration = self.fence, run.job, self._registration
        if job and run.current and self.is_round_of(job):
            fence.leased_until = registration.valid_until
            if job.ending:
                self.order_stop(turn, StopRound(job.ending))
        elif run.current or run.stale_verdict:
            self._kill_workers(turn, "the job has gone on without this node")
        elif not registration.created and not registration.moved:
            # The lease ended early, which leaves just the time to ask the others.
            fence.leased_until = min(fence.leased_until, turn.now + self._settings.ask_ahead_s)
        if registration.created:
            fence.leased_until = min(fence.leased_until, registration.served_until)
        if self._keeper_has_killed:
            self._kill_workers(turn, "the agent stood still until its lease ran out")
        if self.has_workers and not self._fenced:
            self._guard_workers(turn, run, evicted_at)
        elif not self.stopping:  # our workers are done, and the lead must know that we are still here
            fence.ask_if_lease_is_low(turn)
        self.confirmations.relay(turn, self.has_workers)
        self.promising = not turn.wait_until(self.confirmations.promised_until)

    def _guard_workers(self, turn: Turn, run: Run, evicted_at: float) -> None:
        coordinator, over_quota = self._settings.coordinator, self._registration.over_quota
        if turn.wait_until(self.fence.kill_at):
            if over_quota:
                self._kill_workers(
                    turn, f"{coordinator} is over its quota, and not every node confirms the round"
                )
            else:
                self._kill_workers(turn, f"this node lost touch with {coordinator} and the other nodes")
        elif turn.wait_until(evicted_at):
            self._kill_workers(
                turn, f"a connection to another node broke, and {coordinator} did not answer in time"
            )
        else:
            run.in_touch_at = max(run.in_touch_at, turn.now)
            self.fence.ask_if_lease_is_low(turn)
            trouble = f"{coordinator} is over its quota" if over_quota else f"cannot reach {coordinator}"
            self.fence.announce_outage(turn, trouble)

    def _kill_workers(self, turn: Turn, why: str) -> None:
        record = self._registration.record
        if self.has_workers and not self._fenced:
            self._fenced = True
            self.raise_alarm("lost", f"node {record.name} lost touch with the job")
            turn.do(Say(f"killing the workers of round {record.round}: {why}" if record.workers else why))
        self.order_stop(turn)


def _seal_of(job: Job) -> tuple[int, int, float]:
    """Identifies a round. The time tells apart two that got one number from a coordinator that lost its memory."""
    return job.run, job.round, job.started_at_s
