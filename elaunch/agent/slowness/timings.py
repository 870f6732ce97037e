"""Names a rank that is steadily slower, from the times of the ranks' heartbeats."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from msgspec import Struct

from elaunch.net.tree import Part

MIN_STEPS = 20
MIN_SHARE = 0.2  # of a step's time: less is not worth a warning
MIN_DELAY_S = 0.002  # less may be the scheduler's doing
STEADY = 0.8  # the share of steps that must show it
MAX_RANKS = 64  # whose times a node passes on

_MAX_DRIFT_RATIO = 1.2  # independent delays give about 0.7, and a random walk of 60 steps about 3

Times = Mapping[int, float]  # by step


class Straggler(NamedTuple):
    rank: int
    delay_s: float
    step_s: float
    in_lockstep: bool

    def __str__(self) -> str:
        delay, step = (f"{seconds * 1000:.0f} ms" for seconds in (self.delay_s, self.step_s))
        if self.in_lockstep:
            return f"it reaches each step {delay} after the other ranks, and a step takes {step}"
        return f"its steps take {delay} more than the {step} of the other ranks"


def find_straggler(ranks: Mapping[int, Times], clock_error_s: float = 0.0) -> Straggler | None:
    """Returns the rank that is steadily slower, if any. The times share a clock, to within `clock_error_s`."""
    ranks = {rank: times for rank, times in ranks.items() if len(times) >= MIN_STEPS}
    return None if len(ranks) < 2 else _slower(ranks) or _later(ranks, clock_error_s)


def _slower(ranks: Mapping[int, Times]) -> Straggler | None:
    """Finds a straggler among ranks that do not wait for each other, by the time that their steps take."""
    durations = {rank: found for rank, times in ranks.items() if (found := _durations_s(times))}
    if len(durations) < 2:
        return None
    typical = {rank: median(found) for rank, found in durations.items()}
    *others, slowest = sorted(typical, key=typical.__getitem__)
    bar_s = typical[others[-1]] + max(MIN_DELAY_S, typical[others[-1]] * MIN_SHARE)
    if not _mostly([duration_s > bar_s for duration_s in durations[slowest]]):
        return None
    step_s = median(typical[rank] for rank in others)
    return Straggler(slowest, typical[slowest] - step_s, step_s, in_lockstep=False)


def _later(ranks: Mapping[int, Times], clock_error_s: float) -> Straggler | None:
    """Finds a straggler among ranks in lockstep, whose steps take equally long: it comes last to each."""
    steps = _shared_steps(ranks)
    if len(steps) < MIN_STEPS:
        return None
    last = max(ranks, key=lambda rank: sum(ranks[rank][step] for step in steps))
    others = [times for rank, times in ranks.items() if rank != last]
    delays_s = [ranks[last][step] - max(times[step] for times in others) for step in steps]
    step_s = median(ranks[last][after] - ranks[last][before] for before, after in pairwise(steps))
    bar_s = max(MIN_DELAY_S, step_s * MIN_SHARE) + 2 * clock_error_s
    if (
        not _mostly([delay_s > bar_s for delay_s in delays_s])
        or median(delays_s) > step_s
        or _drifts(delays_s)
    ):
        return None
    return Straggler(last, median(delays_s), step_s, in_lockstep=True)


def _shared_steps(ranks: Mapping[int, Times]) -> list[int]:
    """Returns the steps that all ranks took at about one time, and not in epochs that each count from 0."""
    span_s = min(_span_s(times.values()) for times in ranks.values())
    steps = sorted(set.intersection(*map(set, ranks.values())))
    return [step for step in steps if _span_s([times[step] for times in ranks.values()]) < span_s / 2]


def _span_s(times: Collection[float]) -> float:
    return max(times) - min(times)


def _drifts(delays_s: Sequence[float]) -> bool:
    """Returns whether chance delays add up, as for a rank that merely started later. Collectives even them out."""
    middle_s = median(delays_s)
    spread_s = fmean(abs(delay_s - middle_s) for delay_s in delays_s)
    return spread_s > _MAX_DRIFT_RATIO * fmean(abs(b - a) for a, b in pairwise(delays_s))


def _durations_s(times: Times) -> list[float]:
    return [(times[after] - times[before]) / (after - before) for before, after in pairwise(sorted(times))]


def _mostly(facts: Sequence[bool]) -> bool:
    return sum(facts) >= STEADY * len(facts)


class Beats(Struct):
    ranks: dict[int, dict[int, float]]  # as `find_straggler` takes them, on the sender's clock
    hosts: dict[int, str]
    clock_error_s: float = 0.0


def combine_beats(parts: Sequence[Part[Beats]]) -> Beats:
    ranks = {
        rank: {step: at + part.clock_offset_s for step, at in times.items()}
        for part in parts
        for rank, times in part.value.ranks.items()
        if len(times) >= MIN_STEPS
    }
    hosts = {rank: host for part in parts for rank, host in part.value.hosts.items()}
    kept = _telling_ranks(ranks)
    error_s = max(part.clock_error_s + part.value.clock_error_s for part in parts)
    return Beats({rank: ranks[rank] for rank in kept}, {rank: hosts[rank] for rank in kept}, error_s)


def _telling_ranks(ranks: Mapping[int, Times]) -> Collection[int]:
    """Returns the slowest and the latest ranks, which include any straggler, and a sample of the rest."""
    if len(ranks) <= MAX_RANKS:
        return ranks.keys()
    steps, few = _shared_steps(ranks), MAX_RANKS // 8
    slowest = sorted(ranks, key=lambda rank: median(_durations_s(ranks[rank])))[-few:]
    latest = sorted(ranks, key=lambda rank: sum(ranks[rank][step] for step in steps))[-few:]
    return {*slowest, *latest, *list(ranks)[:: len(ranks) // (MAX_RANKS - 2 * few) + 1]}
