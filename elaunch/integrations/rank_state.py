"""The state that differs between ranks, and that the frameworks leave out of their checkpoints."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from elaunch.training import ddp, generators


def capture(model: Any) -> dict[str, Any]:
    """Every rank must call this, between two steps. `model` includes its DDP wrapper, if it has one."""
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


def snapshot(optimizers: Iterable[Any], others: Iterable[Any]) -> Callable[[], None]:
    """Return a function that puts back the optimizers' hyper-parameters, and the `state_dict` of the others.

    The hooks that begin a training and an epoch run again at a resume, since they set things up that no checkpoint
    holds. What they do to saved state has been done already.
    """
    groups = [
        (optimizer, [copy.deepcopy({**group, "params": None}) for group in optimizer.param_groups])
        for optimizer in optimizers
    ]
    states = [(other, copy.deepcopy(other.state_dict())) for other in others]

    def put_back() -> None:
        for optimizer, saved in groups:
            for group, values in zip(optimizer.param_groups, saved, strict=False):
                group.update(copy.deepcopy(values), params=group["params"])
        for other, state in states:
            if state:
                other.load_state_dict(copy.deepcopy(state))

    return put_back


def _modules(model: Any) -> Iterator[tuple[str, Any]]:
    """The names do not depend on DDP's wrapper, which a single rank goes without."""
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
