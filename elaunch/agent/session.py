"""One node's time in one job: it carries out what the rules command, and tells them what the workers do."""

import asyncio
import os
import random
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from elaunch.agent.companion import Companion, LocalRound
from elaunch.agent.failures import error_file
from elaunch.agent.failures.diagnosis import Diagnosis
from elaunch.agent.failures.unwinding import ask_for_exceptions
from elaunch.agent.hardware.health import check_health
from elaunch.agent.host import Host
from elaunch.agent.monitor import Monitor
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.processes.environment import assign_ranks, worker_variables
from elaunch.agent.rules import (
    CallsCounted,
    HoldCalls,
    Misconfigured,
    NodeRules,
    ReleaseCalls,
    SignalWorkers,
    Sweep,
    Swept,
    WorkersExited,
)
from elaunch.agent.types import WorkerState
from elaunch.agent.warm import WarmStarter
from elaunch.errors import ConfigError
from elaunch.net.calls import Peers
from elaunch.rendezvous.config import Plan
from elaunch.rendezvous.driver import Driver
from elaunch.rendezvous.protocol.messages import Finished, JobChanged, Message, Prepare, Say, StartRound
from elaunch.rendezvous.protocol.participant import Participant
from elaunch.rendezvous.protocol.records import Budget, Job
from elaunch.rendezvous.round_ports import Site
from elaunch.worker import folder


