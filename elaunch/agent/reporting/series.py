"""The `elaunch_*` series. A scrape reads snapshots on its own thread, and changes nothing."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import get_args

import psutil
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

import elaunch
from elaunch.agent.events import Event, Notice, RoundEnded, RoundStarted, WorkersStopped
from elaunch.agent.observer import ReadOnlyNode
from elaunch.agent.processes.progress import read_progress
from elaunch.agent.rounds import run_name
from elaunch.agent.snapshots import RoundSnapshot, WorkerSnapshot
from elaunch.metrics import MetricData, MetricHandler
from elaunch.rendezvous.protocol.records import Job, Phase, Reason

MAX_WORKER_SERIES = 10_000


class Series(Collector, MetricHandler):
    def __init__(self, node: ReadOnlyNode) -> None:
        self._node, self._began_at = node, time.time()
        self._round_ends = dict.fromkeys(get_args(Reason), 0)
        self._notices = {
            name: 0 for name, kind in node.facts.notices.items() if kind in ("finding", "alert", "failure")
        }
        self._worker_values: dict[tuple[str, str, int], float] = {}
        self._ran: tuple[float, float | None] = (0.0, None)  # in earlier rounds, and since when in this one
        self._restart_times_s: Mapping[str, float] = {}
        self._warned = False

    def read(self, event: Event) -> None:
        match event:
            case RoundStarted(round):
                self._ran = (self._ran[0], time.monotonic())
                self._restart_times_s = round.restart_times_s or self._restart_times_s
            case WorkersStopped():
                self._ran, self._worker_values = (self._running_s(), None), {}
            case RoundEnded(end=end, is_news=True):
                self._round_ends[end.reason] += 1
            case Notice(name) if (kind := name.removeprefix("elaunch.")) in self._notices:
                self._notices[kind] += 1

    def emit(self, item: MetricData) -> None:
        if item.rank is not None:
            key = (item.group_name, item.name, item.rank)
            if key in self._worker_values or len(self._worker_values) < MAX_WORKER_SERIES:
                self._worker_values[key] = item.value
            elif not self._warned:
                self._warned = True
                self._node.say(
                    f"/metrics shows only {MAX_WORKER_SERIES} of the workers' own series: publish fewer names"
                )

    def collect(self) -> Iterator[Metric]:
        round = self._node.round_snapshot()
        yield from self._of_node(round)
        if job := self._node.job:
            yield from self._of_job(job)
        if round:
            yield from self._of_workers(round)
        for status in filter(None, self._node.statuses.values()):
            for name, meaning, value, label in status.gauges():
                if isinstance(value, Mapping):
                    yield _by(label, name, meaning, value)
                else:
                    yield _gauge(name, meaning, value)

    def _running_s(self) -> float:
        earlier_s, since = self._ran
        return earlier_s + (0 if since is None else time.monotonic() - since)

    def _of_node(self, round: RoundSnapshot | None) -> Iterator[Metric]:
        settings, job = self._node.facts.settings, self._node.job
        facts = {
            "job_id": settings.job_id,
            "run": run_name(job) if job else "",
            "node": settings.name,
            "role": settings.role,
            "version": elaunch.__version__,
        }
        info = GaugeMetricFamily("elaunch_agent_info", "Which job and node this is.", labels=list(facts))
        info.add_metric([_label(text) for text in facts.values()], 1)
        yield info
        yield _gauge("agent_start_time_seconds", "When this node began to join.", self._began_at)
        yield _gauge("workers_running", "Live workers on this node.", len(_running(round)) if round else 0)
        yield CounterMetricFamily(
            "elaunch_running_seconds", "Time with workers on this node.", self._running_s()
        )
        yield _by("reason", "round_ends_total", "Rounds that ended early, as seen here.", self._round_ends)
        yield _by(
            "kind", "notices_total", "Hangs, silences, stragglers and slowdowns found here.", self._notices
        )
        yield _by(
            "step", "last_restart_seconds", "Where the last restart's time went.", self._restart_times_s
        )

    def _of_job(self, job: Job) -> Iterator[Metric]:
        members = 0 if job.phase == "forming" else job.node_count
        left = self._node.restarts_left or 0
        yield _by("phase", "phase", "1 for the job's phase.", {p: p == job.phase for p in get_args(Phase)})
        state = job.standby.state if job.standby else None
        yield _by("state", "standby", "1 while the job is so.", {s: s == state for s in ("held", "paused")})
        yield _gauge("round", "The latest round's number, or -1 before the first.", job.round)
        yield _gauge("nodes", "Nodes in the round.", members)
        yield _gauge("world_size", "Workers in the round.", job.world_size if members else 0)
        yield CounterMetricFamily("elaunch_restarts", "Restarts that the job has spent.", job.ledger.restarts)
        yield _gauge("restarts_left", "Failed rounds that the job can still survive.", left)

    def _of_workers(self, round: RoundSnapshot) -> Iterator[Metric]:
        cpu_s, memory_bytes, steps, quiet_s = {}, {}, {}, {}
        running = _running(round) if round.started_at else []
        for worker in running:
            rank, progress = str(worker.rank), read_progress(worker.folder)
            with suppress(psutil.Error):
                process = psutil.Process(worker.pid)
                cpu_s[rank], memory_bytes[rank] = sum(process.cpu_times()[:2]), process.memory_info().rss
            if progress.beats:
                quiet_s[rank] = max(0.0, time.monotonic() - progress.last_beat_at)
                if (step := progress.step()) is not None:
                    steps[rank] = step
        yield _by("rank", "worker_cpu_seconds_total", "CPU time, without the worker's children.", cpu_s)
        yield _by("rank", "worker_resident_memory_bytes", "Resident memory, likewise.", memory_bytes)
        yield _by("rank", "worker_step", "The step of the last heartbeat.", steps)
        yield _by("rank", "worker_heartbeat_age_seconds", "Time since the last heartbeat.", quiet_s)
        own = GaugeMetricFamily(
            "elaunch_worker_metric", "The last value given to put_metric.", labels=["group", "name", "rank"]
        )
        ranks = {worker.rank for worker in running}
        for (group, name, owner), value in self._worker_values.copy().items():
            if owner in ranks:
                own.add_metric([_label(group), _label(name), str(owner)], value)
        yield own


def _running(round: RoundSnapshot) -> list[WorkerSnapshot]:
    return [worker for worker in round.workers if worker.exitcode is None]


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"elaunch_{name}", meaning, value)


def _by(label: str, name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"elaunch_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _label(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
