"""`should_stop()`: every rank learns of a drain or a resize at the same call."""

import fcntl
import mmap
import os
from functools import cache

from elaunch.worker import folder

_CALLS, _STOP_AT = 0, 1


class StopCells:
    """Two shared numbers. The agent holds the file's lock while the nodes agree on a call, so none passes it."""

    def __init__(self, worker_folder: str) -> None:
        self._fd = os.open(os.path.join(worker_folder, folder.STOP), os.O_RDWR | os.O_CREAT, 0o600)
        os.posix_fallocate(self._fd, 0, 16)
        self._map = mmap.mmap(self._fd, 16)
        self._cells = memoryview(self._map).cast("q")

    def call(self) -> bool:
        self._cells[_CALLS] = number = self._cells[_CALLS] + 1
        fcntl.flock(self._fd, fcntl.LOCK_SH)
        try:
            return 0 < self._cells[_STOP_AT] <= number
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def hold(self) -> int | None:
        """Takes the lock, and returns the calls begun so far, or None if the worker is in the middle of one."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return self._cells[_CALLS]

    def release(self, stop_at_call: int | None) -> None:
        self._cells[_STOP_AT] = stop_at_call or self._cells[_STOP_AT]
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    def close(self) -> None:
        self._cells.release()
        self._map.close()
        os.close(self._fd)


@cache
def _cells() -> StopCells | None:
    path = os.environ.get(folder.VARIABLE)
    try:
        return StopCells(path) if path else None
    except OSError:  # a full disk must not crash the training loop; the worker then gets the signal
        return None


def should_stop() -> bool:
    """Returns whether to save and exit now, because a node is leaving or the job is about to resize.

    Call it equally often on every rank, from one thread, such as once a step. It turns true at the same call on
    all ranks, and stays true. A script that has called it gets the grace period instead of SIGTERM.
    """
    cells = _cells()
    return cells is not None and cells.call()
