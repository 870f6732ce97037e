"""What a report says. Times are seconds since the epoch, with the nodes' clocks brought into line."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from elaunch.agent.reporting.records import Failure, RoundEnded, SectionTotal
from elaunch.agent.status import Status


class Use(StrEnum):
    """What a stretch of the job's time went to."""

    PRODUCTIVE = "productive"
    STALLED = "stalled"
    STOPPING = "stopping"
    WAITING = "waiting"
    STARTING = "starting"
    REPEATING = "repeating"
    UNSEEN = "unseen"


class Period(NamedTuple):
    use: Use
    start: float
    end: float


def seconds_by_use(periods: Iterable[Period]) -> dict[Use, float]:
    totals = dict.fromkeys(Use, 0.0)
    for period in periods:
        totals[period.use] += period.end - period.start
    return totals


class StepSpan(NamedTuple):
    """Some steps in a row."""

    start: float
    end: float
    step: int  # the last
    step_s: float  # their mean


@dataclass
class Round:
    number: int
    nodes: int
    world_size: int
    start: float
    end: float = 0.0  # when its workers were gone, or last seen
    interrupted_at: float = 0.0
    periods: list[Period] = field(default_factory=list)
    ending: RoundEnded | None = None
    failure: Failure | None = None  # the root cause, or one node's own failure if the job never named one
    cost: dict[Use, float] | None = None  # of the restart after it, if there was one
    cost_is_complete: bool = False  # or the next round's start-up or repeated steps could not be seen
    steps: list[StepSpan] = field(default_factory=list)
    saves: list[float] = field(default_factory=list)
    sections: dict[str, SectionTotal] = field(
        default_factory=dict
    )  # each of the rank that spent the most in it


class Mark(NamedTuple):
    kind: str  # failure, notice, lost or left
    time: float
    text: str
    round: int | None = None


@dataclass
class NodeRow:
    """One node. A new agent under an earlier one's name carries its row on."""

    name: str
    end: float
    periods: list[Period] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)


class Incident(NamedTuple):
    kind: str
    time: float
    round: int | None
    node: str  # the one that found it
    about: str  # the one that stands out, if any
    summary: str
    detail: str


@dataclass
class History:
    job_id: str
    run: str
    state: str  # a verdict, or running, killed or unfinished
    start: float
    end: float
    status: int | None = None
    why: str = ""
    entrypoint: str = ""
    root_cause: Failure | None = None
    has_heartbeats: bool = False
    statuses: dict[str, Status | None] = field(default_factory=dict)  # those of the features
    periods: list[Period] = field(default_factory=list)  # they cover start to end, without gap or overlap
    rounds: list[Round] = field(default_factory=list)
    node_rows: list[NodeRow] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    role: str = ""
    unit: str = ""  # It is set if this is one run of a unit, in a job of roles.
    units: list["History"] = field(default_factory=list)  # In a job of roles, they have the workers.
    earlier_runs: list["History"] = field(default_factory=list)  # of the same training, the first one first

    @property
    def runs(self) -> list["History"]:
        return [*self.earlier_runs, self]

    @property
    def restarts(self) -> list[Round]:
        return [round for round in self.rounds if round.cost is not None]

    @property
    def goodput(self) -> float | None:
        """Returns the productive share of the time that the logs cover."""
        totals = seconds_by_use(self.periods)
        seen_s = sum(time_s for use, time_s in totals.items() if use is not Use.UNSEEN)
        return totals[Use.PRODUCTIVE] / seen_s if seen_s else None
