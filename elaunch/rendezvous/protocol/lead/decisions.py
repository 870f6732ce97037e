"""The lead's decisions: from the job record and the census of the nodes to the next job record.

Invariants:
- A round goes from forming to running to ending, and is judged only when every member is free or has lost its key.
- Each seal has a higher round number than the job record and all of its nodes.
- What the lead remembers only delays decisions, so another node can take over without it.
"""

import math

from msgspec.structs import replace

from elaunch.rendezvous.protocol.gate import GateLead
from elaunch.rendezvous.protocol.keys.census import Census
from elaunch.rendezvous.protocol.lead.loss_check import LossCheck
from elaunch.rendezvous.protocol.lead.takeover import Takeover
from elaunch.rendezvous.protocol.messages import Answered, Turn
from elaunch.rendezvous.protocol.policy.ranks import assign_ranks, sits_out_until_s
from elaunch.rendezvous.protocol.policy.restarts import judge, name_nodes
from elaunch.rendezvous.protocol.policy.sizes import refused_until_s, size_to_grow_to
from elaunch.rendezvous.protocol.policy.standby import (
    end_at_time_limit,
    leave_standby,
    note_absences,
    stand_by_if_due,
)
from elaunch.rendezvous.protocol.records import Ending, Job, Member, Reason, Verdict
from elaunch.rendezvous.protocol.settings import Settings


