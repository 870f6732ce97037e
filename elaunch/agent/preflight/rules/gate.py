"""A node's part in preflight: it watches its page, and is tested when a pair there names it."""

import random

from elaunch.agent.preflight.rules.lead import PreflightLead, page_key
from elaunch.agent.preflight.rules.records import PairPage, RunPairTest, bad_nodes, describe_broken
from elaunch.rendezvous.protocol.gate import Gate
from elaunch.rendezvous.protocol.keys.view import View
from elaunch.rendezvous.protocol.messages import Changed, Turn, Watch
from elaunch.rendezvous.protocol.records import Job, Node
from elaunch.rendezvous.protocol.settings import Settings


class PreflightGate(Gate):
    title = "preflight"

    def __init__(self, settings: Settings, flag: str, test_timeout_s: float) -> None:
        self.flag, self._settings, self._test_timeout_s = flag, settings, test_timeout_s
        self._view: View | None = None  # like all views, it lasts for one registration
        self._registered_at = 0
        self._last_pass_id: int | None = None

    def take(self, change: Changed, now: float) -> None:
        if self._view:
            self._view.take(change, now)

    def advance(self, turn: Turn, record: Node, registered_at: int) -> None:
        if self._view and (registered_at != self._registered_at or self._view.contradicted):
            self._view.close(turn)
            self._view = None
        if not self._view and registered_at:
            watch = Watch(page_key(self._settings, record.id), self._settings.snapshot_timeout_s)
            self._view, self._registered_at = View(turn, watch, lambda _: PairPage), registered_at
        page: PairPage | None = self._view.records.get(self._view.watch.prefix) if self._view else None
        if page and page.pass_id != self._last_pass_id and record.free:
            self._last_pass_id = page.pass_id
            for pair in page.pairs:
                if any(node.id == record.id for node in pair):
                    turn.do(RunPairTest(page.pass_id, pair))

    def describe_unfit(self, job: Job) -> str:
        return describe_broken(bad_nodes(job))

    def lead(self, rng: random.Random) -> PreflightLead:
        return PreflightLead(self._settings, self._test_timeout_s, rng)
