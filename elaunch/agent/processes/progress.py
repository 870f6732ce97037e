"""Reads what a worker's `heartbeat()` and `section()` have written."""

import math
import os

from elaunch.worker import folder
from elaunch.worker import progress as layout


class ProgressFile:
    """A copy of one worker's file. Times are those of time.monotonic(), and 0 until they have come."""

    def __init__(self, data: bytes = b"") -> None:
        data = self._data = data.ljust(layout.FILE_BYTES, b"\0")
        cells = self._cells = memoryview(data).cast("d")
        self.beats = int(cells[layout.BEATS])
        self.first_beat_at = cells[layout.FIRST_BEAT_AT]
        self.last_beat_at = self._beat(self.beats - 1)[0]
        self.section_changed_at = cells[layout.SECTION_CHANGED_AT]
        self.section_due_at = cells[layout.SECTION_DUE_AT]
        self.section_timeout_s = cells[layout.SECTION_TIMEOUT_S] if self.section_due_at else 0.0
        self.section = self._name_at(layout.NAME_OFFSET) if self.section_due_at else ""

    def steps(self) -> list[tuple[int, float]]:
        """Returns the latest steps with their times, oldest first."""
        first = max(0, self.beats - layout.RING_BEATS + 1)  # the slot before it may be half overwritten
        beats = map(self._beat, range(first, self.beats))
        return [(int(step), at) for at, step in beats if math.isfinite(step) and abs(step) < 2**63]

    def step(self) -> int | None:
        steps = self.steps()
        return steps[-1][0] if steps else None

    def saves(self) -> list[float]:
        """Returns when the latest saves ended, oldest first."""
        count = int(self._cells[layout.SAVES])
        numbers = range(max(0, count - layout.RING_SAVES + 1), count)
        return [self._cells[layout.SAVES + 1 + number % layout.RING_SAVES] for number in numbers]

    def section_totals(self) -> dict[str, tuple[int, float, float]]:
        """Returns, for each name, how many such sections have ended, their seconds, and those of the longest."""
        totals = {}
        for number in range(layout.MAX_NAMES):
            calls, total_s, longest_s = self._cells[layout.TOTALS + 3 * number :][:3]
            if calls:
                name = self._name_at(layout.TOTALS_NAMES_OFFSET + number * layout.NAME_BYTES, skip=1)
                totals[name] = int(calls), total_s, longest_s
        return totals

    def _name_at(self, at: int, skip: int = 0) -> str:
        return self._data[at + skip : at + layout.NAME_BYTES].rstrip(b"\0").decode(errors="replace")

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
