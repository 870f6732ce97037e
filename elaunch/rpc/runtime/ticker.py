"""A timer thread for time-outs, batches and retries. It ticks under traffic, and else sleeps.

Each tick takes the GIL from a thread that is at work. So it ticks every millisecond only while calls overlap.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable

log = logging.getLogger("elaunch.rpc")

TICK_S = 0.001
_SLOW_TICK_S = 0.008
_HURRY_S = 0.2
_QUIET_TICKS = 3
_LONGEST_SLEEP_S = 3600.0


class Ticker:
    def __init__(self, tick: Callable[[float, bool], float]) -> None:
        # `tick(now, quiet)` returns when it must run next, should no traffic come first.
        self._tick = tick
        self._touched = self._asleep = self._stopped = False
        self._hurries_until = 0.0
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="elaunch-rpc-ticker", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def arm(self) -> None:
        """Asks for a tick soon. It takes no lock, so a finalizer may call it."""
        self._touched = True
        if self._asleep:
            self._asleep = False
            self._wakeups.put(None)

    def hurry(self, now: float) -> None:
        """Ticks faster for a while. A tick calls it when it finds work waiting."""
        self._hurries_until = now + _HURRY_S

    def stop(self) -> None:
        self._stopped = True
        self._wakeups.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        quiet_ticks = 0
        while not self._stopped:
            quiet_ticks = 0 if self._touched else quiet_ticks + 1
            self._touched = False
            quiet = quiet_ticks >= _QUIET_TICKS
            try:
                due = self._tick(time.monotonic(), quiet)
            except Exception:  # such as "can't start new thread": time-outs must go on
                log.exception("RPC housekeeping failed, and will be tried again")
                due = time.monotonic() + 1
            if quiet:
                self._asleep = True
                if not self._touched:
                    with contextlib.suppress(queue.Empty):
                        self._wakeups.get(timeout=min(max(due - time.monotonic(), 0), _LONGEST_SLEEP_S))
                self._asleep = False
            time.sleep(TICK_S if quiet or time.monotonic() < self._hurries_until else _SLOW_TICK_S)
