"""Which node hosts the embedded coordinator, and how another takes its place.

The voters are the host and the members of the last round. Invariants:
- A node votes for a new host only when its promise to the last one has run out, or that one has ended or agrees.
  So a host has stopped serving, and its workers are dead, before another begins.
- A node that has voted holds no replica of a lower ballot, and a candidate goes on from the latest replica that its
  quorum knows. So every record that a node has seen at one coordinator is at the next.
- A node sends its vote and any change of voters down its lifelines before it acts on them. So whoever counts it as
  ended knows all that it agreed to.
- Silence and refused connections prove nothing.
"""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from elaunch.rendezvous.protocol.joining.run import Run
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.messages import Message, Say, Turn
from elaunch.rendezvous.protocol.policy.restarts import STOPPED_STATUS, name_nodes
from elaunch.rendezvous.protocol.records import Job, Member, RoundEnd, Verdict
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.succession import messages as m
from elaunch.rendezvous.protocol.succession.calls import Calls
from elaunch.rendezvous.protocol.succession.hosting import Hosting
from elaunch.rendezvous.protocol.succession.quorum import is_quorum

FOUNDING_DELAY_S = 0.5  # in which a job that has moved can tell a node at the endpoint not to start another
_ANNOUNCE_EVERY_S = 0.2
_ANNOUNCERS = 3
_WORKERS_OUTLIVE_AGENT_S = 0.5
_STAGGER_S = 0.15  # between candidates
_SEARCH_EVERY_S = 0.1
_GOODBYE_TIMEOUT_S = 1.0
_NO_BALLOT = (0, "")


@dataclass(frozen=True)
class _End:
    ballot: m.Ballot  # the last that the node voted for
    quiet_at: float  # when its workers are gone too