class LeaderDecisions:
    def __init__(self, settings: Settings, node: str, now: float, gate: GateLead) -> None:
        self.gate = gate
        self.takeover: Takeover | None = None
        self.last_arrival_at = -math.inf
        self.needs_company = False
        self._settings, self._node, self._began_at = settings, node, now
        self._loss_check: LossCheck | None = None
        self._newcomers = 0
        self._viable_since: float | None = None
        self._serial = -1

    def take(self, event: Answered, now: float) -> None:
        if self.takeover:
            self.takeover.take(event, now)
        if self._loss_check:
            self._loss_check.take(event, now)

    def decide(self, turn: Turn, job: Job, census: Census, *, promising: bool) -> Job | None:
        """Returns the next job record, or None to leave it as it is.

        `job.clock_s` is now. `promising` says that this node has promised to stay, so a member without a key may be
        alive.
        """
        self.gate.follow(job, census)
        return self.gate.record(job, self._decide(turn, job, census, promising))

    def _decide(self, turn: Turn, job: Job, census: Census, promising: bool) -> Job | None:
        if job.serial != self._serial:
            self._serial, self._viable_since = job.serial, None
        if len(census.newcomers) > self._newcomers:
            self.last_arrival_at = turn.now
        self._newcomers = len(census.newcomers)
        if job.phase == "forming":
            self.takeover = None
            if census.out_of_time:
                return end_at_time_limit(job, _time_is_up(census))
            if job.standby:
                return leave_standby(turn, job, list(census.orders.values())) or note_absences(job, census)
            return self._form(turn, job, census)
        if len(census.succeeded) == job.node_count:
            return replace(job, phase="done", ending=None, verdict=Verdict("succeeded", 0))
        # After a move, the lead has waited for every lease under which a member could run.
        if census.live or census.settled or job.vacated is not None:
            self.takeover = None
        elif not self.wait_for_takeover(turn, census):
            return None
        if job.phase == "running":
            if self._members_are_lost(turn, census, promising):
                lost = name_nodes(census.by_rank(census.missing))
                return _end(job, "lost", f"{lost} stopped answering", polite=False)
            if census.out_of_time and not census.urgent_alarms:
                return _end(job, "time_limit", _time_is_up(census), polite=True)
            return _answer_alarms(job, census) or self._grow(turn, job, census, promising)
        if census.unsettled:
            return _guide_polite_stop(job, census)
        reporters, lost_members = census.by_rank(census.reporters), census.by_rank(census.missing)
        ready = len(census.ready) - self.gate.count_unfit(census)
        judged = judge(job, reporters, lost_members, ready, self._settings.cool_down_s)
        judged = stand_by_if_due(job, judged, reporters)
        judged = note_absences(judged, census) or judged
        if judged.phase == "forming" and census.out_of_time:
            return end_at_time_limit(judged, _time_is_up(census))
        if judged.phase == "forming" and not judged.standby and judged.ledger.not_before_s <= job.clock_s:
            if self.gate.delays_restart(judged, census):
                return judged
            return self._seal(judged, census) or judged  # survivors get no last call
        return judged

    def _members_are_lost(self, turn: Turn, census: Census, promising: bool) -> bool:
        # Only a member is asked for promises, so a spare cannot tell. It hands the lead to one.
        if not census.missing or promising or (census.live and self._node not in census.ranks):
            self._loss_check = None
            return False
        if not census.live:  # the takeover has asked them
            return True
        if not self._loss_check or self._loss_check.round != (census.job.run, census.job.round):
            self._loss_check = LossCheck(turn, self._settings, census)
        return self._loss_check.confirms_loss(turn, census)

    def wait_for_takeover(self, turn: Turn, census: Census) -> bool:
        """Returns whether the wait is over."""
        job = census.job
        if self.takeover is None or self.takeover.round != (job.run, job.round):
            # If the pages are lost, the job record still tells of a few members who can be asked.
            self.takeover = Takeover(self._settings, job, [*job.some_members, *census.members], turn.now)
        return self.takeover.wait(turn)

    def resign_at(self, job: Job, census: Census) -> float:
        """Returns when a spare hands a running round's lead to a member. It pauses, as some only seem alive."""
        if job.phase != "running" or self._node in census.ranks or not census.live:
            return math.inf
        return self._began_at + self._settings.lease_ttl_s / 5

    def _form(self, turn: Turn, job: Job, census: Census) -> Job | None:
        is_short = job.round < 0 and len(census.ready) < self._settings.first_nodes
        is_short |= self.needs_company and len(census.ready) < 2
        gathered = self._wait_for_last_call(turn, job, 0 if is_short else job.size.fit(len(census.ready)))
        if not self.gate.check_before_round(turn, job, census, gathered=gathered):
            return None
        if ended := self.gate.end_if_hopeless(turn, job, census, self.last_arrival_at):
            return ended
        if not gathered:
            return None
        if not turn.wait_until(turn.now + job.ledger.not_before_s - job.clock_s):
            return None
        return self._seal(job, census)

    def _grow(self, turn: Turn, job: Job, census: Census, promising: bool) -> Job | None:
        if not self.gate.check_newcomers(turn, job, census, self.last_arrival_at):
            return None
        unwelcome = {
            id
            for id, node in census.doubtful.items()
            if (id in census.newcomers or id in census.live)
            and (
                node.resting
                or not turn.wait_until(
                    turn.now + sits_out_until_s(job, node, id in census.ranks) - job.clock_s
                )
            )
        }
        unwelcome.update(id for id in self.gate.bad_nodes if id in census.newcomers or id in census.live)
        nodes = len(census.live) + len(census.newcomers) - len(unwelcome)
        turn.wake_by(turn.now + refused_until_s(job, job.size.fit(nodes)) - job.clock_s)
        size = size_to_grow_to(job, nodes)
        # A job that has begun to finish, or has members cut off, would only lose by a resize.
        worthwhile = size > job.node_count and not (census.succeeded or promising or census.missing)
        if not self._wait_for_last_call(turn, job, size if worthwhile else 0):
            return None
        welcome = [n for n in census.ready_by_arrival() if n.id in census.newcomers and n.id not in unwelcome]
        return _end(job, "grow", f"{name_nodes(welcome)} joined", polite=True)

    def _wait_for_last_call(self, turn: Turn, job: Job, size: int) -> bool:
        """Returns whether a round of this size is to start now."""
        if not size:
            self._viable_since = None
            return False
        if self._viable_since is None:
            self._viable_since = turn.now
        quiet_at = self.last_arrival_at + self._settings.quiet_window_s
        return size == job.size.fit(job.size.max_nodes) or turn.wait_until(
            min(quiet_at, self._viable_since + self._settings.last_call_timeout_s)
        )

    def _seal(self, job: Job, census: Census) -> Job | None:
        """Returns the job with its next round, if one can form. Many members go into pages as that is written."""
        ready = self.gate.admit(census, census.ready_by_arrival())
        nodes = assign_ranks(job, census.ranks, ready, job.clock_s, self.gate.bad_nodes)
        if not nodes:
            return None
        return replace(
            job,
            phase="running",
            round=max(job.round, *(node.round for node in nodes)) + 1,
            started_at_s=job.clock_s,
            listed=tuple(map(Member.of, nodes)),
            roster=None,
            lease_ttl_s=max(node.lease_ttl_s for node in nodes),
            master_port=nodes[0].master_port,
            store_port=nodes[0].store_port,
            # A node that has left may have written the file after the others last looked.
            has_restart_file=any(node.sees_restart_file for node in (*nodes, *census.reporters.values())),
        )


def _answer_alarms(job: Job, census: Census) -> Job | None:
    if alarms := census.polite_alarms or census.urgent_alarms:
        alarm = census.by_rank(alarms)[0]
        job = replace(job, amendment=alarm.amendment or job.amendment)
        return _end(job, alarm.reason, alarm.detail, polite=bool(census.polite_alarms))
    if census.left_early:
        return _end(job, "leave", f"{name_nodes(census.by_rank(census.left_early))} left", polite=True)
    return None


def _guide_polite_stop(job: Job, census: Census) -> Job | None:
    """Picks the call of should_stop() that no rank has begun yet, or gives up when a member is not well."""
    ending, counts = job.ending, census.stop_calls.values()
    if not ending or not ending.polite:
        return None
    if census.missing or census.urgent_alarms:
        return replace(job, ending=replace(ending, polite=False))
    if ending.stop_at_call is None and len(counts) == job.node_count and any(counts):
        return replace(job, ending=replace(ending, stop_at_call=max(counts) + 1))
    return None


def _time_is_up(census: Census) -> str:
    return f"node {next(iter(census.out_of_time.values())).name} reached its --time-limit"


def _end(job: Job, reason: Reason, detail: str, *, polite: bool) -> Job:
    return replace(job, phase="ending", ending=Ending(reason, detail, job.clock_s, polite))
