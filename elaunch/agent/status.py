"""How a feature shows its state and its findings."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

NoticeKind = Literal[
    "routine",  # It is only logged.
    "finding",  # It is also counted in /metrics, and listed and marked in the report.
    "alert",  # It is a finding that --on-event gets too, under its name.
    "failure",  # It is a finding that fails the round, which the report marks already.
    "shared",  # Every node publishes it. The report lists it once, and /metrics does not count it.
]


class Gauge(NamedTuple):
    """A series of /metrics. With a label, `value` has a number for each of the label's values."""

    name: str
    meaning: str
    value: float | Mapping[str, float]
    label: str = ""


class Status(Struct, frozen=True):
    """A feature's state. The event log and `status --json` store a subclass's fields, so new ones need defaults."""

    def describe(self, job_is_over: bool = False) -> str:
        """Returns the line that `elaunchctl status` and the report show."""
        raise NotImplementedError

    def training(self) -> str | None:
        """Returns what this run shares with the others that carry on one training, if that is known."""
        return None

    def gauges(self) -> Iterable[Gauge]:
        return ()
