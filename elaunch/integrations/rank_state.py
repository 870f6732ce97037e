"""Saves the state that differs between ranks, and that the frameworks leave out of their checkpoints."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from elaunch.training import ddp, generators


def capture(model: Any) -> dict[str, Any]:
    """Return this rank's state. Every rank must call it, between two steps, on the model with any DDP wrapper."""
    return {
        "generators": generators.capture(),
        "ddp": ddp.capture(model),
        "buffers": dict(_buffers(model)),
        "metrics": {
            name: {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}
            for name, metric in _metrics(model)
        },
    }


def restore(model: Any, state: dict[str, Any]) -> None:
    """Put back all but the generators and DDP's buckets."""
    with torch.no_grad():
        for name, buffer in _buffers(model):
            if name in state["buffers"]:
                buffer.copy_(state["buffers"][name])
    for name, metric in _metrics(model):
        for key, value in state["metrics"].get(name, {}).items():
            setattr(metric, key, _on(metric.device, value))


def switches(model: Any) -> dict[tuple[str, str], bool]:
    """Return which parameters are frozen and which modules are in training mode."""
    return {key: getattr(owner, key[1]) for key, owner in _switches(model)}


def set_switches(model: Any, values: dict[tuple[str, str], bool]) -> None:
    for key, owner in _switches(model):
        if key in values and values[key] != getattr(owner, key[1]):
            setattr(owner, key[1], values[key])


def snapshot(optimizers: Iterable[Any], states: Iterable[tuple[Any, Any]]) -> Callable[[], None]:
    """Return a function that puts back the optimizers' hyper-parameters, and loads each state into its owner.

    The hooks that begin a training and an epoch run again at a resume, since they set things up that no checkpoint
    holds. What they do to saved state has been done already.
    """
    groups = [
        (optimizer, [copy.deepcopy({**group, "params": None}) for group in optimizer.param_groups])
        for optimizer in optimizers
    ]
    copies = [(owner, copy.deepcopy(state)) for owner, state in states if state]

    def put_back() -> None:
        for optimizer, saved in groups:
            for group, values in zip(optimizer.param_groups, saved, strict=False):
                group.update(copy.deepcopy(values), params=group["params"])
        for owner, state in copies:
            owner.load_state_dict(copy.deepcopy(state))

    return put_back


def snapshot_weights(model: Any, optimizers: Iterable[Any]) -> Callable[[], None]:
    """Return a function that puts back the parameters and the optimizers' moments, from copies in host memory."""
    states = [getattr(optimizer, "state", {}) for optimizer in optimizers]
    entries = [{key: copy.copy(entry) for key, entry in state.items()} for state in states]
    moments = [
        value
        for each in entries
        for entry in each.values()
        if isinstance(entry, dict)
        for value in entry.values()
    ]
    is_peft = any(getattr(module, "peft_config", None) for module in model.modules())
    weights = [each for each in model.parameters() if each.requires_grad or not is_peft]
    tensors = [each for each in (*weights, *moments) if torch.is_tensor(each) and not each.is_meta]
    copies = [
        (each, _local(each).to("cpu", copy=True)) for each in tensors if _local(each).is_floating_point()
    ]

    def put_back() -> None:
        for state, saved in zip(states, entries, strict=True):
            state.update({key: copy.copy(entry) for key, entry in saved.items()})
        for tensor, value in copies:
            if _local(tensor).shape == value.shape:
                _local(tensor).copy_(value)

    return put_back


def has_own_hook(owners: Iterable[Any], names: Iterable[str], package: str) -> bool:
    """Return whether one of these hooks, of any owner, comes from outside the framework's package."""
    hooks = (getattr(owner, name, None) for owner in owners for name in names)
    modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return any(module.partition(".")[0] != package for module in modules)


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def _switches(model: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    for prefix, module in _modules(model):
        yield (prefix, "training"), module
        for name, parameter in module.named_parameters(recurse=False):
            yield (f"{prefix}.{name}", "requires_grad"), parameter


def _modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the modules by names that do not depend on DDP's wrapper, which a single rank goes without."""
    is_wrapped = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    yield from (model.module if is_wrapped else model).named_modules()


def _buffers(model: Any) -> Iterator[tuple[str, Any]]:
    for prefix, module in _modules(model):
        for name, buffer in module.named_buffers(recurse=False):
            if type(buffer) is torch.Tensor and name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}", buffer


def _metrics(model: Any) -> list[tuple[str, Any]]:
    torchmetrics = sys.modules.get("torchmetrics")
    return [each for each in _modules(model) if torchmetrics and isinstance(each[1], torchmetrics.Metric)]


def _on(device: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [_on(device, each) for each in value]
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
