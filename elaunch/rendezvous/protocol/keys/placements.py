"""From a round's members to what each of them is told, and the pages that carry it in a large round."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

from elaunch.errors import ConfigError
from elaunch.net.tree import Neighbour, Position, neighbours_of
from elaunch.rendezvous.coordinators.contract import Entry
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.records import (
    FORMAT_VERSION,
    Job,
    Member,
    Page,
    Placement,
    Roster,
    peer_endpoint,
)


def place(members: Sequence[Member], fan_out: int) -> list[Placement]:
    role_sizes: Counter[str] = Counter()
    for member in members:
        role_sizes[member.role] += member.workers
    placements, workers_before, before_in_role = [], 0, dict.fromkeys(role_sizes, 0)
    for rank, member in enumerate(members):
        neighbours = tuple((other, members[other]) for other in neighbours_of(rank, len(members), fan_out))
        role = member.role
        placements.append(
            Placement(member, rank, workers_before, before_in_role[role], role_sizes[role], neighbours)
        )
        workers_before += member.workers
        before_in_role[role] += member.workers
    return placements


def position_of(job: Job, placement: Placement) -> Position:
    neighbours = [
        Neighbour(rank, member.name, peer_endpoint(member)) for rank, member in placement.neighbours
    ]
    return Position((job.run, job.round), placement.rank, neighbours)


def page_of(node: str, roster: Roster) -> int:
    return zlib.crc32(node.encode()) % roster.pages


def write_pages(placements: Iterable[Placement], roster: Roster) -> list[Page]:
    pages: list[list[Placement]] = [[] for _ in range(roster.pages)]
    for placement in placements:
        pages[page_of(placement.member.id, roster)].append(placement)
    return [Page(FORMAT_VERSION, roster.id, tuple(page)) for page in pages]


def read_pages(entries: Iterable[Entry], roster: Roster) -> list[Placement]:
    """Returns the placements in these pages. Pages of other rounds, and damaged ones, count as lost."""
    placements: list[Placement] = []
    for entry in entries:
        try:
            page: Page = decode(entry.key, entry.value or b"", Page)
        except ConfigError:
            continue
        if page.roster == roster.id:
            placements += (placement for placement in page.placements if 0 <= placement.rank < roster.nodes)
    return placements


def members_by_rank(placements: Iterable[Placement], roster: Roster) -> list[Member]:
    """Returns a member for each rank. One whose page is lost has no address, and an id that no node has."""
    known = {placement.rank: placement.member for placement in placements}
    return [
        known.get(rank) or Member(f"unknown-{rank}", f"of group rank {rank}", "", 0, 0, "")
        for rank in range(roster.nodes)
    ]
