"""Hands the shares over when the node leaves, and sees the last save into storage when it or the job ends.

Invariants (promise 3):
- `leave` returns no problem only if a listing, or the word of a node that made one, shows the last save or a later one.
- If that save is not finite, the last finite one is treated in the same way.
- Otherwise this node's shares of it are with a node that stays, or have been written elsewhere on this node.

Nobody directs this. Each holder looks at all the others and asks for what is missing, so any may go at any time.
"""

import math

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules import multiples
from elaunch.agent.checkpoints.rules.holdings import order_of
from elaunch.agent.checkpoints.rules.outcome import record_failure, record_stop
from elaunch.agent.checkpoints.rules.rescue import Rescue
from elaunch.agent.checkpoints.rules.rollback import join_problems, record_rollback
from elaunch.agent.checkpoints.rules.shares import Shares
from elaunch.agent.checkpoints.rules.state import BRIEF_SILENCE_S, HolderState
from elaunch.agent.checkpoints.rules.storing import Scattered, Storing
from elaunch.agent.checkpoints.rules.survey import Survey, Whereabouts, newest, reaches
from elaunch.checkpoint.layout import step_name
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Damaged, Refused, Unavailable
from elaunch.checkpoint.rules.catalog import Listing, describe_silent_rank
from elaunch.checkpoint.rules.folder import WRITE_PATIENCE_S
from elaunch.checkpoint.rules.tasks import FIRST_PAUSE_S, LONGEST_PAUSE_S, Lock, settled
from elaunch.timing import backoff

RESCUE_AFTER_S = 2.0  # of failing, since a kill may come before the folder is back
HURRIED_STALL_S = 12.0

_EARLIER_WRITE_WAIT_S = 3.0
_HURRIED_PRUNE_S = 1.0
_MAX_NEW_HOLDERS = 3


class _Incomplete(CheckpointError):
    """The last save lacks shares that no node has."""


