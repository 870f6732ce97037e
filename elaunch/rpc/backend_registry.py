"""The backends that `init_rpc` can start."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from elaunch.rpc.backend.agent import Agent
from elaunch.rpc.backend.faulty import FaultyAgent, FaultyRpcBackendOptions
from elaunch.rpc.errors import RpcConfigError
from elaunch.rpc.options import DEFAULT_INIT_METHOD, DEFAULT_TIMEOUT_S, RpcBackendOptions

__all__ = [
    "BackendType",
    "backend_registered",
    "construct_rpc_backend_options",
    "init_backend",
    "register_backend",
]


@dataclass(frozen=True)
class Backend:
    name: str
    make_options: Callable[..., Any] = field(repr=False)
    init_backend: Callable[..., Any] = field(repr=False)


class _Backends(SimpleNamespace):
    def __getitem__(self, name: str) -> Backend:
        backend: Backend = vars(self)[name]
        return backend


BackendType = _Backends()  # `BackendType.NAME` or `BackendType["NAME"]`


def backend_registered(backend_name: str) -> bool:
    return backend_name in vars(BackendType)


def register_backend(
    name: str, make_options: Callable[..., Any], init_backend: Callable[..., Any]
) -> Backend:
    """Adds `BackendType.<name>`.

    `make_options(rpc_timeout, init_method, **kwargs)` returns its options.
    `init_backend(store, name, rank, world_size, rpc_backend_options)` gets keywords and returns the agent:
    one that it makes with this module's `init_backend` and a backend that is built in, or its own.
    """
    if backend_registered(name):
        raise RuntimeError(f"RPC backend {name}: already registered")
    backend = Backend(name, make_options, init_backend)
    setattr(BackendType, name, backend)
    return backend


def find(backend: Backend | str) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a member of BackendType, not {backend!r}")
    for name in (backend, backend.upper()):
        if backend_registered(name):
            return BackendType[name]
    raise RpcConfigError(f"Unknown RPC backend {backend!r}. Choose from {', '.join(vars(BackendType))}.")


def construct_rpc_backend_options(
    backend: Backend | str,
    rpc_timeout: float = DEFAULT_TIMEOUT_S,
    init_method: str = DEFAULT_INIT_METHOD,
    **kwargs: Any,
) -> Any:
    return find(backend).make_options(rpc_timeout, init_method, **kwargs)


def init_backend(backend: Backend | str, *args: Any, **kwargs: Any) -> Any:
    return find(backend).init_backend(*args, **kwargs)


def _options_maker(options: type[RpcBackendOptions]) -> Callable[..., RpcBackendOptions]:
    return lambda timeout, init_method, **kwargs: options(
        rpc_timeout=timeout, init_method=init_method, **kwargs
    )


BackendType.TENSORPIPE = BackendType.PROCESS_GROUP = register_backend(
    "ZEROMQ", _options_maker(RpcBackendOptions), Agent
)
register_backend("FAULTY", _options_maker(FaultyRpcBackendOptions), FaultyAgent)
