"""This node's share of a round."""

import os
from collections.abc import Awaitable, Callable

from msgspec import Struct

from elaunch.agent.failures.diagnosis import Diagnosis
from elaunch.agent.processes.context import ProcessContext
from elaunch.agent.status import Status
from elaunch.rendezvous.protocol.messages import StartRound
from elaunch.rendezvous.protocol.records import Job, Verdict


class LocalRound(Struct):
    """This node's part of a round. Times are seconds since the epoch, and 0 until they have come."""

    start: StartRound
    context: ProcessContext
    diagnosis: Diagnosis
    address: str  # the one that this node published
    sealed_at: float
    ranks_assigned_at: float
    started_at: float = 0.0
    swept_at: float = 0.0
    # Where the time since the previous round went: detect, stop, rendezvous, start. Empty in a node's first round.
    restart_times_s: dict[str, float] = {}
    saved_checkpoint: bool = False
    follows_writers: bool = False  # A task looks for failed workers that still write.
    awaits_writers: bool = False  # One of them has outlasted the grace period.
    has_succeeded: bool = False  # A round without workers goes by this.

    @property
    def has_progressed(self) -> bool:
        return self.saved_checkpoint or any(worker.progress.beats for worker in self.context.workers)

    @property
    def has_stepped(self) -> bool:
        """Returns whether a step is done. A first heartbeat may come before the collective that fails."""
        return self.saved_checkpoint or any(worker.progress.beats > 1 for worker in self.context.workers)

    @property
    def number(self) -> int:
        return self.start.job.round

    def time_restart_from(self, previous: "LocalRound") -> None:
        told_at = previous.context.told_at or previous.swept_at
        end = self.start.job.last_end
        failed_at = end.failure.timestamp if end and end.failure else told_at
        self.restart_times_s = {
            "detect": max(0.0, told_at - failed_at),
            "stop": previous.swept_at - told_at,
            "rendezvous": self.sealed_at - previous.swept_at,
            "start": self.started_at - self.sealed_at,
        }


class SessionState(Struct):
    """What the parts of a session share. Features change it only through `LocalNode`."""

    statuses: dict[str, Status | None]  # Every declared name is there from the start, so threads may iterate.
    job: Job | None = None  # as last announced
    round: LocalRound | None = None  # the current one, or the last
    actions: dict[str, Callable[[str], Awaitable[str]]] = {}
    units: dict[str, str] = {}  # the local sockets of the agents that run beneath this one, by their units
    unstored: str = ""  # why the last save is not in storage, and where it is instead
    closing: bool = False

    def ends_unstored(self, verdict: Verdict | None) -> bool:
        """Returns whether the exit status must report an unstored save.

        A failure keeps its own status, unless that reads as a planned stop.
        """
        has_failed = verdict and verdict.outcome == "failed" and verdict.status not in (os.EX_TEMPFAIL, 143)
        return bool(self.unstored and not has_failed)


def run_name(job: Job) -> str:
    return f"{job.run:016x}"[-8:]
