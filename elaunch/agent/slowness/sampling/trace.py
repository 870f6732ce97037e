"""Turns one rank's samples into its profile."""

import bisect
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import median

from msgspec.structs import replace

from elaunch.agent.inspection import stacks
from elaunch.agent.slowness.records import SLICES, WAITS, Activity, Detail, Place, RankProfile, share
from elaunch.agent.slowness.sampling.activities import (
    activity_of,
    library_function,
    line_of,
    without_plumbing,
)
from elaunch.agent.slowness.sampling.reader import Sample, Stack

MAX_PLACES = 6
MAX_STACKS = 2000

_LONG_STEP = 1.5  # times the median
_SPINNING = 0.1  # A thread that runs at one line for this share of the time may be spinning.
_STARVED = 0.3  # the share of its time that a thread which wants to run spends waiting for a CPU


@dataclass
class Trace:
    rank: int
    uses_gpu: bool
    samples: list[tuple[float, Sample]] = field(default_factory=list)  # with their times
    beats: dict[float, int] = field(default_factory=dict)  # steps by their times
    child_stacks: Counter[Stack] = field(default_factory=Counter)
    queued_share: float = 0.0
    woken: set[int] = field(default_factory=set)  # the samples before which a wait for other ranks had ended


def summarise(trace: Trace, host: str, detail: Detail) -> RankProfile:
    times, samples = [at for at, _ in trace.samples], [sample for _, sample in trace.samples]
    seen = Counter(samples)
    sourced = _with_sources(
        [*(each.stack for each in seen), *trace.child_stacks], 1 if detail == "shares" else None
    )
    kinds = {
        sample: _activity(trace, sample._replace(stack=sourced[sample.stack]), number / len(samples))
        for sample, number in seen.items()
    }
    activities = [kinds[sample] for sample in samples]
    profile = RankProfile(trace.rank, host, Counter(activities), uses_gpu=trace.uses_gpu)
    for start, end in pairwise(len(samples) * number // SLICES for number in range(SLICES + 1)):
        profile.slices.append(share(Counter(activities[start:end]), WAITS))
        has_woken = not trace.woken.isdisjoint(range(start, end))
        profile.moving_slices += has_woken or _has_moved(sample.stack for sample in samples[start:end])
    if trace.beats:
        _add_steps(profile, trace, times, activities)
    if detail != "shares":
        own = [
            (sourced[each.stack], kinds[each], n)
            for each, n in seen.items()
            if each.stack and kinds[each] not in WAITS
        ]
        profile.places = _places(own, [(sourced[stack], n) for stack, n in trace.child_stacks.items()])
    if detail == "stacks":
        lines = (f"{_folded(each.stack, kinds[each])} {n}" for each, n in seen.most_common(MAX_STACKS))
        profile.stacks = zlib.compress("\n".join(lines).encode(errors="replace"))
    return profile


def _has_moved(found: Iterable[Stack]) -> bool:
    """Returns whether the stacks differ by more than a library's loop that waits."""
    distinct = map(without_plumbing, filter(None, set(found)))
    first = next(distinct, None)
    return any(stack != first for stack in distinct)


def _places(
    own: Iterable[tuple[Stack, Activity, int]], of_children: Iterable[tuple[Stack, int]]
) -> list[Place]:
    places, children = defaultdict[tuple[str, Activity], Counter[str]](Counter), Counter[str]()
    for stack, activity, number in own:
        places[line_of(stack), activity][library_function(stack)] += number
    for stack, number in of_children:
        children[line_of(stack)] += number
    child = max(children, key=children.__getitem__, default="")
    found = []
    for (text, activity), functions in sorted(places.items(), key=lambda item: -item[1].total())[:MAX_PLACES]:
        [(function, number)] = functions.most_common(1)
        if child and activity == "loading":
            beneath = f"while child processes are at {child}"
        else:
            beneath = f"inside {function}" if function and number > functions.total() / 2 else ""
        found.append(Place(text, activity, functions.total(), beneath))
    return found


def _activity(trace: Trace, sample: Sample, share_of_time: float) -> Activity:
    activity = activity_of(sample, trace.uses_gpu)
    if trace.uses_gpu and sample.state == "R" and activity in ("computing", "launching"):
        if share_of_time >= _SPINNING:  # Any line may wait for the device, as `if loss > best` does.
            return "device"
        if trace.queued_share >= _STARVED:
            return "computing"
    return activity


def _add_steps(
    profile: RankProfile, trace: Trace, times: Sequence[float], activities: Sequence[Activity]
) -> None:
    """Counts the steps, and the samples outside the few long ones, in which the rank may evaluate, save or compile."""
    ends = step_ends((step, at) for at, step in sorted(trace.beats.items()))
    profile.steps = sum(times[0] <= at <= times[-1] for at in ends)
    first = max(0, min(bisect.bisect(ends, times[0]) - 1, len(ends) - 6))
    if not (lengths := sorted(after - before for before, after in pairwise(ends[first:]))):
        return
    profile.step_s = median(lengths)
    longest_s = max(_LONG_STEP * profile.step_s, lengths[(len(lengths) - 1) * 3 // 4])
    usual = Counter[Activity]()
    for at, activity in zip(times, activities, strict=True):
        # The step at the end is left out, since nobody knows yet how long it will be.
        if 0 < (step := bisect.bisect(ends, at)) < len(ends) and ends[step] - ends[step - 1] <= longest_s:
            usual[activity] += 1
    profile.usual = usual


def step_ends(beats: Iterable[tuple[int, float]]) -> list[float]:
    """Returns the time of each step's first heartbeat."""
    return [next(same)[1] for _, same in groupby(beats, key=lambda beat: beat[0])]


def _with_sources(found: Iterable[Stack], depth: int | None) -> dict[Stack, Stack]:
    """Returns each stack with the source lines of so many of its innermost frames."""
    distinct = set(found)
    sources = stacks.read_sources({frame for stack in distinct for frame in stack[:depth]})
    frames = {frame: replace(frame, source=source) for frame, source in sources.items() if source}
    return {stack: tuple(frames.get(frame, frame) for frame in stack) for stack in distinct}


def _folded(stack: Stack, activity: Activity) -> str:
    names = [f"{frame.function} ({frame.file}:{frame.line})" for frame in reversed(stack)]
    return ";".join(" ".join(name.replace(";", ",").split()) for name in (*names, f"[{activity}]"))
