"""Makes DistributedDataParallel sum gradients in the same order after a restart as before it.

DDP lays its buckets out anew after its first backward pass, in the order in which the gradients arrived. From three
ranks on, the layout decides the order of each sum, so the first step after a restart would round differently. Torch
has no public way to read or set the layout.
"""

import gc
import sys
from typing import Any

from elaunch.training.trees import is_a


def capture(model: Any) -> list[dict[str, Any]]:
    """Return what `restore` needs for each DDP wrapper in `model`. Every rank must call this, between two steps."""
    return [
        {"order": _bucket_order(wrapper), "syncs_buffers": wrapper.require_forward_param_sync}
        for wrapper in _wrappers(model)
    ]


def restore(model: Any, captured: list[dict[str, Any]] | None) -> None:
    """Lay the buckets out as they were. Every rank must call this before the first step of every run.

    `captured` is None in a run that starts afresh, or at another size. This draws no random number, and changes no
    weight or buffer.
    """
    wrappers = _wrappers(model)
    for wrapper in wrappers:
        # A static graph is learnt over two real passes, which cannot be replayed. So every run gets one fixed layout.
        if wrapper.static_graph and _order_matters(wrapper):
            wrapper.reducer._push_all_rebuilt_params()
            wrapper.reducer._rebuild_buckets()
    if captured is None or len(captured) != len(wrappers):  # the script has been edited since
        return
    for wrapper, state in zip(wrappers, captured, strict=True):
        wrapper.require_forward_param_sync = state["syncs_buffers"]
        if state["order"] and _rebuilds(wrapper):
            _replay(wrapper, state["order"])


def outermost(module: Any) -> Any:
    """Return the DDP wrapper that trains this module, or the module if it needs or has none around it.

    Scripts often save the module inside the wrapper, and nothing leads from there to the wrapper.
    """
    torch = sys.modules["torch"]
    dist = torch.distributed
    if _wrappers(module) or not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 2):
        return module
    found = (
        each for each in gc.get_objects() if issubclass(type(each), torch.nn.parallel.DistributedDataParallel)
    )
    return next((each for each in found if module in each.modules()), module)


def _wrappers(model: Any) -> list[Any]:
    modules = model.modules() if is_a(model, "torch.nn", "Module") else ()
    return [each for each in modules if is_a(each, "torch.nn.parallel", "DistributedDataParallel")]


def _order_matters(wrapper: Any) -> bool:
    return hasattr(wrapper, "reducer") and wrapper.process_group.size() > 2


def _rebuilds(wrapper: Any) -> bool:
    return _order_matters(wrapper) and not (wrapper.static_graph or wrapper.find_unused_parameters)


def _bucket_order(wrapper: Any) -> list[int]:
    """Return the parameters' numbers as they lie in the rebuilt buckets, or none before the first backward pass."""
    if not _rebuilds(wrapper):
        return []
    if not _logged_order(wrapper):
        # The next forward passes would do both.
        wrapper.reducer._rebuild_buckets()
        wrapper.logger.set_runtime_stats_and_log()
    return _logged_order(wrapper)


def _logged_order(wrapper: Any) -> list[int]:
    text = wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [int(number) for number in text.replace(",", " ").split()]


def _replay(wrapper: Any, order: list[int]) -> None:
    """Tell the reducer that empty gradients arrive in this order, and have it rebuild its buckets."""
    import torch

    reducer = wrapper.reducer
    parameters, are_sparse = wrapper._build_params_for_reducer()
    if len(order) != len(parameters):  # the script has frozen or thawed some since
        return
    gradients = [parameter.grad for parameter in parameters]
    for parameter, is_sparse in zip(parameters, are_sparse, strict=True):
        parameter.grad = torch.zeros_like(parameter).to_sparse(1) if is_sparse else None

    def announce(_: Any) -> None:
        for number in order:
            reducer._autograd_hook(number)

    reducer.prepare_for_forward()
    reducer.prepare_for_backward([])
    # The reducer can finish only inside a backward pass.
    trigger = torch.zeros((), requires_grad=True, device=parameters[0].device)
    trigger.register_hook(announce)
    trigger.backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    reducer._rebuild_buckets()
