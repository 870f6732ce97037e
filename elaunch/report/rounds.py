"""Gathers the nodes' records of each round, and divides the round's time among its uses."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from elaunch.agent.reporting.records import (
    Activity,
    Alive,
    Failure,
    RoundEnded,
    RoundStarted,
    SectionTotal,
    Steps,
    WorkersStopped,
)
from elaunch.report.history import StepSpan, Use
from elaunch.report.reading import NodeLog

SKEW_NOTICED_S = 1.0
_LIVE_PATIENCE_S = 30.0
_LIVE_PATIENCE_STEPS = 3


@dataclass
class RoundPart:
    """One node's part in one round."""

    log: NodeLog
    started: RoundStarted
    stopped: WorkersStopped | None = None
    activity: Activity = field(default_factory=Activity)
    steps: list[Steps] = field(default_factory=list)

    @property
    def end(self) -> float:
        return self.log.at(self.stopped.time if self.stopped else self.log.last_sign)


@dataclass
class RoundRecords:
    parts: list[RoundPart] = field(default_factory=list)
    ending: RoundEnded | None = None
    judged_at: float = float("inf")

    @property
    def sealed_at(self) -> float:
        return min(part.log.at(part.started.sealed_at) for part in self.parts)

    @property
    def over_at(self) -> float:
        """Returns when the round was over. A node that froze may stop its workers long after that."""
        return min(self.judged_at, max(part.end for part in self.parts))

    @property
    def failure(self) -> Failure | None:
        if self.ending:
            return self.ending.failure
        own = (part.stopped.failure for part in self.parts if part.stopped and part.stopped.failure)
        return min(own, key=lambda failure: failure.time, default=None)

    def times(self, name: str) -> list[float]:
        return [part.log.at(at) for part in self.parts if (at := getattr(part.activity, name))]

    def steps(self, name: str) -> list[tuple[int, float]]:
        return [(s[0], part.log.at(s[1])) for part in self.parts if (s := getattr(part.activity, name))]

    @property
    def step_s(self) -> float | None:
        early, last = min(self.steps("early_step"), default=None), max(self.steps("last_step"), default=None)
        return (last[1] - early[1]) / (last[0] - early[0]) if early and last and last[0] > early[0] else None

    def step_spans(self) -> list[StepSpan]:
        """Returns the times of steps. Without the first node's record of them, there is only the round's mean."""
        spans = [
            StepSpan(part.log.at(start), part.log.at(end), step, step_s)
            for part in self.parts
            for record in part.steps
            for start, end, step, step_s in record.spans
            if end > start and step_s
        ]
        if spans or not (step_s := self.step_s) or step_s < 0:
            return sorted(spans)
        (_, start), (step, end) = min(self.steps("early_step")), max(self.steps("last_step"))
        return [StepSpan(start, end, step, step_s)]

    def saves(self) -> list[float]:
        return sorted(part.log.at(at) for part in self.parts for record in part.steps for at in record.saves)

    def sections(self) -> dict[str, SectionTotal]:
        totals = (each for part in self.parts for each in part.activity.sections.items())
        return dict(sorted(totals, key=lambda each: each[1].total_s))

    def time_of_step(self, step: int) -> float | None:
        """Estimates from the round's mean pace when it reached a step."""
        if (step_s := self.step_s) is None:
            return None
        early_step, early_at = min(self.steps("early_step"))
        return early_at + (step - early_step) * step_s


def gather(logs: Sequence[NodeLog]) -> dict[int, RoundRecords]:
    """Returns the records of each round in order, and sets each log's clock offset."""
    rounds: dict[int, RoundRecords] = {}
    for log in logs:
        parts = {started.round: RoundPart(log, started) for started in log.of(RoundStarted)}
        for alive in log.of(Alive):
            if alive.round is not None and alive.round in parts:
                parts[alive.round].activity = alive.activity
        for stopped in log.of(WorkersStopped):
            if part := parts.get(stopped.round):
                part.stopped, part.activity = stopped, stopped.activity
        for steps in log.of(Steps):
            if steps.round in parts:
                parts[steps.round].steps.append(steps)
        for number, part in parts.items():
            rounds.setdefault(number, RoundRecords()).parts.append(part)
    rounds = dict(sorted(rounds.items()))
    _align_clocks(list(rounds.values()))
    for log in logs:
        for ending in log.of(RoundEnded):
            if recorded := rounds.get(ending.round):
                recorded.ending, recorded.judged_at = ending, min(recorded.judged_at, log.at(ending.time))
    return rounds


def _align_clocks(rounds: Sequence[RoundRecords]) -> None:
    """Sets the logs' clock offsets from the times of sealing, of which all nodes hear at about one moment."""
    aligned: set[str] = set()
    for recorded in rounds:
        known = [part for part in recorded.parts if part.log.agent.node_id in aligned] or recorded.parts
        sealed_at = statistics.median_low(part.log.at(part.started.sealed_at) for part in known)
        for part in recorded.parts:
            offset_s = part.started.sealed_at - sealed_at
            if part.log.agent.node_id not in aligned and abs(offset_s) > SKEW_NOTICED_S:
                part.log.clock_offset_s = offset_s
            aligned.add(part.log.agent.node_id)


def divide(
    recorded: RoundRecords, failed_at: float | None, has_heartbeats: bool, best_step: int | None
) -> list[tuple[Use, float]]:
    """Returns each use in order, with the time of its end. `best_step` is the furthest of the earlier rounds."""
    work_ends_at, stop_begins_at = _end_of_work(recorded, failed_at)
    if has_heartbeats:  # a round without any never got through its start
        works_at = max(recorded.times("first_beat_at"), default=stop_begins_at)
    else:
        works_at = max(part.log.at(part.started.time) for part in recorded.parts)
    caught_up_at = None if best_step is None else recorded.time_of_step(best_step)
    return [
        (Use.STARTING, min(works_at, stop_begins_at)),
        (Use.REPEATING, min(caught_up_at or 0, work_ends_at)),
        (Use.PRODUCTIVE, work_ends_at),
        (Use.STALLED, stop_begins_at),
        (Use.STOPPING, recorded.over_at),
    ]


def _end_of_work(recorded: RoundRecords, failed_at: float | None) -> tuple[float, float]:
    """Returns when progress ended, and when the workers began to stop."""
    over_at, last_beat_at = recorded.over_at, max(recorded.times("last_beat_at"), default=None)
    stops = [(part.log, part.stopped) for part in recorded.parts if part.stopped]
    told_at = min((log.at(stop.told_at) for log, stop in stops if stop.told_at), default=None)
    if not recorded.ending and told_at is None:
        if len(stops) == len(recorded.parts):
            exited_at = max(log.at(stop.exited_at) for log, stop in stops)
            return exited_at, exited_at
        # It is running or was killed. A step under way is not a stall.
        patience_s = max(_LIVE_PATIENCE_S, _LIVE_PATIENCE_STEPS * (recorded.step_s or 0))
        return last_beat_at if last_beat_at and over_at - last_beat_at > patience_s else over_at, over_at
    told_at = told_at or over_at
    work_ends_at = min(last_beat_at or told_at, failed_at or over_at)
    return work_ends_at, max(work_ends_at, told_at)
