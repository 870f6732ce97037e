"""A low priority that can be given up again.

Forks inherit a nice value, and only a privileged process may lower it. So a template is built as a batch job, which
gets its share of a CPU but never pre-empts a worker.
"""

from __future__ import annotations

import os


class Pacing:
    def __init__(self) -> None:
        self._lowered = os.sched_getscheduler(0) == os.SCHED_OTHER and _schedule_as(os.SCHED_BATCH)

    def end(self) -> None:
        if self._lowered:
            _schedule_as(os.SCHED_OTHER)


def _schedule_as(policy: int) -> bool:
    try:
        os.sched_setscheduler(0, policy, os.sched_param(0))
    except OSError:  # a sandbox
        return False
    return True
