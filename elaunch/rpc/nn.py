"""A module that lives on another worker, with the names of `torch.distributed.nn`."""

import re
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from elaunch.rpc import api
from elaunch.rpc.errors import RpcConfigError
from elaunch.rpc.futures import Future
from elaunch.rpc.messages import pickling
from elaunch.rpc.rrefs.rref import RRef

__all__ = ["RemoteModule"]

# These would act on the local handle, which has no parameters, and so do nothing.
_UNSUPPORTED = (
    *(
        "add_module",
        "apply",
        "bfloat16",
        "buffers",
        "children",
        "cpu",
        "cuda",
        "double",
        "extra_repr",
        "float",
    ),
    *("half", "ipu", "load_state_dict", "modules", "named_buffers", "named_children", "named_modules"),
    *("named_parameters", "register_backward_hook", "register_buffer", "register_forward_hook"),
    *(
        "register_forward_pre_hook",
        "register_parameter",
        "requires_grad_",
        "share_memory",
        "state_dict",
        "to",
    ),
    *("type", "xpu", "zero_grad"),
)


class RemoteModule(torch.nn.Module):  # type: ignore[misc]
    """Makes `module_cls(*args, **kwargs)` on another worker. Calling it runs that module there.

    `remote_device` is a worker's name or `rank:N`, then optionally a device: `"ps"`, `"rank:1/cuda:0"`.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., Any],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        on, device = _parse(remote_device)
        self._attach(on, device, api.remote(on, _make, (module_cls, args or (), kwargs or {}, device)))

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[Any]) -> "RemoteModule":
        """Returns a handle for a module that exists already."""
        return _handle(RemoteModule, *_parse(remote_device), module_rref)

    def _attach(self, on: str | int, device: str, module_rref: RRef[Any]) -> None:
        torch.nn.Module.__init__(self)
        self.on, self.device, self.module_rref = on, device, module_rref

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return api.rpc_sync(self.module_rref.owner(), _forward, (self.module_rref, self.device, args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> Future[Any]:
        return api.rpc_async(
            self.module_rref.owner(), _forward, (self.module_rref, self.device, args, kwargs)
        )

    def remote_parameters(self, recurse: bool = True) -> list[RRef[Any]]:
        """Returns a reference to each parameter, as `DistributedOptimizer` takes them."""
        rrefs: list[RRef[Any]] = api.rpc_sync(
            self.module_rref.owner(), _parameter_rrefs, (self.module_rref, recurse)
        )
        return rrefs

    def get_module_rref(self) -> RRef[Any]:
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        api.rpc_sync(self.module_rref.owner(), _train, (self.module_rref, mode))
        self.training = mode
        return self

    def parameters(self, recurse: bool = True) -> NoReturn:
        raise ValueError(
            "Method ``parameters`` not supported for RemoteModule. Please use ``remote_parameters`` instead."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(on={self.on!r}, device={self.device!r})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if pickling.message.outgoing is None:
            raise RuntimeError(
                "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled when using RPC. "
                "To save it, fetch get_module_rref().rpc_sync().state_dict()."
            )
        return _handle, (type(self), self.on, self.device, self.module_rref)


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise ValueError(
            f"Method ``{name}`` not supported for RemoteModule. Reach the module itself through get_module_rref()."
        )

    return refuse


for _name in _UNSUPPORTED:
    setattr(RemoteModule, _name, _refusal(_name))


def _parse(remote_device: str) -> tuple[str | int, str]:
    hint = "Give WORKER or rank:N, then optionally /DEVICE, as in 'ps/cpu'."
    if not isinstance(remote_device, str) or not (
        found := re.fullmatch(r"([^/]+)(?:/([^/]+))?", remote_device)
    ):
        raise RpcConfigError(f"Could not parse remote_device: {remote_device!r}. {hint}")
    worker, device = found[1].strip(), str(torch.device((found[2] or "cpu").strip().lower()))
    rank = re.fullmatch(r"rank:(\d+)", worker)
    on = int(rank[1]) if rank else worker
    api.get_worker_info(on)
    return on, device


def _handle(kind: type[RemoteModule], on: str | int, device: str, module_rref: RRef[Any]) -> RemoteModule:
    handle = object.__new__(kind)
    handle._attach(on, device, module_rref)
    return handle


# What follows runs on the module's worker.


def _make(module_cls: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> Any:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"and it returned a {type(module).__name__}."
        )
    return module.to(device)


def _forward(module_rref: RRef[Any], device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module = module_rref.local_value()
    if device == "cpu":
        return module(*args, **kwargs)
    args, kwargs = _moved((args, kwargs), device)  # only CPU tensors travel
    return _moved(module(*args, **kwargs), "cpu")


def _moved(value: Any, device: str) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def _parameter_rrefs(module_rref: RRef[Any], recurse: bool) -> list[RRef[Any]]:
    return [RRef(parameter) for parameter in module_rref.local_value().parameters(recurse)]


def _train(module_rref: RRef[Any], mode: bool) -> None:
    module_rref.local_value().train(mode)
