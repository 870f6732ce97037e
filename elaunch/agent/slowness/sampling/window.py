"""Samples this node's workers for a while. It blocks, so it runs on a thread."""

import contextlib
import random
import threading
import time
from collections import Counter
from collections.abc import Sequence

from elaunch.agent.inspection.children import at_work, children_and_theirs, waits_for_child
from elaunch.agent.processes import tree
from elaunch.agent.processes.condition import has_gpu_open, uses_gpu
from elaunch.agent.processes.context import WorkerProcess
from elaunch.agent.processes.progress import read_progress
from elaunch.agent.slowness.records import Flow, Profile, Request, merge
from elaunch.agent.slowness.sampling.activities import sleeps_until_done
from elaunch.agent.slowness.sampling.connections import connections_of, traffic_between
from elaunch.agent.slowness.sampling.reader import Sample, StackReader, Unreadable, open_python
from elaunch.agent.slowness.sampling.trace import Trace, summarise
from elaunch.worker.progress import RING_BEATS

MAX_CHILDREN = 4  # of one worker
MAX_FLOWS = 8  # of one node

_MIN_SAMPLES = 5
_SAMPLES_PER_COUNT = 3  # of a thread's sleeps


class _Watch:
    """Takes the samples of one worker."""

    def __init__(self, worker: WorkerProcess, files: contextlib.ExitStack, with_children: bool) -> None:
        self._worker, self._files = worker, files
        self._reader = files.enter_context(contextlib.closing(open_python(worker.pid or 0)))
        self._children: list[StackReader] | None = None if with_children else []
        self._beats_due_at = 0.0
        self._sleeps: bytes | None = None
        self._distinct: dict[Sample, Sample] = {}  # Equal samples share their memory.
        self._times_before = _scheduler_times(self._reader.pid)
        self.pid = self._reader.pid
        self.trace = Trace(worker.rank, has_gpu_open(self.pid))

    def take(self) -> bool:
        """Takes one sample. Returns false if the process is gone."""
        now = time.monotonic()
        if now >= self._beats_due_at:
            self._read_beats()
        if sample := self._reader.sample():
            self.trace.samples.append((now, self._distinct.setdefault(sample, sample)))
            if self._children != [] and sample.state == "S" and waits_for_child(sample.stack[:8]):
                self._take_of_child()
            if not self.trace.beats and len(self.trace.samples) % _SAMPLES_PER_COUNT == 0:
                self._count_sleeps(sample)
        return sample is not None

    def finish(self) -> Trace:
        self._read_beats()
        ran, queued = (b - a for a, b in zip(self._times_before, _scheduler_times(self.pid), strict=True))
        self.trace.queued_share = queued / max(1, ran + queued)
        return self.trace

    def _read_beats(self) -> None:
        """Reads the heartbeats, and plans to do so again before the worker has overwritten them."""
        beats = read_progress(self._worker.folder).steps()
        self.trace.beats.update({at: step for step, at in beats})
        pace_s = (beats[-1][1] - beats[0][1]) / len(beats) if len(beats) > 1 else 0.01
        self._beats_due_at = time.monotonic() + pace_s * RING_BEATS * 0.75

    def _count_sleeps(self, sample: Sample) -> None:
        """Notes that the rank goes on, which its stacks do not show if it waits nearly all of the time."""
        if sleeps_until_done(sample.stack, self.trace.uses_gpu):
            before, self._sleeps = self._sleeps, tree.status_of(self.pid).get(b"voluntary_ctxt_switches")
            if before and before != self._sleeps:
                self.trace.woken.add(len(self.trace.samples) - 1)

    def _take_of_child(self) -> None:
        if self._children is None:
            self._children = []
            for pid in children_and_theirs(self.pid):
                if len(self._children) < MAX_CHILDREN and not tree.is_resource_tracker(pid):
                    with contextlib.suppress(Unreadable):
                        self._children.append(self._files.enter_context(contextlib.closing(StackReader(pid))))
        if self._children:
            sample = self._children[len(self.trace.samples) % len(self._children)].sample()
            if sample and (stack := at_work([list(sample.stack)])):
                self.trace.child_stacks[tuple(stack)] += 1


def sample_workers(
    workers: Sequence[WorkerProcess], host: str, request: Request, with_flows: bool, stop: threading.Event
) -> Profile:
    parts, watches = [], []
    with contextlib.ExitStack() as files:
        for worker in workers:
            try:
                watches.append(_Watch(worker, files, request.detail != "shares"))
            except Unreadable as error:
                parts.append(Profile(problems=[f"rank {worker.rank} on {host} gave no samples: {error}"]))
        pids = [watch.pid for watch in watches]
        any_gpu = any(watch.trace.uses_gpu for watch in watches) if watches else any(map(uses_gpu, workers))
        before, began_at = connections_of(pids) if with_flows else {}, time.monotonic()
        chance, interval_s = random.Random(), request.duration_s / request.samples
        for number in range(request.samples):
            # At even intervals, the samples could keep hitting the same part of a step.
            due_at = began_at + (number + chance.random()) * interval_s
            if stop.wait(due_at - time.monotonic()) or time.monotonic() > began_at + request.duration_s + 1:
                break
            if not sum(watch.take() for watch in watches):
                break
        elapsed_s = time.monotonic() - began_at
        traffic = traffic_between(before, connections_of(pids)) if before else []
        traces = [watch.finish() for watch in watches]
    for trace in traces:
        if len(trace.samples) >= min(_MIN_SAMPLES, request.samples):
            rank = summarise(trace, host, request.detail)
            parts.append(Profile([rank], rank_count=1, totals=Counter(rank.counts)))
        else:
            parts.append(Profile(problems=[f"rank {trace.rank} on {host} gave no samples: it has ended"]))
    ranks = [worker.rank for worker in workers]
    flows = [
        Flow(host, ranks, each.source, each.target, each.sent_bytes, each.busy_s / elapsed_s)
        for each in sorted(traffic, key=lambda each: -each.sent_bytes)[:MAX_FLOWS]
    ]
    node = Profile(flows=flows, addresses={each.source for each in traffic}, uses_gpu=any_gpu)
    node.duration_s = min(request.duration_s, round(elapsed_s, 1))
    return merge([*parts, node])


def _scheduler_times(pid: int) -> list[int]:
    """Returns the nanoseconds for which the main thread has run, and has waited for a CPU."""
    return [int(field) for field in tree.read(f"/proc/{pid}/schedstat").split()[:2]] or [0, 0]
