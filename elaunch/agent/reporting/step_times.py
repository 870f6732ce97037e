"""Thins a rank's heartbeats and saves out for the event log, so that a long job's log stays short."""

import time
from collections.abc import Sequence
from itertools import dropwhile

from elaunch.worker.progress import RING_BEATS

Span = tuple[float, float, int, float]  # as in `records.Steps`

_LEAST_SPAN_S = 0.05
_SPANS_AT_FIRST = 100  # A span is this fraction of the job's age, up to `_USUAL_SPAN_S`,
_USUAL_SPAN_S = 10.0
_SPANS_LATER = 1000  # and never less than this fraction, which is about a pixel of the plot.


class StepTimes:
    """Follows one round. `began_at` is the job's start, in seconds since the epoch."""

    def __init__(self, began_at: float) -> None:
        self._to_epoch_s = time.time() - time.monotonic()
        self._began_at = began_at - self._to_epoch_s
        self._last: tuple[int, float] | None = None  # the latest step, and when it was first seen
        self._span_began_at, self._span_steps = 0.0, 0
        self._unseen_s = 0.0  # the part of the span in which nobody knows how many steps there were
        self._counts_anew = False  # Its steps have gone back, as when each epoch counts from 0.
        self._last_save_at = 0.0

    def take(
        self, beats: Sequence[tuple[int, float]], saves: Sequence[float], is_last: bool
    ) -> tuple[list[Span], list[float]]:
        """Takes the worker's latest steps and saves, and returns those that are now to be written."""
        spans: list[Span] = []
        if len(beats) >= RING_BEATS - 1 and not (self._last and self._last[1] >= beats[0][1]):
            beats = [
                *dropwhile(lambda beat: beat[0] == beats[0][0], beats)
            ]  # That step may have beaten before.
        for place, (step, at) in enumerate(beats):
            if self._last and (at <= self._last[1] or step == self._last[0]):
                continue
            self._counts_anew |= bool(self._last and step < self._last[0])
            # Before the oldest beat, the count may have started anew any number of times.
            if self._last and (place or not self._counts_anew):
                self._span_steps += max(1, step - self._last[0])
            elif self._last and self._span_steps:
                self._unseen_s += at - self._last[1]
            else:
                self._span_began_at = at
            self._last = step, at
            if at - self._span_began_at >= self._spacing_s(at):
                spans += self._close_span()
        kept = []
        for at in saves:
            if at - self._last_save_at >= self._spacing_s(at):
                self._last_save_at = at
                kept.append(self._stored(at))
        return spans + self._close_span() if is_last else spans, kept

    def _close_span(self) -> list[Span]:
        if not (self._last and self._span_steps):
            return []
        (step, end), start, steps = self._last, self._span_began_at, self._span_steps
        step_s = (end - start - self._unseen_s) / steps
        self._span_began_at, self._span_steps, self._unseen_s = end, 0, 0.0
        return [(self._stored(start), self._stored(end), step, float(f"{step_s:.4g}"))]

    def _spacing_s(self, at: float) -> float:
        age_s = at - self._began_at
        return max(_LEAST_SPAN_S, min(age_s / _SPANS_AT_FIRST, _USUAL_SPAN_S), age_s / _SPANS_LATER)

    def _stored(self, at: float) -> float:
        return round(at + self._to_epoch_s, 3)
