"""Decides, between a failed worker's last exit handler and its teardown, whether the next round must wait."""

from __future__ import annotations

import gc
import os

from ... import teardown
from ..hints import Any
from ..interception import Patches


class Ending:
    def __init__(self) -> None:
        self._raw_files: dict[int, int] = {}  # the inode of each descriptor that `os.open` has returned
        self._timeout_s = float(os.environ.get("ELAUNCH_EXIT_TIMEOUT", 30))
        self.note_fork(has_frozen_finalisers=False)
        Patches().wrap(os, "open", self._open)

    def note_fork(self, has_frozen_finalisers: bool) -> None:
        """Notes whether objects that were frozen before the fork have finalisers, since the collector hides them."""
        self.has_frozen_finalisers = has_frozen_finalisers
        self._witness: list[None] = []  # the collector lists it unless the script has frozen more

    def hurry(self, worker_folder: str, status: int) -> bool:
        """Lets the next round begin, if the rest of this failed worker's teardown cannot matter to it.

        Returns whether that is so.
        """
        try:
            if not self.has_frozen_finalisers and not teardown.has_threads():
                teardown.finalise_script()
                if not self._has_work_left(worker_folder):
                    teardown.step_aside(worker_folder, status, self._timeout_s)
                    return True
        except Exception:
            pass  # the agent then waits for the whole teardown
        return False

    def _has_work_left(self, worker_folder: str) -> bool:
        if teardown.holds_anything(worker_folder, set(self._raw_files.items())):
            return True
        objects = gc.get_objects()
        return id(self._witness) not in map(id, objects) or teardown.has_finalisers(objects)

    def _open(self, call: Any, *arguments: Any, **options: Any) -> Any:
        fd = call(*arguments, **options)
        self._raw_files[fd] = os.fstat(fd).st_ino
        return fd
