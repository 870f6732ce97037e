"""A low priority that can be given up again.

Forks inherit a nice value, and only a privileged process may lower it. So a template runs as a batch job, which
never pre-empts a worker, and it rests whenever it finds that it had to queue for a CPU.
"""

from __future__ import annotations

import os
import time

from .resources import read

_SLICE_S = 0.02
_REST_PER_WAIT = 4
_MAX_REST_PER_WORK = 2  # so that a template is ready in the end, however busy the node is


class Pacing:
    def __init__(self) -> None:
        self._worked_s, self._waited_s = time.process_time(), _waited_s()
        self._lowered = os.sched_getscheduler(0) == os.SCHED_OTHER and _schedule_as(os.SCHED_BATCH)

    def give_way(self) -> None:
        work_s = time.process_time() - self._worked_s
        if work_s >= _SLICE_S:
            time.sleep(min(_REST_PER_WAIT * (_waited_s() - self._waited_s), _MAX_REST_PER_WORK * work_s))
            self._worked_s, self._waited_s = time.process_time(), _waited_s()

    def end(self) -> None:
        if self._lowered:
            _schedule_as(os.SCHED_OTHER)


def _schedule_as(policy: int) -> bool:
    try:
        os.sched_setscheduler(0, policy, os.sched_param(0))
    except OSError:  # a sandbox
        return False
    return True


def _waited_s() -> float:
    fields = read("/proc/thread-self/schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0
