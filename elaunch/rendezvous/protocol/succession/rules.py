"""One node's part in moving the embedded coordinator. The voters are its host and the members of the last round.

Invariants:
- A host has stopped serving, and its workers are dead, before another begins without its consent.
- Every record that a node has seen at one coordinator is at the next.
- A node sends its vote and any change of voters down its lifelines before it acts on them. So whoever counts it as
  ended knows all that it agreed to.
"""

import math
from collections.abc import Container

from msgspec.structs import replace

from elaunch.rendezvous.protocol.joining.run import Run
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.messages import Message, Say, Turn
from elaunch.rendezvous.protocol.policy.restarts import STOPPED_STATUS
from elaunch.rendezvous.protocol.records import Job, Member, RoundEnd, Verdict
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.succession import messages as m
from elaunch.rendezvous.protocol.succession.calls import Calls
from elaunch.rendezvous.protocol.succession.campaign import campaign
from elaunch.rendezvous.protocol.succession.hosting import Hosting
from elaunch.rendezvous.protocol.succession.search import Search
from elaunch.rendezvous.protocol.succession.voter import End, Voter

_CALL_TIMEOUT = 0.4  # as a share of a lease
_WORKERS_OUTLIVE_AGENT_S = 0.5
_GOODBYE_TIMEOUT_S = 1.0


