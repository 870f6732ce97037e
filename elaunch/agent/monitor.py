"""Turns what the agent's overridable `_monitor_workers` returns into events for the rules."""

import time
from collections.abc import Callable
from typing import Any

from elaunch.agent.error_file import Recorded, as_error_data
from elaunch.agent.failures.diagnosis import shorten
from elaunch.agent.processes.context import WorkerProcess
from elaunch.agent.processes.results import Results
from elaunch.agent.rounds import LocalRound
from elaunch.agent.rules import Observed
from elaunch.agent.types import ProcessFailure, RunResult, WorkerGroup, WorkerState, describe_exit
from elaunch.rendezvous.protocol.policy.restarts import likeliest_cause
from elaunch.rendezvous.protocol.records import Failure

_MIN_INTERVAL_S = 0.001


class Monitor:
    """Calls the agent's `monitor_workers`, which only calls `result` unless it is overridden."""

    def __init__(
        self,
        group: WorkerGroup,
        monitor_workers: Callable[[WorkerGroup], RunResult],
        overridden: bool,
        load_value: Callable[[bytes], Any],
    ) -> None:
        self._group, self._monitor_workers, self._load_value = group, monitor_workers, load_value
        self.interval_s = max(group.spec.monitor_interval, _MIN_INTERVAL_S) if overridden else None
        self.return_values: dict[int, Any] = {}
        self.round: LocalRound | None = None
        self._results: Results | None = None

    def attach(self, round: LocalRound) -> None:
        def fail(worker: WorkerProcess, summary: str) -> None:
            round.diagnosis.declare(round.diagnosis.failure_of(worker, 1, summary, fatal=True))

        self.close()
        self.round, self._results = round, Results(round.context, self._load_value, fail)

    def close(self) -> None:
        if self._results:
            self._results.close()

    def result(self, group: WorkerGroup) -> RunResult:
        assert self.round and self._results
        context, diagnosis = self.round.context, self.round.diagnosis
        if {worker.id for worker in group.workers} != {worker.pid for worker in context.workers}:
            return RunResult(WorkerState.UNKNOWN)
        if failures := diagnosis.failures():
            return failed_result(failures, diagnosis.error_files)
        is_over = diagnosis.all_exited() if context.workers else self.round.has_succeeded
        values = self._results.by_rank() if is_over else None
        return RunResult(WorkerState.HEALTHY) if values is None else RunResult(WorkerState.SUCCEEDED, values)

    def observe(self, round: LocalRound) -> Observed | None:
        """Returns what the rules must hear of the workers, or None while they are well."""
        result = self._monitor_workers(self._group)
        self._group.state, self.return_values = result.state, result.return_values
        if result.state == WorkerState.HEALTHY:
            return None
        if result.state == WorkerState.SUCCEEDED:
            return Observed("succeeded")
        cause = likeliest_cause(_failures(round, result))
        assert cause
        return Observed("failed", f"rank {cause.rank} on {cause.host} {cause.summary}")


def failed_result(failures: dict[int, Failure], error_files: dict[int, Recorded]) -> RunResult:
    """Builds the result of a failed round from two maps by rank."""
    found = {rank: _as_process_failure(failure, error_files.get(rank)) for rank, failure in failures.items()}
    return RunResult(WorkerState.FAILED, failures=found)


def _failures(round: LocalRound, result: RunResult) -> list[Failure]:
    """Returns the diagnosed failures, and declares those that only an overriding monitor knows of."""
    diagnosis, workers = round.diagnosis, round.context.workers
    known, now = diagnosis.failures(), time.time()
    extra = [
        diagnosis.failure_of(
            worker,
            given.exitcode,
            describe_exit(given.exitcode),
            timestamp=now,
            detail=shorten(str(given.message)),
        )
        for worker in workers
        if (given := result.failures.get(worker.rank)) and worker.rank not in known
    ]
    if result.state not in (WorkerState.FAILED, WorkerState.UNHEALTHY):
        summary = f"is in state {result.state.name}: the agent lost track of its workers"
        extra = [diagnosis.failure_of(workers[0], 1, summary, timestamp=now, fatal=True)]
    elif not known and not extra:
        extra = [diagnosis.failure_of(workers[0], 1, f"was reported {result.state.name}", timestamp=now)]
    for failure in extra:
        diagnosis.declare(failure)
    return [*known.values(), *extra]


def _as_process_failure(failure: Failure, recorded: Recorded | None) -> ProcessFailure:
    # Given a file, it would read it.
    result = ProcessFailure(failure.local_rank, failure.pid, failure.exitcode)
    if recorded and failure.error_file:
        result.error_file, result.error_file_data = failure.error_file, recorded.data
    else:
        result.error_file_data = as_error_data(failure)
    result.message, result.timestamp = result.error_file_data["message"], failure.timestamp
    return result
