"""Saves and loads the `Trainer`'s model, optimizer and state."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from elaunch import checkpoint
from elaunch.integrations.loop import Patches
from elaunch.integrations.progress import KEY, Progress
from elaunch.training.saver import stable_tensors

_SHARDS = "shards"  # the folder of torch's distributed checkpoint


def save(trainer: Any, progress: Progress, step: int, record: dict[str, Any], must_count: bool) -> None:
    """Objects are many times as fast as files, which only a sharded model needs."""
    if _is_sharded_by_trainer(trainer) or _has_dtensors(trainer.model):
        with checkpoint.writing(step) as files:
            if _is_sharded_by_trainer(trainer):
                trainer.save_model(str(files.path), _internal_call=True)
                trainer._save_optimizer_and_scheduler(str(files.path))
            else:
                _save_shards(trainer, files.path / _SHARDS)
            _write_trainer_state(trainer, files.path)
            progress.write(files.path, record)
        return
    common = {"model": _weights_of(trainer.model), "optimizer": trainer.optimizer.state_dict()}
    state: dict[str, Any] = {KEY: record}
    if trainer.is_world_process_zero():
        with tempfile.TemporaryDirectory() as folder:
            _write_trainer_state(trainer, Path(folder))
            state["files"] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        state |= common | {"scheduler": trainer.lr_scheduler.state_dict()}
    stable = None if must_count else stable_tensors([trainer.model], [trainer.optimizer])
    progress.saver.save(step, state, stable, common)


def prepare_loading(trainer: Any, progress: Progress, saved: checkpoint.Saved, patches: Patches) -> Path:
    """Return the folder for `resume_from_checkpoint`, and have the Trainer take from `saved` what that lacks."""
    if (state := progress.state) is None:
        if (saved.path / _SHARDS).is_dir():
            patches.set(trainer, "_load_from_checkpoint", lambda *_: None)
            patches.set(
                trainer,
                "_load_optimizer_and_scheduler",
                lambda _: _load_shards(trainer, saved.path / _SHARDS),
            )
        return saved.path

    def load_optimizer(_: Any) -> None:
        """Load the optimizer and the scheduler, also a second time if the Trainer retries with a smaller batch."""
        trainer.optimizer.load_state_dict(state.pop("optimizer", None) or saved.load(rank=0)["optimizer"])
        trainer.lr_scheduler.load_state_dict(state["scheduler"])

    patches.set(trainer, "_load_from_checkpoint", lambda *_: _load_weights(trainer.model, state.pop("model")))
    patches.set(trainer, "_load_optimizer_and_scheduler", load_optimizer)
    folder = Path(patches.enter_context(tempfile.TemporaryDirectory()))
    # In version 1, each rank saved a file with its generators.
    for name, data in (state["files"] | (progress.own_state or {}).get("files", {})).items():
        (folder / name).write_bytes(data)
    return folder


def exportable_callbacks(trainer: Any) -> dict[str, list[Any]]:
    """Return the callbacks whose state the Trainer saves, under the names that it gives them."""
    found: dict[str, list[Any]] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            found.setdefault(type(callback).__name__, []).append(callback)
    return found


def _write_trainer_state(trainer: Any, folder: Path) -> None:
    if not trainer.is_world_process_zero():
        return
    callbacks = exportable_callbacks(trainer) | {type(trainer.control).__name__: [trainer.control]}
    states = {name: [callback.state() for callback in each] for name, each in callbacks.items()}
    with Patches() as patches:
        now = {name: each if len(each) > 1 else each[0] for name, each in states.items()}
        patches.set(trainer.state, "stateful_callbacks", now)
        trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))


def _is_sharded_by_trainer(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def _has_dtensors(model: Any) -> bool:
    """Return whether the model is sharded already, as by `DistributedConfig`. The Trainer cannot resume such a one."""
    return any(hasattr(parameter, "device_mesh") for parameter in model.parameters())


def _sharded_state(trainer: Any) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_state_dict

    # An evaluation leaves FSDP's outermost parameters gathered.
    for module in trainer.model.modules():
        if hasattr(module, "reshard"):
            module.reshard()
    model, optimizer = get_state_dict(trainer.model, trainer.optimizer.optimizer)
    return {"model": model, "optimizer": optimizer}


def _save_shards(trainer: Any, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    dcp.save(_sharded_state(trainer), checkpoint_id=folder)
    if trainer.is_world_process_zero():
        torch.save(trainer.lr_scheduler.state_dict(), folder / "scheduler.pt")


def _load_shards(trainer: Any, folder: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import set_state_dict

    dcp.load(state := _sharded_state(trainer), checkpoint_id=folder)
    optimizer = trainer.optimizer.optimizer
    set_state_dict(
        trainer.model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    trainer.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=False))


def _weights_of(model: Any) -> dict[str, Any]:
    """Return the weights to save. Under PEFT the frozen ones are left out, since the script loads them again."""
    weights: dict[str, Any] = model.state_dict()
    if not getattr(model, "peft_config", None):
        return weights
    # Wrappers rename the entries of a state dict, so those are told apart by their memory.
    changing = [*model.buffers(), *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    addresses = {tensor.data_ptr() for tensor in changing}
    return {
        name: value
        for name, value in weights.items()
        if torch.is_tensor(value) and value.data_ptr() in addresses
    }


def _load_weights(model: Any, weights: dict[str, Any]) -> None:
    if missing := sorted(_weights_of(model).keys() - weights.keys()):
        raise checkpoint.CheckpointError(
            f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "Build the model as before, or give this job a new folder to start afresh."
        )
    if unknown := model.load_state_dict(weights, strict=False).unexpected_keys:
        raise checkpoint.CheckpointError(
            f"the model lacks {len(unknown)} of the checkpoint's weights, such as {unknown[0]}. "
            "Build the model as before, or give this job a new folder to start afresh."
        )
