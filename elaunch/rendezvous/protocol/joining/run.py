"""Which run of the job a node belongs to, and what it knows of that run's record.

Invariants:
- A node follows only a run of its own release that has proved alive: keys alone may be a killed job's.
- `current` holds only for a record that was seen under the present registration.
- A record that the coordinator has lost is written back only while it cannot have expired after a verdict.
"""

import math

from msgspec.structs import replace

from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.keys.shared_keys import SharedKeys
from elaunch.rendezvous.protocol.messages import Finished, Say, Turn
from elaunch.rendezvous.protocol.records import Job, Lead, Placement
from elaunch.rendezvous.protocol.settings import Settings

RELEASES_REMEDY = "Install the same elaunch on every node, or choose another --rdzv-id."


class Run:
    def __init__(self, settings: Settings, registration: Registration) -> None:
        self.id: int | None = None  # set once the run has proved to be alive
        self.job: Job | None = None  # the latest that we know
        self.placement: Placement | None = None  # ours in `job`, once we know it
        self.current = False  # whether the coordinator holds `job`, as seen since we last registered
        self.in_touch_at = math.inf  # when we last knew that the run had not ended
        self.stale_verdict = False  # an earlier run under this id has yet to clear
        self.other_release = ""  # that of the lead or of the job record, while it keeps us from having a run
        self.awaits_takeover = False  # this node leads, and no member has a key
        self.stalemate = ""  # why the coordinator can neither serve nor move
        self.alone_from = -math.inf  # when a first round may have only this node
        self.is_shut_out = False  # this node hosts nothing, since the job is said to run elsewhere
        self.problem: Finished | None = None
        self.shared: SharedKeys | None = None  # while we are registered
        self.proposed = 0  # the id of the run that we are about to start
        self._settings, self._registration = settings, registration
        self._clock_offset_s = 0.0
        self._job_revision = 0
        self._other_release_since = math.inf  # when its agents were first seen to have keys

    @property
    def lead(self) -> Lead | None:
        return self.shared.lead if self.shared else None

    @property
    def reads_placement(self) -> bool:
        """Whether this node has yet to learn if `job` names it."""
        return bool(self.shared and self.job and not self.shared.pages.has_read_placement(self.job))

    @property
    def group_rank(self) -> int | None:
        """This node's rank in `job`. A member remembers it when the coordinator has lost the pages."""
        job, record = self.job, self._registration.record
        if job and job.roster and (record.run, record.round) == (job.run, job.round):
            return record.group_rank
        return self.placement.rank if self.placement else None

    def clock_s(self, now: float) -> float:
        return now + self._clock_offset_s

    def forget_revisions(self) -> None:
        """Notes a change of coordinators, whose revisions cannot be compared."""
        self._job_revision = 0

    def observe(self, turn: Turn) -> None:
        """Brings `job`, `id` and `current` up to date with what the coordinator has told us."""
        shared = self._open_shared_keys(turn)
        self.current, self.placement, self.other_release = False, None, ""
        if not shared or not shared.view.revision or self.problem:
            return
        if shared.view.problem:
            self.problem = Finished(problem="config", why=shared.view.problem)
            return
        stored, known = shared.job, self.job
        if (
            self.id is not None
            and known
            and _is_behind(stored, known, shared.job_revision < self._job_revision)
        ):
            self._restore(turn, shared, known)
            return
        followed = known is not None and stored is not None and known.run == stored.run
        self.stale_verdict = stored is not None and stored.phase == "done" and not followed
        if self.stale_verdict and self.id is not None:
            self._expire("another run has ended under its id")
            return
        if stored is None or self.stale_verdict or stored.release != self._settings.release:
            self.id = self.job = None
            self._refuse_other_release(turn, shared)
            return
        self._other_release_since = math.inf
        if not followed:
            self.id = None
        if not known or (stored.run, stored.serial, stored.clock_s) != (
            known.run,
            known.serial,
            known.clock_s,
        ):
            self._clock_offset_s = stored.clock_s - turn.now
        self.job, self.current, self._job_revision = stored, True, shared.job_revision
        self.placement = None if stored.verdict else shared.pages.fetch_placement(turn, stored)
        if self.id is None and self._look_for_life(turn, shared, stored):
            self._adopt(turn, stored)
        if self.id is not None:
            self.in_touch_at = max(self.in_touch_at, min(turn.now, self._registration.valid_until))

    def _open_shared_keys(self, turn: Turn) -> SharedKeys | None:
        if self.shared and self.shared.registered_at != self._registration.created:
            self.shared.close(turn)
            self.shared, self.proposed, self._other_release_since = None, 0, math.inf
        if not self.shared and self._registration.created:
            self.shared = SharedKeys(turn, self._settings, self._registration)
        return self.shared

    def _restore(self, turn: Turn, shared: SharedKeys, job: Job) -> None:
        if turn.now - self.in_touch_at > self._settings.restorable_for_s:
            self._expire("its records have expired")
            return
        now_s = self.clock_s(turn.now)
        restores = max(job.restores, shared.job.restores if shared.job else 0) + 1
        hold_until_s = now_s + self._settings.lease_ttl_s
        job = replace(job, restores=restores, clock_s=now_s, hold_until_s=hold_until_s, vacated=None)
        shared.write_job(turn, job)

    def _expire(self, what: str) -> None:
        self.problem = Finished(
            problem="expired",
            why=f"this node was out of touch with job {self._settings.job_id}, and {what}, "
            "so it may have ended. Start it again if it has not.",
        )

    def _refuse_other_release(self, turn: Turn, shared: SharedKeys) -> None:
        """Gives up once agents of another release prove alive: their lead writes, or their keys outlast a lease."""
        settings, lead, stored = self._settings, shared.lead, shared.job
        has_keys = has_written = False
        if lead and lead.release != settings.release:
            self.other_release, has_keys = lead.release, True
            has_written = shared.view.modified(settings.keys.lead) > shared.registered_at
        elif stored and stored.release != settings.release:
            census = shared.take_census(turn, stored)
            self.other_release, has_keys = stored.release, bool(census and census.followers)
        self._other_release_since = min(self._other_release_since, turn.now) if has_keys else math.inf
        their_lease_s = stored.lease_ttl_s if stored else 0
        lapse_s = settings.lease_lapse_s + max(0, their_lease_s - settings.lease_ttl_s)
        if has_written or turn.wait_until(self._other_release_since + lapse_s):
            self.problem = Finished(
                problem="config",
                why=f"job {settings.job_id} has agents of elaunch {self.other_release}, "
                f"and this is elaunch {settings.release}. {RELEASES_REMEDY}",
            )

    def _look_for_life(self, turn: Turn, shared: SharedKeys, job: Job) -> bool:
        """Returns whether the run is alive. A killed run's keys may stay, so only a write after our own shows that."""
        since, lead = shared.registered_at, shared.lead
        if job.run == self.proposed or shared.job_revision > since or self.placement:
            return True
        if lead and lead.run == job.run and shared.view.modified(self._settings.keys.lead) > since:
            return True
        census = shared.take_census(turn, job)
        return census is not None and census.follower_wrote_at > since

    def _adopt(self, turn: Turn, job: Job) -> None:
        if why := _disagreement(job, self._settings, self._registration.record.gate):
            self.problem = Finished(problem="config", why=why)
            return
        if job.budget != self._settings.budget:
            rules = f"--max-restarts {job.budget.max_restarts}"
            turn.do(Say(f"the job's first node set other restart rules ({rules}), and those apply"))
        self.id, self.proposed = job.run, 0
        self.in_touch_at = -math.inf  # news may be old after a freeze, so only the lease says when


