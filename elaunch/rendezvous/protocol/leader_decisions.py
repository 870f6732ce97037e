"""The lead's decisions: from the job record and the nodes' records to the next job record."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from elaunch.rendezvous.protocol.messages import Turn
from elaunch.rendezvous.protocol.rank_assignment import seat, sits_out_until_s
from elaunch.rendezvous.protocol.records import Ending, Job, Member, Node, Reason, Verdict
from elaunch.rendezvous.protocol.restart_policy import judge, name_nodes
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.takeover import Takeover


class MemberStates:
    """One round's members, sorted by what their records say."""

    def __init__(self, job: Job, live: dict[str, Node], kept: Sequence[Node]) -> None:
        self.live: list[Node] = []
        self.speaking: list[Node] = []  # their records are about this round
        self.missing: list[Member] = []  # no key, and no report left behind
        left_behind = {node.id: node for node in kept if (node.run, node.round) == (job.run, job.round)}
        for member in job.members:
            node = live.get(member.id)
            if node and node.run == job.run and node.round > job.round and node.free:
                node = None  # it has been through a round that the coordinator forgot
            if node:
                self.live.append(node)
            node = node or left_behind.get(member.id)
            if node is None:
                self.missing.append(member)
            elif node.round == job.round and node.run == job.run:
                self.speaking.append(node)
        self.succeeded = [n for n in self.speaking if n.report and n.report.outcome == "succeeded"]
        self.settled = {node.id for node in self.speaking if node.report and node.free}
        self.bridged = any(node.bridging for node in self.live)


class LeaderDecisions:
    """What it remembers only delays decisions, so another node can take over with an empty one."""

    def __init__(self, settings: Settings, node: str, now: float) -> None:
        self.takeover: Takeover | None = None
        self.ready_count = 0
        self.last_arrival_at = -math.inf
        self._settings, self._node, self._began_at = settings, node, now
        self._missed_since: float | None = None
        self._waiting: set[str] = set()
        self._viable_since: float | None = None
        self._serial = -1

    def decide(self, turn: Turn, job: Job, live: dict[str, Node], kept: Sequence[Node]) -> Job | None:
        """`job.clock_s` is now, and `live` is in order of arrival."""
        if job.serial != self._serial:
            self._serial, self._viable_since, self._missed_since = job.serial, None, None
        ready = [node for node in live.values() if _is_ready(node, job)]
        members = {member.id for member in job.members}
        newcomers = [node for node in ready if node.id not in members]
        waiting = {node.id for node in newcomers}
        if waiting - self._waiting:
            self.last_arrival_at = turn.now
        self._waiting, self.ready_count = waiting, len(ready)
        if job.phase == "forming":
            return self._form(turn, job, ready)
        states = MemberStates(job, live, kept)
        if len(states.succeeded) == len(job.members):
            return replace(job, phase="done", ending=None, verdict=Verdict("succeeded", 0))
        if states.live or states.settled:
            self.takeover = None
        elif not self.may_take_over(turn, job):
            return None
        if job.phase == "running":
            if self._has_lost_members(turn, job, states):
                return _end(job, "lost", f"{name_nodes(states.missing)} stopped answering", polite=False)
            return _trouble(job, states) or self._grow(turn, job, states, newcomers)
        if any(node.id not in states.settled for node in states.live):
            return _guide_polite_stop(job, states)
        judged = judge(job, states.speaking, states.missing, self._settings.cool_down_s)
        if judged.phase == "forming" and judged.ledger.not_before_s <= job.clock_s:
            return _seal(judged, seat(judged, ready, job.clock_s)) or judged  # survivors get no last call
        return judged

    def may_take_over(self, turn: Turn, job: Job) -> bool:
        if self.takeover is None or self.takeover.round != (job.run, job.round):
            self.takeover = Takeover(self._settings, job, turn.now)
        return self.takeover.allowed(turn, job)

    def should_resign(self, turn: Turn, job: Job, live: dict[str, Node]) -> bool:
        """A member can tell sooner than a spare that another is lost."""
        if job.phase != "running" or job.group_rank(self._node) is not None:
            return False
        all_here = all(member.id in live for member in job.members)
        return all_here and turn.reached(self._began_at + self._settings.lease_ttl_s)

    def _has_lost_members(self, turn: Turn, job: Job, states: MemberStates) -> bool:
        if not states.missing or states.bridged:
            self._missed_since = None
            return False
        if job.group_rank(self._node) is not None:  # a member that still ran would have asked us to confirm
            return True
        if not states.live or job.hold_until_s:  # a takeover or a restored record has had its wait
            return True
        # The other members may be cut off too, and unable to say that they are bridging.
        if self._missed_since is None:
            self._missed_since = turn.now
        return turn.reached(self._missed_since + self._settings.lease_lapse_s)

    def _form(self, turn: Turn, job: Job, ready: Sequence[Node]) -> Job | None:
        if not self._last_call_is_over(turn, job, job.size.fit(len(ready))):
            return None
        if not turn.reached(turn.now + job.ledger.not_before_s - job.clock_s):
            return None
        return _seal(job, seat(job, ready, job.clock_s))

    def _grow(self, turn: Turn, job: Job, states: MemberStates, newcomers: Sequence[Node]) -> Job | None:
        welcome = [
            node
            for node in newcomers
            if not node.resting and turn.reached(turn.now + sits_out_until_s(job, node, False) - job.clock_s)
        ]
        staying = [
            node
            for node in states.live
            if not node.resting and sits_out_until_s(job, node, True) <= job.clock_s
        ]
        size = job.size.fit(len(staying) + len(welcome))
        # A job that has begun to finish, or has members cut off, would only lose by a resize.
        worthwhile = size > len(job.members) and not (states.succeeded or states.bridged or states.missing)
        if not self._last_call_is_over(turn, job, size if worthwhile else 0):
            return None
        return _end(job, "grow", f"{name_nodes(welcome)} joined", polite=True)

    def _last_call_is_over(self, turn: Turn, job: Job, size: int) -> bool:
        if not size:
            self._viable_since = None
            return False
        if self._viable_since is None:
            self._viable_since = turn.now
        quiet_at = self.last_arrival_at + self._settings.quiet_window_s
        return size == job.size.fit(job.size.max_nodes) or turn.reached(
            min(quiet_at, self._viable_since + self._settings.last_call_timeout_s)
        )


