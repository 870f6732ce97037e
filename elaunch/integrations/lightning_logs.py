"""Saves what `self.log()` has gathered in an epoch so far, which Lightning leaves out of its checkpoints."""

import dataclasses
import sys
from typing import Any

import torch

_CONNECTOR_FIELDS = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_current_fx",
    "_first_loop_iter",
)
_METRIC_FIELDS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


def capture(trainer: Any) -> dict[str, Any]:
    names = {id(module): name for name, module in trainer.lightning_module.named_modules()}
    results = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        fields = {name: getattr(result, name) for name in _METRIC_FIELDS if hasattr(result, name)}
        # A torchmetrics object is a part of the model, and is saved with each rank's state.
        module = None if result.is_tensor else names.get(id(fields.pop("value")))
        if result.is_tensor or module:
            sync, meta = result.meta.sync, _fields_of(result.meta, "_sync")
            results[key] = {
                "meta": meta,
                "sync": _fields_of(sync, "fn", "_group"),
                "module": module,
                "fields": fields,
            }
    connector = trainer._logger_connector
    return {"results": results, "connector": {name: getattr(connector, name) for name in _CONNECTOR_FIELDS}}


def restore(trainer: Any, state: dict[str, Any]) -> None:
    results, device = trainer.fit_loop.epoch_loop._results, trainer.strategy.root_device
    types = sys.modules[type(results).__module__]

    class Provisional(types._Metadata):  # type: ignore[name-defined,misc]
        """Takes on the options of the next `self.log()`. Lightning refuses any change, and a resize makes one."""

        def __ne__(self, other: object) -> bool:
            self.__class__, self.__dict__ = types._Metadata, dict(vars(other))
            return False

    for key, saved in state["results"].items():
        meta = Provisional(**saved["meta"])
        meta.sync = types._Sync(**saved["sync"], fn=trainer.strategy.reduce)
        result = results[key] = types._ResultMetric(meta, saved["module"] is None)
        for name, value in saved["fields"].items():
            setattr(result, name, value.to(device, copy=True) if torch.is_tensor(value) else value)
        if saved["module"]:
            result.value = trainer.lightning_module.get_submodule(saved["module"])
    for name, value in state["connector"].items():
        setattr(trainer._logger_connector, name, dict(value) if isinstance(value, dict) else value)


def _fields_of(value: Any, *without: str) -> dict[str, Any]:
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.name not in without
    }
