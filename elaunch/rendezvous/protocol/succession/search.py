"""How a node finds a coordinator that has moved, and keeps in touch with whoever is at the endpoint."""

import math

from elaunch.rendezvous.protocol.messages import Turn
from elaunch.rendezvous.protocol.policy.restarts import name_nodes
from elaunch.rendezvous.protocol.succession.calls import Calls
from elaunch.rendezvous.protocol.succession.messages import Replica, Standing
from elaunch.rendezvous.protocol.succession.quorum import is_quorum, sole_rivals
from elaunch.rendezvous.protocol.succession.voter import NO_BALLOT, End, Voter

_ANNOUNCERS = 3
_ANNOUNCE_EVERY_S = 0.2
_URGENT_EVERY_S = 0.1
_CALM_EVERY_S = 1.0
# A voter, and the node at the endpoint, get about this many calls a second at most.
_VOTERS_CALLS = 50
_CROWDS_CALLS = 200


class Search:
    def __init__(self, voter: Voter, calls: Calls) -> None:
        self._voter, self._calls = voter, calls
        self._since = math.inf
        self._asked, self._ask_at = 0, -math.inf
        self._holders: dict[str, str] = {}  # the node that last answered at each endpoint; our own is ""
        # The last node that was started at the endpoint, and the address that it had.
        self._endpoint_owner = ("", "")
        self._replaced: set[str] = set()  # earlier owners
        self._replaced_at = math.inf

    def note_endpoint(self, theirs: Standing, address: str, now: float) -> None:
        self._holders[""], job = theirs.node, self._voter.run.job
        if not theirs.at_endpoint:
            return
        (owner, its_address), self._endpoint_owner = self._endpoint_owner, (theirs.node, address)
        # A name may have passed to another machine while the first still runs. That one must be unable to run alone.
        if owner != theirs.node and job and (its_address == address or job.size.smallest > 1):
            self._replaced, self._replaced_at = (self._replaced | {owner}) - {theirs.node}, now

    def note_answer(self, endpoint: str, theirs: Standing | None) -> None:
        self._holders[endpoint] = theirs.node if theirs else ""

    @property
    def ended(self) -> tuple[str, ...]:
        """The voters that have provably ended, or whose place at the endpoint another agent has."""
        voter = self._voter
        everyone = voter.replica.everyone if voter.replica else ()
        return tuple(id for id in everyone if id in voter.ends or id in self._replaced)

    @property
    def has_voter_at_endpoint(self) -> bool:
        return self._voter.at_endpoint or self._is_voter_left(self._holders.get("", ""))

    def end_replaced_host(self, turn: Turn) -> None:
        """Counts a silent host as ended once another agent has had its place at the endpoint for a lease.

        Had the job gone on elsewhere, it would have told that agent by then, and that one us.
        """
        voter, replica = self._voter, self._voter.replica
        if not replica or (host := replica.host.id) not in self._replaced:
            return
        since = max(self._replaced_at, voter.heard[host][1] if host in voter.heard else -math.inf)
        owner, heard_at = voter.heard.get(self._endpoint_owner[0], (None, -math.inf))
        if (
            owner
            and not owner.in_touch
            and heard_at >= since + replica.lease_s
            and voter.has_joined(turn.now)
        ):
            voter.note_end(host, End(NO_BALLOT, turn.now), turn.now)

    def forget_dead_job(self, turn: Turn) -> None:
        """Frees a new agent at the endpoint from a job that it never got to join, and that cannot be running.

        That holds if no voter answers any more, and those that may still live are too few for a round.
        """
        voter, replica = self._voter, self._voter.replica
        if not (voter.at_endpoint and replica and replica.job and voter.has_begun):
            return
        if voter.has_joined() or voter.id in replica.everyone or not voter.heard:
            return
        ended = {*voter.ends, *(id for theirs, _ in voter.heard.values() for id in theirs.ended)}
        last_word_at = max((at for id, (_, at) in voter.heard.items() if id in replica.everyone), default=0)
        if len(replica.everyone.keys() - ended) < replica.job.size.smallest and turn.wait_until(
            max(last_word_at, voter.learned_at) + 2 * replica.lease_s
        ):
            voter.deserted = replica.founder

    def ask_voters(self, turn: Turn, replica: Replica, standing: Standing, campaigns: bool) -> None:
        """Asks where the coordinator is, or for votes, while this node has no coordinator or campaigns."""
        voter, run, everyone = self._voter, self._voter.run, replica.everyone
        run.stalemate = ""
        if not campaigns and not (voter.has_begun and voter.registration.error):
            self._since = math.inf
            return
        self._since = min(self._since, turn.now)
        members = {each.id: each for each in run.job.some_members} if run.job else {}
        others = [
            each for id, each in (members | everyone).items() if id != voter.id and id not in voter.ends
        ]
        is_urgent = turn.now - self._since < 2 * replica.lease_s
        every_s = max(_URGENT_EVERY_S if is_urgent else _CALM_EVERY_S, len(others) / _VOTERS_CALLS)
        if campaigns:
            for member in others:
                self._calls.make(turn, member, standing, every_s)
        elif others and standing.role != "host" and turn.wait_until(self._ask_at):
            # Thousands of nodes may be searching, so each asks one voter at a time, and not all the same one.
            self._asked += 1
            self._ask_at = turn.now + max(2 * every_s, self._crowds_pause_s / len(others))
            turn.wake_by(self._ask_at)
            self._calls.make(turn, others[(int(voter.id, 16) + self._asked) % len(others)], standing, 0)
        heard = {id for id, (_, at) in voter.heard.items() if turn.now - at < replica.lease_s}
        silent = [each for each in others if each.id in everyone and each.id not in heard]
        if silent and not is_quorum(replica.electorates, {voter.id, *heard}, voter.ends):
            run.stalemate = f"{name_nodes(silent)} may be cut off and still running"
        elif silent and voter.hosting and sole_rivals(replica.electorates, {voter.id, *heard}, voter.ends):
            run.stalemate = (
                f"nothing answers at {name_nodes(silent)}, so this node may be the one that is cut off "
                "(start another node to go on; with etcd, one of two is enough)"
            )

    def call_endpoints(self, turn: Turn, replica: Replica, standing: Standing) -> None:
        """Calls the job's endpoints, so that a new agent at one of them joins this job and starts no other."""
        voter, settings = self._voter, self._voter.settings
        announces = voter.id in [id for id in replica.everyone if id not in voter.ends][:_ANNOUNCERS]
        slow_s = max(_CALM_EVERY_S, self._crowds_pause_s)
        for endpoint in replica.endpoints if announces else ():
            if endpoint != settings.endpoint:
                is_watched = self._is_voter_left(self._holders.get(endpoint, ""))
                self._calls.make(turn, None, standing, slow_s if is_watched else _ANNOUNCE_EVERY_S, endpoint)
        holder = self._holders.get("", "")
        # A newcomer calls too, since the agent there may have heard of the job only after they met.
        is_searching = self._since < math.inf or bool(voter.registration.error)
        is_needed = is_searching or (announces and (holder != replica.host.id or settings.endpoint_is_name))
        if is_needed and not voter.at_endpoint:
            is_watched = self._is_voter_left(holder) and not is_searching  # Its end shows on its lifeline.
            self._calls.make(
                turn, None, standing, _ANNOUNCE_EVERY_S if announces and not is_watched else slow_s
            )

    def _is_voter_left(self, node: str) -> bool:
        voter = self._voter
        return voter.replica is not None and node in voter.replica.everyone and node not in voter.ends

    @property
    def _crowds_pause_s(self) -> float:
        return self._voter.settings.size.max_nodes / _CROWDS_CALLS
