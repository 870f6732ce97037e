"""What an agent sets up once, and every round uses."""

import math
import os
import resource
from typing import Any, TypeVar

from msgspec import Struct

from elaunch.agent.output import Console, JobOutput
from elaunch.agent.processes.environment import inherited_environment
from elaunch.agent.processes.keeper import Keeper
from elaunch.agent.processes.program import Program
from elaunch.agent.processes.scratch import Scratch
from elaunch.agent.types import CoreSpec, WorkerGroup
from elaunch.errors import ConfigError
from elaunch.worker.folder import EXIT_TIMEOUT_VARIABLE

T = TypeVar("T")

EVERY_ROLE_RESTARTS = (
    "every role restarts"  # why a unit's round ends when another role's failure restarts the job
)


class Unit(Struct, frozen=True):
    """Says which part of a job of roles an agent runs. A unit is the workers that restart together."""

    job_id: str  # of the whole job
    name: str  # "learner", or "actor:3" for one of several
    first_rank: int  # A worker that restarts alone keeps its rank in the role.
    shares_budget: bool  # with the role's other units
    restarts_with_job: bool  # Some role's failure restarts every role.
    address: str  # of its local socket, to which the job's agent passes elaunchctl's requests


class Host(Struct, frozen=True):
    group: WorkerGroup
    console: Console
    output: JobOutput
    scratch: Scratch
    keeper: Keeper
    program: Program
    environment: dict[str, str]  # what every worker inherits
    device_variables: list[dict[str, str]]  # by local rank, as is the next
    cpu_sets: list[set[int]]
    grace_s: float
    time_limit_at: float = math.inf  # by the driver's clock
    caller_serves_health: bool = False  # on the port that torch's variable names
    kept: dict[str, Any] = {}  # what features keep from one session to the next
    unit: Unit | None = None

    @property
    def first_rank(self) -> int:
        return self.unit.first_rank if self.unit else 0

    @classmethod
    def of(
        cls,
        group: WorkerGroup,
        console: Console,
        output: JobOutput,
        scratch: Scratch,
        keeper: Keeper,
        grace_s: float,
        signals: str,
    ) -> "Host":
        spec = group.spec
        assert spec.entrypoint
        if group.workers:
            program = Program.of(spec.entrypoint, spec.args, scratch)
        else:  # The agent of a job of roles leaves the workers to the agents of its units.
            program = Program((), (str(spec.entrypoint),))
        if spec.restart_args and program.returns_value:
            raise ConfigError("restart_args is for commands. A function can read ELAUNCH_ROUND instead.")
        environment = inherited_environment() | {
            "TORCHELASTIC_SIGNALS_TO_HANDLE": signals,
            EXIT_TIMEOUT_VARIABLE: str(max(grace_s, 1)),
        }
        devices, cpus = _devices(spec), _cpus(spec)
        return cls(group, console, output, scratch, keeper, program, environment, devices, cpus, grace_s)

    def options(self, kind: type[T]) -> T:
        """Returns the job's values of a feature's `Options`."""
        assert isinstance(self.group.spec, kind)
        return self.group.spec


def _devices(spec: CoreSpec) -> list[dict[str, str]]:
    if not spec.virtual_local_rank:
        return [{}] * spec.local_world_size
    from elaunch.agent.hardware.counting import virtual_rank_environment

    return virtual_rank_environment(spec.local_world_size)


def _cpus(spec: CoreSpec) -> list[set[int]]:
    if options := spec.numa_options:
        from elaunch.agent.hardware.numa import cpu_sets

        try:
            return cpu_sets(options.affinity_mode, spec.local_world_size)
        except ConfigError:
            if not options.should_fall_back_if_binding_fails:
                raise
    return [set()] * spec.local_world_size


def open_standard_streams() -> None:
    """Opens those that a daemon left closed, or one of our sockets would become a worker's stdin."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def lift_descriptor_limit() -> None:
    """Raises the soft limit, since the store and the coordinator hold a socket for each worker and node."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
