"""Keeps a holder running, tells it of rounds and stops, and passes on what it reports."""

import asyncio
import contextlib
import os
import socket
import time

from msgspec.structs import replace

from elaunch.agent import amendments
from elaunch.agent.checkpoints import START, CheckpointOptions, link
from elaunch.agent.checkpoints.addresses import HolderAddress
from elaunch.agent.checkpoints.custody import Custody
from elaunch.agent.checkpoints.memory import RESERVE_SHARE, limit_bytes
from elaunch.agent.checkpoints.process import DIED, HolderProcess
from elaunch.agent.checkpoints.roster import Roster
from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.briefing import Briefing
from elaunch.agent.checkpoints.rules.rollback import describe_unrecorded, join_problems
from elaunch.agent.checkpoints.status import CheckpointStatus
from elaunch.agent.failures.oom import oom_kills
from elaunch.agent.hardware.cgroups import read
from elaunch.agent.processes.program import Program
from elaunch.agent.rounds import LocalRound
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode
from elaunch.checkpoint import places
from elaunch.checkpoint.commands import this_process
from elaunch.checkpoint.layout import step_name
from elaunch.checkpoint.records import CheckpointId, describe_size
from elaunch.checkpoint.rules.catalog import Request
from elaunch.net.calls import PeerError
from elaunch.net.tree import Query
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Outcome
from elaunch.text import printable
from elaunch.threads import in_thread

EVENT = "elaunch.checkpoint"

MAX_DEATHS = 5  # with no new safe checkpoint in between; then the node leaves the job
_LAST_CHANCES = 2  # further holders that may store what there is
_EXIT_CHECK_S = 0.05


