"""Shares the agent's loop between the workers' output and everything else."""

import asyncio
import time
from collections.abc import Callable

SLICE_S = 0.002
# The loop rests for this share of a slice. While it is busy, threads wait 5 ms for the GIL at each system call.
REST_SHARE = 0.2


class ReadScheduler:
    """Streams read in turn, for a slice of each pass of the loop. So a flood slows the workers, not the lease."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._waiting: dict[Callable[[], None], None] = {}  # oldest first
        self._scheduled = self._reported = False

    def request(self, read: Callable[[], None]) -> None:
        self._waiting[read] = None
        self._schedule(0)

    def report_broken_sink(self, error: Exception) -> None:
        if not self._reported:
            self._reported = True
            self._say(f"some output of this round is lost, because elaunch raised {error!r}; the job goes on")

    def _schedule(self, rest_s: float) -> None:
        if self._waiting and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_later(rest_s, self._run_slice)

    def _run_slice(self) -> None:
        began_at = time.monotonic()
        try:
            while self._waiting and time.monotonic() < began_at + SLICE_S:
                read = next(iter(self._waiting))
                del self._waiting[read]
                read()
        finally:
            self._scheduled = False
            self._schedule((time.monotonic() - began_at) * REST_SHARE)
