"""The host's part: it has the voters hold each record before any node sees it, and serves while they stand by it.

Invariants:
- A change is shown only when all voters hold it, and a quorum of each former electorate does.
- A replica without `former` has voters that are in force.
- `serves_until` never passes the time at which a quorum without this host could be free to vote.
- The host alone outvotes one silent voter only if something else has answered since that one fell silent.
"""

import math
from collections.abc import Container, Sequence

from msgspec.structs import replace

from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.messages import Turn
from elaunch.rendezvous.protocol.records import Job, Member
from elaunch.rendezvous.protocol.succession.calls import Calls
from elaunch.rendezvous.protocol.succession.messages import Probe, Replica, Returned, Standing, Stored, Voters
from elaunch.rendezvous.protocol.succession.quorum import is_quorum, sole_rivals

# As shares of a lease.
_CALL_EVERY = 0.25
_PATIENCE = 0.2  # for a voter that holds up a change, before it is left out
_PROBE_TIMEOUT = 0.25
_PROMISE_COUNTS_FOR = 0.98  # since clocks differ in rate

_MAX_ENDPOINTS = 8


class Hosting:
    """One coordinator's time on this node. It shows no round before `first_round_at`."""

    def __init__(self, replica: Replica, first_round_at: float = -math.inf) -> None:
        self.serves_until = -math.inf
        self.shown_revision = 0
        self._first_round_at = first_round_at
        self._job, self._kept, self._revision = replica.job, replica.kept, 0
        self._proposed_revision = 0
        self._endpoints = replica.endpoints
        self._committed: Replica | None = None
        self._others: dict[str, Member] = {}  # all that are called
        self._holds: dict[str, Replica] = {}
        self._promised_until: dict[str, float] = {}
        self._silent_since: dict[str, float] = {}
        self._to_probe: Member | None = None
        self._outvoted: set[str] = set()  # silent voters, whose silence is not this node's fault

    def expect_no_answer(self, node: str) -> None:
        self._silent_since[node] = -math.inf

    def note_contact(self) -> None:
        """Notes that this node is not cut off, which explains only the calls that have failed by now."""
        self._outvoted |= {id for id in self._others if self._silent_since.get(id) == -math.inf}

    def note_endpoint(self, endpoint: str) -> None:
        if endpoint and endpoint not in self._endpoints and len(self._endpoints) < _MAX_ENDPOINTS:
            self._endpoints += (endpoint,)

    def take_change(self, stored: Stored) -> None:
        self._kept, self._revision = stored.kept, stored.revision
        try:
            self._job = decode("job", stored.job, Job) if stored.job else None
        except ConfigError:  # Every node that reads it says so and exits.
            self._job = None

    def take_answer(self, returned: Returned) -> None:
        call, answer, sent = returned.call, returned.standing, returned.call.standing.replica
        if not call.member or not sent or call.standing.role != "host":
            return
        id, held = call.member.id, answer.replica if answer else None
        if answer and held and (answer.ballot, held.founder) == (sent.ballot, sent.founder):
            if id not in self._holds or self._holds[id].version < sent.version:
                self._holds[id] = sent
            until = call.sent_at + _PROMISE_COUNTS_FOR * sent.lease_s
            self._promised_until[id] = max(until, self._promised_until.get(id, until))
            self._silent_since.pop(id, None)
            self._outvoted.discard(id)
        elif self._promised_until.get(id, -math.inf) < call.sent_at + _PROMISE_COUNTS_FOR * sent.lease_s:
            self.expect_no_answer(id)
            if self._others.keys() == {id} and id not in self._outvoted:
                self._to_probe = call.member

    def advance(self, turn: Turn, replica: Replica, me: Member, ended: Container[str]) -> Replica:
        """Returns the replica that the voters are to hold from now on."""
        while True:
            replica = self._propose(turn, replica, me, ended)
            if replica is self._committed or not self._is_held(replica, ended):
                break
            self._committed, self.shown_revision = replica, self._proposed_revision
            if replica.former:
                replica = replace(replica, serial=replica.serial + 1, former=())
        if self._committed:
            self.serves_until = self._backed_until(self._committed.voters, ended)
        return replica

    def call_others(self, turn: Turn, calls: Calls, standing: Standing, lease_s: float) -> None:
        if self._to_probe:
            turn.do(Probe(self._to_probe, _PROBE_TIMEOUT * lease_s))
            self._to_probe = None
        for id, member in self._others.items():
            if calls.make(turn, member, standing, _CALL_EVERY * lease_s):
                self._silent_since.setdefault(id, turn.now)
                turn.wake_by(turn.now + _PATIENCE * lease_s)

    def _propose(self, turn: Turn, replica: Replica, me: Member, ended: Container[str]) -> Replica:
        job, kept = replica.job, replica.kept
        if not (self._job and self._job.node_count) or turn.wait_until(self._first_round_at):
            job, kept, self._proposed_revision = self._job, self._kept, self._revision
            if self._committed is replica and (job, kept) == (replica.job, replica.kept):
                self.shown_revision = self._revision
        changed = (job, kept, self._endpoints) != (replica.job, replica.kept, replica.endpoints)
        wanted = job.some_members if job and job.node_count else replica.voters
        others = {member.id: member for member in wanted if member.id != me.id and member.id not in ended}
        self._others = {id: each for id, each in replica.everyone.items() if id != me.id and id not in ended}
        self._others |= others
        self._holds = {id: held for id, held in self._holds.items() if id in self._others}
        answering = {me.id} | {id for id in self._others if not self._is_overdue(turn, id, replica)}
        former = replica.former or (replica.voters,)
        # A silent voter is left out only if it holds up a change, and the others can make one without it.
        if not self._may_act(former, answering, ended) or not (changed or replica is not self._committed):
            answering.update(member.id for member in replica.voters)
        voters = (me, *(member for id, member in others.items() if id in answering))
        if voters == replica.voters and not changed:
            return replica
        proposed = replace(replica, serial=replica.serial + 1, job=job, kept=kept, endpoints=self._endpoints)
        return proposed if voters == replica.voters else replace(proposed, voters=voters, former=former)

    def _is_overdue(self, turn: Turn, node: str, replica: Replica) -> bool:
        return turn.wait_until(self._silent_since.get(node, math.inf) + _PATIENCE * replica.lease_s)

    def _is_held(self, replica: Replica, ended: Container[str]) -> bool:
        holders = {replica.host.id} | {id for id, held in self._holds.items() if held is replica}
        all_hold = all(each.id in holders for each in replica.voters)
        return all_hold and self._may_act(replica.former, holders, ended)

    def _may_act(self, electorates: Sequence[Voters], agreeing: set[str], ended: Container[str]) -> bool:
        rivals = sole_rivals(electorates, agreeing, ended)
        return is_quorum(electorates, agreeing, ended) and rivals <= self._outvoted

    def _backed_until(self, voters: Voters, ended: Container[str]) -> float:
        promises = {each.id: self._promised_until.get(each.id, -math.inf) for each in voters}
        promises[voters[0].id] = math.inf
        backers = set()
        for id in sorted(promises, key=promises.__getitem__, reverse=True):
            backers.add(id)
            if self._may_act([voters], backers, ended):
                return promises[id]
        return -math.inf
