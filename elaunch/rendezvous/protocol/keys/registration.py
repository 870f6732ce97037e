"""A node's lease, its record and its claim to a rank.

Invariants:
- Each write compares the record's last revision, so one that timed out cannot land after a later one.
- `valid_until` counts from when a renewal was sent, so the lease ends here before it ends at the coordinator.
- A lost key or lease is never taken up again: the node starts over with a new lease.
"""

import math
import random
from collections.abc import Iterable
from typing import Any

import msgspec

from elaunch.rendezvous.coordinators.contract import Compare, Entry, Put, Txn, TxnResult
from elaunch.rendezvous.protocol.messages import Commit, Grant, KeepAlive, Replied, Slot, Turn
from elaunch.rendezvous.protocol.records import Node
from elaunch.rendezvous.protocol.settings import Settings


class Registration:
    def __init__(self, settings: Settings, record: Node, rng: random.Random) -> None:
        self.record = record
        self.key = settings.keys.live + record.id
        self.lease = 0
        self.coordinator_moves = False  # it is embedded in a node of this job, and another may take it over
        # If this node hosts the coordinator, another cannot take over before this.
        self.served_until = math.inf
        # Whether the last lease was left behind at a coordinator that has moved, and did not end early.
        self.moved = False
        self.created = 0  # the record's first revision; 0 while unregistered
        self.modified = 0
        self.renewed_at = -math.inf  # when the last renewal that succeeded was sent
        self.write_took_s = 0.0  # the last one that was answered
        self.over_quota = False  # the coordinator takes no writes
        self.rank_taken_since: float | None = None
        self.rank_holder: Entry | None = None  # the record of the node that has our rank
        self.shares_rank = False  # it went on without a claim, since another node had that
        self._leased_until = -math.inf
        self._copy: tuple[str, int] | None = None
        self._settings, self._rng = settings, rng
        self._rank_key = None if record.node_rank is None else f"{settings.keys.ranks}{record.node_rank}"
        self._lease_slot, self._write_slot = Slot(), Slot()
        self._renew_after = self._stored_at = -math.inf
        self._rank_modified = 0
        self._rank_holder_key = ""
        self._changes = self._changes_sent = self._changes_stored = 0

    @property
    def valid_until(self) -> float:
        """The job cannot go on without this node before this."""
        return min(self._leased_until, self.served_until)

    @property
    def error(self) -> str:
        return self._lease_slot.error or self._write_slot.error

    @property
    def published(self) -> bool:
        return bool(self.created) and self._changes_stored == self._changes

    def update(self, **fields: Any) -> None:
        before = self.record
        self.note(**fields)
        self._changes += self.record != before

    def note(self, **fields: Any) -> None:
        """Makes a change that the lead can infer. It goes out with the next write, which saves one for each node."""
        self.record = msgspec.structs.replace(self.record, **fields)

    def write_again(self) -> None:
        self._changes += 1

    def renew_now(self, now: float) -> None:
        self._renew_after = now

    def keep(self, copy: tuple[str, int] | None) -> None:
        """Has each write also go to this key and lease, where it outlasts this node."""
        self._changes += copy not in (None, self._copy)
        self._copy = copy

    def check_own_key(self, entries: Iterable[Entry], asked_at: float) -> None:
        """Takes the result of a read that covered our key. It is older than our write in a restored etcd."""
        own = next((entry for entry in entries if entry.key == self.key), None)
        if self.created and (own is None or (own.modified < self.modified and asked_at > self._stored_at)):
            self.start_over()

    def start_over(self) -> None:
        """Gives up the lease, and with it all that was seen under it."""
        self.lease = self.created = self.modified = self._rank_modified = 0
        self._leased_until, self._copy, self.moved = -math.inf, None, False
        self._lease_slot, self._write_slot = Slot(), Slot()

    def move(self) -> None:
        """Starts over at another coordinator, whose lead waits for the leases of the last."""
        moved = self.moved or bool(self.created)
        self.start_over()
        self.moved, self.served_until = moved, math.inf

    def take(self, reply: Replied, now: float) -> None:
        if reply.request is self._write_slot.request:
            self.over_quota = reply.over_quota
        elif reply.over_quota and not self.over_quota:
            self.over_quota = True
            self.write_again()  # until one goes through, which ends this state
        if self._lease_slot.succeeded(reply):
            if isinstance(reply.request, Grant):
                self.lease, self.over_quota = reply.request.lease, False
                self.note(lease=self.lease)
            elif not reply.result:
                self.start_over()
                return
            self.renewed_at = self._lease_slot.sent_at
            self._leased_until = self.renewed_at + self._settings.lease_ttl_s
        elif self._write_slot.succeeded(reply):
            self.write_took_s = now - self._write_slot.sent_at
            self._written(reply.result, now)

    def advance(self, turn: Turn) -> None:
        settings = self._settings
        if self._lease_slot.ready(turn):
            if not self.lease:
                lease = self._rng.randrange(1, 2**63)
                self._lease_slot.send(turn, Grant(lease, settings.lease_ttl_s, settings.write_timeout_s))
            elif self.over_quota:
                pass  # a full etcd still renews leases, and ours ending is all that we can tell the others
            elif self.renewed_at < self._renew_after or turn.wait_until(
                self.renewed_at + settings.keep_alive_every_s
            ):
                self._lease_slot.send(turn, KeepAlive(self.lease, settings.keep_alive_timeout_s))
        if self.lease and self.record.address and not self.published and self._write_slot.ready(turn):
            self._changes_sent = self._changes
            self._write_slot.send(turn, Commit(self._write(), settings.write_timeout_s))

    def _write(self) -> Txn:
        value = msgspec.json.encode(self.record)
        compares = [Compare(self.key, "modified_at", self.modified)]
        puts = [Put(self.key, value, self.lease)]
        reads = [self.key]
        if self._rank_key and not self.created:
            compares.append(Compare(self._rank_key, "modified_at", self._rank_modified))
            puts.append(Put(self._rank_key, self.record.id.encode(), self.lease))
            reads += filter(None, (self._rank_key, self._rank_holder_key))
        if self._copy:
            puts.append(Put(self._copy[0], value, self._copy[1]))
        return Txn(tuple(compares), tuple(puts), tuple(reads))

    def _written(self, result: TxnResult, now: float) -> None:
        found = {entry.key: entry for entry in result.entries}
        own, claim = found.get(self.key), found.get(self._rank_key or "")
        if own is None and self.created:
            self.start_over()
            return
        self.modified, self._stored_at = own.modified if own else 0, now
        claim_is_ours = claim is not None and claim.value == self.record.id.encode()
        self._rank_modified = claim.modified if claim and claim_is_ours else 0
        if claim and not claim_is_ours and not self._settings.node_rank_is_required:
            self._rank_key, self.shares_rank = None, True
        elif claim and not claim_is_ours:
            self.rank_taken_since = now if self.rank_taken_since is None else self.rank_taken_since
            self._rank_holder_key = self._settings.keys.live + (claim.value or b"").decode(errors="replace")
            self.rank_holder = found.get(self._rank_holder_key)
            self._write_slot.pause(now)
        elif own and result.succeeded:
            self.created, self._changes_stored, self.rank_taken_since = own.created, self._changes_sent, None
