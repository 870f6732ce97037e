"""An optimizer for parameters on several workers, with the names of `torch.distributed.optim`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from elaunch.locks import Lock
from elaunch.rpc import api, autograd
from elaunch.rpc.futures import Future
from elaunch.rpc.gradients import contexts
from elaunch.rpc.rrefs.rref import RRef
from elaunch.rpc.runtime import current
from elaunch.rpc.runtime.core import AgentCore

__all__ = ["DistributedOptimizer"]

# Optimizers of several trainers may share parameters, and each lends them its `.grad` for one step.
_stepping = Lock()


class DistributedOptimizer:
    """Makes one `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of the parameters."""

    def __init__(
        self, optimizer_class: Callable[..., Any], params_rref: Iterable[RRef[Any]], *args: Any, **kwargs: Any
    ) -> None:
        by_owner: dict[int, list[RRef[Any]]] = {}
        for rref in params_rref:
            if not isinstance(rref, RRef):
                raise TypeError(
                    f"params_rref must hold elaunch.rpc.RRef objects, not {type(rref).__name__}. "
                    "Wrap a local parameter as rpc.RRef(parameter)."
                )
            by_owner.setdefault(rref._owner, []).append(rref)
        self.remote_optimizers: list[RRef[Any]] = _wait_for_each(
            [
                api.rpc_async(rrefs[0].owner(), _make_optimizer, (optimizer_class, rrefs, args, kwargs))
                for rrefs in by_owner.values()
            ]
        )

    def step(self, context_id: int) -> None:
        """Applies the context's gradients on every worker, and returns when all are done."""
        autograd._find(context_id)
        with contexts.inside(None):
            steps = [
                api.rpc_async(optimizer.owner(), _step, (optimizer, context_id))
                for optimizer in self.remote_optimizers
                if not optimizer.is_owner()
            ]
        try:
            for optimizer in filter(RRef.is_owner, self.remote_optimizers):
                _step(optimizer, context_id)
        finally:
            _wait_for_each(steps)


def _wait_for_each(calls: list[Future[Any]]) -> list[Any]:
    """Returns the calls' values. Unlike `wait_all`, it leaves no call running when one has failed."""
    for call in calls:
        with suppress(Exception):
            call.wait()
    return [call.value() for call in calls]


class _LocalOptimizer:
    def __init__(self, optim: Any, parameters: list[Any]) -> None:
        self.optim = optim
        self._parameters = parameters

    def step(self, gradients: dict[Any, Any]) -> None:
        with _stepping:
            own = [parameter.grad for parameter in self._parameters]
            try:
                for parameter in self._parameters:
                    parameter.grad = gradients.get(parameter)
                self.optim.step()
            finally:
                for parameter, gradient in zip(self._parameters, own, strict=True):
                    parameter.grad = gradient


def _make_optimizer(
    optimizer_class: Callable[..., Any], rrefs: list[RRef[Any]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> RRef[_LocalOptimizer]:
    parameters = [rref.local_value() for rref in rrefs]
    return RRef(_LocalOptimizer(optimizer_class(parameters, *args, **kwargs), parameters))


def _step(optimizer: RRef[_LocalOptimizer], context_id: int) -> None:
    agent: AgentCore = current.get()
    took_part = agent.contexts.find(context_id) is not None
    optimizer.local_value().step(autograd.get_gradients(context_id) if took_part else {})
