"""Tells a program that mixes in torch's own RPC parts what to change. They know nothing of this RPC."""

import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_REPLACEMENTS = {
    "torch.distributed.autograd": "elaunch.rpc.autograd",
    "torch.distributed.optim.optimizer": "elaunch.rpc.optim.DistributedOptimizer",
    "torch.distributed.nn.api.remote_module": "elaunch.rpc.nn.RemoteModule",
    "torch.distributed.rpc.api": "the same name from elaunch.rpc",
    "torch._C._distributed_autograd": "the same name from elaunch.rpc.autograd",
}


def warn_of_imports(program: Mapping[str, Any]) -> None:
    """Warns of each of torch's RPC parts in `program`, the globals of the module that calls `init_rpc`."""
    for name, value in list(program.items()):
        kind = type(value)
        if kind is ModuleType or issubclass(kind, type) or kind.__module__ == "builtins":
            module = getattr(value, "__name__" if kind is ModuleType else "__module__", None)
            if isinstance(module, str) and module in _REPLACEMENTS:
                warnings.warn(
                    f"{name} is from {module}, which works only with torch's own RPC. "
                    f"Use {_REPLACEMENTS[module]}.",
                    stacklevel=3,
                )


def refuse_torch_caller(caller: Mapping[str, Any]) -> None:
    """Raises if `caller`, the globals of a function that uses one of our RRefs, is one of torch's RPC modules."""
    if (module := caller.get("__name__")) in _REPLACEMENTS:
        raise TypeError(f"{module} cannot use an RRef of elaunch.rpc. Use {_REPLACEMENTS[module]}.")