class Leaving:
    def __init__(self, state: HolderState, shares: Shares, storing: Storing) -> None:
        self._state, self._tasks, self._shares, self._storing = state, state.tasks, shares, storing
        self._multiples = multiples.LastMultiples(state, shares, storing, self._look)
        self._turn = Lock(state.tasks)
        self._strangers: list[m.HolderNode] = []  # the holders of nodes that were not in the last round
        self._survey = Survey({}, [])
        self._goal: CheckpointId | None = None
        self._sure_goal: CheckpointId | None = None  # leaving aside a save that only storage could show whole
        self._overwritten: set[CheckpointId] = set()
        self._unstored: list[Whereabouts] = []  # what a rescue is to write
        self._handed_over: CheckpointId | None = None
        self._problem = ""
        self._is_refused = False  # the folder is another job's now, so nothing may be copied into it

    async def hand_over(self, others: list[m.HolderNode]) -> None:
        state = self._state
        state.leaving = True
        async with self._turn.held():
            if not (lineage := state.memory.lineage) or not state.holdings:
                return
            known = {peer.node for peer in state.members}
            strangers = [agent for agent in others if agent.node not in known]
            self._strangers = list((await state.survey_agents(strangers)).inventories)
            await self._look(m.TakeInventory(lineage.key))
            if all(each.leaving for each in self._survey.inventories.values()) and state.settings.has_secret:
                spares = await state.survey_agents(strangers[:_MAX_NEW_HOLDERS], start=True)
                self._strangers = list(dict.fromkeys([*self._strangers, *spares.inventories]))
            await self._look()
            self._raise_goal(lineage, succeeded=False)
            self._handed_over = self._goal if await self._copy_to_one_that_stays(lineage) else None
            if not self._handed_over:  # the next round must find it in storage
                self._problem = await self._store_all(m.Leave(job_is_over=False, in_a_hurry=True))

    async def leave(self, request: m.Leave) -> str:
        """Return why the last save is not in storage and where it is instead, or nothing."""
        state = self._state
        state.leaving = True
        async with self._turn.held():
            if not (lineage := state.memory.lineage):
                return await record_rollback(state, request) if request.was_in_last_round else ""
            if not request.job_is_over:  # the other nodes' workers may not have made their last save yet
                await self._look(m.TakeInventory(lineage.key))
            self._problem = self._problem or await self._store_all(request)
            if request.job_is_over or all(each.leaving for each in self._survey.inventories.values()):
                return join_problems(self._problem, await self._record_end(request))
            return self._problem

    async def _record_end(self, request: m.Leave) -> str:
        """Leave what the next run must know in the folder. Return what is not in storage."""
        state, goal, rollback = self._state, self._goal, request.rollback
        has_failed = request.failed or bool(state.memory.work and state.memory.work.has_failed)
        problem = await record_stop(state, self._survey, goal, has_failed, is_stored=not self._problem)
        await record_failure(state, has_failed)
        # A rescued step of the run that began with the rollback carries its record.
        if self._problem and goal and rollback and goal.run == rollback.run:
            return problem
        return join_problems(problem, await record_rollback(state, request))

    async def _look(self, request: m.TakeInventory | None = None) -> Survey:
        state = self._state
        peers = dict.fromkeys([*state.members, state.own, *self._strangers])
        self._survey = await state.survey(peers, BRIEF_SILENCE_S, request)
        return self._survey

    def _raise_goal(self, lineage: m.Lineage, succeeded: bool) -> None:
        """Note that round's last save: the newest that is whole or was safe, or the very last if none will be."""
        survey, works = self._survey, self._survey.works(lineage)
        usable = (each for each in survey.whole(Listing()) if not lineage.has_given_up(each))
        whole = (each for each in usable if order_of(each) <= (*lineage.order, m.NEVER))
        is_one_sided = any(work.silent for work in works) and any(work.furthest > 1 for work in works)
        all_count = succeeded or is_one_sided or any(work.unpaired or work.is_final for work in works)
        saved = [work.newest for work in works if work.newest]
        self._sure_goal = newest(
            self._sure_goal, next(whole, None), survey.safe(lineage), *(saved if all_count else ())
        )
        self._goal = newest(self._goal, self._sure_goal)
        # Memory does not show a share that went straight to storage.
        if any(work.irregular for work in works) and len(works) == works[0].nodes:
            made = min(work.committed for work in works)
            hidden = (each for each in saved if each.serial == made and each not in self._overwritten)
            self._goal = newest(self._goal, *hidden)

    async def _copy_to_one_that_stays(self, lineage: m.Lineage) -> bool:
        state, survey = self._state, self._survey
        staying = {peer: each for peer, each in survey.inventories.items() if not each.leaving}
        if not staying or not (checkpoint := self._goal) or not state.settings.has_secret:
            return False
        finite = survey.finite_before(checkpoint, Listing(), lineage)
        earlier = {
            each.checkpoint for each in (finite, *survey.multiples_until(checkpoint, Listing())) if each
        }
        if earlier - {checkpoint, *Survey(staying, []).whole(Listing())}:
            return False
        elsewhere = Survey(staying, []).find(checkpoint)
        if survey.find(checkpoint).ranks != set(range(checkpoint.world_size)):
            return False
        if len(elsewhere.ranks) == checkpoint.world_size:
            return True
        state.holdings.add_blanks(checkpoint, survey.find(checkpoint).blanks.values())
        needed = [held for held in state.holdings.of(checkpoint) if held.rank not in elsewhere.ranks]
        for peer in sorted(
            staying, key=lambda p: (staying[p].host == state.settings.host, len(staying[p].shares))
        ):
            if not await settled(self._shares.copy_to(peer, checkpoint, needed, lasting=True)):
                # One that has begun to leave since may have looked at its shares before these came.
                after = (await state.survey([peer], BRIEF_SILENCE_S)).inventories.get(peer)
                if after and not after.leaving:
                    return True
        return False

    async def _store_all(self, request: m.Leave) -> str:
        """Store the last save, and then what --checkpoint-keep-every keeps. Return what is not in storage."""
        problem = await self._store_last(request)
        if self._others_keep_it or not self._goal:
            return problem
        return await self._multiples.store(self._survey, self._goal, problem, self._is_refused)

    def _prunes(self, request: m.Leave) -> bool:
        """Return whether to prune, which would delete a multiple that another node is still writing."""
        return request.job_is_over and not multiples.waiting(self._survey, self._goal, Listing())

    async def _store_last(self, request: m.Leave) -> str:
        state, tasks = self._state, self._tasks
        assert state.memory.lineage
        folder = state.folder(state.memory.lineage.first_run)
        if request.in_a_hurry:
            folder.stall_s = HURRIED_STALL_S
        folder.prune_s = _HURRIED_PRUNE_S if request.in_a_hurry else math.inf
        await tasks.until(lambda: not self._storing.under_way, _EARLIER_WRITE_WAIT_S)
        began_at, failed_at, pauses = tasks.now, None, backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        rescue = Rescue(state, self._shares, folder)
        while error := await settled(self._try_to_store(request)):
            failed_at = failed_at or tasks.now
            gives_up = (
                not isinstance(error, Unavailable | Damaged) or tasks.now >= failed_at + WRITE_PATIENCE_S
            )
            if gives_up and self._handed_over:
                await self._take_back(self._handed_over)
            is_time = gives_up or tasks.now >= began_at + RESCUE_AFTER_S
            if is_time and not isinstance(error, Scattered) and not self._others_keep_it:
                assert self._survey.lineage
                await rescue.write(self._unstored, self._survey.lineage)
            if gives_up:
                self._is_refused = isinstance(error, Refused)
                return self._describe(error, rescue)
            await tasks.sleep(next(pauses))
        for place in rescue.places:
            state.say(f"{folder.root} has taken the last save after all, so it is in {place} as well")
        return ""

    async def _try_to_store(self, request: m.Leave) -> None:
        state = self._state
        await self._look()
        running = [peer for peer, each in self._survey.inventories.items() if each.running]
        lineage = state.memory.lineage if running and not request.job_is_over else self._survey.lineage
        assert lineage
        works, folder = self._survey.works(lineage), state.folder(lineage.first_run)
        self._raise_goal(lineage, request.succeeded)
        survey, goal = self._survey, self._goal
        is_known_stored = reaches(newest(survey.stored(lineage), state.memory.status.stored), goal)
        if not goal or reaches(state.stored_elsewhere, goal):
            return
        # A job that has only read another's checkpoint does not answer for it, since that one may prune it.
        if is_known_stored and not (lineage.has_written(goal) and survey.find(goal).holders):
            return
        excused = [blank.start for work in works for blank in work.excused]
        if excused and any(work.newest for work in works):
            state.say_once("pairing", describe_silent_rank(min(excused)))
        in_memory = [each for each in survey.whole(Listing()) if order_of(each) <= order_of(goal)][:1]
        last = (each for each in sorted(survey.checkpoints()) if order_of(each) == order_of(goal))
        self._unstored = [survey.find(each) for each in dict.fromkeys([*in_memory, *last])]
        self._unstored += filter(None, (survey.finite_before(each, Listing(), lineage) for each in in_memory))
        if isinstance(listing := await settled(folder.scan()), CheckpointError):
            if is_known_stored:
                return
            raise listing
        if not self._shows(listing, lineage, goal):
            try:
                await self._store(request, lineage, listing.usable_by(lineage.run), goal)
            except Scattered:
                # A node whose folder is its own cannot see what another node has stored.
                await self._look()
                if reaches(self._survey.stored(lineage), goal):
                    self._storing.say_unshared(folder, "another node")
                    return
                raise
            listing = await folder.scan()
        if not (stored := self._shows(listing, lineage, goal)):
            self._fail_for_lack(request, lineage, listing, goal)
            return
        status = state.memory.status
        state.set_status(m.SafeStatus(stored, status.copies if status.safe == stored else 0, stored))
        if self._prunes(request) and stored == goal and folder.claimed and not state.running_root:
            await folder.prune(lineage.run, listing, lineage.spared)

    def _shows(self, listing: Listing, lineage: m.Lineage, goal: CheckpointId) -> CheckpointId | None:
        """Return the stored checkpoint that is the goal, or that this job saved later."""
        for each in listing.whole():
            step, held = listing.steps[each], self._survey.find(each).holders
            is_later = (
                each > goal
                and each not in lineage.spared
                and step.run
                and step.run.goes_on_from(lineage.run, goal)
            )
            lacks = (
                step.absent.intersection(held)
                if reaches(self._state.memory.status.stored, each)
                else step.unsettled(held)
            )
            if is_later or (each == goal and not lacks):
                return each
        return None

    async def _store(
        self, request: m.Leave, lineage: m.Lineage, listing: Listing, goal: CheckpointId
    ) -> None:
        state, survey, root = self._state, self._survey, self._state.folder(lineage.first_run).root
        for peer, found in survey.inventories.items():
            can_store = found.leads and not request.job_is_over and reaches(found.status.safe, goal)
            if can_store and not await settled(state.call(peer, m.AskStore())):
                return
        # A later one serves too, and it is all that a job which has gone on may still have.
        whole = survey.whole(listing)
        if best := goal if goal in whole else next(iter(whole), None):
            if best in (marked := survey.non_finite(listing)) and state.members[:1] == [state.own]:
                state.note_non_finite(best, marked[best])
            await self._storing.store_in_order(
                survey, listing, survey.find(best), lineage, self._prunes(request)
            )
            if best not in listing.whole():
                state.say(f"step {best.step} is in {root}/{step_name(best)}")
            self._unstored = [each for each in self._unstored if each.checkpoint > best]

    def _fail_for_lack(
        self, request: m.Leave, lineage: m.Lineage, listing: Listing, goal: CheckpointId
    ) -> None:
        survey = self._survey
        found = survey.find(goal).ranks | listing.ranks_of(goal)
        lacking = [rank for rank in range(goal.world_size) if rank not in found]
        if not lacking or goal in listing.doubts(""):
            raise Unavailable(f"{step_name(goal)} does not show in storage")
        if (folder := self._state.folder(lineage.first_run)).scattered == goal:
            raise Scattered.of(goal, folder)
        is_elsewhere = reaches(self._state.stored_elsewhere, goal)
        if is_elsewhere or not request.was_in_last_round:  # other nodes answer for it
            return
        if survey.silent:
            raise m.Unanswered(f"node {survey.silent[0].name} has a part of it, and does not answer")
        if any(each.running for each in survey.inventories.values()):
            raise Unavailable(f"no node has the share of rank {lacking[0]}")
        works = survey.works(lineage)
        is_lost = len(works) < len(self._state.members)
        if goal != self._sure_goal and not is_lost and any(work.furthest > goal.serial for work in works):
            # For want of memory a later save took a share's place, and was then cut short by the stop.
            self._overwritten.add(goal)
            self._goal = self._sure_goal
            raise Unavailable(f"a later save has overwritten the share of rank {lacking[0]}")
        behind = self._own_ranks_without(goal)
        if (is_lost and not behind) or reaches(survey.safe(lineage), goal):
            raise _Incomplete(f"the share of rank {lacking[0]} was lost with its node, or is damaged")
        for where in () if is_lost else self._unstored:  # so that what is rescued can be loaded
            never = set(range(goal.world_size)) - where.ranks - listing.ranks_of(where.checkpoint)
            where.blanks.update((rank, m.Blank(rank, rank + 1, "absent")) for rank in never)
        raise _Incomplete(
            f"rank {(behind or lacking)[0]} did not save it. Every rank must make the same calls of save(), "
            "with None if it has nothing to add"
        )

    def _own_ranks_without(self, checkpoint: CheckpointId) -> list[int]:
        """Return this node's ranks that were in the checkpoint's round, and never made that save."""
        plan, work = self._state.memory.plan, self._state.memory.work
        if not plan or not work or plan.lineage.order != order_of(checkpoint)[:2]:
            return []
        waited_for = (rank for rank in work.own_ranks if rank not in work.excused)
        return [rank for rank in waited_for if work.committed.get(rank, 0) < checkpoint.serial]

    async def _take_back(self, handed_over: CheckpointId) -> None:
        """Answer for what was handed over again if the nodes that took it have gone, with whatever they saved since."""
        await self._look()
        holds_later = any(self._state.holdings.of(where.checkpoint) for where in self._unstored)
        if not holds_later and not reaches(self._state.memory.status.stored, handed_over):
            self._unstored.append(self._survey.find(handed_over))

    @property
    def _others_keep_it(self) -> bool:
        return bool(self._handed_over and any(not each.leaving for each in self._survey.inventories.values()))

    def _describe(self, error: CheckpointError, rescue: Rescue) -> str:
        assert self._goal
        text = f"the last save, of step {self._goal.step}, is not in storage: {str(error).rstrip('.')}."
        places = rescue.describe(can_move=not isinstance(error, Refused | _Incomplete))
        if self._others_keep_it and not places:
            return f"{text} The nodes that stay have it in memory."
        return " ".join([text, *places.values()])
