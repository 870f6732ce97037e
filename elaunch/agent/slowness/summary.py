"""A profile as `elaunchctl profile` prints it, and as a flame graph's input."""

import zlib
from collections import Counter
from collections.abc import Sequence

from elaunch.agent.slowness import verdict
from elaunch.agent.slowness.records import Activity, Counts, Profile, RankProfile
from elaunch.rendezvous.protocol.policy.restarts import name_ranks
from elaunch.text import count, duration

_MAX_LINES_SHOWN = 3
_LEAST_SHOWN = 0.005


def summary_of(profile: Profile) -> str:
    step_s, odd = verdict.typical_step_s(profile), verdict.find_differing_ranks(profile)
    head = f"{count(profile.rank_count, 'rank')}, sampled for {duration(profile.duration_s)}"
    lines = [head + (f"; a step takes {duration(step_s)}" if step_s else "")]
    if odd:
        theirs = sum((Counter(each.counts) for each in odd), Counter[Activity]())
        lines.append(f"{name_ranks(each.rank for each in odd)}: {_shares(theirs)}")
        lines.append(f"the other ranks: {_shares(Counter(profile.totals) - theirs)}")
        who = verdict.name_hosts({each.rank: each.host for each in odd})
        lines.append(
            f"{who} {'differs' if len(odd) == 1 else 'differ'}: {verdict.describe_excess(profile, odd)}"
        )
        return "\n".join(lines)
    lines.append(f"time: {_shares(profile.totals)}")
    lines += _top_lines(profile.typical)
    if link := verdict.find_slow_link(profile):
        lines.append(f"{verdict.name_hosts(link.hosts)}: {link.reason}" if link.hosts else link.reason)
    elif profile.rank_count > 1:
        lines.append("no rank keeps the others waiting")
    return "\n".join(lines)


def _shares(counts: Counts) -> str:
    total = sum(counts.values())
    shown = [
        (activity, n / total) for activity, n in Counter(counts).most_common() if n >= _LEAST_SHOWN * total
    ]
    return ", ".join(f"{share:.0%} {verdict.DOING[activity]}" for activity, share in shown)


def _top_lines(ranks: Sequence[RankProfile]) -> list[str]:
    total, places = sum(sum(each.counts.values()) for each in ranks), Counter[str]()
    examples = {place.text: place for each in ranks for place in reversed(each.places)}
    for each in ranks:
        for place in each.places:
            places[place.text] += place.samples
    return [
        f"  {number / total:4.0%} at {examples[text]}"
        for text, number in places.most_common(_MAX_LINES_SHOWN)
        if number >= _LEAST_SHOWN * total
    ]


def folded_stacks(profile: Profile) -> bytes:
    """Returns a line for each stack. Each rank that differs has a root of its own, and the rest share one."""
    odd = {each.rank for each in verdict.find_differing_ranks(profile)}
    stacks = Counter[bytes]()
    for each in profile.ranks:
        root = f"rank {each.rank}" if each.rank in odd else "other ranks" if odd else "all ranks"
        for line in zlib.decompress(each.stacks).splitlines():
            stack, _, number = line.rpartition(b" ")
            stacks[b"%s;%s" % (root.encode(), stack)] += int(number)
    return b"".join(b"%s %d\n" % each for each in sorted(stacks.items()))