class Session:
    def __init__(
        self, host: Host, plan: Plan, monitor: Monitor, companions: Sequence[Callable[["Session"], Companion]]
    ) -> None:
        spec = self.spec = host.group.spec
        budget = Budget(spec.max_restarts, spec.restart_window, tuple(sorted(set(spec.fatal_exit_codes))))
        self.settings = replace(plan.settings, budget=budget, workers=spec.local_world_size, role=spec.role)
        self.host, self.plan, self.say = host, plan, host.console.say
        self.participant = Participant(self.settings, random.Random())
        self.rules = NodeRules(self.participant, host.grace_s)
        self.job: Job | None = None  # as last announced
        self.round: LocalRound | None = None  # the current one, or the last
        self.return_values: dict[int, Any] = {}
        self.peers = Peers(plan.secret, self.say)
        coordinator = self.coordinator = plan.open_coordinator(self.say)
        self.site = Site(
            replace(plan, local_addr=spec.local_addr or plan.local_addr), coordinator, self.peers
        )
        self.driver = Driver(self.rules, coordinator, self.peers, self._perform)
        self._monitor = monitor
        self._starter = WarmStarter(self)
        self.companions = [self._starter, *(make(self) for make in companions)]
        self._orders: asyncio.Queue[Message] = asyncio.Queue()  # a handful a round
        self._open_context: ProcessContext | None = None
        self._sweep_started = False
        self._health_problem = ""

    async def run(self) -> Finished:
        finished = None
        try:
            for companion in self.companions:
                await companion.open()
            self.driver.start(self._carry_out_orders())
            if self._monitor.interval_s is not None:
                self.driver.start(self._poll_monitor(self._monitor.interval_s))
            finished = await self.driver.run()
            return finished
        finally:
            if self._open_context:
                await self._open_context.sweep(0)
                await self._close_context()
            self.site.close()
            for companion in self.companions:
                await companion.close(finished)

    def observe(self) -> None:
        """Asks the monitor how the workers are. Called at each exit, and by whoever has declared a failure."""
        round = self.round
        if round is None or not round.started_at or round.context is not self._open_context:
            return
        if self.rules.stage == "running" and (observed := self._monitor.observe(round)):
            self.return_values = self._monitor.return_values
            self.driver.post(observed)
        if not round.context.running():
            self.driver.post(WorkersExited())

    def _perform(self, command: Message) -> None:
        match command:
            case Say(text):
                self.say(text)
            case JobChanged(job):
                self.job = job
                for companion in self.companions:
                    companion.job_changed(job)
            case Prepare():
                self.driver.start(self._prepare(command))
            case Sweep(patience_s=0) | SignalWorkers() if self._sweep_started:
                self._interrupt_sweep(command)
            case Sweep(patience_s=0) if self._open_context:
                # A lease may be about to end, so the killing cannot wait for its turn.
                self._open_context.mark_told()
                self._open_context.signal(signal.SIGKILL)
                self._orders.put_nowait(command)
            case _:
                self._orders.put_nowait(command)

    def _interrupt_sweep(self, command: Sweep | SignalWorkers) -> None:
        """A patient sweep holds up the queue, and a second Ctrl-C must not wait behind it."""
        assert self.round
        if isinstance(command, Sweep):
            self.driver.start(self.round.context.sweep(0))
        else:
            self.round.context.signal(command.signum)

    async def _carry_out_orders(self) -> None:
        """One at a time, so that no worker is signalled before it has been started."""
        while True:
            order = await self._orders.get()
            if isinstance(order, StartRound):
                await self._start_round(order)
            elif self.round and self._open_context:
                await self._stop_step(self.round, order)
            self.observe()

    async def _stop_step(self, round: LocalRound, order: Message) -> None:
        context = round.context
        if not (isinstance(order, Sweep) and order.outcome == "succeeded"):
            context.mark_told()
        match order:
            case HoldCalls(signum):
                calls = await context.hold_calls()
                _ask_to_exit(context, [w for w in context.workers if not calls[w.local_rank]], signum)
                self.driver.post(CallsCounted(max(calls)))
            case ReleaseCalls(stop_at_call):
                context.release_calls(stop_at_call)
            case SignalWorkers(signum, after_failure):
                if after_failure:
                    if round.diagnosis.cause_is_unknown(
                        self.job.ending.detail if self.job and self.job.ending else ""
                    ):
                        await ask_for_exceptions(context)
                    for companion in self.companions:
                        await companion.before_stop(round)
                _ask_to_exit(context, context.workers, signum)
            case Sweep():
                await self._end_round(round, order)

    async def _prepare(self, command: Prepare) -> None:
        spec, problem = self.spec, ""
        if command.check_health and spec.health_check:
            problem = await check_health(self.host, spec.health_check, spec.health_check_timeout)
            if bool(problem) != bool(self._health_problem):
                self.say(problem or "the health check passes again")
            self._health_problem = problem
        try:
            self.driver.post(await self.site.prepare(healthy=not problem))
        except ConfigError as error:
            self.driver.post(Misconfigured(str(error)))

    async def _start_round(self, start: StartRound) -> None:
        group, previous, sealed_at = self.host.group, self.round, time.time()
        self.site.enter_round(start.job, start.group_rank)
        assign_ranks(group, start, self.site)
        assigned_at = time.time()
        context = self._open_context = self._make_context(start)
        diagnosis = Diagnosis(context, self.participant.record, first_round=start.job.round == 0)
        round = self.round = LocalRound(start, context, diagnosis, sealed_at, assigned_at)
        self._monitor.attach(round)
        await self._starter.start(context)
        for worker, process in zip(group.workers, context.workers, strict=True):
            worker.id = process.pid
        group.state, round.started_at = WorkerState.HEALTHY, time.time()
        if previous and previous.number == round.number - 1:
            round.restart_times_s = _restart_times_s(previous, round)
        for companion in self.companions:
            companion.round_started(round)

    def _make_context(self, start: StartRound) -> ProcessContext:
        host, job, job_id = self.host, start.job, self.settings.job_id
        ranks = [worker.global_rank for worker in host.group.workers]
        paths = host.scratch.open_round(f"{run_name(job)}-{job.round}", len(ranks))
        output = host.output.open_round(job_id, run_name(job), job.round, self.spec.role, ranks)
        workers = []
        for local_rank, variables in enumerate(worker_variables(host.group, start, self.site, job_id)):
            path = paths[local_rank]
            errors = os.path.join(output.rank_folder(local_rank) or path, "error.json")
            variables |= host.device_variables[local_rank] | {
                folder.VARIABLE: path,
                error_file.VARIABLE: errors,
            }
            cpus, owns_stdin = host.cpu_sets[local_rank], ranks[local_rank] == self.spec.stdin_rank
            workers.append(
                WorkerProcess(local_rank, ranks[local_rank], path, errors, variables, cpus, owns_stdin)
            )
        return ProcessContext(
            host.keeper, host.program, host.environment, workers, output, self._workers_changed
        )

    def _workers_changed(self) -> None:
        self.driver.start(self._observe_soon())  # as a task, so that an error in the monitor ends the agent

    async def _observe_soon(self) -> None:
        self.observe()

    async def _poll_monitor(self, interval_s: float) -> None:
        """Only for a subclass that looks at more than exits."""
        while True:
            await asyncio.sleep(interval_s)
            self.observe()

    async def _end_round(self, round: LocalRound, order: Sweep) -> None:
        self._sweep_started = True
        await round.context.sweep(order.patience_s)
        for worker in round.context.workers:
            round.context.output.append_to_stderr_log(worker.local_rank, round.diagnosis.fault_stack(worker))
        await self._close_context()
        self._sweep_started, round.swept_at = False, time.time()
        report = round.diagnosis.report(order.outcome)
        group = self.host.group
        group.state = WorkerState[report.outcome.upper()]
        for companion in self.companions:
            companion.round_over(round, report)
        round.context.remove_folders()
        self.driver.post(Swept(report))

    async def _close_context(self) -> None:
        context, self._open_context = self._open_context, None
        assert context
        await context.close()


def _ask_to_exit(context: ProcessContext, workers: list[WorkerProcess], signum: int) -> None:
    context.signal(signum, workers)
    context.signal(signal.SIGCONT, workers)  # a stopped worker would sit out the whole grace period


def run_name(job: Job) -> str:
    return f"{job.run:016x}"[-8:]


def _restart_times_s(previous: LocalRound, round: LocalRound) -> dict[str, float]:
    told_at = previous.context.told_at or previous.swept_at
    end = round.start.job.last_end
    failed_at = end.failure.timestamp if end and end.failure else told_at
    return {
        "detect": max(0.0, told_at - failed_at),
        "stop": previous.swept_at - told_at,
        "rendezvous": round.sealed_at - previous.swept_at,
        "start": round.started_at - round.sealed_at,
    }
