"""The objects that --on-event gets. New fields may be added; any other change needs a new version."""

import time
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from elaunch.agent.events import JobEnded, JobEvent, MembersLost, Notice, RoundEnded
from elaunch.agent.types import HANG_STATUS, describe_exit
from elaunch.rendezvous.external_backend import REGROUP
from elaunch.rendezvous.protocol.records import Failure, Verdict

FORMAT_VERSION = 1

Kind = Literal["restart", "hang", "lost_node", "hold", "verdict"]


class RootCause(Struct):
    rank: int
    host: str
    pid: int
    exitcode: int
    message: str
    detail: str


class Notification(Struct):
    version: int
    event: str  # a `Kind`, or the name of a feature's alert
    job_id: str
    round: int
    time: float
    message: str
    root_cause: RootCause | None
    # These two are set for a verdict, and for the one that a hold puts off.
    outcome: str | None = None
    status: int | None = None
    skipped: int = 0  # events that were left out just before this one
    role: str | None = None  # where one is concerned
    unit: str | None = None  # in a job of roles


def notifications_of(job_id: str, event: JobEvent) -> Iterator[Notification]:
    """Yields the cause first, if it has a name, and then what follows from it."""
    job, last = event.job, event.job.last_end

    def make(kind: Kind, words: str, verdict: Verdict | None = None) -> Notification:
        failure = last.failure if last and (not verdict or verdict.outcome == "failed") else None
        message = f"job {job_id}{words}"
        failure = failure if failure and failure.rank >= 0 else None
        if verdict and last and failure:
            message += f"; root cause: {last.detail}"
        number = event.end.round if isinstance(event, RoundEnded) else job.round
        made = Notification(FORMAT_VERSION, kind, job_id, number, time.time(), message, _root_cause(failure))
        made.role = failure.role.partition(":")[0] or None if failure else None
        if verdict:
            made.outcome, made.status = verdict.outcome, verdict.status
        return made

    match event:
        case RoundEnded(end=end, is_news=True):
            if end.reason == "lost":
                yield make("lost_node", f": {end.detail}")
            elif end.failure and _is_hang(end.failure):
                yield make("hang", f" hung: {end.detail}")
            if job.standby:
                yield make("hold", f" is {job.standby.state}: {job.standby.why}", job.standby.verdict)
            elif not job.verdict or job.verdict.why == REGROUP:
                yield make("restart", f" restarts after round {end.round}: {end.detail}")
        case MembersLost(standby=standby):
            yield make("lost_node", f" is {standby.state}, and has lost {standby.absent_names}")
        case JobEnded(verdict=verdict) if verdict.why != REGROUP:
            what = "was stopped" if verdict.outcome == "stopped" else verdict.outcome
            yield make("verdict", f" {what}: {verdict.why}" if verdict.why else f" {what}", verdict)


def notification_of_alert(job_id: str, notice: Notice) -> Notification:
    kind, message = notice.name.removeprefix("elaunch."), f"job {job_id}: {notice.metadata['summary']}"
    made = Notification(FORMAT_VERSION, kind, job_id, notice.round or 0, time.time(), message, None)
    made.role = notice.metadata.get("role")
    return made


def _is_hang(failure: Failure) -> bool:
    """Tells a hang from a program that exits with the same status by itself."""
    return failure.exitcode == HANG_STATUS and not failure.summary.startswith(describe_exit(HANG_STATUS))


def _root_cause(failure: Failure | None) -> RootCause | None:
    if failure is None:
        return None
    return RootCause(
        failure.rank, failure.host, failure.pid, failure.exitcode, failure.summary, failure.detail
    )
