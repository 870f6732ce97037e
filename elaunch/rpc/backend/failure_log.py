"""The callee's log of functions that raised. It cannot know whether a caller will ever look at the error."""

import logging
import time

from elaunch.locks import Lock

log = logging.getLogger("elaunch.rpc")

BURST = 10
INTERVAL_S = 10.0  # between entries, once the burst is spent


class FailureLog:
    def __init__(self) -> None:
        self._lock = Lock()
        self._allowance = float(BURST)
        self._updated = time.monotonic()
        self._num_skipped = 0

    def add(self, caller: str, text: str) -> None:
        with self._lock:
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._updated) / INTERVAL_S, BURST)
            self._updated = now
            if self._allowance < 1:
                self._num_skipped += 1
                return
            self._allowance -= 1
        self.report_skipped()
        log.error("A call from %s failed. %s", caller, text.rstrip())

    def report_skipped(self) -> None:
        with self._lock:
            count, self._num_skipped = self._num_skipped, 0
        if count:
            log.error("%d more calls failed, and their tracebacks were not logged.", count)