def _is_ready(node: Node, job: Job) -> bool:
    # A node that remembers another run may be about to restore it.
    fits = (node.size, node.token_mark) == (job.size, job.token_mark) and node.run in (None, job.run)
    return fits and node.free and node.healthy and not node.leaving


def _trouble(job: Job, states: MemberStates) -> Job | None:
    alarms = [node.alarm for node in states.speaking if node.alarm]
    if alarm := min(alarms, key=lambda alarm: alarm.reason in ("failure", "lost"), default=None):
        return _end(job, alarm.reason, alarm.detail, polite=alarm.reason not in ("failure", "lost"))
    # A node that was sealed in as it left has no word about this round.
    if left := [node for node in states.live if node.leaving and node.round != job.round]:
        return _end(job, "leave", f"{name_nodes(left)} left", polite=True)
    return None


def _guide_polite_stop(job: Job, states: MemberStates) -> Job | None:
    """Picks the call of should_stop() that no rank has begun yet, or gives up when a member is not well."""
    ending = job.ending
    if not ending or not ending.polite:
        return None
    unwell = any(node.alarm and node.alarm.reason in ("failure", "lost") for node in states.speaking)
    if states.missing or unwell:
        return replace(job, ending=replace(ending, polite=False))
    counts = [node.stop_calls or 0 for node in states.speaking if node.stop_calls is not None or node.report]
    if ending.stop_at_call is None and len(counts) == len(job.members) and max(counts):
        return replace(job, ending=replace(ending, stop_at_call=max(counts) + 1))
    return None


def _end(job: Job, reason: Reason, detail: str, *, polite: bool) -> Job:
    return replace(job, phase="ending", ending=Ending(reason, detail, job.clock_s, polite))


def _seal(job: Job, nodes: Sequence[Node]) -> Job | None:
    if not nodes:
        return None
    return replace(
        job,
        phase="running",
        round=max(job.round, *(node.round for node in nodes)) + 1,
        started_at_s=job.clock_s,
        members=tuple(Member(n.id, n.name, n.address, n.peer_port, n.workers, n.role) for n in nodes),
        master_port=nodes[0].master_port,
        store_port=nodes[0].store_port,
    )
