"""How one worker is getting on, as of the last `ProcessContext.read_progress`."""

import time

from elaunch.agent.processes.context import WorkerProcess
from elaunch.agent.rounds import LocalRound


class Pace:
    """One worker's progress. Time before `awake_since`, when the round began or the node woke, does not count."""

    def __init__(self, round: LocalRound, worker: WorkerProcess, awake_since: float) -> None:
        file = self.file = worker.progress
        now = time.monotonic()
        signs = [file.section_changed_at]
        signs.append(file.last_beat_at or round.context.output.last_output_at(worker.local_rank) or 0)
        if worker.exitcode is not None:
            signs.append(now - max(0.0, time.time() - worker.exited_at))
        self.progress_age_s = now - max(signs) if any(signs) else None
        self.quiet_s = now - max(*signs, awake_since)
        self.section_left_s = None
        if file.section_due_at and worker.exitcode is None:
            self.section_left_s = max(file.section_due_at, awake_since + file.section_timeout_s) - now
