"""How a voter stands for election, and takes the coordinator over.

Invariants:
- It wins only with a quorum of every electorate of the latest replica that those voters know, and goes on from that.
- The new coordinator's lead is held back for as long as a lease of the old one may keep workers alive.
"""

import math

from msgspec.structs import replace

from elaunch.rendezvous.protocol.messages import Turn
from elaunch.rendezvous.protocol.records import Job
from elaunch.rendezvous.protocol.succession.messages import Replica
from elaunch.rendezvous.protocol.succession.quorum import is_quorum
from elaunch.rendezvous.protocol.succession.voter import Voter

_STAGGER_S = 0.15  # between candidates
_FRESH_FOR = 0.4  # as a share of a lease


def campaign(turn: Turn, voter: Voter) -> bool:
    """Stands for election if the job needs that, and takes over on winning. Returns whether it is still trying."""
    replica = voter.replica
    if not replica or voter.id not in replica.everyone:
        return False
    is_free = voter.hosting is not None or turn.wait_until(voter.free_at)
    if voter.role != "candidate":
        if not turn.wait_until(_stands_at(voter, replica, is_free)):
            return False
        # Asking first keeps a node that is merely cut off from unseating a sound host when it returns.
        if is_free and not is_quorum(replica.electorates, _willing(voter, replica, turn.now), voter.ends):
            return True
        voter.ballot = voter.highest_ballot = max(voter.ballot, voter.highest_ballot)[0] + 1, voter.id
    votes = {voter.id, *(id for id, (theirs, _) in voter.heard.items() if theirs.ballot == voter.ballot)}
    if (is_free or replica.host.id in votes) and is_quorum(replica.electorates, votes, voter.abstaining):
        _take_over(voter, replica, votes, turn.now)
        return False
    return True


def _stands_at(voter: Voter, replica: Replica, is_free: bool) -> float:
    is_leaving = voter.registration.record.leaving
    if voter.hosting:
        # A voter that has voted for another candidate comes back only under a higher ballot.
        return voter.campaign_after if voter.highest_ballot > replica.ballot else math.inf
    if not is_free:
        takes_back = voter.belongs_at(voter.id, voter.at_endpoint) and not is_leaving
        return voter.campaign_after if takes_back else math.inf
    rivals = [id for id in replica.everyone if id not in voter.ends and id != replica.host.id]
    place = len(rivals) if is_leaving or voter.id not in rivals else rivals.index(voter.id)
    return max(voter.free_at, voter.campaign_after) + place * _STAGGER_S


def _willing(voter: Voter, replica: Replica, now: float) -> set[str]:
    """Returns the nodes that would vote for this one, by what they have just said."""
    fresh = (theirs for theirs, at in voter.heard.values() if now - at < _FRESH_FOR * replica.lease_s)
    return {voter.id, *(theirs.node for theirs in fresh if theirs.free or replica.host.id == voter.id)}


def _take_over(voter: Voter, last: Replica, votes: set[str], now: float) -> None:
    electorates = {tuple(each.id for each in voters): voters for voters in last.electorates}
    voter.replica = replace(last, ballot=voter.ballot, serial=0, former=tuple(electorates.values()))
    if voter.hosting:
        return  # It keeps its keys.
    job = last.job and _carried_on(voter, last, last.job, votes, now)
    lease_s = voter.settings.lease_ttl_s
    replica = replace(voter.replica, opened=voter.ballot, lease_s=lease_s, voters=(voter.me,), job=job)
    hosting = voter.start_hosting(replica)
    for id in last.everyone.keys() - votes:
        hosting.expect_no_answer(id)


def _carried_on(voter: Voter, last: Replica, job: Job, votes: set[str], now: float) -> Job:
    """Returns the job record for a new coordinator."""
    known = voter.run.job
    # Nodes set their job clock anew only from a record whose time has changed.
    clock_s = max(job.clock_s, voter.run.clock_s(now) if known and known.run == job.run else 0) + 0.001
    # A host that did not vote has ended, or has lost its promises and with them its workers.
    vacated = {last.host.id} - votes | {id for id, end in voter.ends.items() if end.quiet_at <= now}
    return replace(
        job,
        restores=job.restores + 1,
        clock_s=clock_s,
        hold_until_s=clock_s + max(job.lease_ttl_s, last.lease_s),
        vacated=tuple(each.id for each in job.some_members if each.id in vacated),
    )
