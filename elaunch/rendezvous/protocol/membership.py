"""One node in one round, from the start of its workers until it is free for another."""

from elaunch.rendezvous.protocol.fence import Fence
from elaunch.rendezvous.protocol.messages import Answer, Question, Say, StopRound, Turn
from elaunch.rendezvous.protocol.records import Alarm, Job, Reason, Report
from elaunch.rendezvous.protocol.registration import Registration
from elaunch.rendezvous.protocol.run import Run
from elaunch.rendezvous.protocol.settings import Settings

_KILL = StopRound(None)


class Membership:
    def __init__(self, settings: Settings, registration: Registration, job: Job, group_rank: int) -> None:
        self.group_rank = group_rank
        self.has_workers = True
        self.fence = Fence(settings, job, registration.record.id, registration.valid_until)
        self._settings, self._registration = settings, registration
        self._seal = _seal_of(job)
        self._stop: StopRound | None = None
        self._fenced = self._keeper_has_killed = False
        # The lead knows that a member it has just sealed in is busy, so this needs no write.
        registration.note(round=job.round, alarm=None, stop_calls=None, report=None, free=False)

    @property
    def stopping(self) -> bool:
        return self._stop is not None or self._registration.record.alarm is not None

    @property
    def over(self) -> bool:
        """Whether the node has no workers, no wish to stay and no promise to keep."""
        record = self._registration.record
        return not self.has_workers and (self.stopping or record.leaving) and not record.bridging

    def is_round_of(self, job: Job) -> bool:
        return _seal_of(job) == self._seal and job.phase != "forming"

    def answer(self, question: Question, now: float) -> Answer:
        if (question.run, question.round) != self.fence.round:
            return "gone"
        if self.stopping:
            return "stopping" if self.has_workers else "gone"
        self.fence.promise(now, question.promise_s)
        return "running" if self.has_workers else "finished"

    def raise_alarm(self, reason: Reason, detail: str) -> None:
        """Bad news replaces a polite request, since that decides how others stop."""
        alarm = self._registration.record.alarm
        if alarm is None or (alarm.reason != "stop" and reason in ("lost", "stop")):
            self._registration.update(alarm=Alarm(reason, detail))

    def report(self, report: Report) -> None:
        registration = self._registration
        self.has_workers = False
        if report.outcome == "succeeded" and not self._fenced:
            registration.update(report=report)
            return
        registration.note(report=Report("fenced") if self._fenced else report)  # it goes out with `free`
        if not self._stop:
            reason: Reason = "failure" if report.failure else "restart"
            self.raise_alarm(reason, f"node {registration.record.name} stopped its workers")

    def fenced_by_keeper(self) -> None:
        self._keeper_has_killed = True

    def order_stop(self, turn: Turn, order: StopRound = _KILL) -> None:
        if self._stop not in (order, _KILL):
            self._stop = order
            if self.has_workers:
                turn.do(order)

    def guard(self, turn: Turn, run: Run) -> None:
        """Stops the workers when the round ends, and kills them when it may have ended unknown to us."""
        fence, job, registration = self.fence, run.job, self._registration
        if job and run.current and self.is_round_of(job):
            fence.leased_until = registration.valid_until
            if job.ending:
                self.order_stop(turn, StopRound(job.ending))
        elif run.current or run.stale_verdict:
            self._kill_workers(turn, "the job has gone on without this node")
        elif not registration.created:  # the lease ended early, which leaves just the time to ask the others
            fence.leased_until = min(fence.leased_until, turn.now + self._settings.ask_ahead_s)
        if self._keeper_has_killed:
            self._kill_workers(turn, "the agent stood still until its lease ran out")
        if self.has_workers and not self._fenced:
            if fence.holds(turn):
                run.in_touch_at = max(run.in_touch_at, turn.now)
            else:
                why = f"this node lost touch with {self._settings.coordinator} and the other nodes"
                self._kill_workers(turn, why)
        elif not self.stopping:
            fence.ask_when_due(turn)  # our workers are done, and the others must know that we are still here
        if registration.record.bridging == turn.reached(fence.promised_until):
            registration.update(bridging=not registration.record.bridging)

    def _kill_workers(self, turn: Turn, why: str) -> None:
        record = self._registration.record
        if self.has_workers and not self._fenced:
            self._fenced = True
            self.raise_alarm("lost", f"node {record.name} lost touch with the job")
            turn.do(Say(f"killing the workers of round {record.round}: {why}"))
        self.order_stop(turn)


def _seal_of(job: Job) -> tuple[int, int, float]:
    """The time tells apart rounds that got one number from a coordinator that lost its memory."""
    return job.run, job.round, job.started_at_s
