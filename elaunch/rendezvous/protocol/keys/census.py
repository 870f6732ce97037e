"""The nodes' records, sorted by what they say about one version of the job record.

It is built once for each such version. After that a change of one record costs the lead a constant time.
"""

from collections.abc import Sequence
from typing import TypeVar

from elaunch.rendezvous.protocol.keys.view import View
from elaunch.rendezvous.protocol.records import Alarm, Job, Member, Node, Order
from elaunch.rendezvous.protocol.settings import Keys

T = TypeVar("T")


class Census:
    """Sorts the nodes into groups, which are dictionaries by node id."""

    def __init__(self, job: Job, members: Sequence[Member], nodes: View, keys: Keys) -> None:
        self.job, self.members = job, list(members)
        self.ranks = {member.id: rank for rank, member in enumerate(members)}
        self.ready: dict[str, Node] = {}  # could be sealed into a round now
        self.newcomers: dict[str, Node] = {}  # ready, and no members
        self.doubtful: dict[str, Node] = {}  # may have a cool-down to sit out
        self.followers: dict[str, Node] = {}  # all that belong to this run
        self.out_of_time: dict[str, Node] = {}
        self.orders: dict[str, Order] = {}  # to the job as it stands by now
        self.follower_wrote_at = 0  # the revision of the latest write by any of them
        self.stranger_came_at = 0  # the revision at which the latest node of no run, or of another, came
        # The rest hold only members.
        self.live: dict[str, Node] = {}
        self.missing: dict[str, Member] = {}  # no key, and no report left behind
        self.reporters: dict[str, Node] = {}  # their records are about this round
        self.succeeded: dict[str, Node] = {}
        self.settled: dict[str, Node] = {}  # they have reported, and are free
        self.unsettled: dict[str, Node] = {}  # live, and not settled
        self.left_early: dict[str, Node] = {}  # sealed in as they left, so they have no word about this round
        self.polite_alarms: dict[str, Alarm] = {}
        self.urgent_alarms: dict[str, Alarm] = {}
        self.stop_calls: dict[str, int] = {}
        self._nodes, self._keys = nodes, keys
        nodes.pop_changed_keys()
        for key in nodes.records:
            self._count_key(key)
        for member in self.members:
            if member.id not in self.live:
                self._count(member.id)

    def update(self) -> None:
        for key in self._nodes.pop_changed_keys():
            self._count_key(key)

    def ready_by_arrival(self) -> list[Node]:
        ids = (key.removeprefix(self._keys.live) for key in self._nodes.records)
        return [self.ready[id] for id in ids if id in self.ready]

    def by_rank(self, members: dict[str, T]) -> list[T]:
        return [members[id] for id in sorted(members, key=self.ranks.__getitem__)]

    def _count_key(self, key: str) -> None:
        node: Node | None = self._nodes.records.get(key)
        if node and node.id not in self.ranks and (node.run, node.round) == (self.job.run, self.job.round):
            self._fill_gap(node)
        name = key.rpartition("/")[2]
        if key.startswith(self._keys.live):
            self._count(name)
        elif name.isdecimal() and int(name) < len(self.members):
            self._count(self.members[int(name)].id)

    def _fill_gap(self, node: Node) -> None:
        """Learns a member from its own record, for when the coordinator has lost the pages."""
        rank = node.group_rank
        if rank is not None and 0 <= rank < len(self.members) and not self.members[rank].address:
            unknown, self.members[rank] = self.members[rank], Member.of(node)
            self.missing.pop(unknown.id, None)
            self.ranks[node.id] = self.ranks.pop(unknown.id)

    def _count(self, id: str) -> None:
        job, key, rank = self.job, self._keys.live + id, self.ranks.get(id)
        node: Node | None = self._nodes.records.get(key)
        ready = node if node and is_ready(node, job) else None
        follows = node is not None and (node.run == job.run or rank is not None)
        doubtful = node and (node.resting or id in job.ledger.blamed or node.name in job.ledger.flapping)
        _set(self.ready, id, ready)
        _set(self.newcomers, id, ready if rank is None else None)
        order = node.order if node else None
        _set(self.orders, id, order if order and (order.run, order.round) == (job.run, job.round) else None)
        _set(self.out_of_time, id, node if node and node.out_of_time and _belongs(node, job) else None)
        _set(self.doubtful, id, node if doubtful else None)
        _set(self.followers, id, node if follows else None)
        if node and node.run == job.run:
            self.follower_wrote_at = max(self.follower_wrote_at, self._nodes.modified(key))
        elif node:
            self.stranger_came_at = max(self.stranger_came_at, self._nodes.created(key))
        if rank is not None:
            self._count_member(self.members[rank], node, self._nodes.records.get(f"{self._keys.kept}{rank}"))

    def _count_member(self, member: Member, live: Node | None, kept: Node | None) -> None:
        job, id = self.job, member.id
        if live and live.run == job.run and live.round > job.round and live.free:
            live = None  # it has been through a round that the coordinator forgot
        if kept and (kept.id, kept.run, kept.round) != (id, job.run, job.round):
            kept = None
        node = live or kept
        reporter = node if node and (node.run, node.round) == (job.run, job.round) else None
        report, alarm = (reporter.report, reporter.alarm) if reporter else (None, None)
        settled = reporter if reporter and report and reporter.free else None
        urgent = alarm is not None and alarm.reason in ("failure", "lost")
        calls = reporter.stop_calls if reporter else None
        _set(self.live, id, live)
        _set(self.missing, id, None if node else member)
        _set(self.reporters, id, reporter)
        _set(self.succeeded, id, reporter if report and report.outcome == "succeeded" else None)
        _set(self.settled, id, settled)
        _set(self.unsettled, id, None if settled else live)
        _set(self.left_early, id, live if live and live.leaving and live.round != job.round else None)
        _set(self.polite_alarms, id, None if urgent else alarm)
        _set(self.urgent_alarms, id, alarm if urgent else None)
        _set(self.stop_calls, id, 0 if calls is None and report else calls)


def is_ready(node: Node, job: Job) -> bool:
    return _belongs(node, job) and node.free and node.healthy and not node.leaving


def _belongs(node: Node, job: Job) -> bool:
    # A node that remembers another run may be about to restore it.
    fits = (node.release, node.size, node.token_mark) == (job.release, job.size, job.token_mark)
    return fits and node.gate == job.gate and node.run in (None, job.run)


def _set(group: dict[str, T], id: str, value: T | None) -> None:
    if value is not None:
        group[id] = value
    elif id in group:
        del group[id]
