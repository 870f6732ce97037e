"""The agent's public types, with torch elastic's names and fields."""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from elaunch.agent.error_file import read_error_file
from elaunch.agent.options import Supervision, check_number
from elaunch.errors import ConfigError
from elaunch.rendezvous import RendezvousHandler
from elaunch.rendezvous.config import check_name

if TYPE_CHECKING:
    from elaunch.agent.hardware.numa import NumaOptions

NO_FILE = "<N/A>"
HEALTH_PORT_VARIABLE = "TORCHELASTIC_HEALTH_CHECK_PORT"
HANG_STATUS = 124  # as timeout(1) exits
MAX_WORKERS = 4096


class WorkerState(StrEnum):
    UNKNOWN = "UNKNOWN"
    INIT = "INIT"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"

    @staticmethod
    def is_running(state: "WorkerState") -> bool:
        return state in (WorkerState.HEALTHY, WorkerState.UNHEALTHY)


@dataclass(init=False, repr=False, eq=False)
class CoreSpec(Supervision):
    """The part of a `WorkerSpec` that the core reads. Features read theirs through `Host.options`."""

    role: str
    local_world_size: int
    rdzv_handler: RendezvousHandler
    fn: Callable[..., Any] | None = None
    entrypoint: Callable[..., Any] | str | None = None
    args: Sequence[Any] = ()
    max_restarts: int = 3
    monitor_interval: float = 0.1
    master_port: int | None = None
    master_addr: str | None = None
    local_addr: str | None = None
    event_log_handler: str = "null"
    numa_options: "NumaOptions | None" = None
    duplicate_stdout_filters: Sequence[str] | None = None
    duplicate_stderr_filters: Sequence[str] | None = None
    virtual_local_rank: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.entrypoint = self.entrypoint or self.fn
        if not self.entrypoint:
            raise ConfigError("there is nothing to run. Give a command or a function as the entrypoint.")
        check_name("--role", self.role)
        check_number("--nproc-per-node", self.local_world_size, 1, MAX_WORKERS, whole=True)
        check_number("--max-restarts", self.max_restarts, 0, whole=True)
        check_number("--monitor-interval", self.monitor_interval, 0)

    def get_entrypoint_name(self) -> str:
        if isinstance(self.entrypoint, str):
            return self.entrypoint.rpartition("/")[2]
        return str(getattr(self.entrypoint, "__qualname__", self.entrypoint))


@dataclass
class Worker:
    """One worker of this node. `id` is its pid, and the ranks and sizes are -1 before the first round."""

    local_rank: int
    global_rank: int = -1
    role_rank: int = -1
    world_size: int = -1
    role_world_size: int = -1
    id: Any = None


class WorkerGroup:
    """This node's workers in the current round."""

    def __init__(self, spec: CoreSpec) -> None:
        self.spec = spec
        self.workers = [Worker(local_rank) for local_rank in range(spec.local_world_size)]
        self.group_rank: int | None = None
        self.group_world_size: int | None = None
        self.master_addr: str | None = None
        self.master_port: int | None = None
        self.state = WorkerState.INIT


@dataclass
class ProcessFailure:
    """One failed worker. A negative `exitcode` is a signal."""

    local_rank: int
    pid: int
    exitcode: int
    error_file: str = NO_FILE
    error_file_data: dict[str, Any] = field(init=False)
    message: Any = field(init=False)
    timestamp: float = field(init=False)

    def __post_init__(self) -> None:
        if self.error_file != NO_FILE and (recorded := read_error_file(self.error_file)):
            self.error_file_data, self.timestamp = recorded.data, recorded.timestamp
        else:
            self.error_file, self.timestamp = NO_FILE, time.time()
            self.error_file_data = {"message": describe_exit(self.exitcode)}
        self.message = self.error_file_data["message"]

    def signal_name(self) -> str:
        return signal_name(-self.exitcode) if self.exitcode < 0 else NO_FILE

    def timestamp_isoformat(self) -> str:
        return time.strftime("%Y-%m-%d_%H:%M:%S", time.localtime(self.timestamp))


@dataclass
class RunResult:
    """The state of the workers, with their values or failures by global rank."""

    state: WorkerState
    return_values: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, ProcessFailure] = field(default_factory=dict)

    def is_failed(self) -> bool:
        return self.state == WorkerState.FAILED


class RolesResult(RunResult):
    """The end of a job of roles. A failure without a `role` is no worker's, and has the rank -1."""

    values: dict[str, dict[int, Any]]  # by role or replica group, and by rank
    role: str
    why: str


class SignalException(Exception):
    """A signal ended the agent, after it had stopped its workers."""

    def __init__(self, msg: str, sigval: signal.Signals) -> None:
        super().__init__(msg, sigval)
        self.sigval = sigval

    def __str__(self) -> str:
        return str(self.args[0])


def signal_name(signum: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(signum).name
    return f"signal {signum}"


def describe_exit(exitcode: int) -> str:
    return f"was killed by {signal_name(-exitcode)}" if exitcode < 0 else f"exited with code {exitcode}"
