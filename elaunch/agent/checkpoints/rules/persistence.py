"""Has the newest whole checkpoint stored: the run's first at once, then now and then, and on request.

A write that fails is tried again for as long as the round lasts (promise 5).
"""

import math
from collections.abc import Awaitable, Callable

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holdings import Order, order_of
from elaunch.agent.checkpoints.rules.replication import Replicator
from elaunch.agent.checkpoints.rules.state import HolderState, Round
from elaunch.agent.checkpoints.rules.storing import Scattered, ShareGone, Storing
from elaunch.agent.checkpoints.rules.survey import Whereabouts, reaches
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Damaged, Refused, Unavailable
from elaunch.checkpoint.rules.tasks import settled
from elaunch.timing import backoff

FIRST_RETRY_S = 0.5
LONGEST_RETRY_S = 10.0


class Persister:
    def __init__(self, state: HolderState, round: Round, storing: Storing, replicator: Replicator) -> None:
        self._state, self._tasks, self._round = state, state.tasks, round
        self._storing, self._replicator = storing, replicator
        self._wanted: Order | None = None  # someone waits for this save or a later one to be stored
        self._attempted: CheckpointId | None = None  # the last whose write has ended, well or not
        self._attempts = 0
        self._problem = ""
        self._scattered: CheckpointId | None = None
        self._not_before = 0.0

    async def run(self, lineage: m.Lineage) -> None:
        state, round, pauses = self._state, self._round, backoff(FIRST_RETRY_S, LONGEST_RETRY_S)
        folder, resumed = state.folder(lineage.first_run), lineage.resumed
        work, has_saved = state.memory.work, resumed and resumed.run == lineage.run.id
        # The claim makes a rollback outlast a job that never saves again.
        if round.began.rollback and not has_saved:
            self._tasks.start(self._keep_trying("the rollback", lambda: folder.claim(lineage.run)))
        if failed_on := lineage.failed_on:
            what = f"the failure on step {failed_on.step}"
            self._tasks.start(self._keep_trying(what, lambda: folder.note_failure_from(failed_on)))
        # The claim comes early, so that a second job is refused before it has trained for long.
        if await state.while_in(round, lambda: has_saved or round.whole_serial or (work and work.newest)):
            state.keeps_claim = True
            if isinstance(error := await settled(folder.claim(lineage.run)), Refused):
                return self._stop_job(error)
        while not round.over:
            due_at, whole = self._next(lineage)
            if self._tasks.now < due_at:
                await self._wait_for_change(lineage, due_at)
                continue
            assert whole
            if isinstance(error := await self._store(whole, lineage), Refused):
                return self._stop_job(error)
            self._not_before = self._tasks.now + next(pauses) if error else 0.0
            pauses = pauses if error else backoff(FIRST_RETRY_S, LONGEST_RETRY_S)
        return None

    async def store_now(self, order: Order) -> None:
        """Wait for one attempt to store that save or a later one, and raise if it failed."""
        state, attempts = self._state, self._attempts

        def is_stored() -> bool:
            return bool((stored := state.memory.status.stored) and order_of(stored) >= order)

        def has_failed() -> bool:
            return bool(self._attempts > attempts and self._attempted and order_of(self._attempted) >= order)

        self._wanted = max(order, self._wanted or order)
        await state.while_in(self._round, lambda: is_stored() or has_failed() or self._attempts == m.NEVER)
        if not is_stored():
            raise CheckpointError(self._problem or "the round ended before the checkpoint was stored")

    def _next(self, lineage: m.Lineage) -> tuple[float, Whereabouts | None]:
        """Return when to store which checkpoint.

        The last finite one goes first, since none may be stored before it. A multiple of --checkpoint-keep-every goes
        before the newest, unless someone waits for that, or it is due and the multiple has just failed.
        """
        replicator, due_at = self._replicator, self._due_at(lineage)
        if finite := replicator.last_finite:
            return min(due_at, self._not_before), finite
        for multiple in replicator.multiples[:1]:
            gives_way = self._wanted or (self._problem and multiple.checkpoint == self._attempted)
            if not (gives_way and due_at <= max(self._tasks.now, self._not_before)):
                return self._not_before, multiple
        return due_at, replicator.whole

    async def _keep_trying(self, what: str, write: Callable[[], Awaitable[None]]) -> None:
        for pause_s in backoff(FIRST_RETRY_S, LONGEST_RETRY_S):
            if self._round.over or not isinstance(error := await settled(write()), Unavailable):
                return
            self._state.say_once(what, f"{what} is not in storage: {error}. elaunch keeps trying.")
            await self._state.while_in(self._round, bool, pause_s)

    def _due_at(self, lineage: m.Lineage) -> float:
        memory, whole, every = self._state.memory, self._replicator.whole, lineage.run.keep_every
        stored = memory.status.stored
        if not whole or reaches(stored, whole.checkpoint):
            return math.inf
        if self._wanted and order_of(whole.checkpoint) >= self._wanted:
            return 0.0
        if whole.checkpoint == self._scattered:
            return math.inf
        is_first = not self._scattered and not (stored and stored.run == lineage.run.id)
        is_kept = every and stored and whole.checkpoint.step // every > stored.step // every
        is_urgent = is_first or is_kept or whole.spilled
        regular_at = 0.0 if is_urgent else memory.stored_at + self._state.settings.every_s
        return max(regular_at, self._not_before)

    async def _wait_for_change(self, lineage: m.Lineage, due_at: float) -> None:
        await self._state.while_in(
            self._round, lambda: self._next(lineage)[0] != due_at, due_at - self._tasks.now
        )

    async def _store(self, whole: Whereabouts, lineage: m.Lineage) -> CheckpointError | None:
        state, replicator, checkpoint = self._state, self._replicator, whole.checkpoint
        replicator.storing = checkpoint
        is_multiple = any(each.checkpoint == checkpoint for each in replicator.multiples)
        error = await settled(self._storing.store(whole, lineage, exactly=is_multiple))
        replicator.storing, self._attempted, self._attempts = None, checkpoint, self._attempts + 1
        if not error or isinstance(error, Scattered | ShareGone | Damaged):
            replicator.let_go(checkpoint)
            if is_multiple and error and not isinstance(error, Scattered):
                state.say(f"step {checkpoint.step} is not kept for --checkpoint-keep-every: {error}")
        elif whole is replicator.last_finite and replicator.whole:
            # The later ones wait for it, so they have failed too.
            self._attempted = replicator.whole.checkpoint
        self._problem = f"step {checkpoint.step} is not in storage: {error}" if error else ""
        if self._wanted and order_of(self._attempted) >= self._wanted:
            self._wanted = None
        if isinstance(error, Scattered):
            self._scattered, state.memory.stored_at = checkpoint, self._tasks.now
            state.say_once("scattered", f"{self._problem}.")
            return None
        if error and not isinstance(
            error, m.Unanswered | Refused
        ):  # a node that is lost is announced as such
            state.say_once("storage", f"{self._problem}. The job goes on, and elaunch keeps trying.")
        return error

    def _stop_job(self, error: Refused) -> None:
        self._problem, self._attempts = str(error), m.NEVER
        self._tasks.tell(m.StopJob(str(error).partition(". ")[0]))