def _is_behind(stored: Job | None, known: Job, revision_fell: bool) -> bool:
    """Returns whether the coordinator has lost what we know, and nothing has been built on the loss yet."""
    if stored is None:
        return True
    if stored.run != known.run:
        just_begun = not stored.node_count and stored.replaces_run is None
        from_a_copy = revision_fell or stored.run == known.replaces_run
        return from_a_copy or (just_begun and known.node_count > 0)
    # A record that went back although nobody restored it comes from a copy of the coordinator's data.
    from_a_copy = stored.restores <= known.restores and stored.round <= known.round and not stored.verdict
    return stored.serial < known.serial and (from_a_copy or stored.clock_s < stored.hold_until_s)


def _disagreement(job: Job, settings: Settings, gate: str) -> str:
    if job.size != settings.size:
        return (
            f"job {settings.job_id} runs with {job.size}, but this node was given {settings.size}. "
            "Give every node the same, or choose another --rdzv-id."
        )
    if job.token_mark != settings.token_mark:
        return (
            f"job {settings.job_id} has another token than this node. "
            "Give every node the same ELAUNCH_TOKEN or --token-file, or choose another --rdzv-id."
        )
    if job.gate != gate:
        return (
            f"job {settings.job_id} runs with {job.gate or f'no {gate}'}, but this node was given "
            f"{gate or f'no {job.gate}'}. Give every node the same."
        )
    return ""
