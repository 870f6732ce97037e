"""Between the agent's overridable `_monitor_workers` and the rules."""

import time
from typing import TYPE_CHECKING, Any

from elaunch.agent.companion import LocalRound
from elaunch.agent.failures.diagnosis import shorten
from elaunch.agent.failures.error_file import as_error_data
from elaunch.agent.processes.results import Results
from elaunch.agent.reporting.torch_metrics import put_duration
from elaunch.agent.rules import Observed
from elaunch.agent.types import ProcessFailure, RunResult, WorkerState, describe_exit
from elaunch.metrics import put_metric
from elaunch.rendezvous.protocol.records import Failure
from elaunch.rendezvous.protocol.restart_policy import likeliest_cause

if TYPE_CHECKING:
    from elaunch.agent.local import LocalElasticAgent

_MIN_INTERVAL_S = 0.001


class Monitor:
    def __init__(self, agent: "LocalElasticAgent", overridden: bool) -> None:
        self._agent, self._group = agent, agent.get_worker_group()
        self.interval_s = max(self._group.spec.monitor_interval, _MIN_INTERVAL_S) if overridden else None
        self.return_values: dict[int, Any] = {}

    def attach(self, round: LocalRound) -> None:
        self._agent._pcontext, self._agent._diagnosis = round.context, round.diagnosis
        self._agent._results = Results(round.context, round.diagnosis, self._agent._load_value)

    def observe(self, round: LocalRound) -> Observed | None:
        """None while the workers are well."""
        began_at, role = time.monotonic(), self._group.spec.role
        result = self._agent._monitor_workers(self._group)
        self._group.state = result.state
        put_duration("LocalElasticAgent._monitor_workers", time.monotonic() - began_at)
        put_metric(f"workers.{role}.remaining_restarts", round.start.restarts_left)
        put_metric(f"workers.{role}.{result.state.name.lower()}", 1)
        self.return_values = result.return_values
        if result.state == WorkerState.HEALTHY:
            return None
        if result.state == WorkerState.SUCCEEDED:
            return Observed("succeeded")
        cause = likeliest_cause(_failures(round, result))
        assert cause
        return Observed("failed", f"rank {cause.rank} on {cause.host} {cause.summary}")


def _failures(round: LocalRound, result: RunResult) -> list[Failure]:
    """Ours, and those that only an overriding monitor knows of."""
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


def as_process_failure(failure: Failure) -> ProcessFailure:
    result = ProcessFailure(failure.local_rank, failure.pid, failure.exitcode, failure.error_file)
    if result.error_file != failure.error_file:  # there is none, or it is on another node
        result.error_file_data = as_error_data(failure)
        result.message = result.error_file_data["message"]
    result.timestamp = failure.timestamp
    return result
