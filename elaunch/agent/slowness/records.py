"""What sampling has found, as nodes pass it on."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import Struct

Activity = Literal[
    "loading",
    "computing",
    "collecting",  # garbage
    "stopped",  # by a signal, as some CPU limiters do it
    "waiting",  # for other ranks
    "device",  # at a line that may wait for the device, and so for other ranks
    "launching",  # kernels, which may also have to wait for room in the device's queue
    "saving",
    "compiling",
    "evaluating",
]
OWN: tuple[Activity, ...] = ("loading", "computing", "collecting", "stopped")  # Only these show guilt.
WAITS: tuple[Activity, ...] = ("waiting", "device", "launching")

SLICES = 6
MAX_TYPICAL = 64
MAX_BUSIEST = 32
MAX_FLOWS = 128

Detail = Literal["shares", "lines", "stacks"]  # Each includes those before it.
Counts = Mapping[Activity, int]


class Request(Struct):
    round: int
    duration_s: float
    samples: int  # of each rank
    detail: Detail
    role: str | None = None  # Nodes of other roles do other work, and so stay out.


class Place(Struct, array_like=True):
    text: str  # as "train.py:12 in load (the source)"
    activity: Activity
    samples: int
    beneath: str = ""  # the library's function or the child process's line in which most of that time goes

    def __str__(self) -> str:
        return f"{self.text}, {self.beneath}" if self.beneath else self.text


class RankProfile(Struct):
    rank: int
    host: str
    counts: dict[Activity, int]
    usual: dict[Activity, int] = {}  # the samples from steps of ordinary length
    slices: list[float] = []  # the share of waiting in each part of the window
    moving_slices: int = 0  # in so many of them, its stack changed or a wait ended
    steps: int | None = None  # those made in the window, if its heartbeats have step numbers
    step_s: float | None = None
    uses_gpu: bool = False
    places: list[Place] = []  # at which it does not wait, the most sampled first
    stacks: bytes = b""  # in the folded format of flame graphs, and compressed with zlib


class Flow(Struct, array_like=True):
    """What one node's workers have sent to one address over TCP."""

    host: str
    ranks: list[int]  # all that the node has
    source: str
    target: str
    sent_bytes: int
    busy_share: float  # of the window, in which data was waiting for the network


class Profile(Struct):
    """A large job's profile has a sample of its ranks, and those that wait least."""

    typical: list[RankProfile] = []
    busiest: list[RankProfile] = []  # but not those in `typical`
    rank_count: int = 0  # of those that were sampled
    totals: dict[Activity, int] = {}
    flows: list[Flow] = []
    addresses: set[str] = set()  # from which the workers send
    uses_gpu: bool = False  # Some worker does, whether or not it gave samples.
    problems: list[str] = []  # a few of the reasons why ranks are missing
    duration_s: float = 0.0  # It is less than was asked for if the workers ended meanwhile.

    @property
    def ranks(self) -> list[RankProfile]:
        return sorted(self.typical + self.busiest, key=lambda each: each.rank)


def share(counts: Counts, activities: Collection[Activity]) -> float:
    return sum(counts.get(activity, 0) for activity in activities) / max(1, sum(counts.values()))


def merge(parts: Sequence[Profile]) -> Profile:
    candidates = [each for part in parts for each in part.typical]
    typical = candidates[:: len(candidates) // (MAX_TYPICAL + 1) + 1]
    chosen = {each.rank for each in typical}
    rest = [each for part in parts for each in part.ranks if each.rank not in chosen]
    rest.sort(key=lambda each: -share(each.counts, OWN))
    flows = sorted((flow for part in parts for flow in part.flows), key=lambda flow: flow.busy_share)
    del flows[MAX_FLOWS // 2 : -MAX_FLOWS // 2]
    return Profile(
        typical,
        rest[:MAX_BUSIEST],
        sum(part.rank_count for part in parts),
        dict(sum((Counter(part.totals) for part in parts), Counter())),
        flows,
        {address for part in parts for address in part.addresses},
        any(part.uses_gpu for part in parts),
        [problem for part in parts for problem in part.problems][:3],
        max((part.duration_s for part in parts), default=0),
    )
