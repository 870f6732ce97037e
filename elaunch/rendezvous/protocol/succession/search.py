"""How a node finds a coordinator that has moved, and keeps in touch with whoever is at the endpoint."""

import math

from elaunch.rendezvous.protocol.messages import Turn
from elaunch.rendezvous.protocol.policy.restarts import name_nodes
from elaunch.rendezvous.protocol.succession.calls import Calls
from elaunch.rendezvous.protocol.succession.messages import Replica, Standing
from elaunch.rendezvous.protocol.succession.quorum import is_quorum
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
        self._endpoint_node = ""  # the last that answered there
        # The last node that was started at the endpoint, and the address that it had.
        self._endpoint_owner = ("", "")
        self._replaced: set[str] = set()  # earlier owners
        self._replaced_at = math.inf

    def note_endpoint(self, theirs: Standing, address: str, now: float) -> None:
        self._endpoint_node, job = theirs.node, self._voter.run.job
        if not theirs.at_endpoint:
            return
        (owner, its_address), self._endpoint_owner = self._endpoint_owner, (theirs.node, address)
        # A name may have passed to another machine while the first still runs. That one must be unable to run alone.
        if owner != theirs.node and job and (its_address == address or job.size.smallest > 1):
            self._replaced, self._replaced_at = (self._replaced | {owner}) - {theirs.node}, now

    def end_replaced_host(self, turn: Turn) -> None:
        """Counts the host as ended once another agent has had its place at the endpoint for a lease.

        Had the job gone on elsewhere, it would have told that agent by then, and that one us.
        """
        voter, replica = self._voter, self._voter.replica
        if not replica or replica.host.id not in self._replaced:
            return
        if turn.wait_until(self._replaced_at + replica.lease_s) and voter.has_joined(turn.now):
            voter.note_end(replica.host.id, End(NO_BALLOT, turn.now), turn.now)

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

    def call_endpoint(self, turn: Turn, replica: Replica, standing: Standing) -> None:
        """Calls the endpoint, so that a new agent there joins this job and starts no other."""
        voter, holder = self._voter, self._endpoint_node
        if voter.at_endpoint or voter.registration.record.leaving:
            return
        left = [id for id in replica.everyone if id not in voter.ends]
        announces = voter.id in left[:_ANNOUNCERS]
        # A newcomer calls too, since the agent there may have heard of the job only after they met.
        is_searching = self._since < math.inf or bool(voter.registration.error)
        if not is_searching and (not announces or holder == replica.host.id):
            return
        is_watched = holder in left and not is_searching  # The end of a voter shows on its lifeline.
        slow_s = max(_CALM_EVERY_S, self._crowds_pause_s)
        self._calls.make(turn, None, standing, _ANNOUNCE_EVERY_S if announces and not is_watched else slow_s)

    @property
    def _crowds_pause_s(self) -> float:
        return self._voter.settings.size.max_nodes / _CROWDS_CALLS
