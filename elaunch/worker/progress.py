"""`heartbeat()` and `section()`: numbers in a mapped file, which the agent can read whatever the worker is doing."""

import contextlib
import math
import mmap
import os
import struct
import threading
from functools import cache
from time import monotonic

from elaunch.worker import folder

# The file is an array of doubles, and then names. Times are those of time.monotonic().
BEATS = 0  # how many heartbeats there have been
FIRST_BEAT_AT = 1
SECTION_CHANGED_AT = 2  # when a section last began or ended
SECTION_DUE_AT = 3  # 0 when no open section has a limit; the time-out and the name are then out of date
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

# The file for which it holds, the name's bytes, the first cell of its total, and whether it names a save.
_Name = tuple["memoryview[float]", bytes, int, bool]

_names: dict[str, _Name] = {}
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
    """It runs with cold caches, between two steps, so it touches as little as it can."""

    __slots__ = ("_name", "_state", "_timeout_s")

    def __init__(self, name: str, timeout_s: float | None) -> None:
        self._name, self._timeout_s = name, timeout_s

    def _recreate_cm(self) -> "_Section":
        """Gives each call of a decorated function a section of its own."""
        return _Section(self._name, self._timeout_s)

    def __enter__(self) -> None:
        if (cells := _cells()) is None:
            self._state = None
            return
        known = _names.get(self._name)
        if known is None or known[0] is not cells:
            known = _describe(self._name, cells)
        _, encoded, total, is_save = known
        cells[SECTION_CHANGED_AT] = now = monotonic()
        limit = None if self._timeout_s is None else (now + self._timeout_s, self._timeout_s, encoded)
        with _sections_lock:
            is_outermost = total not in _timed  # Within one of the same name, it would count twice.
            _timed.add(total)
            if limit:
                _limits.append(limit)
                _publish_limit(cells)
            # A fork gets a new list and a new set, and may still leave this section.
            self._state = cells, now, limit, total * is_outermost, is_save, _limits, _timed

    def __exit__(self, error: object, value: object, trace: object) -> None:
        if self._state is None:
            return
        cells, began_at, limit, total, is_save, limits, timed = self._state
        cells[SECTION_CHANGED_AT] = now = monotonic()
        with _sections_lock:
            if limit:
                limits.remove(limit)
                if _limits:
                    _publish_limit(cells)
                else:
                    cells[SECTION_DUE_AT] = 0.0
            if total:
                timed.discard(total)
                cells[total] += 1.0
                cells[total + 1] += (time_s := now - began_at)
                if time_s > cells[total + 2]:
                    cells[total + 2] = time_s
                if is_save and error is None:
                    cells[SAVES + 1 + int(cells[SAVES]) % RING_SAVES] = now
                    cells[SAVES] += 1


def _describe(name: str, cells: "memoryview[float]") -> "_Name":
    encoded, words = name.encode(errors="replace"), name.lower()
    is_save = "save" in words or "saving" in words or words.startswith(("checkpoint", "ckpt"))
    with _sections_lock:
        if len(_names) > 2 * MAX_NAMES:
            _names.clear()
        known = _names[name] = cells, encoded, _place_of_total(cells, _key_of(encoded)), is_save
    return known


def _key_of(name: bytes) -> bytes:
    return b"\xff" + name[: NAME_BYTES - 2].replace(b"\0", b" ") + b"\0"


def _place_of_total(cells: "memoryview[float]", key: bytes) -> int:
    """Returns the first cell of the name's total. A new name takes the next free one."""
    file: mmap.mmap = cells.obj  # type: ignore[assignment]
    if (at := file.find(key, TOTALS_NAMES_OFFSET)) < 0:
        last = FILE_BYTES - NAME_BYTES
        at = next((at for at in range(TOTALS_NAMES_OFFSET, last, NAME_BYTES) if not file[at]), last)
        _pack_name(cells, at, key if at < last else _key_of(OTHER_SECTIONS.encode()))
    return TOTALS + 3 * ((at - TOTALS_NAMES_OFFSET) // NAME_BYTES)


def _publish_limit(cells: "memoryview[float]") -> None:
    """Writes the section that is due first, which is the only one that the agent needs."""
    due_at, timeout_s, name = min(_limits) if len(_limits) > 1 else _limits[0]
    _pack_name(cells, NAME_OFFSET, name)
    cells[SECTION_TIMEOUT_S] = timeout_s
    cells[SECTION_DUE_AT] = due_at
