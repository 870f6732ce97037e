"""The objects that --on-event gets. New fields may be added; any other change needs a new version."""

import time
from typing import Literal

from msgspec import Struct

from elaunch.agent.types import HANG_STATUS, describe_exit
from elaunch.rendezvous.external_backend import REGROUP
from elaunch.rendezvous.protocol.records import Failure, Job, Verdict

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
    event: Kind
    job_id: str
    round: int
    time: float
    message: str
    root_cause: RootCause | None
    # These two are set for a verdict, and for the one that a hold puts off.
    outcome: str | None = None
    status: int | None = None
    skipped: int = 0  # events that were left out just before this one


def events_between(job_id: str, before: Job | None, job: Job) -> list[Notification]:
    """What one change of the job record means: first the cause, if it has a name, and then what follows from it."""
    end, events = job.last_end, []
    has_ended = end is not None and before is not None and before.last_end != end

    def add(kind: Kind, message: str, verdict: Verdict | None = None) -> None:
        failure = end.failure if end and (not verdict or verdict.outcome == "failed") else None
        if verdict and end and failure:
            message += f"; root cause: {end.detail}"
        number = end.round if end and has_ended else job.round
        event = Notification(FORMAT_VERSION, kind, job_id, number, time.time(), message, _root_cause(failure))
        if verdict:
            event.outcome, event.status = verdict.outcome, verdict.status
        events.append(event)

    if end and has_ended and end.reason == "lost":
        add("lost_node", f"job {job_id}: {end.detail}")
    elif end and has_ended and end.failure and _is_hang(end.failure):
        add("hang", f"job {job_id} hung: {end.detail}")
    elif before and before.standby and job.standby and job.standby.absent > before.standby.absent:
        add("lost_node", f"job {job_id} is {job.standby.state}, and has lost {job.standby.absent_names}")
    if (verdict := job.verdict) and verdict.why != REGROUP:
        what = "was stopped" if verdict.outcome == "stopped" else verdict.outcome
        add(
            "verdict",
            f"job {job_id} {what}: {verdict.why}" if verdict.why else f"job {job_id} {what}",
            verdict,
        )
    elif has_ended and (standby := job.standby):
        add("hold", f"job {job_id} is {standby.state}: {standby.why}", standby.verdict)
    elif has_ended and end:
        add("restart", f"job {job_id} restarts after round {end.round}: {end.detail}")
    return events


def _is_hang(failure: Failure) -> bool:
    """A program can exit with the same status by itself."""
    return failure.exitcode == HANG_STATUS and not failure.summary.startswith(describe_exit(HANG_STATUS))


def _root_cause(failure: Failure | None) -> RootCause | None:
    if failure is None:
        return None
    return RootCause(
        failure.rank, failure.host, failure.pid, failure.exitcode, failure.summary, failure.detail
    )