class Supervisor:
    def __init__(
        self,
        node: LocalNode,
        scope: Scope,
        for_workers: socket.socket,
        addresses: Query[None, list[HolderAddress]],
    ) -> None:
        self._node, self._scope, self._roster = node, scope, Roster(node, addresses)
        self._settings = _settings_of(node)
        self._custody: Custody = node.host.kept.get(EVENT) or node.host.kept.setdefault(EVENT, Custody())
        # The sockets are ours, so that callers wait in their backlogs while a holder starts.
        self._stack = contextlib.ExitStack()
        self._listeners = [for_workers, self._stack.enter_context(node.endpoints.listen())]
        self.port: int = self._listeners[1].getsockname()[1]
        self._briefing = Briefing(lambda instruction: self._holder.send(instruction))
        self._round: LocalRound | None = None
        self._gathering: asyncio.Task[None] | None = None
        self._shown = m.ShowStatus(m.SafeStatus(), os.fsdecode(self._settings.folder or b""))
        self._deaths, self._oom_kills, self._warned = 0, oom_kills(), False
        self._saved_last_at = 0.0
        self._pinned: dict[str, CheckpointId] = {}
        self._holder = self._new_holder()
        # Not in the scope, which is closed before the last checkpoint is written.
        self._running = asyncio.create_task(self._keep_running())
        self._running.add_done_callback(self._raised)
        self._show(self._shown)

    def job_changed(self, job: Job) -> None:
        self._briefing.job_changed(job)
        if not self._briefing.key:
            self._stop_gathering()

    def round_began(self, round: LocalRound, since: int, after_hold: bool) -> None:
        self._round, job, workers = round, round.start.job, round.context.workers
        self._limit_memory_after_oom(RESERVE_SHARE)
        command = _command_of(amendments.program_of(job, self._node.host.program, self._node.secret))
        self._briefing.round_began(
            round.start, (round.start.placement.first_worker, len(workers)), since, after_hold, command
        )
        self._stop_gathering()
        if round.start.group_rank == 0:
            self._gathering = self._scope.start(self._gather_roster(job))
            self._warn_once(job.size.max_nodes)

    async def save_last(self, round: LocalRound) -> None:
        done = self._holder.send(m.SaveSoon(last=True, leaving=self._node.is_leaving))
        running = len(round.context.running())
        while not done.done() and len(round.context.running()) == running > 0:
            await asyncio.wait([done], timeout=_EXIT_CHECK_S)
        self._saved_last_at = time.time()

    def workers_ended(self, outcome: Outcome) -> None:
        if outcome == "stopped" and self._round and (context := self._round.context).told_at:
            self._holder.send(m.WorkersStopped(time.time() - max(context.told_at, self._saved_last_at)))
        self._briefing.workers_ended(outcome, self._node.is_leaving)
        if not self._briefing.key:
            self._stop_gathering()

    async def hand_over(self) -> None:
        await self._holder.send(m.HandOver(await self._roster.read_others()))

    async def close(self, finished: Finished | None) -> None:
        """See the last save into storage, through as many holders as that takes."""
        node, request = self._node, self._briefing.leave(finished, self._node.is_leaving)
        try:
            problem = DIED
            while problem == DIED and not self._running.done():
                problem = await self._holder.send(request)
                await asyncio.sleep(_EXIT_CHECK_S * (problem == DIED))
            if problem == DIED:
                problem = await in_thread(lambda: self._custody.salvage(self._settings))
                if (rollback := request.rollback) and not (
                    (safe := self._shown.status.safe) and safe.run == rollback.run
                ):
                    problem = join_problems(problem, describe_unrecorded(rollback, self._shown.folder, DIED))
            if problem:
                node.report_unstored(printable(problem))
            if (stored := self._shown.status.stored) and not self._settings.folder and not problem:
                folder = os.path.relpath(self._shown.folder, places.working_folder())
                node.say(printable(f"to resume from step {stored.step}, add --checkpoint-dir {folder}"))
        finally:
            self._running.cancel()
            await asyncio.wait([self._running])
            self._custody.release_all()
            self._stack.close()

    async def save_now(self) -> str:
        return await self._holder.send(m.SaveSoon(last=False))

    async def pin(self, step: str) -> str:
        if problem := await self._holder.send(m.PinStep(step)):
            raise PeerError(problem)
        return step_name(self._pinned[step])

    def _new_holder(self) -> HolderProcess:
        setup = link.Setup(self._settings, self._node.secret, self._custody.paths())
        holder = HolderProcess(self._node.host, setup, self._take_notice)
        for instruction in self._briefing.standing.values():
            holder.send(instruction)
        return holder

    async def _keep_running(self) -> None:
        node = self._node
        while True:
            what = (
                f"the checkpoint holder {await self._holder.run(self._listeners, self._custody.journal_fd)}"
            )
            self._deaths += 1
            if self._deaths >= MAX_DEATHS + _LAST_CHANCES:
                return
            if self._deaths == MAX_DEATHS:
                node.give_up(
                    f"{what}, {MAX_DEATHS} times with no new checkpoint in between. See the messages above."
                )
            elif self._deaths < MAX_DEATHS:
                node.say(f"{what} (pid {self._holder.pid}). Another takes over its checkpoints.")
            self._limit_memory_after_oom(0)
            self._holder = self._new_holder()
            if self._briefing.key:  # the root's decisions may have died with it
                node.end_round("restart", f"on node {node.record.name}, {what}")

    def _raised(self, running: "asyncio.Task[None]") -> None:
        if not running.cancelled() and (error := running.exception()):
            self._scope.fail(error)

    def _limit_memory_after_oom(self, least_share: float) -> None:
        """Halve what checkpoints may take, if the kernel has killed for memory while they took this share of it."""
        before, self._oom_kills, taken = self._oom_kills, oom_kills(), self._custody.bytes
        if self._oom_kills > before and taken > least_share * limit_bytes():
            self._node.say(
                f"memory ran out while checkpoints took {describe_size(taken)}. They now get half of that, "
                "and saves that do not fit go straight to storage."
            )
            self._briefing.limit_memory(taken // 2)

    def _take_notice(self, notice: link.FromHolder) -> None:
        node = self._node
        match notice:
            case link.BufferMade(buffer, fd):
                is_held = self._custody.take(buffer, f"/proc/{self._holder.pid}/fd/{fd}")
                self._holder.send(link.BufferTaken(buffer, is_held))
            case link.BufferFreed(buffer):
                self._custody.release(buffer)
            case link.WantOthers():
                self._scope.start(self._send_others())
            case m.Notify(text):
                node.say(printable(text))
            case m.ShowStatus():
                self._show(notice)
            case m.SaveMade() if self._round:
                self._round.saved_checkpoint = True
            case m.LogEvent(facts) if node.round:
                node.publish(node.round, EVENT, facts)
            case m.Diverged(step, summary):
                node.say(printable(summary))
                node.publish(node.round, "elaunch.non_finite", {"step": step, "summary": printable(summary)})
            case m.StepPinned(name, checkpoint):
                self._pinned[name] = checkpoint
            case m.DueCalled():
                node.delay_planned_stop()
            case m.StopJob(why):
                node.end_round("stop", printable(why))

    def _show(self, shown: m.ShowStatus) -> None:
        status, before = shown.status, self._shown.status
        if status.safe and before.safe and status.safe > before.safe and self._deaths < MAX_DEATHS:
            self._deaths = 0
        is_root = self._round and not self._round.start.group_rank
        if status.stored and not before.stored and not self._settings.folder and is_root:
            self._node.say(
                printable(f"checkpoints go to {shown.folder}, since no --checkpoint-dir was given")
            )
        self._shown = shown
        safe, stored = (each.step if each else None for each in (status.safe, status.stored))
        folder = printable(shown.folder) or None
        self._node.show("checkpoint", CheckpointStatus(safe, status.copies, stored, folder))

    def _warn_once(self, max_nodes: int) -> None:
        if not self._warned and not self._node.secret and max_nodes > 1 and self._settings.copies > 1:
            self._node.say(
                "checkpoints are not copied to other nodes: for that, give every node "
                "a shared --checkpoint-dir that can keep a file private, or the same ELAUNCH_TOKEN"
            )
        self._warned = True

    def _stop_gathering(self) -> None:
        if self._gathering:
            self._gathering.cancel()

    async def _gather_roster(self, job: Job) -> None:
        self._briefing.tell(await self._roster.gather(job))

    async def _send_others(self) -> None:
        self._holder.send(link.Others(await self._roster.read_others()))


def _command_of(program: Program) -> tuple[str, ...]:
    return () if program.returns_value else tuple(places.as_recorded(list(program.arguments)))


def _settings_of(node: LocalNode) -> m.Settings:
    spec, settings = node.host.options(CheckpointOptions), node.facts.settings
    # A job of several nodes outlives any one of its processes.
    process = this_process() if settings.size.max_nodes == 1 else None
    start: Request = node.host.kept.get(START) or Request()
    return m.Settings(
        node.facts.id,
        read("/proc/sys/kernel/random", "boot_id").strip() or socket.gethostname(),
        os.fsencode(settings.job_id).decode(errors="replace"),
        bool(node.secret),
        os.fsencode(spec.checkpoint_dir) if spec.checkpoint_dir else None,
        os.fsencode(places.default_parent()),
        spec.checkpoint_every,
        spec.checkpoint_copies,
        node.host.grace_s,
        places.writer_of(process, node.record.name),
        replace(start, keep=spec.checkpoint_keep, keep_every=spec.checkpoint_keep_every),
    )
