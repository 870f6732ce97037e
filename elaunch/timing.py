"""Back-off between attempts, and clocks that allow for a suspended machine or process."""

import time
from collections.abc import Iterator

__all__: list[str] = []

_STALL_S = 2.0  # A tick that is this late means that the process stood still.


def backoff(first_s: float, longest_s: float, factor: float = 2) -> Iterator[float]:
    """Yields the pauses between attempts, without end. Each is `factor` times the last, up to `longest_s`."""
    pause_s = first_s
    while True:
        yield pause_s
        pause_s = min(factor * pause_s, longest_s)


def boot_time() -> float:
    """Returns the seconds since boot. Unlike `time.monotonic`, it counts a machine's sleep, as leases do."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class AwakeClock:
    """Times a wait without the stretches in which this process stood still, so that it blames nobody when it wakes.

    The owner waits in steps of `step_s`, and calls `tick` after each. However long a step took, it counts as `step_s`.
    """

    def __init__(self, step_s: float) -> None:
        self.step_s = step_s
        self.reset()

    def reset(self) -> None:
        self.elapsed_s = 0.0
        self._woke_at = self._ticked_at = time.monotonic()

    def tick(self) -> float:
        """Counts one step, and returns `elapsed_s`."""
        self._woke_at, self._ticked_at = self.awake_since(), time.monotonic()
        self.elapsed_s = round(self.elapsed_s + self.step_s, 9)  # Ten steps of 0.1 s must make 1 s.
        return self.elapsed_s

    def awake_since(self) -> float:
        """Returns the `time.monotonic()` of the last reset, or of the last waking if that came later."""
        now = time.monotonic()
        return now if now - self._ticked_at > self.step_s + _STALL_S else self._woke_at
