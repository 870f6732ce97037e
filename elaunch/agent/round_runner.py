"""Starts and stops each round's workers as the rules command, and tells the rules what the workers do."""

import asyncio
import math
import os
import signal
import time

from msgspec.structs import replace

from elaunch.agent import amendments, error_file
from elaunch.agent.events import WorkersChecked
from elaunch.agent.failures.diagnosis import Diagnosis
from elaunch.agent.failures.unwinding import ask_for_exceptions
from elaunch.agent.host import Host
from elaunch.agent.isolation import Extensions
from elaunch.agent.monitor import Monitor
from elaunch.agent.options import split_restart_args
from elaunch.agent.processes.cold_start import ColdStarter
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.processes.environment import assign_ranks, worker_variables
from elaunch.agent.processes.late_writers import LateWriters
from elaunch.agent.processes.leftovers import Leftovers
from elaunch.agent.processes.restart_file import RestartFile
from elaunch.agent.rounds import LocalRound, SessionState, run_name
from elaunch.agent.rules import (
    MAX_GRACE_PERIODS,
    CallsCounted,
    HoldCalls,
    NodeRules,
    ReadyToStop,
    ReleaseCalls,
    Requested,
    SaveFirst,
    SignalWorkers,
    StillWriting,
    Sweep,
    Swept,
    Unfit,
    WorkersExited,
)
from elaunch.agent.types import WorkerState
from elaunch.rendezvous.driver import Driver
from elaunch.rendezvous.protocol.messages import Message, StartRound
from elaunch.rendezvous.protocol.policy.restarts import name_ranks
from elaunch.rendezvous.round_ports import NodeEndpoints
from elaunch.worker import folder

_LIKE_FAILURES_S, _LOOK_EVERY_S = 1.0, 0.002
_LATE_START_S = 1.0  # how long an order to stop waits for workers that are still being started


