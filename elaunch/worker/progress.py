"""`heartbeat()` and `section()`: numbers in a mapped file, which the agent can read whatever the worker is doing."""

import contextlib
import math
import mmap
import os
import struct
import threading
from collections.abc import Iterator
from functools import cache
from time import monotonic

from elaunch.worker import folder

# The file is an array of doubles, and then a name. Times are those of time.monotonic().
BEATS = 0  # how many heartbeats there have been
FIRST_BEAT_AT = 1
SECTION_CHANGED_AT = 2  # when a section last began or ended
SECTION_DUE_AT = 3  # 0 when no open section has a limit
SECTION_TIMEOUT_S = 4
RING = 5  # the time and step of each of the latest heartbeats
RING_BEATS = 64
NAME_OFFSET = 8 * (RING + 2 * RING_BEATS)
NAME_BYTES = 64
FILE_BYTES = NAME_OFFSET + NAME_BYTES

_open_sections: list[tuple[float, float, bytes]] = []  # due time, time-out and name
_sections_lock = threading.RLock()
_pack_name = struct.Struct(f"{NAME_BYTES}s").pack_into


def _forget_the_parents_sections() -> None:
    """Starts a fork afresh: its parent's sections may end long before its own, and a thread may hold the lock."""
    global _open_sections, _sections_lock
    _open_sections, _sections_lock = [], threading.RLock()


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

    Give every rank the same `step` numbers, and the job can name a rank that is steadily slower.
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


@contextlib.contextmanager
def section(name: str, timeout: float | None = None) -> Iterator[None]:
    """Marks a phase that may take `timeout` seconds, whatever --hang-timeout says. Taking longer fails the round.

    `math.inf` lifts the limit. Without a timeout, the phase only counts as progress when it begins and ends.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"the timeout of section {name!r} is {timeout!r}. Give seconds above 0, or None.")
    cells = _cells()
    if cells is None:
        yield
        return
    limits = [] if timeout is None else [(monotonic() + timeout, timeout, str(name).encode(errors="replace"))]
    entered = _open_sections  # a fork gets a new list, and may still leave this section
    with _sections_lock:
        entered.extend(limits)
        _publish_sections(cells)
    try:
        yield
    finally:
        with _sections_lock:
            for limit in limits:
                entered.remove(limit)
            _publish_sections(cells)


def _publish_sections(cells: "memoryview[float]") -> None:
    """Writes the section that is due first, which is the only one that the agent needs."""
    due_at, timeout_s, name = min(_open_sections) if _open_sections else (0.0, 0.0, b"")
    cells[SECTION_CHANGED_AT] = monotonic()
    _pack_name(cells, NAME_OFFSET, name)
    cells[SECTION_TIMEOUT_S] = timeout_s
    cells[SECTION_DUE_AT] = due_at
