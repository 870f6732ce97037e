"""The service that watches the job's speed. It loads the sampler only for a job whose workers are busy."""

import asyncio
import math
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from elaunch.agent.processes import tree
from elaunch.agent.rounds import LocalRound
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode, Service
from elaunch.agent.slowness import PROFILE
from elaunch.net.tree import Query
from elaunch.rendezvous.protocol.records import Report
from elaunch.threads import preload

if TYPE_CHECKING:
    from elaunch.agent.slowness.queries import Queries
    from elaunch.agent.slowness.search import Search
    from elaunch.agent.slowness.slowdown import PaceHistory, Slowdown

_FIRST_TICK_S = 2.0
_TICK_S = 4.0
_IDLE_TICK_S = 15.0
_PAUSE_S = (4.0, 30.0)  # between two searches; half of the round's age, until one finds it settled


class SpeedWatcher(Service):
    """Every node keeps the job's past pace, since any may be the first of a later round. Only the first speaks."""

    title = "the search for slow ranks"

    def __init__(self, node: LocalNode, scope: Scope) -> None:
        super().__init__(node, scope)
        self._queries: Queries | None = None
        self._search: Search | None = None
        self._pace: PaceHistory | None = None
        self._pace_holds_for: object = None
        self._watching: asyncio.Task[None] | None = None
        self._searching: asyncio.Task[None] | None = None
        self._search_due_at = 0.0

    async def open(self) -> None:
        self.offer_lazily("samples", self._load_samples_query)
        self.offer_lazily("steps", self._load_steps_query)
        self.offer_action(PROFILE, self._profile)

    def round_started(self, round: LocalRound) -> None:
        job = round.start.job
        # With another size or other arguments, a step is other work.
        if (shape := (job.run, job.world_size, job.amendment)) != self._pace_holds_for:
            self._pace, self._pace_holds_for = None, shape
        elif self._pace:
            self._pace.note_new_round()
        self._search, self._searching, self._search_due_at = None, None, 0.0
        if round.context.workers:
            self._watching = self.scope.start(self._watch(round))

    async def round_over(self, round: LocalRound, report: Report) -> None:
        for task in filter(None, (self._watching, self._searching)):
            task.cancel()

    async def _watch(self, round: LocalRound) -> None:
        began_at, tick_s, usage = time.monotonic(), _FIRST_TICK_S, None
        is_first, has_peers = round.start.group_rank == 0, round.start.job.world_size > 1
        slowdown: Slowdown | None = None
        while True:
            await asyncio.sleep(tick_s)
            if not _has_beats(round):
                before, usage = usage, _usage(round)
                is_busy = bool(before and (before != usage or not round.context.program.interpreter))
                if before and not is_busy:
                    tick_s = min(2 * tick_s, _IDLE_TICK_S)
                    continue
            await round.context.read_progress()
            if _has_beats(round):
                is_busy, slowdown = True, await self._note_pace(round) or slowdown
            tick_s = _TICK_S if is_busy else _FIRST_TICK_S
            if not (is_first and self.node.is_running) or (self._searching and not self._searching.done()):
                continue
            if slowdown:
                self._start((await self._load_search(round)).report(slowdown), began_at)
                slowdown = None
            elif is_busy and has_peers and time.monotonic() >= self._search_due_at:
                self._start((await self._load_search(round)).check(), began_at)

    def _start(self, work: Coroutine[Any, Any, None], began_at: float) -> None:
        def plan_next(_: object) -> None:
            now = time.monotonic()
            pause_s = math.inf if self._search and self._search.is_settled else (now - began_at) / 2
            self._search_due_at = now + min(max(_PAUSE_S[0], pause_s), _PAUSE_S[1])

        self._searching = self.scope.start(work)
        self._searching.add_done_callback(plan_next)

    async def _note_pace(self, round: LocalRound) -> "Slowdown | None":
        await preload("elaunch.agent.slowness.slowdown")
        from elaunch.agent.slowness.slowdown import PaceHistory

        pace = self._pace = self._pace or PaceHistory()
        was_slow = pace.is_slow
        slowdown = pace.note(next(w.progress for w in round.context.workers if w.progress.beats).steps())
        if pace.is_slow and not was_slow:
            self._search_due_at = 0.0
        return slowdown

    async def _profile(self, seconds: str) -> str:
        return await (await self._load_queries()).profile(seconds)

    async def _load_samples_query(self) -> Query[Any, Any]:
        return (await self._load_queries()).samples

    async def _load_steps_query(self) -> Query[Any, Any]:
        return (await self._load_queries()).steps

    async def _load_queries(self) -> "Queries":
        await preload("elaunch.agent.slowness.queries")
        from elaunch.agent.slowness.queries import Queries

        self._queries = self._queries or Queries(self.node)
        return self._queries

    async def _load_search(self, round: LocalRound) -> "Search":
        await preload("elaunch.agent.slowness.search")
        from elaunch.agent.slowness.search import Search

        self._search = self._search or Search(self.node, await self._load_queries(), round)
        return self._search


def _has_beats(round: LocalRound) -> bool:
    return any(worker.progress.beats for worker in round.context.workers)


def _usage(round: LocalRound) -> list[object]:
    """Returns a value that changes whenever a worker has computed or has woken."""
    pids = [worker.pid for worker in round.context.running() if worker.pid]
    return [(tree.cpu_ticks_of(pid), tree.status_of(pid).get(b"voluntary_ctxt_switches")) for pid in pids]