class Succession:
    def __init__(self, settings: Settings, registration: Registration, run: Run) -> None:
        self._settings, self._registration, self._run = settings, registration, run
        self._voter = Voter(settings, registration, run)
        self._calls = Calls(_CALL_TIMEOUT * settings.lease_ttl_s)
        self._search = Search(self._voter, self._calls)
        self._goodbye_by = math.inf
        self._untold: dict[str, Member | None] = {}  # the callees that have yet to hear our goodbye
        self._unanswered: list[m.Called] = []
        self._notice: tuple[m.ShutOut, float] | None = None  # the last, and when it came
        self._has_company = False  # another node has called, and so has our secret
        # The rest is what the last command of each kind said.
        self._published: m.Standing | None = None
        self._served: tuple[Hosting, m.Serve] | None = None
        self._seat: tuple[str, m.Ballot] | None = None
        self._followed: Member | None = None
        self._lifelines: tuple[Member, ...] = ()

    @property
    def has_begun(self) -> bool:
        return self._voter.has_begun

    @property
    def ended(self) -> Container[str]:
        return self._voter.ends

    @property
    def outcome(self) -> Job | None:
        """The last record of our run, if that has ended without word from the coordinator."""
        return self._voter.outcome

    def take(self, event: Message, now: float) -> None:
        voter = self._voter
        match event:
            case m.Called(standing, asks):
                self._unanswered.append(event)
                self._has_company |= standing is not None and standing.node != voter.id
                if standing and voter.hear(standing, now) and asks and not voter.has_ended:
                    voter.grant(standing, now)
            case m.Returned(call, standing):
                self._calls.returned(call)
                if call.standing.role == "ended":
                    self._untold.pop(call.callee, None)
                if call.endpoint:
                    self._search.note_answer(call.endpoint, standing)
                if standing and call.callee:
                    voter.hear(standing, now)
                if voter.hosting:
                    voter.hosting.take_answer(event)
            case m.Reached() if voter.hosting:
                voter.hosting.note_contact()
            case m.Heard(standing):
                voter.hear(standing, now)
            case m.HeardAtEndpoint(standing, address):
                voter.hear(standing, now, from_endpoint=True)
                self._search.note_endpoint(standing, address, now)
            case m.Died(last) if voter.hear(replace(last, joined=False), now):
                voter.note_end(last.node, End(last.ballot, now + _WORKERS_OUTLIVE_AGENT_S), now)
            case m.Stored() if voter.hosting and voter.replica and event.opened == voter.replica.opened:
                voter.hosting.take_change(event)
            case m.Disconnected():
                self._registration.renew_now(now)  # If that fails, the search begins.
            case m.ShutOut():
                self._notice = event, now
            case m.BoundEndpoint():
                voter.at_endpoint = True
                if not voter.has_begun:
                    voter.found(now)

    def advance(self, turn: Turn, *, may_host: bool) -> None:
        """Takes a turn. It must come before that of the rules which use the coordinator."""
        voter = self._voter
        if voter.has_ended:
            self._publish(turn)
            return
        if turn.now < self._registration.valid_until:
            voter.in_touch_at = turn.now
        self._search.end_replaced_host(turn)
        self._search.forget_dead_job(turn)
        if (
            voter.at_endpoint
            and voter.replica
            and voter.replica.founder == voter.deserted
            and not voter.outcome
        ):
            voter.found(turn.now)  # The nodes that are left restore the job's record there.
        self._stand_back(turn)
        campaigns = may_host and not (voter.outcome or self._run.is_shut_out) and campaign(turn, voter)
        if voter.hosting and voter.replica and voter.role == "host":
            voter.replica = voter.hosting.advance(turn, voter.replica, voter.me, voter.abstaining)
        standing = self._publish(turn)
        if not (replica := voter.replica):
            return
        self._follow(turn, replica)
        self._keep_lifelines(turn, replica)
        if hosting := voter.hosting:
            self._serve(turn, hosting, m.Serve(hosting.serves_until, hosting.shown_revision))
            if standing.role == "host":
                hosting.call_others(turn, self._calls, standing, replica.lease_s)
        self._search.ask_voters(turn, replica, standing, campaigns)
        self._search.call_endpoints(turn, replica, standing)

    def stop_job(self, detail: str) -> None:
        """Ends a job that has no coordinator to give the verdict."""
        voter = self._voter
        job = self._run.job if voter.has_joined() else voter.replica.job if voter.replica else None
        if not job or voter.outcome:
            return
        if not (verdict := job.verdict or (job.standby and job.standby.verdict)):
            verdict = Verdict("stopped", STOPPED_STATUS, detail)
            job = replace(job, last_end=RoundEnd(job.round, "stop", detail))
        job = replace(job, phase="done", ending=None, standby=None, verdict=verdict)
        voter.outcome = replace(job, serial=job.serial + 1, decided_by="")

    def leave(self, turn: Turn, job: Job | None) -> bool:
        """Says that this node has ended, with the verdict of `job` if any. Returns whether the others know."""
        voter = self._voter
        if not voter.has_ended:
            self._untold = {id: each for id, each in self._whom_to_tell(job).items() if each.address}
            is_voter = voter.replica is not None and voter.id in voter.replica.everyone
            if is_voter and not job and not self._search.has_voter_at_endpoint:
                # A new agent there may have heard of the job, and have no lifeline yet.
                self._untold[""] = None
            voter.has_ended, voter.outcome, self._goodbye_by = True, job, turn.now + _GOODBYE_TIMEOUT_S
            if voter.hosting and job and voter.replica and voter.replica.job and voter.replica.job.verdict:
                # It lingers for the others, and has nothing more to guard.
                self._serve(turn, voter.hosting, m.Serve(math.inf, math.inf))
            else:
                voter.stop_hosting()
        standing = self._publish(turn)
        for member in self._untold.values():
            self._calls.make(turn, member, standing, math.inf)
        return not self._untold or turn.wait_until(self._goodbye_by)

    def _stand_back(self, turn: Turn) -> None:
        """Hosts no new job for as long as a caller keeps saying that the job runs elsewhere."""
        voter, run = self._voter, self._run
        if not self._notice:
            return
        notice, came_at = self._notice
        is_void = voter.has_begun or (notice.is_refutable and self._has_company)
        if not is_void and not turn.wait_until(came_at + self._settings.lease_ttl_s):
            run.is_shut_out = True
            voter.stop_hosting()
            return
        if run.is_shut_out and not voter.has_begun:
            voter.found(turn.now)
        self._notice, run.is_shut_out = None, False

    def _whom_to_tell(self, job: Job | None) -> dict[str, Member]:
        voter = self._voter
        nodes = voter.replica.everyone if voter.replica else {}
        if job and voter.outcome:  # They may have no coordinator to give them the verdict either.
            nodes |= {id: theirs.member for id, (theirs, _) in voter.heard.items()}
        elif job or voter.id not in nodes:
            return {}
        return {id: each for id, each in nodes.items() if id != voter.id and id not in voter.ends}

    def _publish(self, turn: Turn) -> m.Standing:
        voter, last = self._voter, self._published
        job = voter.replica.job if voter.replica else None
        standing = m.Standing(
            voter.me,
            voter.role,
            voter.ballot,
            voter.replica,
            free=voter.replica is not None and turn.wait_until(voter.free_at),
            joined=voter.has_joined(turn.now) and not (voter.has_ended or (job and job.verdict)),
            in_touch=turn.now < self._registration.valid_until,
            at_endpoint=voter.at_endpoint,
            deserted=voter.deserted,
            endpoint=self._settings.endpoint,
            ended=self._search.ended,
            outcome=voter.outcome if voter.has_ended else None,
            ended_runs=voter.ended_runs,
        )
        if standing != last:
            self._published = standing
            turn.do(m.Publish(standing, urgent=not last or _agreed(last) != _agreed(standing)))
        turn.commands += [*voter.commands, *(m.Respond(called, standing) for called in self._unanswered)]
        voter.commands, self._unanswered = [], []
        return standing

    def _serve(self, turn: Turn, hosting: Hosting, order: m.Serve) -> None:
        self._registration.served_until = order.until
        if (hosting, order) != self._served:
            self._served = hosting, order
            turn.do(order)

    def _follow(self, turn: Turn, replica: m.Replica) -> None:
        """Has this node use the replica's coordinator."""
        voter, registration, seat = self._voter, self._registration, (replica.founder, replica.opened)
        if self._seat and seat != self._seat:
            registration.move()
            self._run.forget_revisions()
            if voter.has_begun and replica.opened[0]:
                where = f"node {replica.host.name} ({replica.host.address})"
                turn.do(Say(f"the coordinator has moved to {where}"))
        self._seat, registration.coordinator_moves = seat, True
        if registration.record.address:
            registration.update(hosts_coordinator=voter.hosting is not None)
        host = replica.host if voter.has_begun or voter.hosting else None
        if host != self._followed:
            self._followed = host
            turn.do(m.Follow(host))

    def _keep_lifelines(self, turn: Turn, replica: m.Replica) -> None:
        """Watches the voters. The node at the endpoint, and in a small job all others, must learn if none is left."""
        voter, everyone = self._voter, replica.everyone
        is_small = self._settings.size.max_nodes <= self._settings.max_listed_nodes
        watches = voter.id in everyone or voter.at_endpoint or is_small
        others = (each for id, each in everyone.items() if id != voter.id and id not in voter.ends)
        lifelines = tuple(each for each in others if each.address) if watches else ()
        if lifelines != self._lifelines:
            self._lifelines = lifelines
            turn.do(m.KeepLifelines(lifelines))
            # What is known of other nodes would pile up in a long job.
            voter.heard = {id: heard for id, heard in voter.heard.items() if id in everyone}
            self._calls.forget_all_but({*everyone, *replica.endpoints})


def _agreed(standing: m.Standing) -> object:
    """Returns what a node that counts this one as ended must know."""
    replica = standing.replica
    voters = replica and (replica.founder, replica.ballot, replica.electorates)
    return standing.role == "ended", standing.ballot, voters
