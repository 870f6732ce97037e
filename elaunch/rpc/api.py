"""The functions of `elaunch.rpc`."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from elaunch import roles
from elaunch.errors import ConfigError
from elaunch.locks import Lock
from elaunch.rpc import backend_registry, porting
from elaunch.rpc.backend.agent import NO_LIMIT_S, Agent
from elaunch.rpc.backend.calls import Args, Kwargs
from elaunch.rpc.backend.custom_agent import CustomAgent
from elaunch.rpc.backend.faulty import FaultyRpcBackendOptions
from elaunch.rpc.backend.startup import StartupConfig
from elaunch.rpc.backend_registry import Backend, BackendType
from elaunch.rpc.errors import RpcConfigError
from elaunch.rpc.futures import Future
from elaunch.rpc.options import UNSET_TIMEOUT, RpcBackendOptions, to_limit
from elaunch.rpc.profiler.gil import GilMeter
from elaunch.rpc.rrefs.rref import RRef
from elaunch.rpc.runtime import current
from elaunch.rpc.workers import Destination, WorkerInfo, check_name

_starting = Lock()
_agent: Callable[[], Agent] = current.get


def is_available() -> bool:
    """Returns True. It exists because programs written for torch ask."""
    return True


def init_rpc(
    name: str | None = None,
    backend: Backend | str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Joins the other workers under `name`, and starts to serve their calls. Returns once all have joined.

    With no `world_size`, given or in the environment, it joins whoever is there. In a job of roles, that is
    so unless `world_size` is given, and the workers are those of all roles. The default name is like "actor:3".
    """
    name = roles.worker_name() if name is None else name
    check_name(name)
    porting.warn_of_imports(sys._getframe(1).f_globals)
    if backend is None:
        faulty = isinstance(rpc_backend_options, FaultyRpcBackendOptions)
        backend = BackendType.FAULTY if faulty else BackendType.ZEROMQ
    backend = backend_registry.find(backend)
    options = rpc_backend_options or backend_registry.construct_rpc_backend_options(backend)
    if not isinstance(options, RpcBackendOptions):
        raise TypeError(f"rpc_backend_options must be elaunch.rpc.RpcBackendOptions, not {type(options)}")
    options._check()
    with _starting:
        if current.agent is not None:
            raise RuntimeError("RPC is already initialized. Call shutdown() before init_rpc() again.")
        try:
            _start(backend, name, StartupConfig(options.init_method, rank, world_size), options)
        except RpcConfigError:
            raise
        except ConfigError as error:
            raise RpcConfigError(*error.args) from None


def _start(backend: Backend, name: str, config: StartupConfig, options: RpcBackendOptions) -> None:
    with ExitStack() as resources:
        store = resources.enter_context(config.open_store(to_limit(options.init_timeout) or NO_LIMIT_S))
        config.choose_rank(store, name)
        agent = backend.init_backend(
            store=store,
            name=name,
            rank=config.rank,
            world_size=config.world_size,
            rpc_backend_options=options,
        )
        if agent is None:
            raise TypeError(f"RPC backend {backend.name} returned None. It must return its agent.")
        if not isinstance(agent, Agent):
            agent = CustomAgent(backend.name, agent, WorkerInfo(name, config.rank), options.rpc_timeout)
        if config.keeps_store or isinstance(agent, CustomAgent):
            agent.resources.push(resources.pop_all())
    current.agent = agent
    try:
        agent.start()
    except BaseException:
        _leave()
        raise


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leaves, by default after `wait_all_workers(timeout)`. It leaves even if that wait fails."""
    agent, limit_s = _agent(), to_limit(timeout)
    if isinstance(agent, Agent):
        agent.calls.reader.check_not_reading()
        if graceful:
            agent.check_not_in_handler()
    try:
        agent.shutdown(graceful, limit_s)
    finally:
        if current.agent is agent:
            current.agent = None


def wait_all_workers(timeout: float = 0) -> None:
    """Serves until every live worker has called this, and no call is in flight anywhere."""
    agent = _agent()
    agent.calls.reader.check_not_reading()
    agent.check_not_in_handler()
    if agent.membership is not None:
        raise RuntimeError(
            "wait_all_workers() needs a world_size: without one, nobody knows who has yet to join. "
            "Wait for your own futures instead."
        )
    agent.barriers.wait_until_all_idle(to_limit(timeout))


def rpc_sync(
    to: Destination,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
) -> Any:
    """Runs `func(*args, **kwargs)` on a worker, and returns its result or raises its exception."""
    return _agent().rpc_sync(to, func, args, kwargs, timeout)


def rpc_async(
    to: Destination,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
) -> Future[Any]:
    """Starts a call as `rpc_sync` does, and returns its future. It waits only if the worker is far behind."""
    return _agent().rpc_async(to, func, args, kwargs, timeout)


def remote(
    to: Destination,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
) -> RRef[Any]:
    """Starts a call whose result stays on that worker, and returns a reference to it."""
    return _agent().remote(to, func, args, kwargs, timeout)


def get_worker_info(name: Destination | None = None, *, worker_name: str | None = None) -> WorkerInfo:
    """Returns that worker, or by default this one. `worker_name` is torch's name for the argument."""
    agent = _agent()
    name = worker_name if name is None else name
    return agent.info if name is None else agent.get_worker_info(name)


def get_worker_infos() -> list[WorkerInfo]:
    return _agent().get_worker_infos()


def wait_for_worker(name: str, timeout: float = UNSET_TIMEOUT) -> WorkerInfo:
    """Returns the worker of that name once it can be called: when it has joined, or is back after a restart."""
    agent = _agent()
    limit_s = agent.timeout_s if timeout == UNSET_TIMEOUT else to_limit(timeout)
    if isinstance(agent, Agent) and agent.membership is not None:
        agent.membership.wait_for_member(name, limit_s)
    return agent.get_worker_info(name)


def get_rpc_timeout() -> float:
    return _agent().timeout_s


def set_rpc_timeout(timeout: float) -> None:
    """Sets the time-out in seconds, or 0 for none, of this worker's later calls that give none."""
    _agent().timeout_s = to_limit(timeout)


def get_debug_info() -> dict[str, float]:
    return _agent().debug_info()


def enable_gil_profiling(enabled: bool) -> None:
    """Sets whether `get_debug_info` reports how long RPC's threads wait for the GIL."""
    server = _agent().server
    server.gil = (server.gil or GilMeter()) if enabled else None


def _leave() -> None:
    agent, current.agent = current.agent, None
    if agent is not None:
        agent.close()


def _renew_lock() -> None:
    global _starting
    _starting = Lock()


atexit.register(_leave)
os.register_at_fork(after_in_child=_renew_lock)
