"""Decides from a profile which ranks the others wait for, or which link is slow. It does no I/O."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean, median, median_high
from typing import NamedTuple

from elaunch.agent.slowness.records import (
    OWN,
    SLICES,
    WAITS,
    Activity,
    Counts,
    Flow,
    Place,
    Profile,
    RankProfile,
    share,
)
from elaunch.rendezvous.protocol.policy.restarts import name_ranks
from elaunch.text import count, duration

MIN_SHARE = 0.25  # of the others' time, which makes a step a third longer
MIN_STEPS = 5
MIN_DELAY_S = 0.002  # Less may be the scheduler's doing.
DOING: dict[Activity, str] = {
    "loading": "loading",
    "computing": "computing",
    "collecting": "collecting garbage",
    "stopped": "stopped by a signal",
    "waiting": "waiting for others",
    "device": "waiting for the GPU or for others",
    "launching": "launching GPU work",
    "saving": "saving",
    "compiling": "compiling",
    "evaluating": "evaluating",
}

_SURE_Z = 1.5  # standard errors, beyond what the luckiest of so many ranks would reach
_LAST_BY = 0.2  # A rank that waits so much more than another is not the one that the job waits for.
_MIN_OWN_ON_GPU = 0.5  # Less work on the host may be hidden behind the device's.
_BORNE_OUT = 0.15
_BUSY_LINK = 0.3
_LINK_RATIO = 4


class Finding(NamedTuple):
    hosts: dict[int, str]  # by rank; empty for a link of which either end may be at fault
    reason: str
    delay_s: float | None = None
    step_s: float | None = None


def find_slow_ranks(profile: Profile, *, sure: bool, among: Collection[int] = ()) -> Finding | None:
    """Returns the ranks that keep the others waiting in most steps, of those in `among` if it has any.

    Without `sure`, they are only worth a closer look.
    """
    if len(profile.typical) < 2:
        return None
    z = math.sqrt(2 * math.log(profile.rank_count)) + (_SURE_Z if sure else -0.5)
    if any(each.steps is None for each in profile.ranks):
        odd, waited = _waited_for(profile, lambda each: each.counts, z)
        odd = [each for each in odd if _in_every_slice(profile, each, sure)]
    elif median(each.steps or 0 for each in profile.typical) < (MIN_STEPS if sure else 1):
        return None
    else:
        odd, waited = _waited_for(profile, lambda each: each.usual, z)
        if not odd:
            odd, waited = _waited_for(profile, lambda each: each.counts, z)
            odd = [each for each in odd if _is_fault_in_any_step(profile, each, waited)]
    odd, step_s = [each for each in odd if not among or each.rank in among], typical_step_s(profile)
    if not odd or (step_s and waited * step_s < MIN_DELAY_S):
        return None
    reason = f"the other ranks wait for {'it' if len(odd) == 1 else 'them'} {waited:.0%} of the time"
    reason += f"; {describe_excess(profile, odd)}" + (f"; a step takes {duration(step_s)}" if step_s else "")
    return Finding({each.rank: each.host for each in odd}, reason, step_s and waited * step_s, step_s)


def find_differing_ranks(profile: Profile) -> list[RankProfile]:
    """Returns the ranks that waited far less than the others, whatever they did instead and however briefly."""
    if len(profile.typical) < 2:
        return []
    usual = median_high(share(each.counts, WAITS) for each in profile.typical)
    z = math.sqrt(2 * math.log(profile.rank_count)) + _SURE_Z
    return [each for each in profile.ranks if _is_ahead(usual, share(each.counts, WAITS), each.counts, z)]


def _waited_for(
    profile: Profile, counts: Callable[[RankProfile], Counts], z: float
) -> tuple[list[RankProfile], float]:
    """Returns the ranks that work while most others wait, and the share of the time in which that is so."""
    usual = median_high(share(counts(each), WAITS) for each in profile.typical)
    free = {each.rank: 1 - share(counts(each), OWN) for each in profile.ranks}
    odd = [
        each
        for each in profile.ranks
        if _is_ahead(usual, free[each.rank], counts(each), z)
        and free[each.rank] <= min(free.values()) + _LAST_BY
        and not (each.uses_gpu and free[each.rank] > 1 - _MIN_OWN_ON_GPU)
    ]
    return odd, usual - fmean(free[each.rank] for each in odd) if odd else 0


def _is_ahead(usual: float, own: float, counts: Counts, z: float) -> bool:
    """Returns whether a share of waiting is below the usual one by enough, and by more than chance explains."""
    error = math.sqrt((usual * (1 - usual) + own * (1 - own) + 0.05) / max(1, sum(counts.values())))
    return usual - own >= max(MIN_SHARE, z * error)


def _is_fault_in_any_step(profile: Profile, rank: RankProfile, waited: float) -> bool:
    """Returns whether the time goes to something that is no job of one rank, even if only in a few steps."""
    # Rank 0 also loads what it evaluates.
    faults: tuple[Activity, ...] = ("collecting", "loading") if rank.rank else ("collecting",)
    others = median(share(each.counts, faults) for each in profile.typical if each is not rank)
    return share(rank.counts, faults) - others >= waited * 0.6


def _in_every_slice(profile: Profile, rank: RankProfile, sure: bool) -> bool:
    """Tells, without steps, a rank that is late again and again from one that does a long task alone."""
    others = [each for each in profile.typical if each is not rank]
    if median(each.moving_slices for each in others) < (SLICES - 2 if sure else 1):
        return False
    usual = (median_high(each.slices[number] for each in others) for number in range(SLICES))
    return not sure or all(a - b >= MIN_SHARE / 2 for a, b in zip(usual, rank.slices, strict=True))


def typical_step_s(profile: Profile) -> float | None:
    known = [each.step_s for each in profile.typical if each.step_s]
    return median(known) if known else None


def bears_out_lateness(profile: Profile, rank: int, *, sure: bool) -> bool:
    """Returns whether the samples agree that others wait for a rank whose heartbeats come last, or have no say.

    Late heartbeats alone may only show where in a step the rank waits, as when it alone calls `.item()`.
    """
    late = next((each for each in profile.ranks if each.rank == rank), None)
    if not late or not (others := [each for each in profile.typical if each is not late]):
        return profile.rank_count < 2 and not profile.uses_gpu
    waits = share(late.counts, WAITS)
    if late.uses_gpu and waits > 1 - _MIN_OWN_ON_GPU:
        return False
    if median(share(each.counts, WAITS) for each in others) - waits >= _BORNE_OUT:
        return True
    # They may wait in a library that is not known here, and then do so at one line.
    more = (median(_share_at(each, p) for each in others) - _share_at(late, p) for p in others[0].places)
    return waits < _BORNE_OUT / 3 and (not sure or max(more, default=0) >= _BORNE_OUT)


def describe_excess(profile: Profile, odd: Sequence[RankProfile]) -> str:
    """Says at which line the first of these ranks spends the most time beyond what the other ranks do there."""
    first, ranks = odd[0], {each.rank for each in odd}
    others = [each for each in profile.typical if each.rank not in ranks]

    def excess(place: Place) -> float:
        theirs = [_share_at(each, place) for each in others]
        return _share_at(first, place) - median(theirs or [0])

    who = "it" if len(odd) == 1 else f"rank {first.rank}"
    if not (place := max(first.places, key=excess, default=None)):
        return f"{who} spends no time at a line of its own"
    doing = f"{share(first.counts, [place.activity]):.0%} of its time {DOING[place.activity]}"
    return f"{who} spends {doing}, above all at {place}"


def name_hosts(hosts: Mapping[int, str]) -> str:
    """Returns "ranks 2-3 on node1", from the hosts by rank."""
    names = list(dict.fromkeys(hosts.values()))
    return f"{name_ranks(hosts)} on {', '.join(names) if len(names) <= 3 else count(len(names), 'node')}"


def _share_at(rank: RankProfile, place: Place) -> float:
    same = (each for each in rank.places if (each.text, each.activity) == (place.text, place.activity))
    return sum(each.samples for each in same) / sum(rank.counts.values())


def find_slow_link(profile: Profile) -> Finding | None:
    """Returns the node whose connections need far longer than others do for as many bytes, while all ranks wait."""
    # A connection to a bucket or a logging service holds up no collective.
    flows = [flow for flow in profile.flows if flow.target in profile.addresses]
    slow = [flow for flow in flows if flow.busy_share >= _BUSY_LINK and flow.sent_bytes]
    if not slow or min((share(each.counts, WAITS) for each in profile.ranks), default=0) < MIN_SHARE:
        return None
    least_bytes, busy = min(flow.sent_bytes for flow in slow), median(flow.busy_share for flow in slow)
    fast = [f for f in flows if f.sent_bytes >= least_bytes / 2 and f.busy_share <= busy / _LINK_RATIO]
    ends = Counter(address for flow in slow for address in (flow.source, flow.target))
    common = [address for address, number in ends.items() if number == len(slow)]
    if not fast or not common:
        return None
    senders: dict[str, Flow] = {flow.source: flow for flow in profile.flows}
    names = [senders[address].host if address in senders else address for address in common]
    figures = (
        f"busy {busy:.0%} of the time, and others that carry as much {median(f.busy_share for f in fast):.0%}"
    )
    step_s = typical_step_s(profile)
    if len(common) == 1 and (node := senders.get(common[0])):
        reason = f"the network link at {common[0]} is slow; its connections are {figures}"
        return Finding(dict.fromkeys(node.ranks, node.host), reason, step_s and busy * step_s, step_s)
    return Finding(
        {}, f"the link between {' and '.join(sorted(names))} is slow: it is {figures}", None, step_s
    )
