"""Has `train_dataloader()` and `val_dataloader()` return at a resume what they returned before the restart."""

import functools
from collections.abc import Callable
from typing import Any

from elaunch.integrations.loop import Patches
from elaunch.integrations.progress import Progress
from elaunch.training import generators


class Sources:
    """Calls the loaders' hooks at a resume with the generators and the epoch as they were, since they may use both."""

    def __init__(self, trainer: Any, progress: Progress, patches: Patches) -> None:
        self._trainer, self._val_loop = trainer, trainer.fit_loop.epoch_loop.val_loop
        self._saved, self._is_resized = progress.own.get("sources", {}), progress.is_resized
        self._calls: dict[str, tuple[int, dict[str, Any]]] = {}
        for name, loop in (("train", trainer.fit_loop), ("val", self._val_loop)):
            patches.wrap(loop._data_source, "dataloader", functools.partial(self._request, name))

    def capture(self) -> dict[str, Any]:
        return self._calls | {"val_loaded_in_epoch": self._val_loop._last_val_dl_reload_epoch}

    def resume_validation(self) -> None:
        """Make the validation loaders that the checkpoint's round had, and have them reloaded when it would."""
        if "val" in self._saved:
            if self._val_loop._combined_loader is None:
                self._trainer.validating = True
                self._val_loop.setup_data()
                self._trainer.training = True
            self._val_loop._last_val_dl_reload_epoch = self._saved["val_loaded_in_epoch"]
        self._saved = {}  # Later calls are reloads, which an undisturbed run makes too.

    def _request(self, name: str, plain: Callable[[], Any]) -> Any:
        epoch, drawn = self._trainer.current_epoch, generators.capture()
        if name in self._saved:
            epoch, before = self._saved[name]
            # A new rank has no generators of its own to go back to, and another rank's could duplicate its data.
            drawn = drawn if self._is_resized else before
            generators.restore(drawn)
        self._calls[name] = epoch, drawn
        with Patches() as patches:
            patches.set(type(self._trainer), "current_epoch", epoch)
            return plain()
