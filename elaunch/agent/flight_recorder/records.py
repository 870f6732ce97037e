"""What the nodes tell each other of their ranks' collectives. Ranks that made the same calls share one entry."""

import math
from collections.abc import Hashable, Iterable
from typing import Literal

from msgspec import Struct

# Ranks give these different sizes by design.
_UNEVEN = ("all_to_all", "alltoall", "gather", "scatter", "sparse_", "_v")
_EVEN = ("all_gather", "allgather", "reduce_scatter")

State = Literal[
    "waiting",  # for other ranks, or it was when it failed
    "busy",  # with something else
    "finished",  # it has exited with 0, or is about to
    "mismatch",  # the library found that another rank had sent it the wrong amount
    "timeout",  # it gave up waiting
]


class CollectiveCall(Struct, frozen=True, array_like=True):
    name: str
    shapes: tuple[tuple[int, ...], ...] = ()  # of the inputs
    dtypes: tuple[str, ...] = ()

    @property
    def signature(self) -> Hashable:
        """A value that is equal for calls that fit together."""
        name = self.name
        if name.endswith("_v") or (
            any(part in name for part in _UNEVEN) and not any(p in name for p in _EVEN)
        ):
            return name
        return name, tuple(map(math.prod, self.shapes)), self.dtypes


class Log(Struct, frozen=True, array_like=True):
    """One rank's last calls in one process group."""

    group: str  # the same on each of its members
    title: str  # for people; empty for the default group
    members: tuple[tuple[int, int], ...]  # as first and last ranks; empty when unknown
    calls: tuple[CollectiveCall, ...]  # each different one
    numbers: tuple[int, ...]  # ascending
    indexes: tuple[int, ...]  # for each number, into `calls`
    returned: int  # the number of the last call that has come to an end

    def by_number(self) -> dict[int, CollectiveCall]:
        return {number: self.calls[index] for number, index in zip(self.numbers, self.indexes, strict=True)}


class Rank(Struct, array_like=True):
    rank: int
    local_rank: int
    node: str
    host: str
    pid: int
    state: State
    has_record: bool
    where: str = ""  # the line of the user's code at which it is, or failed
    last_group: str = ""  # in which it made its last call
    in_call: bool = False  # `where` is inside a call to torch.distributed
    open_group: str = ""  # that of its oldest call which has not come to an end
    may_wait_for_device: bool = False  # so its stack does not show whether it waits for other ranks

    @property
    def waits(self) -> bool:
        return self.state in ("waiting", "timeout")

    @property
    def is_busy(self) -> bool:
        """Whether it is known not to wait. A rank that waits for its GPU may hold the GIL, and give no record."""
        return self.state == "busy" and (self.has_record or not self.may_wait_for_device)


class FlightRecords(Struct):
    ranks: list[Rank] = []
    logs: list[tuple[Log, list[int]]] = []  # with the ranks that have that very log
    own_failure: bool = False  # some rank has failed for a reason of its own
    stack: str = ""  # of the rank that was asked for


def merge(parts: Iterable[FlightRecords]) -> FlightRecords:
    merged, logs = FlightRecords(), dict[Log, list[int]]()
    for part in parts:
        merged.ranks += part.ranks
        merged.own_failure |= part.own_failure
        merged.stack = merged.stack or part.stack
        for log, ranks in part.logs:
            logs.setdefault(log, []).extend(ranks)
    merged.logs = list(logs.items())
    return merged