class Succession:
    def __init__(self, settings: Settings, registration: Registration, run: Run) -> None:
        self.replica: m.Replica | None = None
        self.outcome: Job | None = None  # the end of our run, if it did not come from the coordinator
        self.ends: dict[str, _End] = {}  # of the voters that have provably ended
        self._settings, self._registration, self._run = settings, registration, run
        self._calls = Calls(settings.lease_ttl_s * 0.4)
        self._hosting: Hosting | None = None
        self._ballot = self._highest_ballot = _NO_BALLOT
        self._bound_until = -math.inf  # our promise to the replica's host
        self._campaign_after = -math.inf
        self._heard: dict[str, tuple[m.Standing, float]] = {}
        self._at_endpoint = False
        self._endpoint_holder: tuple[str, str] | None = (
            None  # the last node that was started there, and where
        )
        self._endpoint_node = ""  # the last that answered there
        self._replaced: tuple[str, float] | None = (
            None  # a node that has lost the endpoint, and when we saw that
        )
        self._in_touch_at = -math.inf
        self._heard_of_run = 0  # one that was alive, whether or not this node got to join it
        self._searching_since, self._searches, self._search_at = math.inf, 0, -math.inf
        self._goodbye_by = math.inf
        self._untold: dict[str, Member] = {}  # those that have yet to hear our goodbye
        self._unanswered: list[m.Called] = []
        self._commands: list[Message] = []
        self._published: m.Standing | None = None
        self._served: m.Serve | None = None
        self._seat: tuple[str, m.Ballot] | None = None
        self._followed: Member | None = None
        self._lifelines: tuple[Member, ...] = ()

    @property
    def _me(self) -> Member:
        return Member.of(self._registration.record)

    @property
    def _id(self) -> str:
        return self._registration.record.id

    def take(self, event: Message, now: float) -> None:
        match event:
            case m.Called(standing, asks):
                self._unanswered.append(event)
                if standing and self._hear(standing, now) and asks and self._goodbye_by == math.inf:
                    self._grant(standing, now)
            case m.Returned(call, standing):
                self._calls.returned(call)
                if call.member and call.standing.role == "ended":
                    self._untold.pop(call.member.id, None)
                if standing and call.member:
                    self._hear(standing, now)
                if self._hosting:
                    self._hosting.take_answer(event)
            case m.Heard(standing):
                self._hear(standing, now)
            case m.HeardAtEndpoint(standing, address):
                self._hear(standing, now, at_endpoint=True)
                self._note_endpoint_holder(standing, address, now)
            case m.Died(standing):
                if self._hear(replace(standing, joined=False), now):
                    self._note_end(standing, now, now + _WORKERS_OUTLIVE_AGENT_S)
            case m.Stored() if self._hosting and self.replica and event.opened == self.replica.opened:
                self._hosting.take_change(event)
            case m.Disconnected():
                self._registration.renew_now(now)  # If that fails, the search begins.
            case m.BoundEndpoint():
                self._at_endpoint = True
                if not self.has_begun():
                    self._found(now)

    def advance(self, turn: Turn, *, may_host: bool) -> None:
        """Takes a turn. It must come before that of the rules which use the coordinator."""
        if self._goodbye_by < math.inf:
            self._publish(turn)
            return
        if turn.now < self._registration.valid_until:
            self._in_touch_at = turn.now
        campaigns = may_host and self._campaign(turn)
        if self._hosting and self.replica and self._role() == "host":
            self.replica = self._hosting.advance(turn, self.replica, self._me, self._ended(turn))
        standing = self._publish(turn)
        if not (replica := self.replica):
            return
        self._follow(turn, replica)
        if self._hosting:
            self._serve(turn, self._hosting.serves_until, self._hosting.shown_revision)
        if self._hosting and standing.role == "host":
            self._hosting.call_others(turn, self._calls, standing, replica.lease_s)
        self._search(turn, replica, standing, campaigns)
        self._announce(turn, replica, standing)

    def stop_job(self, detail: str) -> None:
        """Ends a job that has no coordinator to give the verdict."""
        job = self._run.job if self._has_joined() else self.replica.job if self.replica else None
        if not job:
            return
        verdict = (
            job.verdict or (job.standby and job.standby.verdict) or Verdict("stopped", STOPPED_STATUS, detail)
        )
        last_end = job.last_end if verdict.outcome != "stopped" else RoundEnd(job.round, "stop", detail)
        self.outcome = self.outcome or replace(
            job,
            serial=job.serial + 1,
            phase="done",
            ending=None,
            standby=None,
            last_end=last_end,
            verdict=verdict,
        )

    def leave(self, turn: Turn, job: Job | None) -> bool:
        """Says that this node has ended, with the verdict of `job` if any. Returns whether the others know."""
        if self._goodbye_by == math.inf and (replica := self.replica):
            if not job and self._id in replica.everyone:
                self._untold = replica.everyone
            elif job and self.outcome:  # The others may have no coordinator to tell them either.
                self._untold = {
                    id: theirs.member for id, (theirs, _) in self._heard.items()
                } | replica.everyone
            self._untold = {
                id: each
                for id, each in self._untold.items()
                if each.address and id != self._id and id not in self.ends
            }
            self.outcome = job
            if self._hosting and job and replica.job and replica.job.verdict:
                self._serve(
                    turn, math.inf, math.inf
                )  # It lingers for the others, and has nothing more to guard.
            else:
                self._stop_hosting()
        self._goodbye_by = min(self._goodbye_by, turn.now + _GOODBYE_TIMEOUT_S)
        standing = self._publish(turn)
        for member in self._untold.values():
            self._calls.make(turn, member, standing, math.inf)
        return not self._untold or turn.wait_until(self._goodbye_by)

    def _hear(self, theirs: m.Standing, now: float, at_endpoint: bool = False) -> bool:
        """Takes in what another node knows. Returns whether that node is of our job."""
        replica, mine = theirs.replica, self.replica
        if not replica or theirs.node == self._id:
            return False
        if not mine or mine.founder != replica.founder:
            if not self._yields_to(theirs, replica, now, at_endpoint):
                return False
            self._start_over(_NO_BALLOT)
            mine = None
        if not mine or mine.version < replica.version:
            self.replica, self._ballot = replica, max(self._ballot, replica.ballot)
            if not mine or mine.ballot != replica.ballot:
                self._stop_hosting()
                self._bound_until = now + replica.lease_s  # Other voters may have promised as much.
        if theirs.ballot > max(self._highest_ballot, replica.ballot):
            self._campaign_after = now + replica.lease_s * 0.2  # That candidate gets its chance.
        self._highest_ballot = max(self._highest_ballot, theirs.ballot)
        self._heard[theirs.node] = theirs, now
        if theirs.role == "ended":
            self._note_end(theirs, now, now)
        if replica.job and replica.job.node_count and not replica.job.verdict and theirs.joined:
            self._heard_of_run = replica.job.run
        if theirs.outcome and theirs.outcome.run in (self._run.id, self._heard_of_run):
            self.outcome = self.outcome or theirs.outcome
        return True

    def _yields_to(self, theirs: m.Standing, replica: m.Replica, now: float, at_endpoint: bool) -> bool:
        """Returns whether to leave the job that we know of for one with another founder."""
        mine = self.replica
        if not mine or (at_endpoint and not self._has_joined() and self._id not in mine.everyone):
            return True
        if not theirs.joined or not self.has_begun():
            return theirs.joined
        # Both have had rounds, since one was founded out of the other's reach. The one that has moved is the older.
        is_stranded = now - self._in_touch_at > 2 * mine.lease_s
        is_older = (replica.ballot[0], replica.founder) > (mine.ballot[0], mine.founder)
        return theirs.in_touch and (is_stranded or is_older)

    def _grant(self, theirs: m.Standing, now: float) -> None:
        """Gives a host our promise, or a candidate our vote, if we may."""
        replica = self.replica
        assert replica
        if theirs.role == "host" and theirs.ballot == self._ballot:
            self._bound_until = now + replica.lease_s
        elif theirs.role == "candidate" and theirs.ballot > self._ballot:
            hands_back = self._hosting is not None and self._belongs_at(theirs.node, theirs.at_endpoint)
            if now >= self._free_at() or theirs.node == replica.host.id or hands_back:
                self._ballot = theirs.ballot
                self._stop_hosting()

    def _note_end(self, last: m.Standing, now: float, quiet_at: float) -> None:
        if last.node not in self.ends and self.replica and last.node in self.replica.everyone:
            self.ends[last.node] = _End(last.ballot, quiet_at)
            # Its promise to the host outlasts it, so we keep that promise in its place.
            self._bound_until = max(self._bound_until, now + self.replica.lease_s)

    def _note_endpoint_holder(self, theirs: m.Standing, address: str, now: float) -> None:
        """Notes when a new agent has the host's place at the endpoint, which the host then cannot have."""
        self._endpoint_node, job = theirs.node, self._run.job
        if not theirs.at_endpoint:
            return
        last, self._endpoint_holder = self._endpoint_holder, (theirs.node, address)
        # A name may have passed to another machine while the first still runs. That one must be unable to run alone.
        if last and last[0] != theirs.node and job and (last[1] == address or job.size.smallest > 1):
            self._replaced = last[0], now

    def _ended(self, turn: Turn) -> set[str]:
        """Returns the voters that count on neither side. One whose last vote outranks our ballot still counts."""
        if self._replaced and self.replica:
            node, since = self._replaced
            # Had the job gone on elsewhere, it would have told the new agent by now, and that one us.
            if node != self.replica.host.id:
                self._replaced = None
            elif turn.wait_until(since + self.replica.lease_s) and self._has_joined(turn.now):
                self.ends.setdefault(node, _End(_NO_BALLOT, turn.now))
        return {id for id, end in self.ends.items() if end.ballot <= self._ballot}

    def _free_at(self) -> float:
        """Returns when this node may vote against the replica's host."""
        assert self.replica
        host = self.replica.host.id
        if host == self._id:
            return self._hosting.serves_until if self._hosting else -math.inf
        if host in self.ends:
            return max(end.quiet_at for end in self.ends.values())
        return self._bound_until

    def _role(self) -> m.Role:
        if self._goodbye_by < math.inf:
            return "ended"
        if not self.replica or self._ballot[1] != self._id:
            return "follower"
        if self._ballot == self.replica.ballot:
            return "host" if self._hosting else "follower"
        return "candidate" if self._ballot >= self._highest_ballot else "follower"

    def _campaign(self, turn: Turn) -> bool:
        """Stands for election if the job needs that, and takes over on winning. Returns whether it is still trying."""
        replica, ended = self.replica, self._ended(turn)
        if not replica or self._id not in replica.everyone:
            return False
        is_free = self._hosting is not None or turn.wait_until(self._free_at())
        if self._role() != "candidate":
            if not turn.wait_until(self._campaign_at(replica, is_free)):
                return False
            # Asking first keeps a node that is merely cut off from unseating a sound host when it returns.
            willing = {
                id
                for id, (theirs, heard_at) in self._heard.items()
                if (theirs.free or replica.host.id == self._id)
                and turn.now - heard_at < replica.lease_s * 0.4
            }
            if is_free and not is_quorum(replica.electorates, {self._id, *willing}, self.ends):
                return True
            self._ballot = self._highest_ballot = max(self._ballot, self._highest_ballot)[0] + 1, self._id
            ended = self._ended(turn)
        votes = {self._id, *(id for id, (theirs, _) in self._heard.items() if theirs.ballot == self._ballot)}
        if (is_free or replica.host.id in votes) and is_quorum(replica.electorates, votes, ended):
            self._take_over(turn, replica, votes)
            return False
        return True

    def _campaign_at(self, replica: m.Replica, is_free: bool) -> float:
        if (
            self._hosting
        ):  # A voter that has voted for another candidate comes back only under a higher ballot.
            return self._campaign_after if self._highest_ballot > replica.ballot else math.inf
        record = self._registration.record
        if not is_free:
            takes_back = self._belongs_at(self._id, self._at_endpoint) and not record.leaving
            return self._campaign_after if takes_back else math.inf
        rivals = [id for id in replica.everyone if id not in self.ends and id != replica.host.id]
        place = len(rivals) if record.leaving or self._id not in rivals else rivals.index(self._id)
        return max(self._free_at(), self._campaign_after) + place * _STAGGER_S

    def _belongs_at(self, node: str, at_endpoint: bool) -> bool:
        """Returns whether the host is to hand the coordinator back to this node.

        Of two voters, neither can outvote a silent host. Only at the endpoint does a replacement prove its end.
        """
        replica = self.replica
        if not replica or replica.former or [each.id for each in replica.voters[1:]] != [node]:
            return False
        host = self._heard.get(replica.host.id)
        return at_endpoint and not (host[0].at_endpoint if host else self._at_endpoint and node != self._id)

    def _take_over(self, turn: Turn, last: m.Replica, votes: set[str]) -> None:
        electorates = {tuple(each.id for each in voters): voters for voters in last.electorates}
        replica = replace(last, ballot=self._ballot, serial=0, former=tuple(electorates.values()))
        if not self._hosting:
            job = self._carried_on(turn.now, last, votes)
            lease_s = self._settings.lease_ttl_s
            replica = replace(replica, opened=self._ballot, lease_s=lease_s, voters=(self._me,), job=job)
            self._hosting = Hosting(replica)
            self._commands.append(m.Open(replica))
            for id in last.everyone.keys() - votes:
                self._hosting.expect_no_answer(id)
        self.replica = replica

    def _carried_on(self, now: float, last: m.Replica, votes: set[str]) -> Job | None:
        """Returns the job record for a new coordinator. It holds the lead back while old leases may last."""
        if not (job := last.job):
            return None
        known = self._run.job
        # Nodes set their job clock anew only from a record whose time has changed.
        clock_s = max(job.clock_s, self._run.clock_s(now) if known and known.run == job.run else 0) + 0.001
        # A host that did not vote has ended, or has lost its promises and with them its workers.
        vacated = {last.host.id} - votes | {id for id, end in self.ends.items() if end.quiet_at <= now}
        return replace(
            job,
            restores=job.restores + 1,
            clock_s=clock_s,
            hold_until_s=clock_s + max(job.lease_ttl_s, last.lease_s),
            vacated=tuple(each.id for each in job.some_members if each.id in vacated),
        )

    def _found(self, now: float) -> None:
        ballot = 0, self._id
        self._start_over(ballot)
        self.replica = m.Replica(self._id, ballot, 0, ballot, self._settings.lease_ttl_s, (self._me,))
        self._hosting = Hosting(self.replica, first_round_at=now + FOUNDING_DELAY_S)
        self._commands.append(m.Open(self.replica))

    def _start_over(self, ballot: m.Ballot) -> None:
        self._stop_hosting()
        self._calls.forget()
        self._ballot = self._highest_ballot = ballot
        self._heard, self.ends, self._replaced = {}, {}, None

    def _stop_hosting(self) -> None:
        if self._hosting:
            self._hosting = self._served = None
            self._commands.append(m.Close())

    def _has_joined(self, now: float = -math.inf) -> bool:
        """Returns whether our run has had a round. Given the time, it also cannot have ended and been forgotten."""
        run = self._run
        is_recent = now - run.in_touch_at <= self._settings.restorable_for_s
        return run.id is not None and run.job is not None and run.job.node_count > 0 and is_recent

    def has_begun(self) -> bool:
        """Returns whether this node knows of a job that has had a round, and so stays with that job."""
        job = self.replica.job if self.replica else None
        return self._has_joined() or bool(job and job.node_count and not job.verdict)

    def _publish(self, turn: Turn) -> m.Standing:
        replica, last, role = self.replica, self._published, self._role()
        job = replica.job if replica else None
        standing = m.Standing(
            self._me,
            role,
            self._ballot,
            replica,
            free=replica is not None and turn.wait_until(self._free_at()),
            joined=self._has_joined(turn.now) and role != "ended" and not (job and job.verdict),
            in_touch=turn.now < self._registration.valid_until,
            at_endpoint=self._at_endpoint,
            outcome=self.outcome if role == "ended" else None,
        )
        if standing != last:
            self._published = standing
            turn.do(m.Publish(standing, urgent=not last or _agreed(last) != _agreed(standing)))
        turn.commands += [*self._commands, *(m.Respond(called, standing) for called in self._unanswered)]
        self._commands, self._unanswered = [], []
        return standing

    def _serve(self, turn: Turn, until: float, revision: float) -> None:
        self._registration.served_until = until
        if (order := m.Serve(until, revision)) != self._served:
            self._served = order
            turn.do(order)

    def _follow(self, turn: Turn, replica: m.Replica) -> None:
        """Has this node use the replica's coordinator, and watch the other voters if it is one."""
        registration, seat = self._registration, (replica.founder, replica.opened)
        if self._seat and seat != self._seat:
            registration.move()
            self._run.forget_revisions()
            if self.has_begun() and replica.opened[0]:
                turn.do(
                    Say(f"the coordinator has moved to node {replica.host.name} ({replica.host.address})")
                )
        self._seat, registration.coordinator_moves = seat, True
        if registration.record.address:
            registration.update(hosts_coordinator=self._hosting is not None)
        host = replica.host if self.has_begun() or self._hosting else None
        if host != self._followed:
            self._followed = host
            turn.do(m.Follow(host))
        everyone = replica.everyone
        others = (each for id, each in everyone.items() if id != self._id and id not in self.ends)
        lifelines = tuple(each for each in others if each.address) if self._id in everyone else ()
        if lifelines != self._lifelines:
            self._lifelines = lifelines
            turn.do(m.KeepLifelines(lifelines))
            # What is known of nodes that have no say any more would pile up in a long job.
            self._heard = {id: heard for id, heard in self._heard.items() if id in everyone}

    def _search(self, turn: Turn, replica: m.Replica, standing: m.Standing, campaigns: bool) -> None:
        """Asks the voters where the coordinator is, or for their votes, while this node has none or campaigns."""
        run, everyone = self._run, replica.everyone
        run.stalemate = ""
        if not campaigns and not (self.has_begun() and self._registration.error):
            self._searching_since = math.inf
            return
        self._searching_since = min(self._searching_since, turn.now)
        members = {each.id: each for each in run.job.some_members} if run.job else {}
        others = [each for id, each in (members | everyone).items() if id != self._id and id not in self.ends]
        is_urgent = turn.now - self._searching_since < 2 * replica.lease_s
        every_s = max(_SEARCH_EVERY_S if is_urgent else 1.0, 0.02 * len(others))
        if campaigns:
            for member in others:
                self._calls.make(turn, member, standing, every_s)
        elif others and standing.role != "host" and turn.wait_until(self._search_at):
            # Thousands of nodes may be searching, so each asks one voter at a time, and not all the same one.
            self._searches += 1
            self._search_at = turn.now + max(2 * every_s, self._settings.size.max_nodes / 1000)
            turn.wake_by(self._search_at)
            self._calls.make(turn, others[(int(self._id, 16) + self._searches) % len(others)], standing, 0)
        heard = {id for id, (_, at) in self._heard.items() if turn.now - at < replica.lease_s}
        silent = [each for each in others if each.id in everyone and each.id not in heard]
        if silent and not is_quorum(replica.electorates, {self._id, *heard}, self.ends):
            run.stalemate = f"{name_nodes(silent)} may be cut off and still running"

    def _announce(self, turn: Turn, replica: m.Replica, standing: m.Standing) -> None:
        """Calls the endpoint, so that a new agent there joins this job and starts no other."""
        if self._at_endpoint or self._registration.record.leaving:
            return
        everyone, holder = replica.everyone, self._endpoint_node
        # A newcomer calls too, since the agent there may have heard of the job only after they met.
        is_searching = self._searching_since < math.inf or bool(self._registration.error)
        announces = self._id in [id for id in everyone if id not in self.ends][:_ANNOUNCERS]
        if not is_searching and (not announces or holder == replica.host.id):
            return
        # The end of a voter shows on its lifeline.
        is_watched = holder in everyone and holder not in self.ends and not is_searching
        slow_s = max(1.0, self._settings.size.max_nodes / 200)
        self._calls.make(turn, None, standing, _ANNOUNCE_EVERY_S if announces and not is_watched else slow_s)


def _agreed(standing: m.Standing) -> object:
    """Returns what a node that counts this one as ended must know."""
    replica = standing.replica
    return (
        standing.role == "ended",
        standing.ballot,
        replica and (replica.founder, replica.ballot, replica.electorates),
    )
