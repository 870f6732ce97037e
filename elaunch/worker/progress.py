"""`heartbeat()` and `section()`: numbers in a mapped file, which the agent can read whatever the worker is doing."""

import contextlib
import math
import mmap
import os
import struct
import threading
from functools import cache, lru_cache
from time import monotonic

from elaunch.worker import folder

# The file is an array of doubles, and then names. Times are those of time.monotonic().
BEATS = 0  # how many heartbeats there have been
FIRST_BEAT_AT = 1
SECTION_CHANGED_AT = 2  # when a section last began or ended
SECTION_DUE_AT = 3  # 0 when no open section has a limit
SECTION_TIMEOUT_S = 4
RING = 5  # the time and step of each of the latest heartbeats
RING_BEATS = 64
SAVES = RING + 2 * RING_BEATS  # how many there have been, and then when each of the latest ended
RING_SAVES = 16
TOTALS = SAVES + 1 + RING_SAVES  # for each name of a section: its calls, its seconds and the longest call's
MAX_NAMES = 32  # Sections with further names are added up under the last, which is OTHER_SECTIONS.
NAME_OFFSET = 8 * (TOTALS + 3 * MAX_NAMES)  # of the section that is due first
NAME_BYTES = 64
TOTALS_NAMES_OFFSET = (
    NAME_OFFSET + NAME_BYTES
)  # Each of these begins with a byte that UTF-8 lacks, and ends with 0.
FILE_BYTES = TOTALS_NAMES_OFFSET + MAX_NAMES * NAME_BYTES
OTHER_SECTIONS = "(other sections)"
SAVING = "saving the checkpoint"

_limits: list[tuple[float, float, bytes]] = []  # of the open sections: due time, time-out and name
_timed: set[int] = set()  # the totals that an open section will add to
_sections_lock = threading.RLock()
_pack_name = struct.Struct(f"{NAME_BYTES}s").pack_into


def _forget_the_parents_sections() -> None:
    """Starts a fork afresh: its parent's sections may end long before its own, and a thread may hold the lock."""
    global _limits, _timed, _sections_lock
    _limits, _timed, _sections_lock = [], set(), threading.RLock()


os.register_at_fork(after_in_child=_forget_the_parents_sections)


@cache
def _cells() -> "memoryview[float] | None":
    if not (path := os.environ.get(folder.VARIABLE)):
        return None
    try:
        with open(os.path.join(path, folder.PROGRESS), "a+b") as file:
            os.posix_fallocate(file.fileno(), 0, FILE_BYTES)  # on a full disk, a hole would mean SIGBUS
            return memoryview(mmap.mmap(file.fileno(), FILE_BYTES)).cast("d")
    except OSError:  # a full disk must not crash the training loop; output then goes on counting as progress
        return None


def heartbeat(step: int | None = None) -> None:
    """Tells the agent that this rank is making progress. From the first call on, its output no longer does.

    With `step` numbers, the job also notices when it slows down, and its report plots the time of a step.
    """
    cells = _cells()
    if cells is None:
        return
    now, beats = monotonic(), int(cells[BEATS])
    slot = RING + 2 * (beats % RING_BEATS)
    cells[slot] = now
    cells[slot + 1] = math.nan if step is None else step
    if not beats:
        cells[FIRST_BEAT_AT] = now
    cells[BEATS] = beats + 1


def section(name: str, timeout: float | None = None) -> "_Section":
    """Marks a phase that may take `timeout` seconds, whatever --hang-timeout says. Taking longer fails the round.

    `math.inf` lifts the limit. Without a timeout, the phase only counts as progress when it begins and ends. The
    report adds up the time of each name.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"the timeout of section {name!r} is {timeout!r}. Give seconds above 0, or None.")
    return _Section(str(name), timeout)


class _Section(contextlib.ContextDecorator):
    def __init__(self, name: str, timeout_s: float | None) -> None:
        self._name, self._timeout_s = name, timeout_s

    def _recreate_cm(self) -> "_Section":
        """Gives each call of a decorated function a section of its own."""
        return _Section(self._name, self._timeout_s)

    def __enter__(self) -> None:
        self._cells = cells = _cells()
        if cells is None:
            return
        encoded, key, self._is_save = _describe(self._name)
        self._began_at = cells[SECTION_CHANGED_AT] = now = monotonic()
        self._open = limits, timed = (
            _limits,
            _timed,
        )  # A fork gets new ones, and may still leave this section.
        with _sections_lock:
            total = _place_of_total(cells, key)
            self._total = 0 if total in timed else total  # Within one of the same name, it would count twice.
            timed.add(total)
            if self._timeout_s is not None:
                self._limit = now + self._timeout_s, self._timeout_s, encoded
                limits.append(self._limit)
                _publish_limit(cells)

    def __exit__(self, error: object, *_: object) -> None:
        if (cells := self._cells) is None:
            return
        cells[SECTION_CHANGED_AT] = now = monotonic()
        limits, timed = self._open
        with _sections_lock:
            if self._timeout_s is not None:
                limits.remove(self._limit)
                _publish_limit(cells)
            if total := self._total:
                timed.discard(total)
                cells[total] += 1
                cells[total + 1] += (time_s := now - self._began_at)
                if time_s > cells[total + 2]:
                    cells[total + 2] = time_s
                if self._is_save and error is None:
                    cells[SAVES + 1 + int(cells[SAVES]) % RING_SAVES] = now
                    cells[SAVES] += 1


@lru_cache(maxsize=2 * MAX_NAMES)
def _describe(name: str) -> tuple[bytes, bytes, bool]:
    """Returns the name's bytes, the key of its total, and whether it names a save."""
    encoded, words = name.encode(errors="replace"), name.lower()
    key = b"\xff" + encoded[: NAME_BYTES - 2].replace(b"\0", b" ") + b"\0"
    return encoded, key, "save" in words or "saving" in words or words.startswith(("checkpoint", "ckpt"))


def _place_of_total(cells: "memoryview[float]", key: bytes) -> int:
    """Returns the first cell of the name's total. A new name takes the next free one."""
    file: mmap.mmap = cells.obj  # type: ignore[assignment]
    if (at := file.find(key, TOTALS_NAMES_OFFSET)) < 0:
        last = FILE_BYTES - NAME_BYTES
        at = next((at for at in range(TOTALS_NAMES_OFFSET, last, NAME_BYTES) if not file[at]), last)
        _pack_name(cells, at, key if at < last else _describe(OTHER_SECTIONS)[1])
    return TOTALS + 3 * ((at - TOTALS_NAMES_OFFSET) // NAME_BYTES)


def _publish_limit(cells: "memoryview[float]") -> None:
    """Writes the section that is due first, which is the only one that the agent needs."""
    due_at, timeout_s, name = min(_limits) if _limits else (0.0, 0.0, b"")
    _pack_name(cells, NAME_OFFSET, name)
    cells[SECTION_TIMEOUT_S] = timeout_s
    cells[SECTION_DUE_AT] = due_at
