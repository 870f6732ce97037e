"""Read-only copies of the agent's state, for observers. Times are seconds since the epoch."""

from collections.abc import Mapping
from types import MappingProxyType

from msgspec import Struct

from elaunch.agent.processes.progress import ProgressFile
from elaunch.agent.rounds import LocalRound
from elaunch.agent.status import NoticeKind
from elaunch.agent.types import CoreSpec, WorkerGroup
from elaunch.rendezvous.protocol.records import Failure, Job
from elaunch.rendezvous.protocol.settings import Settings


class NodeFacts(Struct, frozen=True):
    """What stays the same for a whole session."""

    id: str
    settings: Settings
    spec: CoreSpec
    authenticated: bool
    notices: Mapping[str, NoticeKind]  # those that the features have declared


class WorkerSnapshot(Struct, frozen=True):
    rank: int
    local_rank: int
    role_rank: int
    role_world_size: int
    pid: int | None
    warm: bool
    folder: str
    exitcode: int | None
    exited_at: float
    failure: Failure | None  # known once the round is over
    progress: ProgressFile  # as the agent last read it, which it does when the round is over


class RoundSnapshot(Struct, frozen=True):
    """A copy of a `LocalRound`, whose fields it shares."""

    job: Job  # as it was when the round began
    group_rank: int
    address: str
    sealed_at: float
    ranks_assigned_at: float
    started_at: float
    told_at: float | None
    swept_at: float
    restart_times_s: Mapping[str, float]
    workers: tuple[WorkerSnapshot, ...]

    @property
    def number(self) -> int:
        return self.job.round

    @classmethod
    def of(cls, round: LocalRound, group: WorkerGroup) -> "RoundSnapshot":
        workers = tuple(
            WorkerSnapshot(
                worker.rank,
                worker.local_rank,
                ranks.role_rank,
                ranks.role_world_size,
                worker.pid,
                worker.warm,
                worker.folder,
                worker.exitcode,
                worker.exited_at,
                round.diagnosis.final_failures.get(worker.rank),
                worker.progress,
            )
            for worker, ranks in zip(round.context.workers, group.workers, strict=True)
        )
        return cls(
            round.start.job,
            round.start.group_rank,
            round.address,
            round.sealed_at,
            round.ranks_assigned_at,
            round.started_at,
            round.context.told_at,
            round.swept_at,
            MappingProxyType(round.restart_times_s),
            workers,
        )
