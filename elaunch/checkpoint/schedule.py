"""Decides when `due()` is true. One process does so for all ranks, and says at which call they are to ask again."""

import math
from collections import deque

from msgspec import Struct

STALL_SHARE = 0.01
MIN_INTERVAL_S = 0.2  # the holder spends about 2 ms on the smallest save
ASK_EVERY_S = 0.5

_MAX_CALLS_BETWEEN_ASKS = 1024
# A job's first saves reserve its memory, and can cost 30 times as much as later ones. So they follow each other soon.
_TRIAL_SAVES, _TRIAL_STALL_SHARE = 4, 0.25
_TRIAL_INTERVAL_S = 0.9
# A job's start is busy too, so the trials may all be slow. The interval grows by steps, and each measures anew.
_MAX_SHARE_OF_AGE = 0.5
_MAX_STALL_SHARE = 0.1  # however often the job fails
_REMEMBERED_FAULTS = 8
_PATIENCE_S = 10.0  # for a save that was due, and has not been made or copied


class Decision(Struct, frozen=True, array_like=True):
    due: bool
    next_call: int  # those before it are false
    last: bool = False  # the round ends after this save
    is_awaited: bool = False  # a user has asked for this save


class Faults:
    """Estimates for how long a job trains between faults. A round that ends after a last save has had none."""

    def __init__(self) -> None:
        self._gaps_s = deque[float](maxlen=_REMEMBERED_FAULTS)
        self._trained_s = 0.0  # since the last fault
        self._has_trained = self._is_stopping = False  # in this round

    def begin_round(self) -> None:
        if self._has_trained and not self._is_stopping:
            self._gaps_s.append(self._trained_s)
            self._trained_s = 0.0
        self._has_trained = self._is_stopping = False

    def note_training(self, seconds: float, is_stopping: bool) -> None:
        self._trained_s += seconds
        self._has_trained, self._is_stopping = True, self._is_stopping or is_stopping

    @property
    def mean_gap_s(self) -> float | None:
        return (sum(self._gaps_s) + self._trained_s) / len(self._gaps_s) if self._gaps_s else None


class Schedule:
    """Spaces one round's saves by what they cost, and by how often the job has failed.

    `cost_s` is what a save cost in an earlier round, and this one began at `since`.
    """

    def __init__(
        self,
        cost_s: float | None = None,
        since: float | None = None,
        asks_through_storage: bool = False,
        faults: Faults | None = None,
    ) -> None:
        self._asks_through_storage, self._faults = asks_through_storage, faults or Faults()
        self._faults.begin_round()
        self._costs_s = deque([] if cost_s is None else [cost_s] * _TRIAL_SAVES, maxlen=_TRIAL_SAVES)
        self._saved_at = None if cost_s is None else since
        self._began_at: float | None = None  # if this round has made the trials
        self._is_outstanding = False  # a save was due, and nothing has been heard of it
        self._asked: tuple[int, float] | None = None
        self._stride = 1

    @property
    def cost_s(self) -> float | None:
        return min(self._costs_s) if len(self._costs_s) == _TRIAL_SAVES else None

    def saved(self, cost_s: float | None, at: float) -> None:
        """Note a save that is whole, or with None one that a rank has skipped."""
        if cost_s is not None:
            if not self._costs_s:
                self._began_at = at
            self._costs_s.append(cost_s)
            if not self._is_outstanding:  # the script has saved unasked
                self._saved_at = max(at, self._saved_at or at)
        self._is_outstanding = False

    def decide(
        self, call: int, now: float, wanted: bool = False, last: bool = False, is_copying: bool = False
    ) -> Decision:
        """`is_copying` is whether the last save is still on its way to other nodes. One more would only take memory."""
        self._faults.note_training(now - self._asked[1] if self._asked else 0.0, last)
        due = self._saved_at is None or now - self._saved_at >= self._interval_s() + is_copying * _PATIENCE_S
        if due := due or wanted or last:
            self._saved_at, self._is_outstanding = now, True
        if self._asked and call > self._asked[0]:
            call_s = max(1e-9, (now - self._asked[1]) / (call - self._asked[0]))
            # It grows slowly, so that a few quick calls do not put the next ask many slow steps away.
            self._stride = max(
                1, min(2 * self._stride, int(self._ask_every_s() / call_s), _MAX_CALLS_BETWEEN_ASKS)
            )
        self._asked = call, now
        return Decision(due, call + self._stride, last, wanted)

    def _ask_every_s(self) -> float:
        if self._asks_through_storage:  # where an ask costs a good part of what a small save does
            return max(ASK_EVERY_S, self._interval_s() / 2 if self._costs_s else 0)
        return min(ASK_EVERY_S, self._interval_s() / 2)

    def _interval_s(self) -> float:
        if not self._costs_s:
            return _PATIENCE_S if self._is_outstanding else MIN_INTERVAL_S
        trial_s = max(_TRIAL_INTERVAL_S, min(self._costs_s) / _TRIAL_STALL_SHARE)
        if self.cost_s is None:
            return trial_s
        interval_s = self.cost_s / STALL_SHARE
        if self._began_at is not None and self._saved_at is not None:
            interval_s = min(interval_s, max(trial_s, _MAX_SHARE_OF_AGE * (self._saved_at - self._began_at)))
        if (gap_s := self._faults.mean_gap_s) is not None:
            # Young's formula gives the interval at which saves and repeated steps together take the least time.
            best_s = math.sqrt(2 * sorted(self._costs_s)[_TRIAL_SAVES // 2] * gap_s)
            interval_s = min(interval_s, max(best_s, self.cost_s / _MAX_STALL_SHARE))
        return max(MIN_INTERVAL_S, interval_s)
