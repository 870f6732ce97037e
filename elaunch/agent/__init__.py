"""The agent: it starts one node's workers, watches them, and restarts them together with the other nodes."""

from elaunch.agent.local import LocalElasticAgent
from elaunch.agent.output import DefaultLogsSpecs, Std
from elaunch.agent.types import (
    ProcessFailure,
    RunResult,
    SignalException,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

__all__ = [
    "DefaultLogsSpecs",
    "LocalElasticAgent",
    "ProcessFailure",
    "RunResult",
    "SignalException",
    "Std",
    "Worker",
    "WorkerGroup",
    "WorkerSpec",
    "WorkerState",
]
