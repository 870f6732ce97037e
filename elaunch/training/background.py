"""Ends one save on a thread, while the next step runs."""

import contextlib
import threading
import time
from pathlib import Path
from typing import NamedTuple

from elaunch.checkpoint.arrays import Array
from elaunch.checkpoint.copying import Copying
from elaunch.checkpoint.holder_calls import OpenSave
from elaunch.training.replicas import Replicas

# With no core free, the copy keeps the training waiting, and the holder's hashing and sending do as much again.
_CONTENTION_FACTOR = 2
_HEAD_START_S = 0.0005  # or the new thread would keep the GIL while the training has yet to leave the save


class Comparison(NamedTuple):
    """Says what this rank has to compare with rank 0."""

    replicas: Replicas
    topic: str
    rank: int
    arrays: dict[str, Array]
    lacking: list[str]  # this rank was to store these, and has none of that name


class BackgroundSave:
    """Without `started`, this rank has skipped the save, and only tells the others so."""

    def __init__(self, started: tuple[OpenSave, Copying] | None, comparison: Comparison | None) -> None:
        self._started, self._comparison = started, comparison
        self._training_thread = threading.get_native_id()
        self.changed: list[Array] = []
        self.counts = False
        self.stall_s = 0.0  # in the call that began it
        self.is_over = threading.Event()
        self.error: BaseException | None = None
        self._held_at = self._awaited_at = float("inf")

    def hold_training(self) -> None:
        if started := self._started:
            self._held_at = min(self._held_at, time.monotonic())
            started[1].hold_training()

    def wait(self, timeout_s: float | None = None) -> None:
        self._awaited_at = min(self._awaited_at, time.monotonic())
        self.is_over.wait(timeout_s)

    def run(self) -> None:
        time.sleep(_HEAD_START_S)
        try:
            self._run()
        except ConnectionError:  # The holder has died, and the save with it.
            pass
        except BaseException as error:
            self.error = error
        finally:
            if self._started:
                self._started[0].close()
            self._started = self._comparison = None
            self.is_over.set()

    def _run(self) -> None:
        digests, comparison = self._read(), self._comparison
        if not comparison:
            self._end(digests is not None)
        elif not comparison.rank:
            self._end(comparison.replicas.confirm(comparison.topic, digests) and digests is not None)
        else:
            first, differing = comparison.replicas.first_digests(comparison.topic), [*comparison.lacking]
            if digests is not None and first is not None:
                differing += [name for name in digests if digests[name] != first[name]]
            try:
                self._end(digests is not None and first is not None and not differing)
            finally:
                comparison.replicas.reply(comparison.topic, self.counts, differing)

    def _read(self) -> dict[str, str] | None:
        """Finish the copy. Return the digests to compare, or None if there is no good copy."""
        if not self._started:
            return None
        copying, queued_s = self._started[1], _queued_s(self._training_thread)
        self.changed = copying.finish()
        self._contention_s = _CONTENTION_FACTOR * (_queued_s(self._training_thread) - queued_s)
        self._read_at = copying.read_at
        if self.changed:
            return None
        arrays = self._comparison.arrays if self._comparison else {}
        return {name: f"{each.dtype} {each.shape} {copying.digests[each]}" for name, each in arrays.items()}

    def _end(self, is_good: bool) -> None:
        if not self._started:
            return
        opened, copying = self._started
        if not is_good:
            opened.withdraw()
            return
        opened.describe()
        waited_s = max(0.0, self._read_at - self._held_at) + max(0.0, time.monotonic() - self._awaited_at)
        opened.commit(self.stall_s + waited_s + self._contention_s + copying.gpu_stall_s(), is_tentative=True)
        self.counts = True


def _queued_s(thread: int) -> float:
    """Return for how long a thread has waited for a core. Not every kernel counts that."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0
