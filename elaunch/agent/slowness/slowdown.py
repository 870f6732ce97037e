"""Finds a lasting slowdown against the job's own past. It does no I/O."""

from collections.abc import Sequence
from itertools import dropwhile, pairwise
from statistics import median
from typing import NamedTuple

from elaunch.worker.progress import RING_BEATS

MIN_RATIO = 1.3  # to the median of the past
MIN_STEPS = 10  # both in the past and in the slowdown
MIN_PAST_S = 10.0
LASTING_S = (30.0, 300.0)  # A slowdown must last a tenth of the past, within these bounds.
RECOVERED_S = 300.0  # After so long at the old pace, the next slowdown is news again.

_BEYOND_SPREAD = 1.15  # times the slowest tenth of the past
_MIN_DELAY_S = 0.002
_MAX_READINGS = 500
_LONG_PAST_S = 600.0


class Slowdown(NamedTuple):
    step_s: float
    usual_step_s: float
    lasted_s: float


class PaceHistory:
    """Keeps a reading of the median step every few seconds, so a rare long step changes nothing."""

    def __init__(self) -> None:
        self._past: list[float] = []  # one reading in `_stride`, so that they cover all of the past evenly
        self._stride, self._readings = 1, 0
        self._past_s, self._past_steps = 0.0, 0
        self._slow: list[float] = []  # the latest readings, if they are all slow
        self._slow_since, self._slow_steps = 0.0, 0
        self._steps: list[tuple[int, float]] = []  # each step's first heartbeat, since the last reading
        self._read_until = 0.0
        self._said_s, self._last_slow_at = 0.0, 0.0

    @property
    def is_slow(self) -> bool:
        return bool(self._slow)

    def note_new_round(self) -> None:
        self._slow, self._steps, self._read_until = [], [], 0.0

    def note(self, beats: Sequence[tuple[int, float]]) -> Slowdown | None:
        """Takes the latest steps with their times, and returns a slowdown that has not been returned before."""
        self._add_steps(beats)
        new = [
            (before_at, (at - before_at) / (step - before))
            for (before, before_at), (step, at) in pairwise(self._steps)
            if step > before
        ]
        if len(new) < 3:  # The median of fewer may be an evaluation.
            del self._steps[:-RING_BEATS]
            return None
        since, now, step_s = self._steps[0][1], self._steps[-1][1], median(each for _, each in new)
        del self._steps[:-1]
        if not (usual_s := self._usual_below(step_s)):
            self._slow = []
            self._remember(step_s)
            self._past_s, self._past_steps = self._past_s + now - since, self._past_steps + len(new)
            if now - self._last_slow_at > RECOVERED_S:
                self._said_s = 0.0
            return None
        self._last_slow_at = now
        if step_s < MIN_RATIO * self._said_s:
            self._slow = []
            return None
        if not self._slow:
            self._slow_since, self._slow_steps = new[0][0], 0
        self._slow.append(step_s)
        self._slow_steps += len(new)
        lasting_s = min(max(LASTING_S[0], self._past_s / 10), LASTING_S[1])
        if now - self._slow_since < lasting_s or self._slow_steps < MIN_STEPS:
            return None
        self._said_s, self._slow = median(self._slow), []
        return Slowdown(self._said_s, usual_s, now - self._slow_since)

    def _add_steps(self, beats: Sequence[tuple[int, float]]) -> None:
        """A step may beat many times, as when gradients are accumulated."""
        if len(beats) >= RING_BEATS - 1 and beats[0][1] > self._read_until:  # Its first may be overwritten.
            beats = [*dropwhile(lambda beat: beat[0] == beats[0][0], beats)]
        for step, at in beats:
            if at > self._read_until and not (self._steps and self._steps[-1][0] == step):
                self._steps.append((step, at))
            self._read_until = max(self._read_until, at)

    def _remember(self, step_s: float) -> None:
        if self._readings % self._stride == 0:
            self._past.append(step_s)
        self._readings += 1
        if len(self._past) > _MAX_READINGS:
            del self._past[1::2]
            self._stride *= 2

    def _usual_below(self, step_s: float) -> float | None:
        """Returns the past's usual step, if this one is clearly longer."""
        if self._past_s < MIN_PAST_S or self._past_steps < MIN_STEPS:
            return None
        # Steps that grow little by little are never far beyond all of the past, but they are beyond its first half.
        early = [self._past[: (len(self._past) + 1) // 2]] if self._past_s >= _LONG_PAST_S else []
        for past in map(sorted, (self._past, *early)):
            usual_s, high_s = past[len(past) // 2], past[(len(past) - 1) * 9 // 10]
            if step_s >= max(MIN_RATIO * usual_s, _BEYOND_SPREAD * high_s, usual_s + _MIN_DELAY_S):
                return usual_s
        return None
