"""Steers the gradients of leaf tensors into an autograd context, and keeps them out of `.grad`.

Several contexts may run backward through one parameter at once, so a hook takes each gradient before it is
accumulated. Parameters of a `DistributedDataParallel` are the exception: it reads and writes `.grad`, so for
the length of a pass their `.grad` is the context's.
"""

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from elaunch.locks import Lock
from elaunch.rpc.gradients.contexts import Context

_HOOKED = "elaunch.rpc.hooked"
_hooking = Lock()
_replicas: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _ThisThread(threading.local):
    taken: dict[int, Any] | None = None  # by the leaf's id: its gradient, or None until that arrives


_this_thread = _ThisThread()


def _note_replica(module: Any, *_: object) -> None:
    if isinstance(module, DistributedDataParallel):
        with _hooking:
            _replicas.add(module)


torch.nn.modules.module.register_module_module_registration_hook(_note_replica)
if torch.distributed.is_available() and torch.distributed.is_initialized():  # some may exist already
    _replicas.update(found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel))


@contextmanager
def collecting(context: Context, accumulators: Sequence[Any]) -> Iterator[None]:
    """Collects the gradients of one run of torch's engine on this thread. If it fails, the context gets none."""
    leaves = {}
    with _hooking:
        for node in accumulators:
            leaves[id(node.variable)] = node.variable
            if _HOOKED not in node.metadata:
                node.metadata[_HOOKED] = node.register_prehook(partial(_take, id(node.variable)))
        replicated = {
            parameter: parameter.grad
            for replica in _replicas
            if any(id(parameter) in leaves for parameter in _reduced_parameters(replica))
            for parameter in _reduced_parameters(replica)
        }
    taken = dict.fromkeys(leaves.keys() - map(id, replicated))
    outer, _this_thread.taken = _this_thread.taken, taken
    try:
        for parameter in replicated:
            earlier = context.gradients.get(parameter)
            parameter.grad = None if earlier is None else earlier.clone()
        yield
        # With gradient_as_bucket_view, `.grad` is a view of memory that the next pass writes to.
        reduced = {
            p: p.grad.clone() if p.grad._is_view() else p.grad for p in replicated if p.grad is not None
        }
    finally:
        _this_thread.taken = outer
        for parameter, own in replicated.items():
            parameter.grad = own
    arrived = _unshared(leaves, taken)
    with context.lock:
        gradients = context.gradients
        gradients.update(reduced)
        for leaf, gradient in arrived:
            gradients[leaf] = _add(gradients[leaf], gradient) if leaf in gradients else gradient


def _reduced_parameters(replica: Any) -> list[Any]:
    return [parameter for parameter in replica._module_parameters if parameter.requires_grad]


def _take(leaf_id: int, gradients: tuple[Any]) -> tuple[None] | None:
    taken = _this_thread.taken
    if taken is None or leaf_id not in taken:
        return None
    taken[leaf_id] = gradients[0]
    return (None,)


def _add(first: Any, second: Any) -> Any:
    return second + first if first.is_sparse else first + second  # a sparse tensor must come second


def _unshared(leaves: dict[int, Any], taken: dict[int, Any]) -> list[tuple[Any, Any]]:
    """Returns each leaf with a gradient that the program may change in place. As in torch, few need a copy."""
    addresses = {key: _address(gradient) for key, gradient in taken.items() if gradient is not None}
    num_users = Counter(addresses.values())
    arrived = []
    for key, address in addresses.items():
        leaf, original = leaves[key], weakref.ref(taken[key])
        gradient = taken.pop(key).detach()
        shared = num_users[address] > 1 or original() is not None
        if gradient.layout != torch.strided or leaf.layout != torch.strided:
            gradient = gradient.clone() if shared else gradient
        elif shared or gradient.stride() != leaf.stride() or 0 in gradient.stride():
            gradient = torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
        arrived.append((leaf, gradient))
    return arrived


def _address(gradient: Any) -> int:
    if gradient.is_sparse:
        gradient = gradient._values()
    plain = type(gradient) is torch.Tensor and gradient.layout == torch.strided
    return gradient.untyped_storage().data_ptr() if plain else id(gradient)
