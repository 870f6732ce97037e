"""Time-outs and pauses that let an overloaded coordinator catch up."""

import random

MAX_STRETCH = 3.0
MAX_PAUSE_S = 1.0
# Trouble shorter than this many time-outs is most likely a fail-over, and workers die unless that is quick.
_URGENT_TIMEOUTS = 2.5

_rng = random.SystemRandom()  # the programs that embed an agent often share a seed


class RequestTimeouts:
    """Times one kind of request. One that is given up still costs the coordinator its work, and a connection."""

    def __init__(self) -> None:
        self._failing_since: float | None = None
        self._last_answer_took_s = 0.0

    def timeout_s(self, usual_s: float, now: float) -> float:
        """Returns a time-out as long as the trouble has lasted, so it doubles with each attempt after the second."""
        trouble_s = 0.0 if self._failing_since is None else now - self._failing_since
        return min(max(usual_s, trouble_s, 2 * self._last_answer_took_s), MAX_STRETCH * usual_s)

    def answered(self, sent_at: float, now: float) -> None:
        self._failing_since, self._last_answer_took_s = None, now - sent_at

    def failed(self, usual_s: float, sent_at: float, now: float) -> float:
        """Returns the pause before the next attempt. It is random, so that nodes do not come back together."""
        if self._failing_since is None:
            self._failing_since = sent_at
        overdue_s = now - self._failing_since - _URGENT_TIMEOUTS * usual_s
        return _rng.uniform(0, min(max(overdue_s, 0), usual_s, MAX_PAUSE_S))
