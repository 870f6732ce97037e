"""Follows one pass through the `Trainer`'s loop: it resumes at the checkpoint's place, and saves between steps."""

import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from elaunch.integrations import rank_state, transformers_saves
from elaunch.integrations.batches import has_length
from elaunch.integrations.feed import is_stateful
from elaunch.integrations.loop import Patches, Plain, is_at_least
from elaunch.integrations.progress import Progress
from elaunch.integrations.transformers_data import TrainerData
from elaunch.training.loop import after_step

# Scripts derive these from the world size.
_KEPT_ARGUMENTS = ("max_steps", "num_train_epochs", "warmup_steps", "warmup_ratio", "lr_scheduler_kwargs")
# From this version, a resumed epoch still ends with a step on its last batches.
_RESUMES_ACCUMULATION = (4, 57)


class _Step(int):
    """Tells the Trainer where to resume, in place of its step number.

    The Trainer divides it by the steps in an epoch. That is wrong for a stream, whose length it does not know.
    """

    epoch: int
    steps_into_epoch: int

    def __floordiv__(self, _: int) -> int:
        return self.epoch

    def __mod__(self, _: int) -> int:
        return self.steps_into_epoch


class TrainerLoop:
    def __init__(self, trainer: Any, progress: Progress, patches: Patches) -> None:
        self._trainer, self._progress, self._patches = trainer, progress, patches
        self._plan, self._feed = progress.plan, progress.feed
        self._data = TrainerData(trainer, self._plan, self._feed)
        self._loader: Any = None
        self._is_finished = self._is_resumed_epoch = self._is_ending_epoch = self._is_pause = False
        self._has_closed_step = True
        self._steps_in_round = 0
        # The loss since the last log line, until the Trainer has added it to its own.
        self._unlogged: Any = None
        # What the Trainer logs of the last step, if the epoch ends with it.
        self._last_step: dict[str, Any] = {}
        self._began_at = time.time()

        handler = trainer.callback_handler
        others = ("eval_dataset", "data_collator", "compute_metrics", "compute_loss_func")
        progress.follow(
            trainer.model,
            handler.callbacks,
            lambda: {name: getattr(trainer, name) for name in others} | {"trainer": trainer},
        )
        patches.wrap(trainer, "get_train_dataloader", self._get_train_dataloader)
        patches.wrap(trainer, "get_eval_dataloader", self._data.for_evaluation)
        patches.wrap(trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
        patches.wrap(trainer, "_load_callback_state", self._on_state_loaded)
        patches.wrap(handler, "on_train_begin", self._on_train_begin)
        patches.wrap(handler, "on_epoch_begin", self._on_epoch_begin)
        patches.wrap(trainer, "get_batch_samples", self._get_batch_samples)
        patches.wrap(handler, "on_epoch_end", self._on_epoch_end)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._log_evaluate_and_save)
        patches.wrap(transformers.trainer, "speed_metrics", self._speed_metrics)

    def _get_train_dataloader(self, plain: Plain) -> Any:
        if self._loader is not None:  # a callback wants one for itself
            return plain()
        trainer, args, plan, progress = self._trainer, self._trainer.args, self._plan, self._progress
        for name in _KEPT_ARGUMENTS:
            if hasattr(args, name):
                self._patches.set(args, name, plan.keep(name, getattr(args, name)))
        loader = self._data.choose_loader(plain, self._patches)
        if progress.first:
            progress.find_place()
            if plan.is_resized and plan.has_new_batch:
                self._patches.set(args, "max_steps", plan.fix("max_steps", progress.first["max_steps"]))
        self._loader = self._data.watch(loader)
        self._say_what_is_inexact()
        if not self._script_skips():
            self._patches.set(transformers.trainer, "skip_first_batches", lambda loader, *_: loader)
        self._patches.wrap(trainer, "training_step", self._training_step)
        return self._loader

    def _script_skips(self) -> bool:
        name = "get_resumed_dataloader"
        return getattr(type(self._trainer), name, None) is not getattr(transformers.Trainer, name, None)

    def _say_what_is_inexact(self) -> None:
        args = self._trainer.args
        if args.ignore_data_skip:
            self._plan.say("a restart will not be exact: ignore_data_skip makes it begin the epoch again.")
        evaluated = self._trainer.eval_dataset
        if args.dataloader_persistent_workers and any(
            isinstance(each, torch.utils.data.IterableDataset)
            for each in (evaluated.values() if isinstance(evaluated, dict) else [evaluated])
        ):
            self._feed.warn_of_persistent_stream()
        has_short_step = has_length(self._loader) and len(self._loader) % args.gradient_accumulation_steps
        if has_short_step and not is_at_least(transformers.__version__, _RESUMES_ACCUMULATION):
            self._plan.say(
                "a restart will not be exact: an epoch's batches do not divide by gradient_accumulation_steps, and "
                f"transformers {transformers.__version__} loses the last of them at a resume. Upgrade to 4.57."
            )

    def _load_optimizer(self, plain: Plain, folder: str | None) -> None:
        if not self._trainer.is_deepspeed_enabled:  # DeepSpeed has loaded it with the model
            self._progress.tuning.before_loading([self._trainer.optimizer], [self._trainer.lr_scheduler])
        plain(folder)

    def _on_state_loaded(self, plain: Plain) -> None:
        """Set the place in the data just before the Trainer works out where it resumes."""
        plain()
        trainer, feed = self._trainer, self._feed
        step, accumulation = trainer.state.global_step, trainer.args.gradient_accumulation_steps
        if not self._progress.first or (self._plan.has_new_batch and has_length(self._loader)):
            # The Trainer has counted its epochs for these batches, so the step decides the place.
            per_epoch = (
                max(1, math.ceil(len(self._loader) / accumulation)) if has_length(self._loader) else step + 1
            )
            epoch, steps_into_epoch = divmod(step, per_epoch)
            feed.resume(epoch, steps_into_epoch * accumulation)
        self._is_finished = self._progress.is_finished(self._limits()) or 0 < trainer.args.max_steps <= step
        trainer.state.global_step = place = _Step(step)
        place.epoch = sys.maxsize if self._is_finished else feed.epoch
        place.steps_into_epoch = math.ceil(feed.used / accumulation)
        if trainer.args.ignore_data_skip:
            feed.used = 0
        feed.skips = not self._script_skips()

    def _limits(self) -> Any:
        return self._trainer.args.max_steps, self._trainer.args.num_train_epochs

    def _on_train_begin(self, plain: Plain, args: Any, state: Any, control: Any) -> Any:
        trainer, progress = self._trainer, self._progress
        state.global_step = trainer._globalstep_last_logged = int(state.global_step)
        if hasattr(trainer, "_initial_global_step"):
            trainer._initial_global_step = 0 if progress.own else state.global_step
        states: list[tuple[Any, Any]] = []
        if progress.own:
            self._restore_logs(progress.first["logs"] if progress.is_resized else progress.own["logs"])
            if scaler := progress.first["scaler"]:
                trainer.accelerator.scaler.load_state_dict(scaler)
            states = list(zip(self._stateful_callbacks(), progress.own["callbacks"], strict=False))
        hooks = ("on_train_begin", "on_epoch_begin")
        has_own_hooks = rank_state.has_own_hook(trainer.callback_handler.callbacks, hooks, "transformers")
        progress.start(
            trainer.model_wrapped, [trainer.optimizer], [trainer.lr_scheduler], states, has_own_hooks
        )
        for callback, saved in states:
            callback.load_state_dict(saved)
        control = plain(args, state, control)
        if progress.state or progress.own:
            self._patches.set(args, "eval_on_start", False)  # the first round has done that
        self._restore()
        return control

    def _restore_logs(self, logs: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer._globalstep_last_logged, trainer._total_loss_scalar = logs["logged_at"], logs["total"]
        self._unlogged, trainer.current_flos = logs["unlogged"], logs["flos"]
        if self._progress.is_resized:
            self._unlogged = logs["mean_unlogged"]
            trainer.current_flos *= logs["world_size"] / trainer.args.world_size
        self._unlogged = self._unlogged.to(trainer.args.device)
        if self._is_finished:
            trainer._total_loss_scalar += self._unlogged.item()
        self._last_step, self._began_at = logs["last_step"], time.time() - logs["runtime_s"]

    def _restore(self) -> None:
        trainer = self._trainer
        if self._progress.state or self._progress.own:
            for name, callbacks in transformers_saves.exportable_callbacks(trainer).items():
                states = trainer.state.stateful_callbacks.get(name, [])
                for callback, state in zip(
                    callbacks, states if isinstance(states, list) else [states], strict=False
                ):
                    vars(callback).update(state.get("attributes", {}))
        self._progress.restore(trainer.model_wrapped)

    def _stateful_callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if is_stateful(each)]

    def _on_epoch_begin(self, plain: Plain, *arguments: Any) -> Any:
        control = plain(*arguments)
        self._is_resumed_epoch = self._feed.used > 0
        self._feed.begin(self._feed.epoch)
        return control

    def _get_batch_samples(self, plain: Plain, iterator: Iterator[Any], *arguments: Any) -> Any:
        self._catch_up(iterator)
        return self._data.take_step(plain, iterator, *arguments)

    def _catch_up(self, iterator: Iterator[Any]) -> None:
        if self._feed.is_behind:
            self._feed.catch_up(iterator)
            if self._is_resumed_epoch:
                self._restore()
        if not self._steps_in_round:
            self._progress.settle()

    def _training_step(self, plain: Plain, *arguments: Any, **options: Any) -> Any:
        loss = plain(*arguments, **options)
        # The Trainer's sum is still 0, so this adds the losses in the order of an undisturbed run.
        if self._unlogged is not None and torch.isfinite(loss):
            loss, self._unlogged = self._unlogged + loss, None
        return loss

    def _on_epoch_end(self, plain: Plain, args: Any, state: Any, control: Any) -> Any:
        if self._feed.is_behind:  # the epoch had no step left
            self._feed.is_behind = False
            self._restore()
        if self._is_resumed_epoch and not self._steps_in_round:
            # Older versions take an epoch with no step left for empty data.
            control.should_training_stop = False
        self._is_ending_epoch = True
        return plain(args, state, control)

    def _log_evaluate_and_save(
        self, plain: Plain, loss: Any, grad_norm: Any, *arguments: Any, **options: Any
    ) -> None:
        """Wrap the last thing that the Trainer does in a step, and in an epoch."""
        trainer, is_ending_epoch = self._trainer, self._is_ending_epoch
        if self._unlogged is not None:
            loss += self._unlogged
            self._unlogged = None
        if not is_ending_epoch:
            self._last_step = {"grad_norm": grad_norm, "options": options}
            self._is_pause = (
                trainer.control.should_training_stop and trainer.state.global_step < trainer.state.max_steps
            )
            self._steps_in_round += 1
            self._has_closed_step = False
        elif not self._steps_in_round and self._last_step:
            grad_norm, options = self._last_step["grad_norm"], options | self._last_step["options"]
        plain(loss, grad_norm, *arguments, **options)

        control, step = trainer.control, trainer.state.global_step
        is_last = control.should_training_stop or self._feed.epoch + 1 >= trainer.state.num_train_epochs
        is_used_up = has_length(self._loader) and self._feed.used >= len(self._loader)
        if is_ending_epoch:
            self._is_ending_epoch = False
            # A training that is given more steps later goes on in the epoch that it ended in.
            if not control.should_training_stop or is_used_up:
                self._feed.end_epoch()
            if is_last:
                self._save(step, loss, True, {"limits": self._limits(), "is_pause": self._is_pause})
                return
        elif (
            control.should_training_stop
            or control.should_epoch_stop
            or (is_used_up and not self._feed.has_state)
        ):
            return  # An epoch's last step includes the epoch's end.
        if not self._has_closed_step:
            self._has_closed_step = True
            after_step(step, lambda _, must_count: self._save(step, loss, must_count))

    def _save(self, step: int, loss: Any, must_count: bool, end: dict[str, Any] | None = None) -> None:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        grad_norm: Any = self._last_step.get("grad_norm")
        grad_norm = grad_norm.item() if torch.is_tensor(grad_norm) else grad_norm
        logs = {
            "unlogged": loss,
            "mean_unlogged": trainer.accelerator.reduce(loss, "mean"),
            "logged_at": trainer._globalstep_last_logged,
            "total": trainer._total_loss_scalar,
            "flos": trainer.current_flos,
            "world_size": trainer.args.world_size,
            "last_step": self._last_step | {"grad_norm": grad_norm},
            "runtime_s": time.time() - self._began_at,
        }
        record = self._progress.capture(
            trainer.model_wrapped,
            logs=logs,
            end=end,
            max_steps=trainer.state.max_steps,
            scaler=scaler and scaler.state_dict(),
            callbacks=[callback.state_dict() for callback in self._stateful_callbacks()],
        )
        transformers_saves.save(trainer, self._progress, step, record, must_count)

    def _speed_metrics(
        self, plain: Plain, split: str, began_at: float, *arguments: Any, **options: Any
    ) -> Any:
        """Count the training's time over all rounds, as its totals are counted."""
        is_total = split == "train" and options.get("num_steps") is not None and self._progress.own
        return plain(split, self._began_at if is_total else began_at, *arguments, **options)
