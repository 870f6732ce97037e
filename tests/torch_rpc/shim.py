"""Loads the RPC tests that the installed torch carries, and points their names at elaunch's. It only renames."""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import torch.distributed.autograd
import torch.distributed.nn
import torch.distributed.optim
import torch.distributed.rpc

from elaunch import rpc
from elaunch.rpc import autograd, nn, optim, options

TESTING = "torch.testing._internal"
_THEIR_RPC = ("torch.distributed.rpc", "torch.distributed.nn", "torch._C._distributed_rpc")
_PURE_HELPERS = {"RPCExecMode", "_build_rpc_profiling_key"}  # they only spell names, so they stay torch's


def facade(name, ours, **renamed):
    module = ModuleType(name)
    vars(module).update({public: getattr(ours, public) for public in ours.__all__}, **renamed)
    return module


def refusal(name):
    def refuse(*_, **__):
        raise AttributeError(f"elaunch has no attribute '_{name.lstrip('_')}'")

    return refuse


def load():
    """The module that lists torch's suites."""
    # First as they are: TorchScript compiles some of their functions on import, against torch's RRef.
    suites = importlib.import_module(f"{TESTING}.distributed.rpc_utils")
    importlib.import_module(f"{TESTING}.distributed.rpc.tensorpipe_rpc_agent_test_fixture")

    private = {
        "_get_current_rpc_agent": lambda: rpc,
        "_get_debug_info": rpc.get_debug_info,
        "_rref_context_get_debug_info": rpc.get_debug_info,
        "_set_rpc_timeout": rpc.set_rpc_timeout,
        "_wait_all_workers": rpc.wait_all_workers,
    }
    api = facade("torch.distributed.rpc.api", rpc, **private)
    constants = SimpleNamespace(DEFAULT_RPC_TIMEOUT_SEC=options.DEFAULT_TIMEOUT_S)
    package = facade("torch.distributed.rpc", rpc, api=api, constants=constants, **private)
    gradients = facade("torch.distributed.autograd", autograd, _retrieve_context=autograd._find)
    renames = [
        (torch.distributed.rpc, package),
        (torch.distributed.autograd, gradients),
        (torch.distributed.optim.DistributedOptimizer, optim.DistributedOptimizer),
        (torch.distributed.nn.RemoteModule, nn.RemoteModule),
    ]
    renames += [
        (getattr(torch.distributed.rpc, name), ours)
        for name, ours in vars(package).items()
        if callable(ours) and hasattr(torch.distributed.rpc, name)
    ]
    by_identity = {id(theirs): ours for theirs, ours in renames}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(f"{TESTING}.dist"):
            for name, value in list(vars(module).items()):
                if id(value) in by_identity:
                    setattr(module, name, by_identity[id(value)])
                elif isinstance(value, type) and id(value.__base__) in by_identity:
                    # With torch's C++ base and our __init__, an instance would corrupt memory.
                    setattr(module, name, type(name, (by_identity[id(value.__base__)],), dict(vars(value))))
                elif (
                    str(getattr(value, "__module__", "")).startswith(_THEIR_RPC) and name not in _PURE_HELPERS
                ):
                    setattr(module, name, refusal(name))
    for module in (api, package, gradients):
        sys.modules[module.__name__] = module
    torch.distributed.rpc, torch.distributed.autograd = package, gradients
    torch.futures.wait_all, torch.futures.collect_all = rpc.wait_all, rpc.collect_all
    return suites
