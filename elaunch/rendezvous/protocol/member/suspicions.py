"""Evicts a neighbour whose processes were killed, without waiting for its lease.

Its connection is reset, and then its port refuses. A firewall can do that too, so the suspect is accused at the
coordinator and gets a moment to object. If it does not, its lease is revoked.

Invariants:
- A suspicion is upheld only after it has been open for `OBJECTION_S`, by a write that any objection would void.
- A node that may have been accused and cannot object kills its workers before that time is up.
"""

import math
from collections.abc import Container

from msgspec.structs import replace

from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.keys.shared_keys import SharedKeys
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.messages import (
    KeepLinks,
    LinkChanged,
    PingLinks,
    Replied,
    Revoke,
    Slot,
    Turn,
)
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Job, Node, Placement, Suspicion
from elaunch.rendezvous.protocol.settings import Settings

OBJECTION_S = 0.5
_SELF_FENCE_S = 0.4  # a node that may have been accused, and cannot object, kills its workers just before


class Suspicions:
    """Accuses neighbours, and objects when this node is accused. It outlasts a membership, until the next round."""

    def __init__(self, settings: Settings, registration: Registration) -> None:
        self.fence_at = math.inf  # when this node must assume that it has been evicted
        self._settings, self._registration = settings, registration
        self._round = (0, -1)
        self._ranks: dict[str, int] = {}  # of the neighbours
        self._order: KeepLinks | PingLinks | None = KeepLinks(registration.record.id, ())
        self._up: set[str] = set()
        self._reset_at: dict[str, float] = {}  # links that were up, and are not yet up again
        self._suspects: dict[str, float] = {}  # when we first saw each accused; infinity before that
        self._judged: set[str] = set()  # a link that stays down is no new evidence
        self._ended: Container[str] = ()
        self._accused_at = math.inf
        self._leases: list[int] = []  # to revoke
        self._revoke_slot = Slot()

    def enter_round(self, job: Job, placement: Placement) -> None:
        """Links to the new round's neighbours. Links to nodes that are neighbours again stay as they are."""
        self._round, self._accused_at = (job.run, job.round), math.inf
        self._ranks = {member.id: rank for rank, member in placement.neighbours}
        self._order = KeepLinks(placement.member.id, tuple(member for _, member in placement.neighbours))
        self._up &= self._ranks.keys()
        self._reset_at, self._suspects, self._judged = {}, {}, set()

    def take_link(self, change: LinkChanged, now: float) -> None:
        node = change.node
        if node not in self._ranks:
            return
        if change.state == "reset" and node in self._up:
            self._reset_at[node] = now
            self._registration.renew_now(now)  # to learn at once whether we could object
        elif change.state == "refused" and node in self._reset_at and node not in self._judged:
            self._suspects.setdefault(node, math.inf)
        elif change.state in ("up", "left"):
            self._reset_at.pop(node, None)
            self._suspects.pop(node, None)
            self._judged.discard(node)
        if change.state == "up":
            self._up.add(node)
        else:
            self._up.discard(node)

    def note_ends(self, ended: Container[str]) -> None:
        """Takes proof that nodes have ended. Their links did not break because this node is being shut out."""
        self._ended = ended

    def take_reply(self, reply: Replied) -> None:
        if self._revoke_slot.succeeded(reply):
            self._leases.pop(0)
        elif reply.error and self._up:
            self._order = self._order or PingLinks()  # we may be rejected from everything

    def advance(self, turn: Turn, shared: SharedKeys | None, job: Job | None) -> None:
        if self._order:
            turn.do(self._order)
            self._order = None
        if shared and job and (job.run, job.round) == self._round and job.phase != "forming":
            self._object(turn, shared)
            for node in list(self._suspects):
                self._accuse(turn, shared, node)
            while shared.evicted:
                self._note_lease(*shared.evicted.popitem())
        if self._leases and self._revoke_slot.ready(turn):
            self._revoke_slot.send(turn, Revoke(self._leases[0], self._settings.write_timeout_s))
        renewed_at = self._registration.renewed_at
        unproven = [at for node, at in self._reset_at.items() if at > renewed_at and node not in self._ended]
        self.fence_at = min([self._accused_at, *unproven]) + _SELF_FENCE_S

    def _object(self, turn: Turn, shared: SharedKeys) -> None:
        if (rank := self._registration.record.group_rank) is None:
            return
        key = self._key_of(rank)
        found = self._find(shared, key)
        if not found or found.node != self._registration.record.id:
            return
        if found.state == "open":
            self._accused_at = min(self._accused_at, turn.now)
            shared.write_objection(turn, key, replace(found, state="refuted"))
        else:
            self._accused_at = -math.inf if found.state == "upheld" else math.inf

    def _accuse(self, turn: Turn, shared: SharedKeys, node: str) -> None:
        """Takes the next step against a suspect. Neighbours may share the work, as each write compares its key."""
        key = self._key_of(self._ranks[node])
        found = self._find(shared, key)
        if found and found.state == "open":
            if found.node == node:  # otherwise we wait for the key
                self._suspects[node] = min(self._suspects[node], turn.now)
                if turn.wait_until(self._suspects[node] + OBJECTION_S):
                    shared.write_suspicion(turn, key, replace(found, state="upheld"))
        elif self._suspects[node] < math.inf or (found and (found.node, found.state) == (node, "upheld")):
            del self._suspects[node]
            self._judged.add(node)
        else:
            shared.write_suspicion(turn, key, Suspicion(FORMAT_VERSION, node, *self._round))

    def _note_lease(self, key: str, value: bytes) -> None:
        try:
            node: Node = decode(key, value, Node)
        except ConfigError:
            return
        self._leases.append(node.lease)

    def _key_of(self, rank: int) -> str:
        keys = self._settings.keys.suspicions
        return keys[rank % len(keys)]

    def _find(self, shared: SharedKeys, key: str) -> Suspicion | None:
        found: Suspicion | None = shared.view.records.get(key)
        return found if found and (found.run, found.round) == self._round else None
