"""Elastic job launcher and agent supervisor."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elaunch.agent.features import WorkerSpec
    from elaunch.agent.hardware.numa import AffinityMode, NumaOptions
    from elaunch.agent.local import LocalElasticAgent
    from elaunch.agent.output.specs import DefaultLogsSpecs, Std
    from elaunch.agent.types import (
        ProcessFailure,
        RunResult,
        SignalException,
        Worker,
        WorkerGroup,
        WorkerState,
    )
    from elaunch.errors import ConfigError, NotStoredError
    from elaunch.launcher.api import ChildFailedError, elastic_launch
    from elaunch.launcher.config import LaunchConfig
    from elaunch.launcher.roles.definition import Role

__version__ = "0.2.0"

__all__ = [
    "AffinityMode",
    "ChildFailedError",
    "ConfigError",
    "DefaultLogsSpecs",
    "LaunchConfig",
    "LocalElasticAgent",
    "NotStoredError",
    "NumaOptions",
    "ProcessFailure",
    "Role",
    "RunResult",
    "SignalException",
    "Std",
    "Worker",
    "WorkerGroup",
    "WorkerSpec",
    "WorkerState",
    "elastic_launch",
]

_HOMES = (
    *("errors", "agent.types", "agent.output.specs", "agent.features", "agent.local"),
    *("launcher.config", "launcher.api", "agent.hardware.numa", "launcher.roles.definition"),
)


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that a worker that imports `elaunch.worker` does not load the agent."""
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := importlib.import_module(f"elaunch.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'elaunch' has no attribute {name!r}")
