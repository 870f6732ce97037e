"""Defines the callback's hooks. Lightning comes under two package names, and each accepts only its own base class."""

import os
import sys
from typing import Any

from elaunch.integrations import lightning_saves
from elaunch.integrations.lightning_loop import LightningLoop
from elaunch.integrations.loop import Patches, begin_training, require_version
from elaunch.integrations.progress import Progress
from elaunch.worker import heartbeat

OLDEST_VERSION = (2, 2)


class LightningHooks:
    _patches: Patches | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A Tuner calls fit() only to run its finder, which then exits.
        if stage != "fit" or any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
            return
        package = type(trainer.fit_loop).__module__.partition(".")[0]
        require_version(package, sys.modules[package].__version__, OLDEST_VERSION)
        # Lightning's own launchers set neither.
        os.environ.setdefault("RANK", str(trainer.global_rank))
        os.environ.setdefault("WORLD_SIZE", str(trainer.world_size))
        saved = begin_training()
        progress = Progress(saved, trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        self._patches = Patches()
        self._patches.callback(progress.saver.close)
        LightningLoop(trainer, progress, self._patches)
        if saved:
            lightning_saves.prepare_loading(trainer, progress, saved, self._patches)

    def teardown(self, *_: Any, **__: Any) -> None:
        if patches := vars(self).pop("_patches", None):
            patches.close()

    on_exception = teardown

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
