"""The workers' script: it resumes, checks what it loaded, and saves as it steps."""

from dataclasses import dataclass

from elaunch.agent.checkpoints.rules.commands import ShareIn
from elaunch.checkpoint import wire
from elaunch.checkpoint.records import CheckpointError, Damaged, RankShare, Unavailable
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules import direct
from elaunch.checkpoint.rules.folder import READ_PATIENCE_S, CallStorage, FolderRules, Place
from elaunch.checkpoint.rules.tasks import settled
from tests.simulation.checkpoints.holder import data_of, share_of


@dataclass
class Training:
    step_s: float
    only_rank_0: bool  # the other ranks save None
    asks_due: bool  # or else it saves at every step
    in_lockstep: bool
    last_step: float
    in_background: bool = False  # as steps() saves: a rank may skip or withdraw any save but the last


class Worker:
    """One rank. It runs among its holder's tasks, so it stands still once that holder has died."""

    def __init__(self, crew, holder, rank):
        self.crew, self.holder, self.rank, self.world = crew, holder, rank, crew.world
        self.rules, self.tasks, self.training = holder.rules, holder.rules.tasks, crew.world.training
        self.caller = crew.job.round, rank
        self.last_saved = None
        self._ready = []  # the buffers that it has mapped
        self.has_finished = False
        self.waits_since = None  # in a call of the holder

    async def run(self):
        if error := await settled(self._train()):
            self.world.note(self.crew.agent.name, f"rank {self.rank} raises {error}", "!")
            self.world.after(0, self.crew.fail)
        elif self.crew.alive:
            self.has_finished = True
            if all(worker.has_finished for worker in self.crew.workers):
                self.crew.finish()

    async def _train(self):
        world, training, workers = self.world, self.training, self.rules.workers
        chosen = await self._wait(workers.latest(wire.Latest(*self.caller)))
        if not self.crew.alive:
            return
        world.promises.resumed(self, chosen and chosen.checkpoint)
        step = chosen.checkpoint.step if chosen else 0
        if chosen and chosen.checkpoint in world.poisoned:
            world.diverged_rounds.add(self.crew.round)
        if chosen:
            owner = self.rank % len(chosen.shares) if not training.only_rank_0 else 0
            if chosen.shares[owner].has_data:
                await self._wait(self._load(chosen.checkpoint, owner))
        steps = world.steps.setdefault(self.crew.round, {})
        steps[self.rank], quiet_calls, calls = step, 0, 0
        while step < training.last_step:
            await self.tasks.sleep(training.step_s * world.rng.uniform(0.9, 1.1))
            if not self.crew.alive:
                return
            if training.in_lockstep and (len(steps) < self.crew.job.world_size or min(steps.values()) < step):
                continue
            step, calls, is_due = step + 1, calls + 1, not training.asks_due
            world.highest_step = max(world.highest_step, step)
            if training.asks_due and calls > quiet_calls:
                is_due, quiet_calls, *_ = await self._wait(workers.due(wire.Due(*self.caller, step, calls)))
                calls = 0
            if is_due or step == training.last_step:
                await self._wait(self._save(step))
            steps[self.rank] = step

    async def _wait(self, call):
        self.waits_since = self.world.now
        try:
            return await call
        finally:
            self.waits_since = None

    async def _save(self, step):
        workers, has_data = self.rules.workers, not (self.training.only_rank_0 and self.rank)
        share = share_of(self.rank) if has_data else RankShare(self.rank)
        is_tentative = self.training.in_background and has_data and step != self.training.last_step
        ready = self._ready if is_tentative and self.world.rng.random() < 0.6 else None
        if not (grant := await workers.begin_save(wire.Save(*self.caller, step, step, share, ready=ready))):
            self.tasks.start(settled(self._prepare(share.size)))
            return
        if self.rank == 0 and self.crew.round in self.world.diverged_rounds:
            self.world.poisoned.add(grant.checkpoint)
        share = share_of(self.rank, self.world.is_poisoned(grant.checkpoint, self.rank))
        if grant.buffer:
            self.holder.buffers[grant.buffer.id] = None
            await self.tasks.sleep(0.02)
        if is_tentative and self.crew.alive and self.world.rng.random() < 0.1:
            await workers.withdraw_save(grant)
            return
        if (error := grant.spill and await settled(self._spill(grant, share))) or not self.crew.alive:
            await workers.abandon_save(grant)
            if error:
                raise error
            return
        if grant.buffer:
            self.holder.fill(grant.buffer, grant.checkpoint, self.rank)
        await workers.commit_save(grant, 0.01, share.non_finite, is_tentative)
        self.last_saved = self.last_saved if is_tentative else grant.checkpoint

    async def _prepare(self, size):
        for _ in range(4):
            if buffer := await self.rules.workers.prepare(wire.Prepare(*self.caller, size, self._ready)):
                self._ready.append(buffer.id)

    async def _spill(self, grant, share):
        def content(_):
            if not self.crew.alive:
                raise CheckpointError("the worker is dead")
            return [data_of(grant.checkpoint, self.rank)]

        spill = grant.spill
        folder = FolderRules(self.tasks, spill.place, self.holder.settings.writer)
        folder.claimed = spill.run if spill.is_claimed else None
        await direct.write(folder, grant.checkpoint, spill.run, share, content, spill.spared, spill.in_use)

    async def _load(self, checkpoint, owner):
        async def attempt():
            request, problem = wire.Locate(*self.caller, checkpoint, owner, []), Unavailable("it has no copy")
            while self.crew.alive and (found := await self.rules.workers.locate(request)):
                if isinstance(found, Place):
                    outcome = await settled(
                        self.tasks.do(CallStorage(found, Repository.verify, (checkpoint, owner)))
                    )
                    kind, has_read, problem = "storage", not isinstance(outcome, CheckpointError), outcome
                elif isinstance(found, ShareIn):
                    kind, has_read = "memory", self.holder.intact(checkpoint, owner)
                else:
                    peers = (self.world.holder_of(peer) for peer in found)
                    reached = (peer for peer in peers if peer.alive and self.holder.reaches(peer))
                    kind, has_read = "peer", any(peer.intact(checkpoint, owner) for peer in reached)
                if has_read:
                    return
                request.failed.append(kind)
            if self.crew.alive:
                if not isinstance(problem, Damaged):
                    await self.rules.workers.note_unreadable(wire.Unreadable(*self.caller))
                raise problem

        if await settled(attempt()):  # even what is damaged is read twice
            await self.tasks.retry(attempt, READ_PATIENCE_S)
