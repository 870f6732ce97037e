"""Gives the handlers of `elaunch.metrics` what torch elastic's agent publishes, and the features' notices."""

import time
from typing import Any

import msgspec

from elaunch.agent.events import Event, Notice, RoundStarted, WorkersChecked, WorkersStopped
from elaunch.agent.observer import Observer, ReadOnlyNode
from elaunch.agent.scope import Scope
from elaunch.agent.snapshots import RoundSnapshot, WorkerSnapshot
from elaunch.metrics import events, put_metric
from elaunch.rendezvous.external_backend import REGROUP
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Report


def put_duration(key: str, duration_s: float, succeeded: bool = True) -> None:
    """Publishes what `prof` would, for work that here is no single function."""
    put_metric(f"{key}.{'success' if succeeded else 'failure'}", 1)
    put_metric(f"{key}.duration.ms", int(duration_s * 1000))


class TorchMetrics(Observer):
    title = "publishing torch's metrics"

    def __init__(self, node: ReadOnlyNode, scope: Scope) -> None:
        super().__init__(node, scope)
        self._began_at = self._idle_since = time.time()
        self._round: RoundSnapshot | None = None

    def read(self, event: Event) -> None:
        match event:
            case RoundStarted(round):
                self._round_started(round)
            case WorkersChecked(state, duration_s, restarts_left):
                role = self.node.facts.settings.role
                put_duration("LocalElasticAgent._monitor_workers", duration_s)
                put_metric(f"workers.{role}.remaining_restarts", restarts_left)
                put_metric(f"workers.{role}.{state.name.lower()}", 1)
            case WorkersStopped(round, report):
                self._workers_stopped(round, report)
            case Notice(name, metadata=metadata):
                self._hand_over(name, events.EventSource.AGENT, dict(metadata))

    def _round_started(self, round: RoundSnapshot) -> None:
        self._round = round
        waited_s, start_s = round.sealed_at - self._idle_since, round.started_at - round.sealed_at
        put_duration("SimpleElasticAgent._rendezvous", waited_s)
        put_duration("SimpleElasticAgent._assign_worker_ranks", round.ranks_assigned_at - round.sealed_at)
        put_duration("LocalElasticAgent._start_workers", start_s)
        put_duration("SimpleElasticAgent._initialize_workers", waited_s + start_s)
        if times := round.restart_times_s:
            put_duration("SimpleElasticAgent._restart_workers", sum(times.values()) - times["detect"])
        self._record("RENDEZVOUS", duration_s=waited_s)
        self._record("ASSIGN_WORKER_RANKS", duration_s=round.ranks_assigned_at - round.sealed_at)
        for worker in round.workers:
            self._record("START", worker)

    def _workers_stopped(self, round: RoundSnapshot, report: Report) -> None:
        self._idle_since = round.swept_at
        if round.told_at:
            put_duration("LocalElasticAgent._stop_workers", round.swept_at - round.told_at)
        for worker in round.workers:
            if failure := worker.failure:
                self._record("FAILED", worker, error=f"{failure.summary}\n{failure.detail}".strip())
            else:
                self._record("TERMINATED" if worker.rank in report.stopped_ranks else "SUCCEEDED", worker)

    async def close(self, finished: Finished | None) -> None:
        job, settings = self.node.job, self.node.facts.settings
        verdict = finished.verdict if finished else None
        if (verdict and verdict.why == REGROUP) or (finished and finished.rejoins):
            return  # The job goes on in this agent's next session.
        put_duration("SimpleElasticAgent.run", time.time() - self._began_at, succeeded=verdict is not None)
        succeeded = verdict is not None and verdict.outcome == "succeeded"
        restarts = job.ledger.restarts if job else 0
        ending = f"run_{'success' if succeeded else 'failed'}_{'with' if restarts else 'no'}_retries"
        put_metric(f"workers.{settings.role}.run_total", 1)
        for name in ("success_with", "success_no", "failed_with", "failed_no"):
            put_metric(f"workers.{settings.role}.run_{name}_retries", int(f"run_{name}_retries" == ending))
        flakiness = min(100, 100 * restarts // (settings.budget.max_restarts + 1)) if succeeded else 100
        put_metric(f"workers.{settings.role}.flakiness", flakiness)
        why = verdict.why if verdict else finished and finished.why
        self._record("SUCCEEDED" if succeeded else "FAILED", error=why or None)

    def _record(
        self,
        state: str,
        worker: WorkerSnapshot | None = None,
        error: str | None = None,
        duration_s: float | None = None,
    ) -> None:
        facts, job, round = self.node.facts, self.node.job, self._round
        details: dict[str, object] = {
            "group_world_size": round.job.node_count if round else None,
            "entry_point": facts.spec.get_entrypoint_name().encode(errors="replace").decode(),
        }
        if worker:
            details |= {
                "local_rank": [worker.local_rank],
                "role_rank": [worker.role_rank],
                "role_world_size": [worker.role_world_size],
            }
        metadata = {
            "run_id": facts.settings.job_id,
            "global_rank": worker.rank if worker else None,
            "group_rank": round.group_rank if round else None,
            "worker_id": str(worker.pid) if worker else None,
            "role": facts.settings.role,
            "hostname": facts.settings.name,
            "state": state,
            "total_run_time": int(time.time() - self._began_at),
            "rdzv_backend": facts.spec.rdzv_handler.get_backend(),
            "raw_error": error,
            "metadata": msgspec.json.encode(details).decode(),
            "agent_restarts": job.ledger.restarts if job else 0,
            "duration_ms": None if duration_s is None else duration_s * 1000,
        }
        source = events.EventSource.WORKER if worker else events.EventSource.AGENT
        self._hand_over(f"torchelastic.worker.status.{state}", source, metadata)

    def _hand_over(self, name: str, source: events.EventSource, metadata: dict[str, Any]) -> None:
        event = events.Event(name, source, int(time.time() * 1000), metadata)
        events.record(event, self.node.facts.spec.event_log_handler)
