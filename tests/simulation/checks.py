"""What must hold at every step. The checks look at the stored keys and the workers, never inside the rules."""

import math

import msgspec

from elaunch.rendezvous.protocol.records import Job, Lead, Page
from tests.simulation.size_checks import SizeChecks
from tests.simulation.violation import Violation

REPORT_LIMIT_S = 30
MAX_TURNS_A_SECOND = 150  # for one agent, and more for each node that it hears of


_decode_job, _decode_lead = msgspec.json.Decoder(Job).decode, msgspec.json.Decoder(Lead).decode


def _seal_of(job):
    return job.run, job.round, job.listed, job.roster


class _ById(dict):
    def __init__(self, world):
        self._world = world

    def __missing__(self, id):
        self.update({agent.id: agent for agent in self._world.agents})
        return self.get(id)


class Checks:
    def __init__(self, world):
        self.world = world
        self.by_id = _ById(world)
        self.writer = (None, 0)  # whose transaction is being carried out, and its number
        self.job = None
        self.history = []  # (time, job record) for each write
        self.lead = None
        self.crews = {}  # by (run, round), as are the next two
        self.verdicts = {}  # by run
        self._members = {}
        self._rosters = {}  # the members, by the roster's id
        self._running = {}  # the crews that may be alive, by round
        self.orders = set()
        self._abandoned = set()  # rounds that the job may leave behind while they run
        self._keys = world.settings.keys
        self._sizes = SizeChecks(self)
        self._stored = False
        self._latest = {}  # by run
        self._last_write = {}  # by node key
        self._keyless_since = {}  # by node id; infinity while it has its key
        self._disturbed = set()  # rounds in which a member lost its key
        self._forgotten_runs = set()  # those that a coordinator which came back empty knew

    def turned(self, agent, turn):
        if turn.wake_at <= turn.now:
            raise Violation("no spin", f"{agent} wants to wake at {turn.wake_at}, which has passed")
        pace = agent.pace
        pace[1] += 1
        if turn.now - pace[0] > 1:
            pace[:] = turn.now, 0
        elif pace[1] > MAX_TURNS_A_SECOND + 20 * len(self.world.agents):
            raise Violation("no spin", f"{agent} took {pace[1]} turns within a second")

    def coordinator_emptied(self):
        self._forgotten_runs.update(self._latest)
        self._stored, self.lead = False, None
        self._sizes.history_is_lost()
        for id in self._keyless_since:
            self._lose_key(id)

    def coordinator_restored(self, entries):
        self.coordinator_emptied()
        self.verdicts.clear()
        for entry in entries:
            if entry.key == self._keys.job:
                job = self.job = _decode_job(entry.value)
                self._abandoned.update(key for key in self._members if key != (job.run, job.round))
                self._latest[job.run], self._stored = job, True
            elif entry.key == self._keys.lead:
                self.lead = _decode_lead(entry.value).node

    def revoking(self, agent, lease):
        for key in lease.keys if lease else ():
            if key.startswith(self._keys.live) and not key.endswith(agent.id):
                self.by_id[key[len(self._keys.live) :]].evicted_at = self.world.now

    def mistaken_for_gone(self, question):
        self._abandoned.add((question.run, question.round))

    def members_of(self, job):
        """A large round's pages must all be stored by the time it is sealed."""
        if not (roster := job.roster):
            return job.listed
        if roster.id not in self._rosters:
            entries = self.world.coordinator.keys.entries
            found = (entries.get(self._keys.page(roster.area, number)) for number in range(roster.pages))
            pages = [msgspec.json.decode(entry.value, type=Page) for entry in found if entry]
            placed = {p.rank: p.member for page in pages if page.roster == roster.id for p in page.placements}
            if sorted(placed) != list(range(roster.nodes)):
                raise Violation("one membership", f"round {job.round} is sealed without all of its pages")
            self._rosters[roster.id] = tuple(placed[rank] for rank in range(roster.nodes))
        return self._rosters[roster.id]

    def keys_changed(self, entries):
        keys = self._keys
        for entry in entries:
            key, value = entry.key, entry.value
            if key == keys.job:
                self._job_changed(value and _decode_job(value))
            elif key == keys.lead:
                self._lead_changed(value and _decode_lead(value).node)
            elif key.startswith(keys.live):
                self._node_changed(key[len(keys.live) :], value)

    def round_started(self, agent, crew):
        members, last = self.members_of(crew.job), agent.crew
        sealed = self._members.get(crew.round)
        if sealed is not members and sealed != members and crew.job.run not in self._forgotten_runs:
            raise Violation(
                "one membership", f"{agent} starts round {crew.job.round} with members never sealed"
            )
        if members[crew.rank].id != agent.id or any(
            members[n] != member for n, member in crew.placement.neighbours
        ):
            raise Violation(
                "dense ranks", f"{agent} starts as rank {crew.rank}, which is {members[crew.rank].name}"
            )
        if last and (last.alive or (last.job.run == crew.job.run and last.job.round >= crew.job.round)):
            raise Violation(
                "one round a node", f"{agent} starts round {crew.job.round} after {last.job.round}"
            )
        self.crews.setdefault(crew.round, []).append(crew)
        self._running.setdefault(crew.round, []).append(crew)
        self._check_overlap(crew)

    def test_began(self, agent):
        if agent.crew and agent.crew.alive:
            raise Violation("tested first", f"{agent} begins a test while its workers run")

    def report_withheld(self, crew, patience_s):
        """`patience_s` is what is left of the grace period of a node that leaves."""
        self._disturbed.add(crew.round)
        self.world.after(patience_s + REPORT_LIMIT_S, self._check_out, crew.agent, self.world.now)

    def _check_out(self, agent, since):
        """An agent's own timers stand still with it."""
        if agent.alive and agent.frozen_until < since:
            raise Violation("no endless wait", f"{agent} has neither reported nor left in {REPORT_LIMIT_S} s")

    def calls_released(self, crew):
        peers = [peer for peer in self.crews[crew.round] if peer.job.started_at_s == crew.job.started_at_s]
        calls = {peer.stopped_at_call for peer in peers} - {None}
        if crew.stopped_at_call <= crew.calls or (
            len(calls) > 1 and crew.job.run not in self._forgotten_runs
        ):
            raise Violation(
                "one stop call", f"{crew.agent} has begun call {crew.calls}, and ranks stop at {calls}"
            )

    def finished(self, agent, finished):
        if agent.crew and agent.crew.alive:
            raise Violation("one round a node", f"{agent} exits while its workers run")
        stored = self.verdicts.get(agent.followed_run)
        if finished.verdict and finished.verdict != stored and agent.followed_run not in self._forgotten_runs:
            raise Violation(
                "one verdict", f"{agent} exits with {finished.verdict}, but the job's is {stored}"
            )
        if not (finished.verdict or finished.problem or agent.rules.exit_signal):
            raise Violation("one verdict", f"{agent} exits for no reason")

    def _node_changed(self, id, value):
        if value is None:
            self._lose_key(id)
            return
        agent, number = self.writer
        if agent.id != id or number < self._last_write.get(id, 0):
            raise Violation("no stale write", f"request {number} of {agent} overwrote a later one")
        self._last_write[id], self._keyless_since[id] = number, math.inf
        agent.node_writes += 1

    def _lose_key(self, id):
        self._keyless_since[id] = min(self._keyless_since[id], self.world.now)
        if self.job and any(member.id == id for member in self.members_of(self.job)):
            self._disturbed.add((self.job.run, self.job.round))

    def _lead_changed(self, node):
        if node and self.lead not in (None, node):
            raise Violation(
                "no stale write", f"{self.by_id[node]} took the lead from {self.by_id[self.lead]}"
            )
        self.lead = node

    def _job_changed(self, job):
        old, was_stored, self._stored = self.job, self._stored, job is not None
        if old and (not job or _seal_of(job) != _seal_of(old)):
            self._leave_round(old)
        if job is None:
            self.world.note("coordinator", "the job record expires")
            return
        self.world.note("coordinator", job, "=")
        latest, writer = self._latest.get(job.run), self.writer[0]
        self.job = self._latest[job.run] = job
        self.history.append((self.world.now, job))
        follows = was_stored and old.run == job.run
        if latest and (not follows or (job.run in self._forgotten_runs and job.clock_s < job.hold_until_s)):
            self._check_restored(latest, job)
            return
        if writer.id != self.lead or (latest and job.serial != latest.serial + 1):
            raise Violation(
                "no stale write", f"{writer} wrote serial {job.serial} under lead {self.by_id[self.lead]}"
            )
        if latest:
            self._check_verdict(latest, job)
            if latest.standby:
                self._check_end_of_standby(latest, job)
            else:
                self._check_charge(latest, job)
            self._check_members(latest, job)
            self._sizes.job_changed(latest, job)

    def _leave_round(self, job):
        cut_off_by = self.world.now - self.world.settings.takeover_delay_s / (1 + self.world.drift)
        if all(self._keyless_since[member.id] <= cut_off_by for member in self.members_of(job)):
            self._abandoned.add((job.run, job.round))

    def _check_restored(self, latest, job):
        if job.run not in self._forgotten_runs:
            if latest.verdict and not job.verdict:
                raise Violation("one verdict", "a run that had ended was brought back")
            if job.round < latest.round:
                raise Violation("no stale write", f"round {job.round} was restored over round {latest.round}")
        # What only nodes out of reach remember is lost with the coordinator's memory.
        self._abandoned.update(key for key in self._members if key[0] == job.run and key[1] > job.round)
        self.verdicts[job.run] = job.verdict
        if any(
            self._keyless_since[member.id] < math.inf
            for member in self._members.get((job.run, job.round), ())
        ):
            self._disturbed.add((job.run, job.round))

    def _check_verdict(self, old, job):
        if old.verdict:
            raise Violation("one verdict", f"the job record changed after the verdict {old.verdict}")
        self.verdicts[job.run] = job.verdict
        if job.verdict and job.verdict.outcome == "succeeded":
            done = {crew.agent.id for crew in self.crews.get((job.run, job.round), ()) if crew.succeeded}
            if not done >= {member.id for member in self.members_of(job)}:
                raise Violation(
                    "one verdict", f"success, but only {len(done)} nodes finished round {job.round}"
                )

    def _check_end_of_standby(self, old, job):
        held, key = old.standby.verdict, (old.run, old.round)
        if job.verdict:
            out_of_time = any(agent.participant.record.out_of_time for agent in self.world.agents)
            expired = held and job.clock_s >= old.standby.until_s - 1e-6
            allowed = (expired or out_of_time or (*key, "stop") in self.orders) and held in (
                None,
                job.verdict,
            )
        elif job.standby:  # only the list of the members that are gone may change
            allowed = (job.standby.verdict, job.standby.until_s, job.ledger) == (
                held,
                old.standby.until_s,
                old.ledger,
            )
        else:
            fresh = not held or job.restarts_left(job.clock_s) == job.budget.max_restarts
            allowed = (*key, "resume") in self.orders and job.phase == "forming" and fresh
        if not allowed:
            raise Violation("stands by", f"{old.standby} became {job.verdict or job.phase}")

    def _check_charge(self, old, job):
        key, spent = (old.run, old.round), job.ledger.restarts - old.ledger.restarts
        judged = old.phase == "ending" and job.phase != "ending"
        verdict = job.standby.verdict if job.standby else job.verdict
        paid = spent + bool(verdict and verdict.outcome == "failed" and job.node_count)
        if not (judged or paid):
            return
        crews = self.crews.get(key, ())
        failed = any(crew.own_fault for crew in crews)
        if paid not in (0, judged and failed):
            raise Violation("charged once", f"round {old.round} cost {paid}, and {failed=}")
        excused = (
            key in self._disturbed
            or (old.ending and old.ending.reason != "failure")
            or (job.verdict and job.verdict.outcome == "stopped")
            or (job.last_end and job.last_end.refused)
            or any(self.by_id[member.id].rules.exit_signal for member in self.members_of(old))
            or any(crew.agent.has_said(f"killing the workers of round {old.round}:") for crew in crews)
        )
        if failed and not paid and not excused:
            raise Violation("charged once", f"round {old.round} failed on its own, and cost nothing")

    def _check_members(self, old, job):
        if _seal_of(job) == _seal_of(old):
            if job.phase == "running" and old.phase != "running":
                raise Violation("one membership", f"round {job.round} was sealed twice")
            return
        if job.round <= old.round:
            raise Violation("one membership", f"round {job.round} got new members after round {old.round}")
        ids, size = [member.id for member in self.members_of(job)], job.size
        if (
            len(set(ids)) < len(ids)
            or not size.min_nodes <= len(ids) <= size.max_nodes
            or len(ids) % size.unit
            or (size.allowed and len(ids) not in size.allowed)
        ):
            raise Violation("dense ranks", f"{[member.name for member in self.members_of(job)]} under {size}")
        key = (job.run, job.round)
        self._members[key] = self.members_of(job)
        for agent in map(self.by_id.__getitem__, ids):
            if agent.crew and agent.crew.alive and agent.crew.job.run not in self._forgotten_runs:
                raise Violation("one round a node", f"{agent} is sealed into round {job.round} with workers")
            if job.gate and (
                (agent.defect in ("wrong", "mute") and not agent.crews) or not agent.tested_with
            ):
                raise Violation("tested first", f"{agent} is sealed into round {job.round} without a pass")
            if self._keyless_since[agent.id] < math.inf:
                self._disturbed.add(key)

    def _check_overlap(self, crew):
        if not crew.alive or self.world.settings.size.max_nodes == 1:
            return
        for round in [round for round in self._running if round != crew.round]:
            self._running[round] = [other for other in self._running[round] if other.alive]
            for other in self._running[round]:
                if not self._may_overlap(crew, other):
                    raise Violation(
                        "one round at a time",
                        f"{crew.agent} runs round {crew.job.round} while {other.agent} runs round {other.job.round}",
                    )

    def _may_overlap(self, *crews):
        other_run = crews[0].job.run != crews[1].job.run
        return any(
            self.world.now < crew.agent.evicted_at + self.world.settings.lease_ttl_s
            or crew.round in self._abandoned
            or (other_run and crew.job.run in self._forgotten_runs)
            for crew in crews
        )
