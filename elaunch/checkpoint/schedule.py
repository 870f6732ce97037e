"""Decides when `due()` is true. One process does so for all ranks, and says at which call they are to ask again."""

from collections import deque

from msgspec import Struct

STALL_SHARE = 0.01
MIN_INTERVAL_S = 1.0
ASK_EVERY_S = 0.5

_MAX_CALLS_BETWEEN_ASKS = 1024
# A job's first saves reserve its memory, and can cost 30 times as much as later ones. So they follow each other soon.
_TRIAL_SAVES, _TRIAL_STALL_SHARE = 4, 0.25
_UNMEASURED_INTERVAL_S = 10.0  # for a script that was told to save, and has not


class Decision(Struct, frozen=True, array_like=True):
    due: bool
    next_call: int  # those before it are false
    last: bool = False  # the round ends after this save


class Schedule:
    """Spaces saves by what they cost. `cost_s` is what one cost in an earlier round."""

    def __init__(self, cost_s: float | None = None, asks_through_storage: bool = False) -> None:
        self._asks_through_storage = asks_through_storage
        self._costs_s = deque([] if cost_s is None else [cost_s] * _TRIAL_SAVES, maxlen=_TRIAL_SAVES)
        self._saved_at: float | None = None
        self._asked: tuple[int, float] | None = None
        self._stride = 1

    @property
    def cost_s(self) -> float | None:
        return min(self._costs_s) if len(self._costs_s) == _TRIAL_SAVES else None

    def saved(self, cost_s: float, at: float) -> None:
        self._costs_s.append(cost_s)
        self._saved_at = max(at, self._saved_at or at)

    def decide(self, call: int, now: float, wanted: bool = False, last: bool = False) -> Decision:
        if self._asked and call > self._asked[0]:
            call_s = max(1e-9, (now - self._asked[1]) / (call - self._asked[0]))
            # Through storage, an ask costs a good part of what a small save does.
            is_costly = self._asks_through_storage and self._costs_s
            every_s = max(ASK_EVERY_S, self._interval_s() / 2 if is_costly else 0)
            # It grows slowly, so that a few quick calls do not put the next ask many slow steps away.
            self._stride = max(1, min(2 * self._stride, int(every_s / call_s), _MAX_CALLS_BETWEEN_ASKS))
        self._asked, cost_s = (call, now), self.cost_s
        if self._saved_at is None:
            due, self._saved_at = cost_s is None, now  # the first save measures the cost
        else:
            due = now - self._saved_at >= self._interval_s()
        if due := due or wanted or last:
            self._saved_at = now
        return Decision(due, call + self._stride, last)

    def _interval_s(self) -> float:
        if not self._costs_s:
            return _UNMEASURED_INTERVAL_S
        share = _TRIAL_STALL_SHARE if self.cost_s is None else STALL_SHARE
        return max(MIN_INTERVAL_S, min(self._costs_s) / share)
