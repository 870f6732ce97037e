"""The hooks through which reporting and diagnosis follow a session without steering it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from elaunch.agent.failures.diagnosis import Diagnosis
from elaunch.agent.processes.context import ProcessContext
from elaunch.rendezvous.protocol.messages import Finished, StartRound
from elaunch.rendezvous.protocol.records import Job, Report

if TYPE_CHECKING:
    from elaunch.agent.session import Session


@dataclass
class LocalRound:
    """This node's share of a round. Times are seconds since the epoch, and 0 until they have come."""

    start: StartRound
    context: ProcessContext
    diagnosis: Diagnosis
    sealed_at: float
    ranks_assigned_at: float
    started_at: float = 0.0
    swept_at: float = 0.0
    # Where the time since the previous round went: detect, stop, rendezvous, start. Empty in a node's first round.
    restart_times_s: dict[str, float] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return self.start.job.round


class Companion:
    """Hooks run on the agent's loop, and must not block it."""

    def __init__(self, session: "Session") -> None:
        self.session = session

    async def open(self) -> None:
        """Before the node joins. May raise `ConfigError`."""

    def job_changed(self, job: Job) -> None:
        """The job record changed. A node may miss some of its versions."""

    def round_started(self, round: LocalRound) -> None:
        """Every worker has been started."""

    async def before_stop(self, round: LocalRound) -> None:
        """The round failed, and its surviving workers are about to be signalled. The restart waits for this."""

    def round_over(self, round: LocalRound, report: Report) -> None:
        """No process of the round is left. The workers' folders are removed next."""

    async def close(self, finished: Finished | None) -> None:
        """Always called, also when `open` failed. None means that the agent is ending with an exception."""
