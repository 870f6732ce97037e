"""The agent's one stream of events.

Every observer and service reads all of them, in order, on the agent's loop. The console, the event log, /metrics,
torch's handlers and --on-event each turn them into a format of their own.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from elaunch.agent.snapshots import RoundSnapshot
from elaunch.agent.types import WorkerState
from elaunch.rendezvous.protocol.records import Job, Report, RoundEnd, Standby, Verdict


class Event(Struct, frozen=True):
    pass


class JobEvent(Event, frozen=True):
    """The job's record has changed to `job`. Every node reads these, but may miss some versions of the record."""

    job: Job


class RunFound(JobEvent, frozen=True):
    """This node has seen its run for the first time. Another may replace that run later."""


class RoundEnded(JobEvent, frozen=True):
    end: RoundEnd
    is_news: bool  # It is false if the round had ended before this node came.


class MembersLost(JobEvent, frozen=True):
    """A job that is held or paused has lost members."""

    standby: Standby


class JobEnded(JobEvent, frozen=True):
    verdict: Verdict


class RoundStarted(Event, frozen=True):
    """Every worker of this node has been started."""

    round: RoundSnapshot


class WorkersChecked(Event, frozen=True):
    """The agent's `_monitor_workers` has returned."""

    state: WorkerState
    duration_s: float
    restarts_left: int


class WorkersStopped(Event, frozen=True):
    """No process of the round is left on this node."""

    round: RoundSnapshot
    report: Report


class Notice(Event, frozen=True):
    """A service has published a finding, such as "elaunch.hang"."""

    name: str
    round: int | None
    metadata: Mapping[str, Any]


def events_between(before: Job | None, job: Job) -> Iterator[JobEvent]:
    """Yields what one change of the job's record means, with causes before what follows from them."""
    known = before if before and before.run == job.run else None
    if not known:
        yield RunFound(job)
    if job.last_end and job.last_end != (known and known.last_end):
        yield RoundEnded(job, job.last_end, is_news=before is not None)
    elif known and known.standby and job.standby and job.standby.absent > known.standby.absent:
        yield MembersLost(job, job.standby)
    if job.verdict and job.verdict != (known and known.verdict):
        yield JobEnded(job, job.verdict)
