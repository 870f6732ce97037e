"""Calls between workers, with futures and remote references. The names are torch's."""

import importlib
from types import ModuleType

from elaunch.rpc import backend_registry, functions, futures, profiler
from elaunch.rpc.api import (
    enable_gil_profiling,
    get_debug_info,
    get_rpc_timeout,
    get_worker_info,
    get_worker_infos,
    init_rpc,
    is_available,
    remote,
    rpc_async,
    rpc_sync,
    set_rpc_timeout,
    shutdown,
    wait_all_workers,
    wait_for_worker,
)
from elaunch.rpc.backend.faulty import FaultyRpcBackendOptions
from elaunch.rpc.backend_registry import BackendType
from elaunch.rpc.errors import RpcTimeout, WorkerLost
from elaunch.rpc.futures import Future, collect_all, wait_all
from elaunch.rpc.messages.pickling import Pickler, use_pickler
from elaunch.rpc.options import RpcBackendOptions
from elaunch.rpc.rrefs.rref import RRef
from elaunch.rpc.workers import WorkerInfo

TensorPipeRpcBackendOptions = ProcessGroupRpcBackendOptions = RpcBackendOptions

__all__ = [
    "BackendType",
    "FaultyRpcBackendOptions",
    "Future",
    "Pickler",
    "ProcessGroupRpcBackendOptions",
    "RRef",
    "RpcBackendOptions",
    "RpcTimeout",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "WorkerLost",
    "backend_registry",
    "collect_all",
    "enable_gil_profiling",
    "functions",
    "futures",
    "get_debug_info",
    "get_rpc_timeout",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_available",
    "profiler",
    "remote",
    "rpc_async",
    "rpc_sync",
    "set_rpc_timeout",
    "shutdown",
    "use_pickler",
    "wait_all",
    "wait_all_workers",
    "wait_for_worker",
]


def __getattr__(name: str) -> ModuleType:
    """Loads the modules that need torch only for those who use them."""
    if name not in ("autograd", "nn", "optim"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
