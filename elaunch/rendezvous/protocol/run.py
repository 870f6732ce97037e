"""Which run of the job a node belongs to, and what it knows of that run's record."""

import math

from msgspec.structs import replace

from elaunch.rendezvous.protocol.messages import Finished, Say, Turn
from elaunch.rendezvous.protocol.records import Job, Lead
from elaunch.rendezvous.protocol.registration import Registration
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.shared_keys import SharedKeys


class Run:
    def __init__(self, settings: Settings, registration: Registration) -> None:
        self.id: int | None = None  # set once the run has proved to be alive
        self.job: Job | None = None  # the latest that we know
        self.current = False  # whether the coordinator holds `job`, as seen since we last registered
        self.in_touch_at = math.inf  # when we last knew that the run had not ended
        self.stale_verdict = False  # an earlier run under this id has yet to clear
        self.problem: Finished | None = None
        self.shared: SharedKeys | None = None  # while we are registered
        self.proposed = 0  # the id of the run that we are about to start
        self._settings, self._registration = settings, registration
        self._clock_offset_s = 0.0
        self._first_sight: tuple[float, int] | None = None  # the time, and the job record's revision

    @property
    def lead(self) -> Lead | None:
        return self.shared.lead if self.shared else None

    def clock_s(self, now: float) -> float:
        return now + self._clock_offset_s

    def observe(self, turn: Turn) -> None:
        """Brings `job`, `id` and `current` up to date with what the coordinator has told us."""
        shared = self._open_shared_keys(turn)
        self.current = False
        if not shared or not shared.view.revision or self.problem:
            return
        if shared.view.problem:
            self.problem = Finished(problem="config", why=shared.view.problem)
            return
        stored, known = shared.job, self.job
        if self.id is not None and known and _is_behind(stored, known):
            self._restore(turn, shared, known)
            return
        self._first_sight = self._first_sight or (turn.now, shared.job_revision)
        followed = known is not None and stored is not None and known.run == stored.run
        self.stale_verdict = stored is not None and stored.phase == "done" and not followed
        if self.stale_verdict and self.id is not None:
            self._expire("another run has ended under its id")
            return
        if stored is None or self.stale_verdict:
            self.id = self.job = None
            return
        if not followed:
            self.id = None
        if not known or (stored.run, stored.serial, stored.clock_s) != (
            known.run,
            known.serial,
            known.clock_s,
        ):
            self._clock_offset_s = stored.clock_s - turn.now
        self.job, self.current = stored, True
        if self.id is None and self._proves_alive(turn, shared, stored):
            self._adopt(turn, stored)
        if self.id is not None:
            self.in_touch_at = max(self.in_touch_at, min(turn.now, self._registration.valid_until))

    def _open_shared_keys(self, turn: Turn) -> SharedKeys | None:
        if self.shared and self.shared.registered_at != self._registration.created:
            self.shared.close(turn)
            self.shared, self.proposed = None, 0
        if not self.shared and self._registration.created:
            self.shared = SharedKeys(turn, self._settings, self._registration)
        return self.shared

    def _restore(self, turn: Turn, shared: SharedKeys, job: Job) -> None:
        if turn.now - self.in_touch_at > self._settings.restorable_for_s:
            self._expire("its records have expired")
            return
        now_s = self.clock_s(turn.now)
        shared.restore_job(turn, replace(job, clock_s=now_s, hold_until_s=now_s + self._settings.lease_ttl_s))

    def _expire(self, what: str) -> None:
        self.problem = Finished(
            problem="expired",
            why=f"this node was out of touch with job {self._settings.job_id}, and {what}, "
            "so it may have ended. Start it again if it has not.",
        )

    def _proves_alive(self, turn: Turn, shared: SharedKeys, job: Job) -> bool:
        """A run that was killed looks alive for as long as its leases last."""
        assert self._first_sight
        seen_at, revision = self._first_sight
        if job.run == self.proposed or shared.job_revision != revision:
            return True
        if job.group_rank(self._registration.record.id) is not None:
            return True
        if not turn.reached(seen_at + self._settings.lease_lapse_s):
            return False
        if shared.sees_nodes:
            return shared.has_nodes_of(job)
        return shared.lead is not None and shared.lead.run == job.run

    def _adopt(self, turn: Turn, job: Job) -> None:
        if why := _disagreement(job, self._settings):
            self.problem = Finished(problem="config", why=why)
            return
        if job.budget != self._settings.budget:
            rules = f"--max-restarts {job.budget.max_restarts}"
            turn.do(Say(f"the job's first node set other restart rules ({rules}), and those apply"))
        self.id, self.proposed = job.run, 0
        self.in_touch_at = -math.inf  # news may be old after a freeze, so only the lease says when


def _is_behind(stored: Job | None, known: Job) -> bool:
    """Whether the coordinator has lost what we know, and nothing has been built on the loss yet."""
    if stored is None:
        return True
    if stored.run == known.run:
        return stored.serial < known.serial and stored.clock_s < stored.hold_until_s
    return bool(known.members) and not stored.members and stored.replaces_run is None


def _disagreement(job: Job, settings: Settings) -> str:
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
    return ""
