"""One node's part in the protocol: it joins, enters rounds, reports on them and leaves."""

import math
import random

from elaunch.rendezvous.protocol.fence import Fence
from elaunch.rendezvous.protocol.judging import growing_cool_down_s
from elaunch.rendezvous.protocol.messages import (
    Answer,
    Answered,
    Changed,
    Finished,
    JobChanged,
    Message,
    Prepare,
    Prepared,
    Question,
    Replied,
    Revoke,
    Say,
    StartRound,
    StopRound,
    Turn,
)
from elaunch.rendezvous.protocol.presence import Presence
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Alarm, Job, Node, Reason, Report
from elaunch.rendezvous.protocol.run import Run
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.waiting import Waiting

GOODBYE_TIMEOUT_S = 1.0
RECHECK_HEALTH_S = 5.0


class Participant:
    """Give it events with `take`, then call `advance`; call that again at the turn's `wake_at`."""

    def __init__(self, settings: Settings, rng: random.Random) -> None:
        self.settings = s = settings
        record = Node(
            FORMAT_VERSION,
            f"{rng.getrandbits(48):012x}",
            s.name,
            s.size,
            s.workers,
            s.role,
            s.token_mark,
            s.node_rank,
        )
        self._presence = Presence(settings, record, rng)
        self.run = Run(settings, self._presence, rng)
        self.waiting = Waiting(settings, self._presence, self.run)
        self.has_workers = False
        self._fence: Fence | None = None  # from a round's start until we are free of it
        self._group_rank = 0
        self._stop: StopRound | None = None
        self._fenced = False
        self._announced: Job | None = None
        self._ever_registered = False
        self._preparation: Prepare | None = Prepare(check_health=True)  # still to be asked for
        self._prepare_at = -math.inf
        self._prepared = False
        self._failed_checks = 0
        self._resting_until = -math.inf
        self._goodbye_by = math.inf
        self._result: Finished | None = None
        self._revoke: Revoke | None = None
        self._revoked = self._finished = False

    @property
    def record(self) -> Node:
        return self._presence.record

    def take(self, event: Message, now: float) -> None:
        if isinstance(event, Prepared):
            self._take_preparation(event, now)
        elif isinstance(event, Replied | Changed | Answered):
            self.run.take(event, now)
        if isinstance(event, Answered) and self._fence:
            self._fence.take(event)
        elif isinstance(event, Replied):
            self._presence.take(event, now)
            self._revoked |= event.request is self._revoke
            if event.misconfigured and not self._ever_registered:
                self._result = self._result or Finished(problem="config", why=event.error)

    def answer(self, question: Question, now: float) -> Answer:
        fence = self._fence
        if question.node != self.record.id or not fence or fence.round != (question.run, question.round):
            return "gone"
        if self._stop or self.record.alarm or self._result:
            return "stopping" if self.has_workers else "gone"
        fence.promise(now, question.promise_s)
        return "running" if self.has_workers else "finished"

    def raise_alarm(self, reason: Reason, detail: str) -> None:
        """Asks to end the round. Bad news replaces a polite request, since that decides how others stop."""
        alarm = self.record.alarm
        if self._fence and (alarm is None or (alarm.reason != "stop" and reason in ("lost", "stop"))):
            self._presence.update(alarm=Alarm(reason, detail))

    def count_stop_calls(self, calls: int) -> None:
        self._presence.update(stop_calls=calls)

    def report(self, report: Report) -> None:
        """The round's workers are all gone."""
        self.has_workers = False
        self._presence.note(report=Report("fenced") if self._fenced else report)
        if report.outcome == "succeeded" and not self._fenced:
            self._keep_report()
        elif not self._stop:
            self.raise_alarm(
                "failure" if report.failure else "restart", f"node {self.record.name} stopped its workers"
            )
        self._preparation = Prepare(check_health=bool(report.failure))

    def leave(self) -> None:
        self._presence.update(leaving=True)
        if self.has_workers:
            self.raise_alarm("leave", f"node {self.record.name} left")

    def fail(self, why: str) -> None:
        """Leaves because of this node's own settings."""
        self._result = self._result or Finished(problem="config", why=why)

    def advance(self, turn: Turn) -> None:
        if self._finished:
            return
        if self._result is None or self.has_workers:
            self.run.observe(turn)
            self._result = self._result or self.run.problem
            self._follow_job(turn)
            self._guard_round(turn)
            self._get_free(turn)
            self._enter_round(turn)
            self._wait(turn)
        if self._result is not None and not self.has_workers:
            self._say_goodbye(turn, self._result)
        else:
            self.run.steer(turn)
            self._presence.advance(turn)

    def _follow_job(self, turn: Turn) -> None:
        run, presence = self.run, self._presence
        self._ever_registered |= bool(presence.created)
        job = run.job
        if job is None or not run.current:
            return
        if run.id is None:
            if not self._fence:
                presence.update(run=None, round=-1, alarm=None, report=None)
            return
        run.in_touch_at = max(run.in_touch_at, min(turn.now, presence.valid_until))
        if self._announced is None or (job.run, job.serial) != (self._announced.run, self._announced.serial):
            if job.replaces_run and job.round < 1 and (not self._announced or self._announced.run != job.run):
                turn.do(Say(f"starting a new run of job {self.settings.job_id}: an earlier run used that id"))
            self._announced = job
            turn.do(JobChanged(job))
        if self.record.run != job.run and not self._fence:
            write = presence.update if job.group_rank(self.record.id) is None else presence.note
            write(run=job.run, round=-1, alarm=None, report=None)
        if job.verdict:
            self._result = self._result or Finished(job.verdict)

    def _guard_round(self, turn: Turn) -> None:
        fence, run, job = self._fence, self.run, self.run.job
        if fence is None:
            return
        if self._result:
            self._order_stop(turn, StopRound(None))
        elif job and run.current and (job.run, job.round) == fence.round and job.phase != "forming":
            fence.leased_until = self._presence.valid_until
            if job.ending:
                self._order_stop(turn, StopRound(job.ending))
        elif run.current or run.stale_verdict:
            self._kill_workers(turn, "the job has gone on without this node")
        elif not self._presence.created:
            # Others may need as long as we did to notice that the coordinator has lost their keys.
            fence.leased_until = min(fence.leased_until, turn.now + self.settings.ask_ahead_s)
            if not self._stop and not self.record.alarm:
                fence.promise(turn.now, self.settings.promise_s)
        if self.has_workers and not self._fenced:
            if fence.holds(turn):
                run.in_touch_at = max(run.in_touch_at, turn.now)
            else:
                self._kill_workers(
                    turn, f"this node lost touch with {self.settings.coordinator} and the other nodes"
                )
        elif not self._stop and not self.record.alarm:
            fence.holds(turn)  # our workers are done, and the others must know that we are still here
        self._presence.update(bridging=not turn.reached(fence.promised_until))

    def _kill_workers(self, turn: Turn, why: str) -> None:
        if self.has_workers and not self._fenced:
            self._fenced = True
            self.raise_alarm("lost", f"node {self.record.name} lost touch with the job")
            turn.do(Say(f"killing the workers of round {self.record.round}: {why}"))
        self._order_stop(turn, StopRound(None))

    def _order_stop(self, turn: Turn, order: StopRound) -> None:
        if self._stop != order and self._stop != StopRound(None):
            self._stop = order
            if self.has_workers:
                turn.do(order)

    def _take_preparation(self, prepared: Prepared, now: float) -> None:
        self._prepared = True
        if not prepared.healthy:
            self._failed_checks += self.record.healthy
            self._preparation, self._prepare_at = Prepare(check_health=True), now + RECHECK_HEALTH_S
        elif not self.record.healthy:
            self._resting_until = now + growing_cool_down_s(
                self.settings.cool_down_s, self._failed_checks - 1
            )
        write = self._presence.note if self._fence else self._presence.update
        write(
            address=prepared.address,
            peer_port=prepared.peer_port,
            master_port=prepared.master_port,
            store_port=prepared.store_port,
            hosts_coordinator=prepared.hosts_coordinator,
            healthy=prepared.healthy,
            free=not self._fence,
        )

    def _get_free(self, turn: Turn) -> None:
        presence, record = self._presence, self.record
        if self.has_workers:
            return
        if self._preparation and presence.lease and not record.leaving and turn.reached(self._prepare_at):
            turn.do(self._preparation)
            self._preparation = None
        over = self._stop or record.alarm or record.leaving
        if self._fence and over and (self._prepared or record.leaving) and not record.bridging:
            self._fence = None
            presence.update(free=True)
            if record.leaving:
                self._keep_report()
        presence.update(resting=not turn.reached(self._resting_until))

    def _keep_report(self) -> None:
        assert self.record.run
        self._presence.keep(f"{self.settings.keys.kept}{self._group_rank}", self.record.run)

    def _enter_round(self, turn: Turn) -> None:
        job, presence, record = self.run.job, self._presence, self.record
        if not job or not self.run.current or self.run.id is None or self._fence or self._result:
            return
        if job.phase not in ("running", "ending") or job.round <= record.round:
            return
        rank = job.group_rank(record.id)
        if rank is None:
            return
        self._group_rank, self._stop, self._fenced = rank, None, False
        presence.stop_keeping()
        if job.phase == "ending" or record.leaving or not record.healthy:
            alarm = Alarm("leave", f"node {record.name} left") if job.phase == "running" else None
            presence.update(round=job.round, alarm=alarm, stop_calls=None, report=Report("stopped"))
        elif turn.now < presence.valid_until - self.settings.fence_margin_s:
            presence.note(round=job.round, alarm=None, stop_calls=None, report=None, free=False)
            self._fence = Fence(self.settings, job, record.id, presence.valid_until)
            self._fence.holds(turn)
            self.has_workers, self._prepared = True, False
            turn.do(StartRound(job, rank, job.restarts_left(job.clock_s)))

    def _wait(self, turn: Turn) -> None:
        if self.has_workers:
            self.waiting.reset()
        elif self.record.leaving:
            self._goodbye_by = min(self._goodbye_by, turn.now + GOODBYE_TIMEOUT_S)
            told = self._presence.published and not self._fence
            if told or not self._presence.created or turn.reached(self._goodbye_by):
                self._result = self._result or Finished()
        else:
            job_ran_at = self._fence.peer_running_at if self._fence else -math.inf
            self._result = self._result or self.waiting.advance(turn, job_ran_at)

    def _say_goodbye(self, turn: Turn, result: Finished) -> None:
        if self._presence.lease and self._revoke is None:
            self._revoke = Revoke(self._presence.lease, GOODBYE_TIMEOUT_S)
            turn.do(self._revoke)
        if self._revoke is None or self._revoked:
            self._finished = True
            turn.do(result)
