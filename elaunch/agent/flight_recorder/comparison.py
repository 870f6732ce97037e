"""Which rank the records point at. It does no I/O."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from elaunch.agent.flight_recorder.records import CollectiveCall, FlightRecords, Log, Rank
from elaunch.rendezvous.protocol.policy.restarts import name_ranks

HARMLESS_AFTER_CALLS = 16  # a difference after which every rank got through this many calls did no harm

_MAX_CONTEXT = 256
_MAX_SHOWN_SHAPES = 3
_MAX_SHOWN_SIDES = 8


class Finding(NamedTuple):
    rank: Rank
    summary: str  # completes "rank 3 on host …"
    detail: str
    certain: bool = True
    is_mismatch: bool = True


@dataclass
class _Side:
    """The ranks that made the same call under one number."""

    call: CollectiveCall
    ranks: list[int] = field(default_factory=list)


class _Group:
    def __init__(self, logs: Sequence[tuple[Log, list[int]]]) -> None:
        self.key, self.title = logs[0][0].group, logs[0][0].title
        self.logs = [(log.by_number(), ranks) for log, ranks in logs]
        self.last = {rank: log.numbers[-1] for log, ranks in logs for rank in ranks}
        self.last_returned = {rank: log.returned for log, ranks in logs for rank in ranks}
        self.returned = min(self.last_returned.values())
        self.memberships = {log.members for log, _ in logs if log.members}
        spans = (span for members in self.memberships for span in members)
        self.members = {rank for first, last in spans for rank in range(first, last + 1)} | self.last.keys()

    def sides(self, number: int) -> list[_Side]:
        """Groups the ranks by the call that they made under this number, with the largest group first."""
        sides: dict[Hashable, _Side] = {}
        for calls, ranks in self.logs:
            if call := calls.get(number):
                sides.setdefault(call.signature, _Side(call)).ranks.extend(ranks)
        return sorted(sides.values(), key=lambda side: (-len(side.ranks), min(side.ranks)))

    def first_mismatch(self) -> int | None:
        found = None
        for number in sorted({number for calls, _ in self.logs for number in calls}, reverse=True):
            if min(found or self.returned, self.returned) - number > HARMLESS_AFTER_CALLS:
                break
            if len(self.sides(number)) > 1:
                found = number
        return found

    def expected(self, number: int) -> Hashable | None:
        """Returns the call that came next in earlier steps, after the longest run of calls like those before `number`.

        The result is None when the earlier steps do not tell, or do not agree.
        """
        calls = max((calls for calls, _ in self.logs), key=lambda calls: sum(n < number for n in calls))
        past = [call.signature for n, call in calls.items() if n < number]
        places = range(1, len(past))  # those whose context matches so far
        matching: Sequence[int] = []
        for length in range(1, min(len(past), _MAX_CONTEXT)):
            longer = [p for p in matching or places if p >= length and past[p - length] == past[-length]]
            if not longer:
                break
            matching = longer
        followers = {past[place] for place in matching}
        return followers.pop() if len(followers) == 1 else None

    def name(self, number: int) -> str:
        return f"collective {number}" + (f" of group {self.title}" if self.title else "")


def compare(records: FlightRecords, world_size: int, *, hung: bool) -> Finding | None:
    ranks = {rank.rank: rank for rank in records.ranks}
    if records.own_failure:
        return None
    by_key: dict[str, list[tuple[Log, list[int]]]] = {}
    for log, holders in records.logs:
        by_key.setdefault(log.group, []).append((log, holders))
    # Groups that only share a name cannot be compared.
    groups = [group for group in map(_Group, by_key.values()) if len(group.memberships) < 2]
    findings = [finding for group in groups if (finding := _mismatch(group, ranks))]
    if findings:
        return max(findings, key=lambda finding: finding.certain)
    if any(rank.state == "mismatch" for rank in ranks.values()):
        return _mismatch_without_record(groups, ranks)
    if len(ranks) < world_size:  # a rank that we know nothing of may be what the others wait for
        return None
    # Only after a long wait is a rank that is behind more than a little slow.
    stalled = hung or any(rank.state == "timeout" for rank in ranks.values())
    return _absent(groups, ranks, stalled) or _crossed(groups, ranks, stalled)


def _mismatch(group: _Group, ranks: dict[int, Rank]) -> Finding | None:
    if (number := group.first_mismatch()) is None:
        return None
    sides = group.sides(number)
    unknown = len(group.members) - sum(len(side.ranks) for side in sides)
    detail = _table(group, number, ranks)
    if len(sides[0].ranks) > len(sides[1].ranks) + unknown:
        return _odd_call(group, number, sides, sides[0], ranks, "", detail)
    expected = group.expected(number)
    usual = next((side for side in sides if side.call.signature == expected), None)
    if usual and len(usual.ranks) + unknown >= len(sides[0].ranks):
        return _odd_call(group, number, sides, usual, ranks, " as in earlier steps", detail)
    first, second = (ranks[min(side.ranks)] for side in sides[:2])
    summary = (
        f"called {_show(sides[0].call, sides[1].call)}{_at(group, number, first)} as {group.name(number)}, "
        f"and rank {second.rank} called {_show(sides[1].call, sides[0].call)}{_at(group, number, second)}"
    )
    return Finding(first, summary, detail, certain=False)


def _odd_call(
    group: _Group,
    number: int,
    sides: list[_Side],
    usual: _Side,
    ranks: dict[int, Rank],
    why: str,
    detail: str,
) -> Finding:
    odd = min((side for side in sides if side is not usual), key=lambda side: len(side.ranks))
    rank = ranks[min(odd.ranks)]
    others = "the others" if len(usual.ranks) > 1 and len(sides) == 2 else name_ranks(usual.ranks)
    company = f" (so did {name_ranks(sorted(odd.ranks)[1:])})" if len(odd.ranks) > 1 else ""
    summary = (
        f"called {_show(odd.call, usual.call)}{_at(group, number, rank)} as {group.name(number)}{company}, "
        f"where {others} called {_show(usual.call, odd.call)}{why}"
    )
    return Finding(rank, summary, detail)


def _mismatch_without_record(groups: Sequence[_Group], ranks: dict[int, Rank]) -> Finding | None:
    """Finds a mismatch among records that all agree: a rank that gloo aborts for too much data leaves none."""
    aborted = [rank for rank in ranks.values() if rank.state == "mismatch"]
    open_in = {rank.last_group for rank in ranks.values() if rank.waits}
    shared = [g for g in groups if g.key in open_in and all(rank.rank in g.members for rank in aborted)]
    if len(shared) != 1:
        return None
    group = shared[0]
    number = max(group.last.values())
    (side,), detail = group.sides(number), _table(group, number, ranks)
    silent = [ranks[member] for member in sorted(group.members - group.last.keys()) if member in ranks]
    call, expected = side.call, group.expected(number)
    is_usual = len(side.ranks) > len(group.members) / 2 or call.signature == expected
    if is_usual and len(silent) == 1 and silent == aborted and len(group.members) == len(group.last) + 1:
        rank = silent[0]
        others = "the others" if len(side.ranks) > 1 else name_ranks(side.ranks)
        summary = (
            f"was aborted{' at ' + rank.where if rank.where else ''} because its {group.name(number)} did not fit: "
            f"{others} called {_show(call)}{' as in earlier steps' if call.signature == expected else ''}"
        )
        return Finding(rank, summary, detail)
    rank = ranks[min(side.ranks)]
    summary = f"called {_show(call)}{_at(group, number, rank)} as {group.name(number)}"
    if expected is not None and not is_usual and len(side.ranks) == 1:
        usual = next(c for calls, _ in group.logs for c in calls.values() if c.signature == expected)
        return Finding(rank, f"{summary}, where earlier steps had {_show(usual, call)}", detail)
    summary += (
        f", which did not fit the call of {name_ranks(r.rank for r in aborted)}, of which there is no record"
    )
    return Finding(rank, summary, detail, certain=False)


def _absent(groups: Sequence[_Group], ranks: dict[int, Rank], stalled: bool) -> Finding | None:
    """Finds a rank that never called what others wait in. One that waits in another group is a victim too."""
    idle = {r.rank for r in ranks.values() if r.state == "finished" or (stalled and r.is_busy)}
    for group in groups:
        number = max(group.last.values())
        waiting = [rank for rank, last in group.last.items() if last == number and ranks[rank].waits]
        absent = sorted(rank for rank in group.members & idle if group.last.get(rank, 0) < number)
        if absent and any(stalled or ranks[rank].last_group == group.key for rank in waiting):
            absent.sort(key=lambda rank: ranks[rank].may_wait_for_device)  # Some collectives leave no record.
            rank = ranks[absent[0]]
            missed = min(
                n for calls, _ in group.logs for n in calls if n > group.last.get(rank.rank, number - 1)
            )
            side = group.sides(missed)[0]
            company = f" (nor did {name_ranks(absent[1:])})" if absent[1:] else ""
            summary = (
                f"{_doing(rank)} and never called {group.name(missed)}{company}, "
                f"the {_show(side.call)} of {name_ranks(side.ranks)}"
            )
            certain = len(absent) <= len(group.members) / 2
            return Finding(rank, summary, _table(group, missed, ranks), certain, is_mismatch=False)
    not_waiting = [rank for rank in ranks.values() if not rank.waits]
    if stalled and len(not_waiting) == 1 < len(ranks):
        (rank,) = not_waiting
        others_called = all(r.open_group or r.state == "timeout" for r in ranks.values() if r is not rank)
        certain = not rank.may_wait_for_device or (rank.has_record and others_called)
        summary = f"{_doing(rank)} while all the others waited for a peer"
        return Finding(rank, summary, "", certain, is_mismatch=False)
    return None


def _crossed(groups: Sequence[_Group], ranks: dict[int, Rank], stalled: bool) -> Finding | None:
    """Finds a deadlock: every rank waits, and each group lacks a rank that waits in another."""
    if not stalled or any(not rank.waits for rank in ranks.values()):
        return None
    # Under NCCL ranks queue calls ahead, so one with fewer calls than the others may be waiting beside them.
    behind = {
        group.key: sorted(r for r, last in group.last.items() if group.last_returned[r] == last < latest)
        for group in groups
        for latest in [max(group.last.values())]
    }
    by_key, waits = {group.key: group for group in groups}, []
    for group in groups:
        if absent := [r for r in behind[group.key] if behind.get(_waits_in(ranks[r]))]:
            number = group.last[absent[0]] + 1
            waits += [(group, number, absent, side) for side in group.sides(number)[:1]]
    if len(waits) < 2:
        return None
    group, number, absent, side = min(waits, key=lambda wait: len(wait[2]) - len(wait[3].ranks))
    rank = ranks[absent[0]]
    other = by_key[_waits_in(rank)]
    if rank.rank not in other.last:  # It has only sent and received there.
        return None
    own = min(other.last_returned[rank.rank] + 1, other.last[rank.rank])
    summary = (
        f"called {other.name(own)}{_at(other, own, rank)}, while {name_ranks(side.ranks)} waited for it "
        f"in {group.name(number)}, {_show(side.call)}"
    )
    detail = "\n\n".join(_table(group, number, ranks) for group, number, *_ in waits[:_MAX_SHOWN_SIDES])
    return Finding(rank, summary, detail, certain=len(absent) == 1 < len(side.ranks))


def _waits_in(rank: Rank) -> str:
    """Returns the group in which the rank waits. A call of gloo's that timed out is no longer open."""
    return rank.open_group or rank.last_group


