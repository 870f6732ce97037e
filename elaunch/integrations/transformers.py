"""Offers checkpoints, heartbeats and planned stops for the transformers `Trainer`."""

from collections.abc import Callable
from typing import Any

import transformers

from elaunch.integrations import transformers_saves
from elaunch.integrations.loop import Patches, begin_training, require_version
from elaunch.integrations.progress import Progress
from elaunch.integrations.transformers_loop import TrainerLoop
from elaunch.worker import heartbeat

__all__ = ["CheckpointCallback"]

OLDEST_VERSION = (4, 48)


class CheckpointCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Has `trainer.train()` save, and resume by itself, after `trainer.add_callback(CheckpointCallback(trainer))`."""

    def __init__(self, trainer: Any) -> None:
        require_version("transformers", transformers.__version__, OLDEST_VERSION)
        self._trainer, self._plain_train = trainer, trainer.train
        trainer.train = self._train  # no hook comes early enough to choose the checkpoint

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    def _train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        trainer, saved = self._trainer, begin_training()
        progress = Progress(saved, trainer.args.process_index, trainer.args.world_size, trainer.args.device)

        def follow(plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            """Follow one pass of the loop. The Trainer makes another if it retries with a smaller batch."""
            with Patches() as patches:
                progress.rewind()
                TrainerLoop(trainer, progress, patches)
                return plain(*arguments, **options)

        with Patches() as patches:
            patches.callback(progress.saver.close)
            patches.wrap(trainer, "_inner_training_loop", follow)
            if saved:
                resume_from_checkpoint = str(
                    transformers_saves.prepare_loading(trainer, progress, saved, patches)
                )
            return self._plain_train(resume_from_checkpoint, *arguments, **options)
