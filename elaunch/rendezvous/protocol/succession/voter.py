"""What one node knows of the coordinator and of the other voters, and what it has promised them.

Invariants:
- The node votes for a new host only when its promise to the last one has run out, or that one has ended or agrees.
- Once it has voted, it promises nothing under a lower ballot. Within one job, its replica's version only rises.
- Silence and refused connections prove nothing. Only a node's own words, its lifeline or its replacement show its end.
"""

import math
from dataclasses import dataclass

from elaunch.rendezvous.protocol.joining.run import Run
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.messages import Finished, Message, Say
from elaunch.rendezvous.protocol.records import Job, Member
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.succession.hosting import Hosting
from elaunch.rendezvous.protocol.succession.messages import Ballot, Close, Open, Replica, Role, Standing

NO_BALLOT = (0, "")

_FOUNDING_DELAY_S = 0.5  # in which a job that has moved can tell a node at the endpoint not to start another
_CANDIDATES_CHANCE = 0.2  # as a share of a lease
_MAX_ENDED_RUNS = 32


@dataclass(frozen=True)
class End:
    ballot: Ballot  # the last that the node voted for
    quiet_at: float  # when its workers are gone too


class Voter:
    """Every node has one. It has a vote while the replica names it."""

    def __init__(self, settings: Settings, registration: Registration, run: Run) -> None:
        self.settings, self.registration, self.run = settings, registration, run
        self.id = registration.record.id
        self.replica: Replica | None = None
        self.hosting: Hosting | None = None
        self.ballot = self.highest_ballot = NO_BALLOT  # our own, and the highest that we have heard of
        self.campaign_after = -math.inf
        self.heard: dict[str, tuple[Standing, float]] = {}  # each node's latest standing, and when it came
        self.ends: dict[str, End] = {}  # of the voters that have provably ended
        self.deserted = ""  # the founder of a job whose voters have all ended
        self.outcome: Job | None = None  # the end of our run, if it did not come from the coordinator
        self.ended_runs = settings.ended_runs
        self.at_endpoint = self.has_ended = False
        self.in_touch_at = -math.inf
        self.learned_at = -math.inf  # when it first heard of the replica's job
        self.commands: list[Message] = []  # still to be given
        self._bound_until = -math.inf  # our promise to the replica's host
        self._heard_of_run = 0  # one that was alive, whether or not this node got to join it
        self._foundings = 0

    @property
    def me(self) -> Member:
        return Member.of(self.registration.record)

    @property
    def role(self) -> Role:
        if self.has_ended:
            return "ended"
        if not self.replica or self.ballot[1] != self.id:
            return "follower"
        if self.ballot == self.replica.ballot:
            return "host" if self.hosting else "follower"
        return "candidate" if self.ballot >= self.highest_ballot else "follower"

    @property
    def abstaining(self) -> set[str]:
        """The voters that count on neither side. One whose last vote outranks our ballot still counts against it."""
        return {id for id, end in self.ends.items() if end.ballot <= self.ballot}

    @property
    def free_at(self) -> float:
        """When this node may vote against the replica's host."""
        assert self.replica
        host = self.replica.host.id
        if host == self.id:
            return self.hosting.serves_until if self.hosting else -math.inf
        if host in self.ends:
            return max(end.quiet_at for end in self.ends.values())
        return self._bound_until

    @property
    def has_begun(self) -> bool:
        """Whether this node knows of a job that has had a round and may go on, and so stays with that job."""
        if not self.replica or self.replica.founder == self.deserted:
            return False
        job = self.replica.job
        return self.has_joined() or bool(job and job.node_count and not job.verdict)

    def has_joined(self, now: float = -math.inf) -> bool:
        """Returns whether our run has had a round. Given the time, it also cannot have ended and been forgotten."""
        run = self.run
        is_recent = now - run.in_touch_at <= self.settings.restorable_for_s
        return run.id is not None and run.job is not None and run.job.node_count > 0 and is_recent

    def hear(self, theirs: Standing, now: float, *, from_endpoint: bool = False) -> bool:
        """Takes in what another node knows. Returns whether that node is of our job."""
        replica, mine = theirs.replica, self.replica
        self._note_ended_runs(theirs.ended_runs, now)
        if not replica or theirs.node == self.id:
            return False
        if (run := _open_run(replica)) in self.ended_runs and run != self.run.id:
            return False
        if mine and theirs.deserted == mine.founder:
            self.deserted = mine.founder
        if not mine or mine.founder != replica.founder:
            if not self._yields_to(theirs, replica, now, from_endpoint):
                return False
            if self.hosting and theirs.joined:
                self.commands.append(
                    Say(f"job {self.settings.job_id} still has nodes elsewhere, so this one joins them")
                )
            self._start_over(NO_BALLOT)
            mine, self.learned_at = None, now
        if not mine or mine.version < replica.version:
            self.replica, self.ballot = replica, max(self.ballot, replica.ballot)
            if not mine or mine.ballot != replica.ballot:
                self.stop_hosting()
                self._bound_until = now + replica.lease_s  # Other voters may have promised as much.
        if theirs.ballot > max(self.highest_ballot, replica.ballot):
            self.campaign_after = now + _CANDIDATES_CHANCE * replica.lease_s
        self.highest_ballot = max(self.highest_ballot, theirs.ballot)
        self.heard[theirs.node] = theirs, now
        if self.hosting:
            self.hosting.note_endpoint(theirs.endpoint)
            self.hosting.note_contact()
        if theirs.role == "ended":
            self.note_end(theirs.node, End(theirs.ballot, now), now)
        if theirs.joined and replica.job:
            self._heard_of_run = replica.job.run
        if theirs.outcome and theirs.outcome.run in (self.run.id, self._heard_of_run):
            self.outcome = self.outcome or theirs.outcome
        return True

    def grant(self, theirs: Standing, now: float) -> None:
        """Gives a host our promise, or a candidate our vote, if we may. Call it after `hear`."""
        assert self.replica
        if theirs.role == "host" and theirs.ballot == self.ballot:
            self._bound_until = now + self.replica.lease_s
        elif theirs.role == "candidate" and theirs.ballot > self.ballot:
            hands_back = self.hosting is not None and self.belongs_at(theirs.node, theirs.at_endpoint)
            if now >= self.free_at or theirs.node == self.replica.host.id or hands_back:
                self.ballot = theirs.ballot
                self.stop_hosting()

    def note_end(self, node: str, end: End, now: float) -> None:
        if node not in self.ends and (replica := self.replica) and node in replica.everyone:
            self.ends[node] = end
            # Its promise to the host outlasts it, so we keep that promise in its place.
            self._bound_until = max(self._bound_until, now + replica.lease_s)
            if replica.everyone.keys() <= self.ends.keys():
                self.deserted = replica.founder

    def belongs_at(self, node: str, at_endpoint: bool) -> bool:
        """Returns whether the host is to hand the coordinator back to this node.

        Of two voters, neither can outvote a silent host. Only at the endpoint does a replacement prove its end.
        """
        replica = self.replica
        if not replica or replica.former or [each.id for each in replica.voters[1:]] != [node]:
            return False
        host = self.heard.get(replica.host.id)
        return at_endpoint and not (host[0].at_endpoint if host else self.at_endpoint and node != self.id)

    def found(self, now: float) -> None:
        """Begins to host an empty coordinator."""
        ballot, self._foundings = (0, self.id), self._foundings + 1
        self._start_over(ballot)
        endpoints = self.replica.endpoints if self.replica else ()
        founder = f"{self.id}.{self._foundings}"
        replica = Replica(
            founder, ballot, 0, ballot, self.settings.lease_ttl_s, (self.me,), endpoints=endpoints
        )
        self.start_hosting(replica, first_round_at=now + _FOUNDING_DELAY_S)
        # A round that is sealed, though not yet shown, could no longer wait for company.
        self.run.alone_from = max(self.run.alone_from, now + _FOUNDING_DELAY_S)

    def start_hosting(self, replica: Replica, first_round_at: float = -math.inf) -> Hosting:
        self.replica, self.hosting = replica, Hosting(replica, first_round_at)
        self.hosting.note_endpoint(self.settings.endpoint)
        self.commands.append(Open(replica))
        return self.hosting

    def stop_hosting(self) -> None:
        if self.hosting:
            self.hosting = None
            self.commands.append(Close())

    def _note_ended_runs(self, runs: tuple[int, ...], now: float) -> None:
        """Drops a run that has had its verdict elsewhere. A node that took part has that job's command, and exits."""
        self.ended_runs = tuple(dict.fromkeys(self.ended_runs + runs))[:_MAX_ENDED_RUNS]
        if not self.replica or (run := _open_run(self.replica)) not in self.ended_runs:
            return
        if not self.has_joined() or self.run.id != run:
            self.deserted = self.replica.founder
        elif not self.outcome and (self.registration.error or now >= self.registration.valid_until):
            why = f"this node was out of touch while its run of job {self.settings.job_id} ended."
            self.run.problem = Finished(problem="expired", why=f"{why} It stays out of the next.")

    def _yields_to(self, theirs: Standing, replica: Replica, now: float, from_endpoint: bool) -> bool:
        """Returns whether to leave the job that we know of for one with another founder."""
        if replica.founder == self.deserted:
            return False
        if not (mine := self.replica) or mine.founder == self.deserted:
            return True
        if from_endpoint and not self.has_joined() and self.id not in mine.everyone:
            return True
        if not theirs.joined or not self.has_begun:
            return theirs.joined
        # Both have had rounds, since one was founded out of the other's reach. The one that has moved is the older.
        is_stranded = now - self.in_touch_at > 2 * mine.lease_s
        is_older = (replica.ballot[0], replica.founder) > (mine.ballot[0], mine.founder)
        return theirs.in_touch and (is_stranded or is_older)

    def _start_over(self, ballot: Ballot) -> None:
        known, held = self.run.job, self.replica.job if self.replica else None
        if known and held and held.run == known.run == self.run.id and held.serial > known.serial:
            # It is the record to restore, though the coordinator never got to show it here.
            self.run.job = held
        self.stop_hosting()
        self.ballot = self.highest_ballot = ballot
        self.heard, self.ends = {}, {}


def _open_run(replica: Replica) -> int | None:
    """Returns the id of the replica's run, unless the replica has the verdict."""
    return replica.job.run if replica.job and not replica.job.verdict else None
