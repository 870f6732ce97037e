"""Read-only copies of the agent's state, for observers. Times are seconds since the epoch."""

import os
from collections.abc import Mapping
from types import MappingProxyType

from msgspec import Struct

from elaunch.agent.host import Host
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
    authenticated: bool
    backend: str
    entrypoint_name: str
    program_name: str  # the script or module in place of its interpreter
    stdin_rank: int | None
    event_log_handler: str
    notices: Mapping[str, NoticeKind]  # those that the features have declared

    @classmethod
    def of(
        cls,
        host: Host,
        settings: Settings,
        node_id: str,
        authenticated: bool,
        notices: Mapping[str, NoticeKind],
    ) -> "NodeFacts":
        spec = host.group.spec
        return cls(
            node_id,
            settings,
            authenticated,
            spec.rdzv_handler.get_backend(),
            spec.get_entrypoint_name(),
            _program_name(spec),
            spec.stdin_rank,
            spec.event_log_handler,
            notices,
        )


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
    """The fields are those of `LocalRound`."""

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


def _program_name(spec: CoreSpec) -> str:
    """Its arguments may hold secrets, and are left out."""
    name = spec.get_entrypoint_name()
    if name.startswith("python"):
        word = next((word for word in map(str, spec.args) if word not in ("-u", "-m")), "-")
        return name if word.startswith("-") else os.path.basename(word)
    return name
