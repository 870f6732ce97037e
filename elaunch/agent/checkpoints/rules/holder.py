"""Puts the parts of the rules together as `HolderRules`, and routes each request to its part."""

import math
from typing import Any

from msgspec import Struct

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holdings import Held
from elaunch.agent.checkpoints.rules.leaving import Leaving
from elaunch.agent.checkpoints.rules.member import Member
from elaunch.agent.checkpoints.rules.root import Root
from elaunch.agent.checkpoints.rules.shares import Shares
from elaunch.agent.checkpoints.rules.standby import Standby
from elaunch.agent.checkpoints.rules.state import HolderState, Memory, Round
from elaunch.agent.checkpoints.rules.storing import Storing
from elaunch.agent.checkpoints.rules.workers import Workers
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Unavailable
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules.folder import BEAT_S
from elaunch.checkpoint.rules.naming import find_step
from elaunch.checkpoint.rules.tasks import Tasks, settled


class Snapshot(Struct):
    """Holds all that a new holder needs to go on where a dead one stopped. The buffers outlive both."""

    memory: Memory
    shares: list[Held]
    blanks: list[tuple[CheckpointId, list[m.Blank]]]


class HolderRules:
    """Start `obey`, `serve` and the methods of `workers` with `tasks.attempt`, and then call `tasks.advance`."""

    def __init__(self, settings: m.Settings, now: float, snapshot: Snapshot | None = None) -> None:
        self.tasks = tasks = Tasks(now)
        self.state = state = HolderState(
            settings, tasks, snapshot.memory if snapshot else Memory(stored_at=now)
        )
        state.serve = self.serve
        self._shares, self._storing = Shares(state), Storing(state)
        self._member = Member(state, self._shares)
        self._leaving = Leaving(state, self._shares, self._storing)
        self._root: Root | None = None
        self.workers = Workers(state, self._member, self._shares, self._storing)
        if snapshot:
            state.holdings.restore(snapshot.shares, snapshot.blanks)
            state.show_status()
        tasks.start(Standby(state, self._storing).run())
        tasks.start(self._keep_claim())

    def snapshot(self) -> Snapshot:
        holdings = self.state.holdings
        return Snapshot(self.state.memory, holdings.all(), list(holdings.blanks.items()))

    async def obey(self, instruction: m.Instruction) -> None:
        state, round, memory = self.state, self.state.round, self.state.memory
        match instruction:
            case m.RoundBegan():
                self._begin_round(instruction)
            case m.RoundNodes() if round and round.key == instruction.key:
                round.roster = instruction
            case m.WorkersSucceeded() if round:
                round.succeeded = True
                if round.plans and memory.work:
                    memory.work.excuse(round.plans[0], have_finished=True)
            case m.WorkersStopped(told_s_ago) if round and round.plans and memory.work:
                memory.work.is_final |= memory.work.began_at > self.tasks.now - told_s_ago
            case m.RoundOver():
                self._end_round()
            case m.RoundFailed((run, number)) if memory.plan and memory.work:
                memory.work.has_failed |= (run, 0) <= memory.plan.lineage.key <= (run, number)
            case m.JobRuns(root):
                state.running_root = root
            case m.LimitMemory(most_bytes):
                state.holdings.most_bytes = most_bytes
            case m.SaveSoon(last, leaving):
                if not round or round.over:
                    raise CheckpointError("no round is running")
                state.leaving = state.leaving or leaving
                await self._member.ask_root(round, m.AskSave(round.key, last), None)
            case m.PinStep(name):
                self.tasks.tell(m.StepPinned(name, await self._pin(name)))
            case m.HandOver(others):
                await self._leaving.hand_over(others)
            case m.Leave():
                self._end_round()
                if problem := await self._leaving.leave(instruction):
                    raise CheckpointError(problem)

    async def serve(self, request: m.PeerRequest) -> Any:
        shares, memory = self._shares, self.state.memory
        match request:
            case m.Sync():
                return await self._member.sync(request)
            case m.TakeInventory():
                return await shares.take_inventory(request)
            case m.VerifyMemory(checkpoint):
                return await shares.verify_memory(checkpoint)
            case m.VerifyStored():
                return await shares.verify_stored(request)
            case m.Fetch():
                await shares.fetch_all(request)
            case m.Store():
                return await shares.store(request)
            case m.NoteScattered():
                await shares.note_scattered(request)
            case m.ForgetMultiple(checkpoint) if checkpoint in memory.multiples:
                memory.multiples.remove(checkpoint)
            case m.ListStored(first_run):
                return (await self.state.folder(first_run).scan()).whole()[:1]
            case m.TakeStatus():
                shares.take_status(request)
            case m.Excuse(key) if memory.plan and memory.work and memory.plan.lineage.key == key:
                memory.work.excuse(memory.plan, have_finished=False)
            case m.ResumePlan():
                await self._member.adopt(request)
            case m.AskPlan(key, saves):
                return await (await self._root_of(key)).plan(saves)
            case m.AskDue(key):
                round = await self.state.enter(key)
                return await (
                    self._root.decide(request) if self._root else self._member.decide(round, request)
                )
            case m.AskSave(key, last):
                await (await self._root_of(key)).save_soon(last)
            case m.AskStore():
                if not self._root or not self.state.is_running:
                    raise Unavailable("it leads no round")
                await self._root.store_now()
            case m.ReportWait(key, do_without):
                await (await self._root_of(key)).look_for_silent_ranks(do_without)
        return None

    async def _pin(self, name: str) -> CheckpointId:
        """Pin a stored step and then verify it, so that a job is never sent back to one that it cannot load."""
        lineage = self.state.memory.lineage
        if not lineage and not self.state.settings.folder:
            raise CheckpointError("this node knows of no checkpoint of the job")
        folder = self.state.folder(lineage.first_run if lineage else "")
        checkpoint = find_step(name, listing := await folder.scan(), folder.root)
        await folder.call(Repository.put_pin, checkpoint)
        try:
            for rank in range(checkpoint.world_size):
                await folder.call(Repository.verify, checkpoint, rank)
        except CheckpointError as error:
            if not listing.steps[checkpoint].pinned:
                await settled(folder.call(Repository.delete_pin, checkpoint))
            raise CheckpointError(
                f"step {checkpoint.step} cannot be loaded: {error}. Name another step."
            ) from None
        return checkpoint

    def _begin_round(self, began: m.RoundBegan) -> None:
        state, plan = self.state, self.state.memory.plan
        self._end_round()
        state.holdings.keep_all()
        state.round = round = Round(began)
        if plan and plan.lineage.key == began.key:  # this holder replaces one that died in this round
            round.plans[0] = plan
        state.keeps_claim = state.keeps_claim and not began.group_rank
        self._root = None if began.group_rank else Root(state, round, self._member, self._storing)

    def _end_round(self) -> None:
        round, work = self.state.round, self.state.memory.work
        if round and not round.over:
            round.over = True
            if round.plans and work and work.loaded_at is not None and work.ran_s is None:
                work.ran_s = self.tasks.now - work.loaded_at

    async def _root_of(self, key: m.RoundKey) -> Root:
        await self.state.enter(key)
        if not self._root:
            raise CheckpointError("it does not have group rank 0")
        return self._root

    async def _keep_claim(self) -> None:
        state = self.state
        while True:
            await self.tasks.until(lambda: state.keeps_claim, math.inf)
            await self.tasks.sleep(BEAT_S)
            if state.keeps_claim and state.memory.lineage:
                await state.folder(state.memory.lineage.first_run).beat()
