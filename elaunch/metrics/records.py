"""What handlers receive."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from elaunch.text import printable


def one_line(text: str) -> str:
    """Returns text that can neither steer a terminal nor pass for a second line of output."""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


class MetricData(NamedTuple):
    """One value. The timestamp is in seconds since the epoch."""

    timestamp: float
    group_name: str
    name: str
    value: float

    @property
    def rank(self) -> int | None:
        """Returns the global rank that published it, if the value has come from a worker to its agent."""
        return getattr(self, "_rank", None)

    @property
    def role(self) -> str | None:
        """Returns the role of that rank, in a job of roles."""
        return getattr(self, "_role", None)


class WorkerMetricData(MetricData):
    """Keeps its rank outside the tuple, which handlers written for torch unpack into four."""

    _rank: int
    _role: str | None

    @classmethod
    def of(cls, rank: int, timestamp: float, group_name: str, name: str, value: float) -> "WorkerMetricData":
        data = cls(timestamp, group_name, name, value)
        data._rank = rank
        return data


class EventSource(StrEnum):
    AGENT = "AGENT"
    WORKER = "WORKER"


@dataclass
class Event:
    """Something that happened. The timestamp is in milliseconds since the epoch."""

    name: str
    source: EventSource
    timestamp: int = 0
    metadata: dict[str, str | int | float | bool | None] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.serialize()

    def serialize(self) -> str:
        """Returns one line of JSON."""
        import json

        return json.dumps(vars(self), default=str)

    @staticmethod
    def deserialize(data: "str | Event") -> "Event":
        if isinstance(data, Event):
            return data
        import json

        fields = json.loads(data)
        return Event(**{**fields, "source": EventSource(fields["source"])})
