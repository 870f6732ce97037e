"""Follows Lightning's fit loop: it resumes at the checkpoint's place, and saves between steps.

Lightning's own resume drops or repeats work, depending on its version and on where the save fell. So here it is made
to begin the checkpoint's epoch as if for the first time, with the batches so far counted and left out.
"""

import copy
import signal
import sys
from collections.abc import Iterator
from typing import Any

from elaunch.integrations import lightning_logs, lightning_saves, rank_state
from elaunch.integrations.feed import Feed
from elaunch.integrations.lightning_data import LightningData
from elaunch.integrations.lightning_sources import Sources
from elaunch.integrations.loop import Patches, Plain
from elaunch.integrations.progress import Progress
from elaunch.training.loop import after_step
from elaunch.worker import heartbeat

_START_HOOKS = ("on_train_start", "on_train_epoch_start")


class _Counted:
    """Wraps a data fetcher so that the feed counts its batches."""

    def __init__(self, fetcher: Any, feed: Feed) -> None:
        self._fetcher, self._feed = fetcher, feed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __next__(self) -> Any:
        return self._feed.fetch(self._fetcher)


class LightningLoop:
    def __init__(self, trainer: Any, progress: Progress, patches: Patches) -> None:
        self._trainer, self._progress, self._patches = trainer, progress, patches
        self._plan, self._feed = progress.plan, progress.feed
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._data = LightningData(trainer, progress, patches)
        self._sources = Sources(trainer, progress, patches)
        progress.follow(trainer.lightning_module, trainer.callbacks, self._evaluation)
        self._callback_states: list[tuple[Any, Any]] | None = None
        self._step = 0
        self._is_first_epoch, self._is_step_open, self._is_pause = True, False, False
        # Scripts derive these from the world size.
        self._epoch_loop.max_steps = self._plan.keep("max_steps", trainer.max_steps)
        self._fit_loop.max_epochs = self._plan.keep("max_epochs", trainer.max_epochs)
        self._limits = trainer.max_steps, trainer.max_epochs
        patches.wrap(trainer.strategy, "setup", self._set_up)
        patches.wrap(trainer._checkpoint_connector, "restore_callbacks", self._load_callbacks)
        # The finders of learning rate and batch size run the loop before this, and must not save.
        patches.wrap(trainer, "_run_stage", self._run_stage)

    def _evaluation(self) -> dict[str, Any]:
        loaders = self._epoch_loop.val_loop._combined_loader
        return {
            "datamodule": self._trainer.datamodule,
            "validation": loaders.flattened if loaders is not None else [],
        }

    def _set_up(self, plain: Plain, trainer: Any) -> None:
        """Note the optimizers' settings once the strategy has made them, and before it loads their state."""
        plain(trainer)
        self._progress.tuning.before_loading(trainer.optimizers, self._schedulers())

    def _load_callbacks(self, plain: Plain) -> None:
        """Give each rank's callbacks their own state, and keep it: `state_dict` may not return what was loaded."""
        trainer, progress = self._trainer, self._progress
        if progress.own and self._callback_states is None:
            loaded = trainer._checkpoint_connector._loaded_checkpoint
            if trainer.global_rank and not progress.is_resized:
                loaded["callbacks"] = progress.own["callbacks"]
            self._callback_states = [
                (each, copy.deepcopy(loaded.get("callbacks", {}).get(each.state_key)))
                for each in trainer.callbacks
                if _has_start_hooks(each)
            ]
        plain()

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def _run_stage(self, plain: Plain) -> Any:
        wrap = self._patches.wrap
        wrap(self._fit_loop, "run", self._run)
        wrap(self._fit_loop, "on_run_start", self._on_train_start)
        wrap(self._epoch_loop, "reset", self._reset_epoch)
        wrap(self._epoch_loop, "on_run_start", self._on_epoch_start)
        wrap(self._epoch_loop, "advance", self._train_on_batch)
        wrap(self._epoch_loop, "on_advance_end", self._end_batch)
        wrap(self._fit_loop, "on_advance_end", self._end_epoch)
        wrap(self._fit_loop, "on_run_end", self._on_train_end)
        return plain()

    def _run(self, plain: Plain) -> None:
        trainer, progress = self._trainer, self._progress
        if progress.first:
            self._forget_the_restart()
        self._fit_loop.setup_data()
        if progress.first:
            self._resume_counters()
            self._sources.resume_validation()
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" and config.frequency > 1:
                config.frequency *= self._plan.pieces
        self._say_what_is_inexact()
        package = type(self._fit_loop).__module__.partition(".")[0]
        owners = trainer.lightning_module, *trainer.callbacks
        has_own_hooks = rank_state.has_own_hook(owners, _START_HOOKS, package)
        states, self._callback_states = self._callback_states or [], []
        progress.start(trainer.strategy.model, trainer.optimizers, self._schedulers(), states, has_own_hooks)
        del states
        if progress.is_finished(self._limits):
            # The script may rely on what these hooks do, such as moving averaged weights into the model.
            self._fit_loop.on_run_start()
            self._fit_loop.on_run_end()
            return
        try:
            plain()
        except SystemExit:
            if trainer.received_sigterm:  # Lightning would exit with 0, which reads as success.
                sys.exit(128 + signal.SIGTERM)
            raise

    def _forget_the_restart(self) -> None:
        for loop in _loops_in(self._fit_loop):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
        for epochs in (self._fit_loop.epoch_progress.total, self._fit_loop.epoch_progress.current):
            epochs.ready = epochs.started = epochs.completed = epochs.processed

    def _resume_counters(self) -> None:
        first = self._progress.first
        for batches in (self._epoch_loop.batch_progress.total, self._epoch_loop.batch_progress.current):
            vars(batches).update({name: self._plan.convert(count) for name, count in vars(batches).items()})
        # It may have been asked to stop before min_epochs or min_steps allowed that.
        self._trainer.should_stop = first["should_stop"] and not first["end"]

    def _say_what_is_inexact(self) -> None:
        if _feeds_itself(self._fit_loop._data_fetcher):
            self._plan.say(
                "a restart will not be exact: a training_step that takes dataloader_iter begins its data again."
            )
        if getattr(self._trainer, "_val_check_time_interval", None) is not None:
            self._plan.say("a restart will not be exact: val_check_interval follows the clock.")

    def _on_train_start(self, plain: Plain) -> None:
        plain()
        self._step = self._trainer.global_step
        if first := self._progress.first:
            self._fit_loop._last_train_dl_reload_epoch = first["loaded_in_epoch"]
        self._restore()

    def _restore(self) -> None:
        self._progress.restore(self._trainer.strategy.model)
        if self._progress.own:
            lightning_logs.restore(self._trainer, self._progress.own["logs"])

    def _reset_epoch(self, plain: Plain) -> None:
        if not (self._is_first_epoch and self._progress.first and self._feed.used):
            plain()

    def _on_epoch_start(self, plain: Plain, fetcher: Any) -> None:
        """Lightning makes the epoch's iterator here, except in epoch 0 and in a resume of its own."""
        trainer, feed, used = self._trainer, self._feed, self._epoch_loop.batch_progress.current.ready
        is_first_epoch, self._is_first_epoch = self._is_first_epoch, False
        if is_first_epoch and not self._progress.first and trainer.global_step:
            feed.resume(trainer.current_epoch, used)
            feed.skips = not feed.has_state  # Lightning has restored such a loader
            self._data.begin_epoch()
            if feed.skips:
                iter(fetcher)
        elif trainer.current_epoch:
            self._data.begin_epoch()
        plain(fetcher)
        if feed.is_behind:
            self._catch_up(fetcher, used)
        self._progress.settle()

    def _catch_up(self, fetcher: Any, used: int) -> None:
        feed, own = self._feed, self._progress.own
        if _feeds_itself(fetcher):
            feed.is_behind = False
        else:
            fetcher.fetched += feed.skipped - used  # Lightning has counted all the used batches as skipped
            feed.catch_up(fetcher)
            if used and own:
                fetcher.batches[:0] = own["fetched_ahead"]
            if feed.has_state and used == fetcher.length and self._trainer.limit_train_batches == 1.0:
                # A loader may apply its state at the first fetch, which must not be the next epoch's.
                next(fetcher.iterator, None)
        if used:
            self._restore()

    def _train_on_batch(self, plain: Plain, fetcher: Any) -> None:
        plain(fetcher if _feeds_itself(fetcher) else _Counted(fetcher, self._feed))
        self._is_pause = self._trainer.should_stop

    def _end_batch(self, plain: Plain, fetcher: Any) -> None:
        """Validation and every callback's hooks are over when the plain call returns."""
        plain(fetcher)
        self._is_step_open, self._step = self._trainer.global_step != self._step, self._trainer.global_step
        # An epoch's last step includes the epoch's end. A loader's own state is of use only within the epoch.
        if self._epoch_loop._num_ready_batches_reached() and not self._feed.has_state:
            heartbeat()
        else:
            self._close_step()

    def _end_epoch(self, plain: Plain) -> None:
        plain()
        self._feed.end_epoch()
        self._close_step()

    def _close_step(self) -> None:
        """End the open step, unless it is the last, which is saved when the training ends."""
        trainer = self._trainer
        is_last = 0 <= trainer.max_steps <= self._step or 0 <= trainer.max_epochs <= trainer.current_epoch
        if (
            self._is_step_open
            and not is_last
            and not (trainer.should_stop and self._fit_loop._can_stop_early)
        ):
            self._is_step_open = False
            after_step(self._step, self._save)
        else:
            heartbeat()

    def _on_train_end(self, plain: Plain) -> None:
        if not self._is_first_epoch:
            self._save(self._trainer.global_step, True, {"limits": self._limits, "is_pause": self._is_pause})
        plain()

    def _save(self, step: int, must_count: bool, end: dict[str, Any] | None = None) -> None:
        trainer = self._trainer
        record = self._progress.capture(
            trainer.strategy.model,
            end=end,
            logs=lightning_logs.capture(trainer),
            sources=self._sources.capture(),
            # Lightning's checkpoint has rank 0's.
            callbacks={
                each.state_key: each.state_dict() for each in trainer.callbacks if trainer.global_rank
            },
            should_stop=trainer.should_stop,
            is_distributed=self._data.is_distributed,
            loaded_in_epoch=self._fit_loop._last_train_dl_reload_epoch,
            # A loader's own state counts these as used.
            fetched_ahead=getattr(self._fit_loop._data_fetcher, "batches", [])
            if self._feed.has_state
            else [],
        )
        lightning_saves.save(trainer, self._progress, step, record, must_count)


def _loops_in(loop: Any) -> Iterator[Any]:
    yield loop
    for inner in list(vars(loop).values()):
        if hasattr(inner, "_restarting"):
            yield from _loops_in(inner)


def _has_start_hooks(callback: Any) -> bool:
    return any(getattr(type(callback), name).__qualname__ != f"Callback.{name}" for name in _START_HOOKS)


def _feeds_itself(fetcher: Any) -> bool:
    return type(fetcher).__name__ == "_DataLoaderIterDataFetcher"
