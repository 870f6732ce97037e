"""The keys that all nodes share, as one node reads and writes them: the job record and the lead."""

import math

import msgspec

from elaunch.rendezvous.coordinators.contract import Compare, Put, Txn
from elaunch.rendezvous.protocol.messages import Changed, Commit, Grant, KeepAlive, Replied, Slot, Turn
from elaunch.rendezvous.protocol.records import Job, Lead, Node
from elaunch.rendezvous.protocol.registration import Registration
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.view import View


class SharedKeys:
    """Lasts for one registration, since what was seen under a lost lease proves nothing about the present."""

    def __init__(self, turn: Turn, settings: Settings, registration: Registration) -> None:
        self._settings, self._keys, self._registration = settings, settings.keys, registration
        self.registered_at = registration.created
        kinds: dict[str, type] = {self._keys.job: Job, self._keys.lead: Lead}
        self.view = View(turn, self._keys.shared, kinds.get)
        self.nodes: View | None = None  # only the lead watches them
        self._job_slot, self._lead_slot, self._lease_slot = Slot(), Slot(), Slot()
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
        return self._job_slot.error

    def live(self) -> dict[str, Node]:
        """By node id, in order of arrival."""
        return {node.id: node for node in self._nodes_under(self._keys.live)}

    def kept(self) -> list[Node]:
        return self._nodes_under(self._keys.kept)

    def has_nodes_of(self, job: Job) -> bool:
        live = self.live()
        return any(node.run == job.run for node in live.values()) or any(m.id in live for m in job.members)

    def take(self, event: Replied | Changed) -> None:
        views = filter(None, (self.view, self.nodes))
        if isinstance(event, Changed):
            for view in views:
                view.take(event)
        elif not isinstance(event.request, Commit):
            if self._lease_slot.succeeded(event):
                alive = isinstance(event.request, Grant) or event.result
                self._run_lease = event.request.lease if alive else 0
                # Granting a lease that exists does not renew it, and the last lead may have let it run low.
                self._renewed_at = -math.inf if isinstance(event.request, Grant) else self._lease_slot.sent_at
        elif self._job_slot.succeeded(event) or self._lead_slot.succeeded(event):
            self._registration.look_for_key(event.result.entries)
            for view in views:
                if view.watch.prefix in event.request.txn.reads:
                    view.take_snapshot(event.result.entries, event.result.revision)

    def watch_nodes(self, turn: Turn) -> None:
        self.nodes = self.nodes or View(turn, self._keys.nodes, lambda _: Node)

    def unwatch_nodes(self, turn: Turn) -> None:
        if self.nodes:
            self.nodes.close(turn)
            self.nodes = None

    def close(self, turn: Turn) -> None:
        self.unwatch_nodes(turn)
        self.view.close(turn)

    def write_lead(self, turn: Turn, lead: Lead | None) -> None:
        value = None if lead is None else msgspec.json.encode(lead)
        self._write(turn, self._lead_slot, Put(self._keys.lead, value, self._registration.lease))

    def restore_job(self, turn: Turn, job: Job) -> None:
        self._write_job(turn, job)

    def write_job_as_lead(self, turn: Turn, job: Job, *, counts_nodes_absent: bool) -> None:
        """A node that came back since we last looked may believe that its round goes on, so it voids the write."""
        assert self.nodes
        compares = [Compare(self._keys.lead, "created_at", self.view.created(self._keys.lead))]
        if counts_nodes_absent:
            compares.append(Compare(self._keys.live, "none_created_after", self.nodes.revision))
        self._write_job(turn, job, *compares)

    def keep_run_lease(self, turn: Turn, run: int) -> bool:
        """Whether the lease is known to exist."""
        settings = self._settings
        if self._lease_slot.ready(turn):
            if self._run_lease != run:
                self._lease_slot.send(turn, Grant(run, settings.run_ttl_s, settings.write_timeout_s))
            elif turn.reached(self._renewed_at + settings.lease_ttl_s):
                self._lease_slot.send(turn, KeepAlive(run, settings.write_timeout_s))
        return self._run_lease == run

    def _write_job(self, turn: Turn, job: Job, *compares: Compare) -> None:
        stored = self.job
        if (
            (stored and stored.run == job.run) or self.keep_run_lease(turn, job.run)
        ) and self._job_slot.ready(turn):
            self._write(
                turn, self._job_slot, Put(self._keys.job, msgspec.json.encode(job), job.run), *compares
            )

    def _write(self, turn: Turn, slot: Slot, put: Put, *compares: Compare) -> None:
        """Reads back all that it compares, so that a retry never fails for the same reason."""
        if not slot.ready(turn):
            return
        keys, own_key = self._keys, self._registration.key
        unchanged = Compare(put.key, "modified_at", self.view.modified(put.key))
        registered = Compare(own_key, "created_at", self.registered_at)
        reads = (keys.shared, keys.nodes if any(c.key == keys.live for c in compares) else own_key)
        txn = Txn((unchanged, registered, *compares), (put,), reads)
        slot.send(turn, Commit(txn, self._settings.write_timeout_s))

    def _nodes_under(self, prefix: str) -> list[Node]:
        records = self.nodes.records if self.nodes else {}
        return [node for key, node in records.items() if key.startswith(prefix)]