class RoundRunner:
    def __init__(
        self,
        host: Host,
        state: SessionState,
        rules: NodeRules,
        driver: Driver,
        endpoints: NodeEndpoints,
        monitor: Monitor,
        extensions: Extensions,
        secret: bytes | None,
    ) -> None:
        self._secret = secret
        self._host, self._state, self._rules, self._driver = host, state, rules, driver
        self._endpoints, self._monitor, self._extensions = endpoints, monitor, extensions
        self._cold_starter = ColdStarter(host.program)
        self.leftovers = Leftovers(host.keeper, host.console, is_unit=host.unit is not None)
        path = host.group.spec.restart_file
        self._restart_file = RestartFile(path, driver.post, host.console.say) if path else None
        self._orders: asyncio.Queue[Message] = asyncio.Queue()  # a handful a round
        self._open: LocalRound | None = None  # the round whose processes may still be there
        self._start_deadline: asyncio.Timeout | None = None  # while its workers are being started
        self._sweeping = False
        self._changed = asyncio.Event()

    def start(self) -> None:
        self._host.keeper.on_failing = self._worker_is_failing
        self._driver.start(self._carry_out_orders())
        self._driver.start(self._watch_workers())
        if self._restart_file:
            self._driver.start(self._restart_file.watch(lambda: self._rules.stage == "idle"))

    async def look_for_restart_file(self) -> None:
        if self._restart_file:
            await self._restart_file.look()

    def order(self, command: Message) -> None:
        context = self._open.context if self._open else None
        match command:
            # A patient sweep holds up the queue, and a second Ctrl-C must not wait behind it.
            case Sweep(patience_s=0) if context and self._sweeping:
                self._driver.start(context.sweep(0))
            case SignalWorkers(signum) if context and self._sweeping:
                context.signal(signum)
            case Sweep(patience_s=0) if context:
                if command.overdue:
                    self._tell_of_overdue(context.running())
                # A lease may be about to end, so the killing cannot wait for its turn.
                context.mark_told()
                context.signal(signal.SIGKILL)
                self._enqueue(command)
            case _:
                self._enqueue(command)

    def check_leftovers(self) -> None:
        """Kills what this node's successful workers left running, once their round can no longer succeed."""
        job, round = self._state.job, self._state.round
        if not (job and round and self.leftovers.are_kept) or job.verdict:
            return
        is_same_round = (job.run, job.round) == (round.start.job.run, round.number)
        if not is_same_round or job.phase == "forming" or (job.ending and not job.ending.polite):
            self._driver.start(self.leftovers.kill())

    def check_workers(self) -> None:
        """Has the monitor look at the workers soon."""
        self._changed.set()

    async def start_problem(self) -> str:
        """Returns why this node could not start workers now, or nothing."""
        return await self._cold_starter.problem()

    async def close(self, has_succeeded: bool) -> None:
        if not has_succeeded:
            await self.leftovers.kill()
        if round := self._open:
            self._open = None
            await round.context.sweep(0)
            await round.context.close()
        self._host.keeper.kill_workers_at(math.inf)

    def _tell_of_overdue(self, workers: list[WorkerProcess]) -> None:
        if workers:
            ranks, waited_s = name_ranks(worker.rank for worker in workers), self._host.grace_s
            if (round := self._open) and round.awaits_writers and round.context.told_at:
                waited_s = int(time.time() - round.context.told_at)
            self._host.console.say(
                f"killing {ranks} with SIGKILL: still running {waited_s:g} s after being told to stop. "
                "If saving or cleaning up takes longer, raise --shutdown-timeout."
            )

    def _enqueue(self, command: Message) -> None:
        self._orders.put_nowait(command)
        self._hurry_start()

    def _hurry_start(self) -> None:
        """Gives a start a deadline once an order waits behind it, since that can only be an order to stop."""
        deadline = self._start_deadline
        if deadline and deadline.when() is None and not self._orders.empty():
            deadline.reschedule(asyncio.get_running_loop().time() + _LATE_START_S)

    async def _carry_out_orders(self) -> None:
        """Carries out one order at a time, so that no worker is signalled before it has been started."""
        while True:
            order = await self._orders.get()
            if isinstance(order, StartRound):
                await self._start_round(order)
            elif self._open:
                await self._stop_step(self._open, order)
            self.check_workers()

    async def _start_round(self, start: StartRound) -> None:
        group, previous, sealed_at = self._host.group, self._state.round, time.time()
        await self.leftovers.kill()
        self._endpoints.enter_round(start.job, start.group_rank)
        assign_ranks(group, start, self._endpoints, self._host.first_rank)
        assigned_at = time.time()
        context = await self._make_context(start)
        diagnosis = Diagnosis(
            context,
            self._rules.participant.record,
            first_round=start.job.round == 0,
            world_size=start.job.world_size,
        )
        round = LocalRound(start, context, diagnosis, self._endpoints.address, sealed_at, assigned_at)
        self._open = self._state.round = round
        self._monitor.attach(round)
        if why := amendments.why_unfit(start.job, self._host.program, self._secret):
            self._driver.post(Unfit(why, "config"))
            context.give_up_unstarted()
        else:
            await self._start_workers(round)
        for worker, process in zip(group.workers, context.workers, strict=True):
            worker.id = process.pid
        group.state, round.started_at = WorkerState.HEALTHY, time.time()
        if previous and previous.number == round.number - 1:
            round.time_restart_from(previous)
        self._extensions.round_started(round)

    async def _start_workers(self, round: LocalRound) -> None:
        try:
            async with asyncio.timeout(None) as self._start_deadline:
                self._hurry_start()
                await self._extensions.start_workers(round)
                if hang := await self._cold_starter.start(round.context):
                    self._sit_out(hang)
        except TimeoutError:
            pass
        finally:
            self._start_deadline = None
        round.context.give_up_unstarted()

    def _sit_out(self, hang: str) -> None:
        """Asks for a new round after a start that hung. That is no fault of the job's, so no restart is spent."""
        self._driver.post(Requested("restart", f"on node {self._rules.participant.record.name}, {hang}"))
        if self._cold_starter.is_hopeless:
            self._driver.post(Unfit(f"{hang}, and not for the first time. Check its file system.", "node"))

    async def _make_context(self, start: StartRound) -> ProcessContext:
        host, job, job_id = self._host, start.job, self._rules.participant.settings.job_id
        spec, ranks = host.group.spec, [worker.global_rank for worker in host.group.workers]
        paths = await host.scratch.open_round(f"{run_name(job)}-{job.round}", len(ranks))
        output = await host.output.open_round(job_id, run_name(job), job.round, spec.role, ranks)
        workers = []
        for local_rank, variables in enumerate(worker_variables(host.group, start, self._endpoints, job_id)):
            path = paths[local_rank]
            errors = os.path.join(output.rank_folder(local_rank) or path, "error.json")
            variables |= host.device_variables[local_rank] | {
                folder.VARIABLE: path,
                error_file.VARIABLE: errors,
            }
            cpus, owns_stdin = host.cpu_sets[local_rank], ranks[local_rank] == spec.stdin_rank
            workers.append(
                WorkerProcess(local_rank, ranks[local_rank], path, errors, variables, cpus, owns_stdin)
            )
        resumes = job.has_restart_file if spec.restart_file else job.round > 0
        program = amendments.program_of(job, host.program, self._secret)
        program = program.with_arguments(split_restart_args(spec.restart_args) if resumes else [])
        return ProcessContext(
            host.keeper,
            program,
            host.environment,
            workers,
            output,
            host.scratch.files,
            self.check_workers,
        )

    def _worker_is_failing(self) -> None:
        if self._open:
            self._open.diagnosis.expect_crash_record()
            self.check_workers()

    async def _watch_workers(self) -> None:
        """Tells the rules of each change. An error in an overriding monitor ends the agent, as under torch."""
        loop, interval_s = asyncio.get_running_loop(), self._monitor.interval_s
        while True:
            timer = None if interval_s is None else loop.call_later(interval_s, self.check_workers)
            await self._changed.wait()
            self._changed.clear()
            if timer:
                timer.cancel()
            if (round := self._open) and round.started_at and not self._sweeping:
                await round.diagnosis.gather()
                if round is self._open:
                    self._tell_rules(round)

    def _tell_rules(self, round: LocalRound) -> None:
        if self._rules.stage == "running" and not round.context.told_at:
            began_at, observed = time.monotonic(), self._monitor.observe(round)
            state, left = self._host.group.state, round.start.restarts_left
            self._extensions.publish(WorkersChecked(state, time.monotonic() - began_at, left))
            if observed:
                self._driver.post(observed)
        is_preparing = not round.context.workers and self._rules.stage == "saving"
        if not round.context.running() and not is_preparing:
            self._driver.post(WorkersExited())

    async def _stop_step(self, round: LocalRound, order: Message) -> None:
        context = round.context
        if not (isinstance(order, Sweep) and order.outcome == "succeeded"):
            context.mark_told()
        match order:
            case SaveFirst():  # beside the queue, which a failure or a second signal may need
                self._driver.start(self._save_first(round))
            case HoldCalls(signum):
                calls = await context.hold_calls()
                context.ask_to_exit([w for w in context.workers if not calls[w.local_rank]], signum)
                self._driver.post(CallsCounted(max(calls, default=0)))
            case ReleaseCalls(stop_at_call):
                await context.release_calls(stop_at_call)
            case SignalWorkers(signum, after_failure=True, patience_s=patience_s):
                self._driver.start(self._spare_late_writers(round))
                await self._look_at_survivors(round)
                await self._wait_for_like_failures(round, patience_s)
                # A worker that is on its way out keeps the time to run its exit handlers and flush its files.
                context.ask_to_exit([w for w in context.workers if not round.diagnosis.is_exiting(w)], signum)
            case SignalWorkers(signum):
                context.ask_to_exit(context.workers, signum)
            case Sweep():
                await self._end_round(round, order)

    async def _save_first(self, round: LocalRound) -> None:
        await self._extensions.before_planned_stop(round)
        if round is self._open:
            self._driver.post(ReadyToStop())

    async def _spare_late_writers(self, round: LocalRound) -> None:
        """Puts off the killing of failed workers while they work on their files. The others get no more time."""
        context, grace_s, is_exiting = round.context, self._host.grace_s, round.diagnosis.is_exiting
        if round.follows_writers or not grace_s:
            return
        round.follows_writers = True
        late_writers, began_at = LateWriters(context, is_exiting, grace_s), time.monotonic()
        while round is self._open:
            writers = await late_writers.look()
            if round is not self._open or self._rules.stage != "signalled":
                return
            if writers:
                self._driver.post(StillWriting())
            if time.monotonic() < began_at + grace_s:
                continue
            if others := [
                w for w in context.running() if not is_exiting(w) and signal.SIGKILL not in w.signals_sent
            ]:
                self._tell_of_overdue(others)
                context.signal(signal.SIGKILL, others)
            if writers and not round.awaits_writers:
                round.awaits_writers = True
                self._host.console.say(
                    f"waiting up to {MAX_GRACE_PERIODS * grace_s:g} s in all for the failed "
                    f"{name_ranks(w.rank for w in writers)} to finish writing files"
                )

    async def _look_at_survivors(self, round: LocalRound) -> None:
        await round.diagnosis.gather()
        job = self._state.job
        if round.diagnosis.cause_is_unknown(job.ending.detail if job and job.ending else ""):
            await ask_for_exceptions(round.context)
        await self._extensions.before_stop(round)
        await round.diagnosis.gather()

    async def _wait_for_like_failures(self, round: LocalRound, patience_s: float) -> None:
        """Spares the other workers while a failed one exits, as torchrun does, for up to a second.

        One bug often fails every rank within moments, and a signal would cost the later ones their open files.
        When the failed worker is another node's, the first one here has `patience_s` to follow it.
        """
        began_at = time.monotonic()
        while (waited_s := time.monotonic() - began_at) < _LIKE_FAILURES_S:
            exiting = list(map(round.diagnosis.is_exiting, round.context.running()))
            if all(exiting) or (not any(exiting) and waited_s >= patience_s):
                return
            await asyncio.sleep(_LOOK_EVERY_S)
            await round.diagnosis.gather()

    async def _end_round(self, round: LocalRound, order: Sweep) -> None:
        context, self._sweeping = round.context, True
        has_succeeded = order.outcome == "succeeded"
        has_leftovers = has_succeeded and order.patience_s and await self.leftovers.wait(order.patience_s)
        if not has_leftovers:
            await context.sweep(0 if has_succeeded else order.patience_s)
        await asyncio.gather(
            round.diagnosis.gather(final=True), context.read_progress(), self.look_for_restart_file()
        )
        for worker in context.workers:
            stack = round.diagnosis.evidence_of(worker).fault_stack
            context.output.append_to_stderr_log(worker.local_rank, stack)
        self._open = None
        if has_leftovers:
            self.leftovers.keep(context)
            self.check_leftovers()
        else:
            await context.close()
        self._sweeping, round.swept_at = False, time.time()
        report = replace(
            round.diagnosis.report(order.outcome), progressed=round.has_progressed, stepped=round.has_stepped
        )
        self._host.group.state = WorkerState[report.outcome.upper()]
        await self._extensions.round_over(round, report)
        context.remove_folders()
        self._driver.post(Swept(report))
