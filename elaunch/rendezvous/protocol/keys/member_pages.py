"""Reads and writes a round's members, which the job record lists only if they are few."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from elaunch.rendezvous.coordinators.contract import Compare, Put, Txn
from elaunch.rendezvous.protocol.keys.batch_writer import BatchWriter
from elaunch.rendezvous.protocol.keys.placements import (
    members_by_rank,
    page_of,
    place,
    read_pages,
    write_pages,
)
from elaunch.rendezvous.protocol.messages import Commit, Replied, Slot, Turn
from elaunch.rendezvous.protocol.records import Job, Member, Placement, Roster
from elaunch.rendezvous.protocol.settings import Settings

_SAMPLE = 8


class _PageRead:
    """Reads pages once for each roster, and again after a restore, which may have lost them."""

    def __init__(self, timeout_s: float) -> None:
        self.slot = Slot()
        self._timeout_s = timeout_s
        self._asked_for: tuple[Roster, int] | None = None
        self._placements: list[Placement] | None = None

    def take(self, reply: Replied) -> None:
        if self.slot.succeeded(reply) and self._asked_for:
            self._placements = read_pages(reply.result.entries, self._asked_for[0])

    def fetch(self, turn: Turn, roster: Roster, restores: int, prefix: str) -> list[Placement] | None:
        """Returns the placements under the prefix, or None until the read has come back."""
        if self._asked_for != (roster, restores):
            self.slot, self._asked_for, self._placements = Slot(), (roster, restores), None
        if self._placements is None and self.slot.ready(turn):
            self.slot.send(turn, Commit(Txn(reads=(prefix,)), self._timeout_s))
        return self._placements


class Draft(Struct):
    """A seal that waits for its pages to be stored."""

    job: Job
    puts: list[Put]  # still to be written
    compares: tuple[Compare, ...]  # under which the seal was decided


class MemberPages:
    def __init__(self, settings: Settings, node: str) -> None:
        self._settings, self._keys, self._node = settings, settings.keys, node
        self._own, self._all = _PageRead(settings.write_timeout_s), _PageRead(settings.write_timeout_s)
        self._placed: tuple[Job, Placement | None] | None = None
        self.batches = BatchWriter(self._keys.draft, settings.write_timeout_s)

    @property
    def error(self) -> str:
        return self._own.slot.error or self.batches.slot.error

    def take(self, reply: Replied) -> None:
        self._own.take(reply)
        self._all.take(reply)
        self.batches.take(reply)

    def has_read_placement(self, job: Job) -> bool:
        return self._placed is not None and self._placed[0] is job

    def fetch_placement(self, turn: Turn, job: Job) -> Placement | None:
        """Returns this node's placement, or None if it is no member or does not know yet."""
        if self._placed and self._placed[0] is job:
            return self._placed[1]
        if roster := job.roster:
            key = self._keys.page(roster.area, page_of(self._node, roster))
            placements = self._own.fetch(turn, roster, job.restores, key)
        else:
            placements = place(job.listed, self._settings.fan_out)
        if placements is None:
            return None
        self._placed = job, next((each for each in placements if each.member.id == self._node), None)
        return self._placed[1]

    def fetch_members(self, turn: Turn, job: Job) -> Sequence[Member] | None:
        """Returns the members by group rank for the lead, or None while they are being read."""
        if not (roster := job.roster):
            return job.listed
        placements = self._all.fetch(turn, roster, job.restores, self._keys.pages(roster.area))
        return None if placements is None else members_by_rank(placements, roster)

    def draft(self, job: Job, last: Roster | None, id: int, compares: tuple[Compare, ...]) -> Draft:
        """Moves the members that `job` lists into pages."""
        members, area = job.listed, 1 - last.area if last else 0
        pages = -(-len(members) // self._settings.page_nodes)
        roster = Roster(
            id, area, pages, len(members), job.world_size, members[:: len(members) // _SAMPLE + 1]
        )
        puts = [
            Put(self._keys.page(area, number), msgspec.json.encode(page), job.run)
            for number, page in enumerate(write_pages(place(members, self._settings.fan_out), roster))
        ]
        return Draft(replace(job, listed=(), roster=roster), puts, compares)
