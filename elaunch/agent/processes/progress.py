"""Reads what a worker's `heartbeat()` and `section()` have written."""

import math
import os

from elaunch.worker import folder
from elaunch.worker import progress as layout


class ProgressFile:
    """A copy of one worker's file. Times are those of time.monotonic(), and 0 until they have come."""

    def __init__(self, data: bytes = b"") -> None:
        data = data.ljust(layout.FILE_BYTES, b"\0")
        cells = self._cells = memoryview(data).cast("d")
        self.beats = int(cells[layout.BEATS])
        self.first_beat_at = cells[layout.FIRST_BEAT_AT]
        self.last_beat_at = self._beat(self.beats - 1)[0]
        self.section_changed_at = cells[layout.SECTION_CHANGED_AT]
        self.section_due_at = cells[layout.SECTION_DUE_AT]
        self.section_timeout_s = cells[layout.SECTION_TIMEOUT_S]
        self.section = data[layout.NAME_OFFSET :].rstrip(b"\0").decode(errors="replace")

    def steps(self) -> list[tuple[int, float]]:
        """Returns the latest steps with their times, oldest first."""
        first = max(0, self.beats - layout.RING_BEATS + 1)  # the slot before it may be half overwritten
        beats = map(self._beat, range(first, self.beats))
        return [(int(step), at) for at, step in beats if math.isfinite(step) and abs(step) < 2**63]

    def step(self) -> int | None:
        steps = self.steps()
        return steps[-1][0] if steps else None

    def _beat(self, number: int) -> tuple[float, float]:
        slot = layout.RING + 2 * (number % layout.RING_BEATS)
        return self._cells[slot], self._cells[slot + 1]


def read_progress(worker_folder: str) -> ProgressFile:
    """Reads the worker's file, which is empty until its first heartbeat or section. It blocks, so use a thread."""
    try:
        with open(os.path.join(worker_folder, folder.PROGRESS), "rb", buffering=0) as file:
            return ProgressFile(file.read(layout.FILE_BYTES))
    except OSError:
        return ProgressFile()
