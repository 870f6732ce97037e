"""Checkpoints, heartbeats and planned stops for the transformers `Trainer`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from elaunch import checkpoint
from elaunch.integrations.loop import after_step, begin_training
from elaunch.worker import heartbeat

__all__ = ["CheckpointCallback"]


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """With `trainer.add_callback(CheckpointCallback(trainer))`, `trainer.train()` saves, and resumes by itself."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._plain_train = trainer, trainer.train
        self._step_is_open = False
        trainer.train = self._train  # no hook comes early enough to choose the checkpoint

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A resumed run begins with the next step, so this one's evaluation and ordinary save come first."""
        self._step_is_open = True
        if not control.should_evaluate and not control.should_save:
            self._close_step(state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_save:
            self._close_step(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close_step(state, control)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    def _close_step(self, state: Any, control: Any) -> None:
        # From a checkpoint of the last step, the Trainer would take one step too many.
        if self._step_is_open and not control.should_training_stop:
            after_step(state.global_step, self._save)
        self._step_is_open = False

    def _train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if not (saved := begin_training()):
            return self._plain_train(resume_from_checkpoint, *arguments, **options)
        with self._resuming(saved) as folder:
            return self._plain_train(str(folder), *arguments, **options)

    def _save(self, step: int) -> None:
        """Objects are many times as fast as files. Only the Trainer knows how to save a sharded model."""
        trainer = self._trainer
        if _is_sharded(trainer):
            with checkpoint.writing(step) as files:
                trainer.save_model(str(files.path), _internal_call=True)
                trainer._save_optimizer_and_scheduler(str(files.path))
                self._write_small_files(files.path)
            return
        with tempfile.TemporaryDirectory() as folder:
            self._write_small_files(Path(folder))
            state: dict[str, Any] = {
                "files": {path.name: path.read_bytes() for path in Path(folder).iterdir()}
            }
        if trainer.is_world_process_zero():
            state["model"] = _weights_of(trainer.model)
            state["optimizer"] = trainer.optimizer.state_dict()
            state["scheduler"] = trainer.lr_scheduler.state_dict()
        checkpoint.save(step, state)

    def _write_small_files(self, folder: Path) -> None:
        trainer = self._trainer
        trainer._save_rng_state(str(folder))
        trainer._save_scaler(str(folder))
        if trainer.is_world_process_zero():
            states: dict[str, list[Any]] = {}
            for callback in (*trainer.callback_handler.callbacks, trainer.control):
                if isinstance(callback, ExportableState):
                    states.setdefault(type(callback).__name__, []).append(callback.state())
            now = {name: each if len(each) > 1 else each[0] for name, each in states.items()}
            with mock.patch.object(trainer.state, "stateful_callbacks", now):
                trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))

    @contextlib.contextmanager
    def _resuming(self, saved: checkpoint.Saved) -> Iterator[Path]:
        """Gives the folder for `resume_from_checkpoint`."""
        trainer, rank = self._trainer, self._trainer.args.process_index
        if (state := saved.load(rank=0)) is None:
            yield saved.path
            return
        own_files = saved.load(rank=rank)["files"] if 0 < rank < saved.world_size else {}

        def load_model(*_: Any) -> None:
            trainer.model.load_state_dict(state.pop("model"), strict=not _has_adapters(trainer.model))

        def load_optimizer(*_: Any) -> None:
            """It is called again if the Trainer retries with a smaller batch."""
            trainer.optimizer.load_state_dict(state.pop("optimizer", None) or saved.load(rank=0)["optimizer"])
            trainer.lr_scheduler.load_state_dict(state["scheduler"])

        loaders = {"_load_from_checkpoint": load_model, "_load_optimizer_and_scheduler": load_optimizer}
        with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(trainer, **loaders):  # type: ignore[call-overload]
            for name, data in (state["files"] | own_files).items():
                Path(folder, name).write_bytes(data)
            yield Path(folder)


def _is_sharded(trainer: Any) -> bool:
    is_split = any(hasattr(parameter, "device_mesh") for parameter in trainer.model.parameters())
    return bool(is_split or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def _has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _weights_of(model: Any) -> dict[str, Any]:
    """Under PEFT, the script loads the frozen model again, as it must for the Trainer's own checkpoints."""
    weights: dict[str, Any] = model.state_dict()
    if not _has_adapters(model):
        return weights
    changing = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    changing.update(name for name, _ in model.named_buffers())
    return {name: value for name, value in weights.items() if name in changing}