def _table(group: _Group, number: int, ranks: dict[int, Rank]) -> str:
    """Shows the ranks' calls under one number, side by side."""
    sides, rows = group.sides(number), []
    for side in sides[:_MAX_SHOWN_SIDES]:
        place = _at(group, number, ranks[min(side.ranks)])
        rows.append((name_ranks(side.ranks), f"{_show(side.call, with_dtypes=True)}{place}"))
    rest = group.members.difference(*(side.ranks for side in sides))
    recorded = {rank for rank in rest if rank in ranks and ranks[rank].has_record}
    for some, what in ((recorded, "not called"), (rest - recorded, "no record")):
        if some:
            where = ranks[min(some)].where if min(some) in ranks else ""
            rows.append((name_ranks(some), f"{what}; last seen at {where}" if where else what))
    width = max(len(who) for who, _ in rows)
    return "\n".join(
        [f"{group.name(number).capitalize()}:", *(f"  {who:<{width}}  {text}" for who, text in rows)]
    )


def _at(group: _Group, number: int, rank: Rank) -> str:
    """Says at or before which line the rank made the call. The recorder gives none, so the rank's stack does."""
    if not rank.where:
        return ""
    if rank.in_call and rank.last_group == group.key and group.last.get(rank.rank) == number:
        return f" at {rank.where}"
    return f" before {rank.where}"


def _doing(rank: Rank) -> str:
    if rank.state == "finished":
        return "exited early"
    return f"was at {rank.where}" if rank.where else "gave no stack"


def _show(call: CollectiveCall, unlike: CollectiveCall | None = None, *, with_dtypes: bool = False) -> str:
    """Describes a call, with its data types if they differ from those of `unlike`."""
    if not call.shapes:
        return call.name
    shapes = [str(list(shape)) for shape in call.shapes[:_MAX_SHOWN_SHAPES]]
    if len(call.shapes) > _MAX_SHOWN_SHAPES:
        shapes.append("…")
    text = f"{call.name} of {', '.join(shapes)}"
    if with_dtypes or (unlike and unlike.dtypes and set(unlike.dtypes) != set(call.dtypes)):
        text += " " + "/".join(dict.fromkeys(call.dtypes))
    return text
