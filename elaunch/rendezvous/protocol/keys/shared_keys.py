"""The keys that all nodes share, as one node reads and writes them: the job record, the lead and suspicions.

Invariants:
- An instance lasts for one registration, since what was seen under a lost lease proves nothing about the present.
- Each write holds only if its key is as we saw it and we are still registered. A decision also needs the lead.
- A large round is sealed only after all of its pages are stored.
"""

import math
import random

import msgspec

from elaunch.rendezvous.coordinators.contract import Compare, Put, Txn
from elaunch.rendezvous.protocol.keys.census import Census
from elaunch.rendezvous.protocol.keys.member_pages import Draft, MemberPages
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.keys.view import View
from elaunch.rendezvous.protocol.messages import Changed, Commit, Grant, KeepAlive, Replied, Slot, Turn, Watch
from elaunch.rendezvous.protocol.records import Job, Lead, Node, Suspicion
from elaunch.rendezvous.protocol.settings import Settings


class SharedKeys:
    def __init__(self, turn: Turn, settings: Settings, registration: Registration) -> None:
        self._settings, self._keys, self._registration = settings, settings.keys, registration
        self.registered_at = registration.created
        keys = settings.keys
        kinds: dict[str, type] = {keys.job: Job, keys.lead: Lead, **dict.fromkeys(keys.suspicions, Suspicion)}
        self.view = View(
            turn, Watch(keys.shared, settings.snapshot_timeout_s, also_read=(registration.key,)), kinds.get
        )
        self.nodes: View | None = None  # only the lead watches them
        self.pages = MemberPages(settings, registration.record.id)
        self.evicted: dict[str, bytes] = {}  # the records of nodes against which our write upheld a suspicion
        self._census: Census | None = None
        self._draft: Draft | None = None
        self._job_slot, self._lead_slot, self._lease_slot = Slot(), Slot(), Slot()
        self._suspicion_slot, self._objection_slot = Slot(), Slot()
        self._started_over = False
        self._run_lease = 0  # known to exist
        self._renewed_at = -math.inf

    @property
    def job(self) -> Job | None:
        return self.view.records.get(self._keys.job)

    @property
    def job_revision(self) -> int:
        return self.view.modified(self._keys.job)

    @property
    def lead(self) -> Lead | None:
        return self.view.records.get(self._keys.lead)

    @property
    def sees_nodes(self) -> bool:
        return self.nodes is not None and self.nodes.revision > 0

    @property
    def error(self) -> str:
        return self._job_slot.error or self.pages.error

    def take(self, event: Replied | Changed, now: float) -> None:
        views = [self.view, self.nodes] if self.nodes else [self.view]
        if isinstance(event, Changed):
            for view in views:
                view.take(event, now)
            if event.watch is self.view.watch and event.snapshot_at is not None:
                self._registration.check_own_key(event.entries, event.asked_at)
        elif isinstance(event.request, Commit):
            self._take_result(event, event.request.txn, views, now)
        elif self._lease_slot.succeeded(event):
            alive = isinstance(event.request, Grant) or event.result
            self._run_lease = event.request.lease if alive else 0
            # Granting a lease that exists does not renew it, and the last lead may have let it run low.
            self._renewed_at = -math.inf if isinstance(event.request, Grant) else self._lease_slot.sent_at
        # Only once: a node that is about to finish registers again, and keeps these views.
        if any(view.contradicted for view in views) and not self._started_over:
            self._started_over = True
            if self._registration.created == self.registered_at:
                self._registration.start_over()

    def take_census(self, turn: Turn, job: Job) -> Census | None:
        """Returns the lead's census, or None until it has seen the nodes and the members of `job`."""
        if not self.nodes or not self.sees_nodes:
            return None
        if self._census and self._census.job is job:
            self._census.update()
        elif (members := self.pages.fetch_members(turn, job)) is not None:
            self._census = Census(job, members, self.nodes, self._keys)
        else:
            self._census = None
        return self._census

    def watch_nodes(self, turn: Turn) -> None:
        if not self.nodes:
            self.nodes = View(
                turn, Watch(self._keys.nodes, self._settings.snapshot_timeout_s), lambda _: Node
            )

    def unwatch_nodes(self, turn: Turn) -> None:
        if self.nodes:
            self.nodes.close(turn)
            self.nodes = self._census = self._draft = None

    def close(self, turn: Turn) -> None:
        self.unwatch_nodes(turn)
        self.view.close(turn)

    def write_lead(self, turn: Turn, lead: Lead | None) -> None:
        value = None if lead is None else msgspec.json.encode(lead)
        self._write(turn, self._lead_slot, Put(self._keys.lead, value, self._registration.lease))

    def write_suspicion(self, turn: Turn, key: str, suspicion: Suspicion) -> None:
        put = Put(key, msgspec.json.encode(suspicion), self._registration.lease)
        suspect = (self._keys.live + suspicion.node,) if suspicion.state == "upheld" else ()
        self._write(turn, self._suspicion_slot, put, also_read=suspect)

    def write_objection(self, turn: Turn, key: str, suspicion: Suspicion) -> None:
        self._write(
            turn, self._objection_slot, Put(key, msgspec.json.encode(suspicion), self._registration.lease)
        )

    def write_job_as_lead(
        self, turn: Turn, job: Job, rng: random.Random, *, counts_nodes_absent: bool
    ) -> None:
        """Writes a decision. If it counts nodes absent, any that came back since we last looked voids the write."""
        assert self.nodes
        compares = [self._as_seen(self._keys.job), self.still_leading()]
        if counts_nodes_absent:
            compares.append(Compare(self._keys.live, "none_created_after", self.nodes.revision))
        if len(job.listed) <= self._settings.max_listed_nodes:
            self.write_job(turn, job, *compares[1:])
        else:
            last = self.job.roster if self.job else None
            self._draft = self.pages.draft(job, last, rng.getrandbits(48), tuple(compares))
            self.finish_job_write(turn)

    def finish_job_write(self, turn: Turn) -> bool:
        """Carries on with the lead's last decision. Returns whether it may take the next."""
        draft, guards = self._draft, (self._as_seen(self._keys.job), self.still_leading())
        if not draft or draft.compares[:2] != guards:
            self._draft = None
            return self._job_slot.ready(turn)
        if draft.puts:
            self.pages.batches.write(turn, draft.puts, guards)
        elif self._job_slot.ready(turn):
            self._draft = None
            unchanged = self.pages.batches.unchanged_since_last_batch()
            self.write_job(turn, draft.job, *draft.compares[1:], unchanged)
        return False

    def keep_run_lease(self, turn: Turn, run: int) -> bool:
        """Grants or renews the run's lease. Returns whether it is known to exist."""
        settings = self._settings
        if self._lease_slot.ready(turn):
            if self._run_lease != run:
                self._lease_slot.send(turn, Grant(run, settings.run_ttl_s, settings.write_timeout_s))
            elif turn.wait_until(self._renewed_at + settings.lease_ttl_s):
                self._lease_slot.send(turn, KeepAlive(run, settings.write_timeout_s))
        return self._run_lease == run

    def write_job(self, turn: Turn, job: Job, *compares: Compare) -> None:
        stored = self.job
        if (
            (stored and stored.run == job.run) or self.keep_run_lease(turn, job.run)
        ) and self._job_slot.ready(turn):
            self._write(
                turn, self._job_slot, Put(self._keys.job, msgspec.json.encode(job), job.run), *compares
            )

    def _write(
        self, turn: Turn, slot: Slot, put: Put, *compares: Compare, also_read: tuple[str, ...] = ()
    ) -> None:
        """Writes one key, and reads back all that it compares, so that a retry never fails for the same reason."""
        if not slot.ready(turn):
            return
        keys, own_key = self._keys, self._registration.key
        unchanged, registered = self._as_seen(put.key), Compare(own_key, "created_at", self.registered_at)
        reads = (
            keys.shared,
            keys.nodes if any(c.key == keys.live for c in compares) else own_key,
            *also_read,
        )
        txn = Txn((unchanged, registered, *compares), (put,), reads)
        slot.send(turn, Commit(txn, self._settings.write_timeout_s))

    def _take_result(self, reply: Replied, txn: Txn, views: list[View], now: float) -> None:
        self.pages.take(reply)
        slots = (self._job_slot, self._lead_slot, self._suspicion_slot, self._objection_slot)
        if not (slot := next((slot for slot in slots if slot.succeeded(reply)), None)):
            return
        entries = reply.result.entries
        self._registration.check_own_key(entries, slot.sent_at)
        for view in views:
            if view.watch.prefix in txn.reads:
                view.take_snapshot(entries, reply.result.revision, slot.sent_at, now)
        if slot is self._suspicion_slot and reply.result.succeeded:
            self.evicted |= {entry.key: entry.value for entry in entries if entry.key in txn.reads[2:]}

    def _as_seen(self, key: str) -> Compare:
        return Compare(key, "modified_at", self.view.modified(key))

    def still_leading(self) -> Compare:
        return Compare(self._keys.lead, "created_at", self.view.created(self._keys.lead))
