"""Which run a node belongs to, and the writes to the keys that all share: the lead and the job record."""

import math
import random

import msgspec
from msgspec.structs import replace

from elaunch.rendezvous.coordinators.contract import Compare, Put, Txn
from elaunch.rendezvous.protocol.lead import Steward
from elaunch.rendezvous.protocol.messages import (
    Answered,
    Changed,
    Commit,
    Finished,
    Grant,
    KeepAlive,
    Replied,
    Say,
    Slot,
    Turn,
)
from elaunch.rendezvous.protocol.presence import Presence
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Job, Lead, Ledger, Node
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.view import View

_CLAIM_STAGGER_S = 0.05  # members claim a vacant lead in order of rank, to spare the coordinator a stampede
_CLAIM_PLACES = 8
_COUNT_AFTER_QUIET_S = 0.5  # every node hears of each new count, so none is sent while nodes pour in


class Run:
    def __init__(self, settings: Settings, presence: Presence, rng: random.Random) -> None:
        self.id: int | None = None  # set once the run has proved to be alive
        self.job: Job | None = None  # the latest that we know
        self.current = False  # whether the coordinator holds `job`, as seen since we last registered
        self.in_touch_at = math.inf  # when we last knew that the run had not ended
        self.stale_verdict = False  # an earlier run under this id has yet to clear
        self.problem: Finished | None = None
        self._settings, self._keys, self._presence, self._rng = settings, settings.keys, presence, rng
        self._registration = 0
        self._shared: View | None = None
        self._nodes: View | None = None
        self._steward = Steward(settings)
        self._job_slot, self._lead_slot, self._lease_slot = Slot(), Slot(), Slot()
        self._clock_offset_s = 0.0
        self._first_sight: tuple[float, int] | None = None  # the time, and the job record's revision
        self._vacant_since: float | None = None
        self._own_run = 0  # the id of the run that we are about to start, or have started
        self._granted: tuple[int, float] = (0, -math.inf)  # the run lease that we last renewed, and when

    @property
    def lead(self) -> Lead | None:
        return self._shared.records.get(self._keys.lead) if self._shared else None

    @property
    def nodes(self) -> list[Node] | None:
        """Known to the lead alone."""
        return list(self._records(self._keys.live).values()) if self._nodes else None

    @property
    def error(self) -> str:
        return self._job_slot.error

    def clock_s(self, now: float) -> float:
        return now + self._clock_offset_s

    def take(self, event: Replied | Changed | Answered, now: float) -> None:
        if isinstance(event, Answered):
            if self._steward.takeover:
                self._steward.takeover.take(event, now)
        elif isinstance(event, Changed):
            for view in filter(None, (self._shared, self._nodes)):
                view.take(event)
        elif self._job_slot.succeeded(event) or self._lead_slot.succeeded(event):
            for view in filter(None, (self._shared, self._nodes)):
                if isinstance(event.request, Commit) and view.watch.prefix in event.request.txn.reads:
                    view.take_snapshot(event.result.entries, event.result.revision)
        elif self._lease_slot.succeeded(event) and not isinstance(event.request, Commit):
            alive = isinstance(event.request, Grant) or event.result
            self._granted = (event.request.lease if alive else 0, self._lease_slot.sent_at)

    def observe(self, turn: Turn) -> None:
        """Brings `job`, `id` and `current` up to date with what the coordinator has told us."""
        if self._registration != self._presence.created:
            self._start_views(turn)
        self.current = False
        shared = self._shared
        if not shared or not shared.revision:
            return
        if shared.problem:
            self.problem = Finished(problem="config", why=shared.problem)
            return
        stored: Job | None = shared.records.get(self._keys.job)
        if self.id is not None and self.job and self._is_behind(stored, self.job):
            self._restore(turn, self.job)
            return
        self._first_sight = self._first_sight or (turn.now, shared.modified(self._keys.job))
        if stored is None or stored.run != self.id:
            self.id = None
        followed = self.job is not None and stored is not None and self.job.run == stored.run
        self.stale_verdict = stored is not None and stored.phase == "done" and not followed
        if stored is None or self.stale_verdict:
            self.job = None
            return
        if not self.job or (stored.run, stored.serial) != (self.job.run, self.job.serial):
            self._clock_offset_s = stored.clock_s - turn.now
        self.job, self.current = stored, True
        if self.id is None and self._proves_alive(turn, stored):
            self._adopt(turn, stored)

    def steer(self, turn: Turn) -> None:
        """Claims the lead when it is vacant, and does its work while we hold it."""
        if not self._shared or not self._shared.revision or self.problem:
            return
        lead = self.lead
        if lead is None or lead.node != self._presence.record.id:
            self._stop_leading(turn)
            if lead is None:
                self._claim(turn)
            else:
                self._vacant_since = None
            return
        if self._nodes is None:
            self._nodes = View(turn, self._keys.nodes, lambda _: Node)
        if self._nodes.revision and (self.current or self.id is None):
            self._lead(turn, lead)

    def _start_views(self, turn: Turn) -> None:
        """What was seen under a lost lease proves nothing about the present."""
        self._registration = self._presence.created
        self._stop_leading(turn)
        if self._shared:
            self._shared.close(turn)
        kinds: dict[str, type] = {self._keys.job: Job, self._keys.lead: Lead}
        self._shared = View(turn, self._keys.shared, kinds.get) if self._registration else None
        self._job_slot, self._lead_slot, self._lease_slot = Slot(), Slot(), Slot()
        self._granted = (0, -math.inf)

    def _stop_leading(self, turn: Turn) -> None:
        if self._nodes:
            self._nodes.close(turn)
            self._nodes, self._steward = None, Steward(self._settings)

    @staticmethod
    def _is_behind(stored: Job | None, ours: Job) -> bool:
        """Whether the coordinator has lost what we know: its keys expired, or it came back empty."""
        if stored is None:
            return True
        if stored.run == ours.run:
            return stored.serial < ours.serial
        return bool(ours.members) and not stored.members and stored.replaces_run is None

    def _restore(self, turn: Turn, job: Job) -> None:
        away_s = turn.now - self.in_touch_at
        if away_s > self._settings.run_ttl_s:
            self.problem = Finished(
                problem="expired",
                why=f"this node was out of touch for {away_s:.0f} s, and the records of job "
                f"{self._settings.job_id} have expired, so it may have ended. Start it again if it has not.",
            )
        else:
            self._write(turn, job, Compare(self._presence.key, "created_at", self._presence.created))

    def _proves_alive(self, turn: Turn, job: Job) -> bool:
        """A run that was killed looks alive for as long as its leases last."""
        assert self._shared and self._first_sight
        seen_at, revision = self._first_sight
        if job.run == self._own_run or self._shared.modified(self._keys.job) != revision:
            return True
        if job.group_rank(self._presence.record.id) is not None:
            return True
        if self._nodes and self._nodes.revision:
            vouched = any(self._belongs(job).values())
        else:
            vouched = self.lead is not None and self.lead.run == job.run
        return vouched and turn.reached(seen_at + self._settings.lease_lapse_s)

    def _adopt(self, turn: Turn, job: Job) -> None:
        settings = self._settings
        if job.size != settings.size:
            self.problem = Finished(
                problem="config",
                why=f"job {settings.job_id} runs with {job.size}, but this node was given {settings.size}. "
                "Give every node the same, or choose another --rdzv-id.",
            )
            return
        if job.token_mark != settings.token_mark:
            self.problem = Finished(
                problem="config",
                why=f"job {settings.job_id} has another token than this node. "
                "Give every node the same ELAUNCH_TOKEN or --token-file, or choose another --rdzv-id.",
            )
            return
        if job.budget != settings.budget:
            turn.do(
                Say(
                    f"the job's first node set other restart rules "
                    f"(--max-restarts {job.budget.max_restarts}), and those apply"
                )
            )
        self.id, self.in_touch_at = job.run, turn.now

    def _records(self, prefix: str) -> dict[str, Node]:
        """By node id, in order of arrival."""
        assert self._nodes
        keys = sorted((key for key in self._nodes.records if key.startswith(prefix)), key=self._nodes.created)
        return {node.id: node for node in map(self._nodes.records.__getitem__, keys)}

    def _belongs(self, job: Job) -> dict[str, bool]:
        members = {member.id for member in job.members}
        return {
            id: id in members or node.run == job.run for id, node in self._records(self._keys.live).items()
        }

    def _claim(self, turn: Turn) -> None:
        if self._vacant_since is None:
            self._vacant_since = turn.now
        place = 0
        if self.job and self.job.members:
            rank = self.job.group_rank(self._presence.record.id)
            place = _CLAIM_PLACES if rank is None else min(rank, _CLAIM_PLACES - 1)
        if turn.reached(self._vacant_since + place * _CLAIM_STAGGER_S):
            self._write_lead(turn, Lead(FORMAT_VERSION, self._presence.record.id, self.id))

    def _write_lead(self, turn: Turn, lead: Lead) -> None:
        assert self._shared
        if self._lead_slot.ready(turn):
            key, presence = self._keys.lead, self._presence
            compares = (
                Compare(key, "modified_at", self._shared.modified(key)),
                Compare(presence.key, "created_at", presence.created),
            )
            txn = Txn(compares, (Put(key, msgspec.json.encode(lead), presence.lease),), (self._keys.shared,))
            self._lead_slot.send(turn, Commit(txn, self._settings.write_timeout_s))

    def _lead(self, turn: Turn, lead: Lead) -> None:
        assert self._shared and self._nodes
        fence = Compare(self._keys.lead, "created_at", self._shared.created(self._keys.lead))
        # A member that came back after we counted it lost may believe that its round goes on.
        nobody_returned = Compare(self._keys.live, "none_created_after", self._nodes.revision)
        if self.id is None or self.job is None:
            if fresh := self._fresh_run(turn):
                self._write(turn, fresh, fence, *[nobody_returned] * (fresh.replaces_run is not None))
            return
        self._keep_run_lease(turn, self.id)
        if self.job.phase == "done":
            return
        job, steward = replace(self.job, clock_s=self.clock_s(turn.now)), self._steward
        live = self._records(self._keys.live)
        if decided := steward.decide(turn, job, live, self._records(self._keys.kept)):
            drops_members = job.phase == "ending" and any(member.id not in live for member in job.members)
            self._write(
                turn, replace(decided, serial=job.serial + 1), fence, *[nobody_returned] * drops_members
            )
            return
        wanted = replace(
            lead, run=self.id, joined=steward.ready_count if job.phase == "forming" else lead.joined
        )
        if wanted != lead and turn.reached(steward.last_arrival_at + _COUNT_AFTER_QUIET_S):
            self._write_lead(turn, wanted)

    def _fresh_run(self, turn: Turn) -> Job | None:
        """A new run's record, once no node of an earlier one under this id is left."""
        assert self._shared
        settings = self._settings
        old: Job | None = self._shared.records.get(self._keys.job)
        last_round = settings.first_round - 1
        if old and any(self._belongs(old).values()):
            return None
        if old and old.phase in ("running", "ending"):
            if not self._steward.may_take_over(turn, old):
                return None
            if self._steward.takeover and not self._steward.takeover.all_gone(old):
                last_round = old.round  # the round number must go on fencing them
        if not self._own_run or (old and old.run == self._own_run):
            self._own_run = self._rng.randrange(1, 2**63)
        return Job(
            FORMAT_VERSION,
            self._own_run,
            settings.size,
            settings.budget,
            settings.token_mark,
            replaces_run=old.run if old else None,
            round=last_round,
            ledger=Ledger(restarts=settings.restarts_spent),
        )

    def _keep_run_lease(self, turn: Turn, run: int) -> bool:
        """Whether the lease is known to exist."""
        settings = self._settings
        lease, renewed_at = self._granted
        if self._lease_slot.ready(turn):
            if lease != run:
                self._lease_slot.send(turn, Grant(run, settings.run_ttl_s, settings.write_timeout_s))
            elif turn.reached(renewed_at + settings.lease_ttl_s):
                self._lease_slot.send(turn, KeepAlive(run, settings.write_timeout_s))
        return lease == run

    def _write(self, turn: Turn, job: Job, *compares: Compare) -> None:
        assert self._shared
        keys = self._keys
        if (
            (self.current and job.run == self.id) or self._keep_run_lease(turn, job.run)
        ) and self._job_slot.ready(turn):
            unchanged = Compare(keys.job, "modified_at", self._shared.modified(keys.job))
            # When the nodes are part of the condition, read them too, or a retry would fail alike.
            reads = (keys.shared, keys.nodes) if len(compares) > 1 else (keys.shared,)
            txn = Txn((unchanged, *compares), (Put(keys.job, msgspec.json.encode(job), job.run),), reads)
            self._job_slot.send(turn, Commit(txn, self._settings.write_timeout_s))
