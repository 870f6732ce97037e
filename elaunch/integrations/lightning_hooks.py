"""The callback's hooks. Lightning comes under two package names, and each accepts only its own base class."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from elaunch import checkpoint
from elaunch.integrations.loop import after_step, begin_training
from elaunch.worker import heartbeat

_NAME = "last.ckpt"


class LightningHooks:
    _step = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        # Lightning's own launchers set neither.
        os.environ.setdefault("RANK", str(trainer.global_rank))
        os.environ.setdefault("WORLD_SIZE", str(trainer.world_size))
        if saved := begin_training():
            # fit() has chosen its ckpt_path before any hook runs, and has yet to load it.
            trainer._checkpoint_connector.resume_start = partial(_resume, trainer, saved)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if trainer.global_step == self._step:  # it is accumulating gradients
            heartbeat()
        else:
            self._step = trainer.global_step
            after_step(self._step, partial(_save, trainer))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end


def _save(trainer: Any, step: int) -> None:
    """Objects are many times as fast as files. Only its strategy knows how to save a sharded model."""
    strategy = trainer.strategy
    if type(strategy).save_checkpoint.__qualname__ == "Strategy.save_checkpoint":
        state = trainer._checkpoint_connector.dump_checkpoint(False)
        checkpoint.save(step, state if trainer.is_global_zero else None)
    else:
        with checkpoint.writing(step) as files, _own_path(strategy, path := files.path / _NAME):
            trainer.save_checkpoint(path, weights_only=False)


def _resume(trainer: Any, saved: checkpoint.Saved, *_: Any, **options: Any) -> None:
    connector, strategy = trainer._checkpoint_connector, trainer.strategy
    del connector.resume_start
    if (state := saved.load(rank=0)) is None:
        with _own_path(strategy, path := saved.path / _NAME):
            connector.resume_start(path, **options)
    else:
        with mock.patch.object(strategy, "load_checkpoint", lambda *_, **__: state):
            connector.resume_start(f"elaunch step {saved.step}", **options)


@contextlib.contextmanager
def _own_path(strategy: Any, path: Path) -> Iterator[None]:
    """A sharding strategy has all ranks use rank 0's path, which other nodes cannot see."""
    broadcast = strategy.broadcast

    def all_but_the_path(value: Any, src: int = 0) -> Any:
        return value if value is path else broadcast(value, src)

    with mock.patch.object(strategy, "broadcast", all_but_the_path):
        yield
