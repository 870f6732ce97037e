"""`LocalElasticAgent`: sets a node up, runs its sessions, and turns their end into a result."""

import asyncio
import contextlib
import math
import pickle
import signal
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from elaunch.agent import ended_runs
from elaunch.agent.declaration import Feature
from elaunch.agent.error_file import write_launcher_error_file
from elaunch.agent.failures.last_words import last_words
from elaunch.agent.features import FEATURES, WorkerSpec
from elaunch.agent.host import Host, Unit, lift_descriptor_limit, open_standard_streams
from elaunch.agent.limits import check_limits, naming_limits
from elaunch.agent.monitor import Monitor, failed_result
from elaunch.agent.options import DEFAULT_SIGNALS, parse_signals, shutdown_timeout_s
from elaunch.agent.output import Console, DefaultLogsSpecs, JobOutput
from elaunch.agent.output.specs import choices_of_no_rank, own_logs_specs
from elaunch.agent.processes.keeper import Keeper
from elaunch.agent.processes.scratch import Scratch
from elaunch.agent.rules import Requested, Signalled
from elaunch.agent.session import Session
from elaunch.agent.signals import handling_signals
from elaunch.agent.types import RunResult, SignalException, WorkerGroup, WorkerState, signal_name
from elaunch.errors import ConfigError, NotStoredError
from elaunch.metrics import dispatch, events
from elaunch.rendezvous import RendezvousClosedError, RendezvousGracefulExitError, external_backend
from elaunch.rendezvous.builtin import BuiltinRendezvous, error_of
from elaunch.rendezvous.config import Plan
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Verdict
from elaunch.threads import FileCalls, in_thread, preload, reserved_threads
from elaunch.timing import boot_time
from elaunch.worker.folder import ROLE_VARIABLES

T = TypeVar("T")

START_METHODS = ("spawn", "fork", "forkserver")
FLUSH_TIMEOUT_S = 3.0

_BACK_END_POLL_S = 0.5


def _remembers_runs(host: Host, plan: Plan) -> bool:
    return plan.settings.movable and not host.unit


class LocalElasticAgent:
    """Runs one node's workers until the job has a verdict.

    `start_method`, `exit_barrier_timeout` and `uninterruptible_state_timeout` are accepted for torch's sake and
    change nothing. As in torch, `health_check_server` is already running, and is stopped after the job.
    """

    _owns_process = False
    _features: Sequence[Feature] = FEATURES
    _unit: Unit | None = None

    def __init__(
        self,
        spec: WorkerSpec,
        logs_specs: DefaultLogsSpecs | None = None,
        start_method: str = "spawn",
        exit_barrier_timeout: float = 300,
        log_line_prefix_template: str | None = None,
        shutdown_timeout: float | None = None,
        health_check_server: Any = None,
        uninterruptible_state_timeout: float | None = None,
        *,
        signals_to_handle: str = DEFAULT_SIGNALS,
    ) -> None:
        if start_method not in START_METHODS:
            raise ConfigError(f"--start-method is {start_method!r}. Choose from {', '.join(START_METHODS)}.")
        self._worker_group = WorkerGroup(spec)
        self._logs_specs, self._prefix_template = own_logs_specs(logs_specs), log_line_prefix_template
        self._grace_s, self._signals = shutdown_timeout_s(shutdown_timeout), parse_signals(signals_to_handle)
        self._monitor: Monitor | None = None
        self._session: Session | None = None
        self._verdict: Verdict | None = None
        self._last_words = ""
        self._exit_signal: int | None = None
        self._signalled = asyncio.Event()
        self._health_check_server = health_check_server
        self._used = False
        if spec.time_limit is not None and spec.time_limit <= self._grace_s:
            raise ConfigError(
                f"--time-limit is {spec.time_limit:g} s, and includes the --shutdown-timeout of {self._grace_s:g} s. "
                "Raise the first or lower the second."
            )

    def get_worker_group(self, role: str = "default") -> WorkerGroup:
        return self._worker_group

    def run(self, role: str = "default") -> RunResult:
        """Runs the job, and returns its result.

        It raises `SignalException`, `RendezvousError` or `ConfigError` when this node ends without a verdict, and
        `NotStoredError` in place of any end but a failure if the last save is not in storage.
        """
        if self._used:
            raise RuntimeError("an agent runs once; make a new one")
        self._used = True
        open_standard_streams()
        console, handler = self._make_console(), self._worker_group.spec.rdzv_handler
        try:
            with naming_limits(), contextlib.closing(asyncio.new_event_loop()) as loop:
                return loop.run_until_complete(self._run(console))
        finally:
            try:
                handler.shutdown()
            finally:
                dispatch.flush(FLUSH_TIMEOUT_S)
                if self._last_words:
                    console.say(self._last_words)
                console.close(FLUSH_TIMEOUT_S)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Returns the workers' state when they start or exit. An override is also called every `monitor_interval`."""
        assert self._monitor
        return self._monitor.result(worker_group)

    def _make_console(self) -> Console:
        return Console()

    def _load_value(self, data: bytes) -> Any:
        return pickle.loads(data)

    async def _run(self, console: Console) -> RunResult:
        spec = self._worker_group.spec
        events.prepare(spec.event_log_handler)  # a bad name is found before any worker starts
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(handling_signals(self._signals, self._end_by_signal, self._forward_signal))
            if self._health_check_server:
                stack.callback(self._health_check_server.stop)
            host = await self._unless_signalled(self._set_up(console, stack))
            if host is None:
                finished = Finished()
            elif isinstance(spec.rdzv_handler, BuiltinRendezvous):
                plan = spec.rdzv_handler.plan
                if _remembers_runs(host, plan):
                    plan = plan.with_settings(ended_runs=await ended_runs.recall(plan.settings.job_id))
                finds_secret = not plan.secret and plan.settings.size.max_nodes > 1
                finished = await (self._run_with_found_secret if finds_secret else self._run_session)(
                    host, plan
                )
            else:
                finished = await self._run_on_other_back_end(host)
            return await self._result(finished)

    async def _set_up(self, console: Console, stack: contextlib.AsyncExitStack) -> Host:
        group, spec = self._worker_group, self._worker_group.spec
        time_limit_at = boot_time() + (spec.time_limit or math.inf)
        check_limits(spec.local_world_size, lifts_own=self._owns_process)
        keeper = Keeper(console.say)  # first, since it starts while the rest is set up
        scratch = Scratch(console.say, keeper.remove_at_end)
        stack.enter_context(reserved_threads())
        stack.push_async_callback(scratch.close)
        stack.push_async_callback(keeper.close)
        if self._owns_process:
            lift_descriptor_limit()  # after the keeper has started, so that workers inherit the user's
        make_output = partial(
            JobOutput,
            console,
            self._logs_specs,
            prefix_template=self._prefix_template,
            always_prefixes=self._unit is not None,
            stdout_filters=spec.duplicate_stdout_filters or (),
            stderr_filters=spec.duplicate_stderr_filters or (),
        )
        await scratch.open()
        output = await in_thread(make_output)
        stack.enter_context(output.threads_held())
        stack.push_async_callback(in_thread, partial(output.close, FLUSH_TIMEOUT_S))
        for message in choices_of_no_rank(self._logs_specs, spec.local_world_size):
            console.say(message)
        signals = ",".join(signum.name for signum in self._signals)
        host = await in_thread(
            partial(Host.of, group, console, output, scratch, keeper, self._grace_s, signals)
        )
        for name in () if self._unit else ROLE_VARIABLES:
            host.environment.pop(name, None)
        if self._owns_process:
            keeper.adopt_orphans()  # only now, since it would reap the helper that counts GPUs
        return replace(
            host,
            time_limit_at=time_limit_at,
            caller_serves_health=bool(self._health_check_server),
            unit=self._unit,
        )

    async def _unless_signalled(self, work: Awaitable[T]) -> T | None:
        """Awaits work outside a session, which may take long, and returns None if a signal comes first."""
        working: asyncio.Future[Any] = asyncio.ensure_future(work)
        signalled = asyncio.ensure_future(self._signalled.wait())
        await asyncio.wait([working, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if self._exit_signal and working.cancel():
            await asyncio.wait([working])
            return None
        result: T = working.result()
        return result

    async def _run_session(
        self, host: Host, plan: Plan, on_start: Callable[[Session], None] = lambda _: None
    ) -> Finished:
        method = self._monitor_workers
        overridden = getattr(method, "__func__", None) is not LocalElasticAgent._monitor_workers
        self._monitor = Monitor(host.group, method, overridden, self._load_value)
        session = self._session = Session(host, plan, self._monitor, self._features)
        on_start(session)
        if self._exit_signal:
            session.driver.post(Signalled(self._exit_signal))
        with contextlib.closing(self._monitor):
            finished = await session.run()
        if _remembers_runs(host, plan):
            await ended_runs.remember(plan.settings.job_id, session.state.job)
        if session.state.ends_unstored(finished.verdict):
            raise NotStoredError(session.state.unstored)
        if session.state.unstored:
            host.console.say(session.state.unstored)
        return finished

    async def _run_with_found_secret(self, host: Host, plan: Plan) -> Finished:
        """Runs a session with the secret that this node finds, and another without it if other nodes lack it."""
        await preload("elaunch.agent.secret_choice")
        from elaunch.agent.found_secret import Finder
        from elaunch.agent.secret_choice import SecretChoice

        finder = Finder(host, self._features)
        if not (found := await self._unless_signalled(finder.find())):
            return Finished()
        choice = SecretChoice(plan, finder, found, host.console.say)
        async with choice.watching_folder():
            while True:
                finished = await self._run_session(host, choice.plan, choice.start)
                last = None if self._exit_signal else await self._unless_signalled(choice.end(finished))
                if last or self._exit_signal:
                    return last or finished

    async def _run_on_other_back_end(self, host: Host) -> Finished:
        spec = host.group.spec
        while True:
            last = self._session.state.job if self._session else None
            meet = partial(external_backend.next_plan, spec.rdzv_handler, spec.local_addr, last)
            try:
                if not (met := await self._unless_signalled(in_thread(meet))):
                    return Finished()
                plan, claim = met
            except RendezvousGracefulExitError:
                return Finished(Verdict("succeeded", 0))
            polling = asyncio.create_task(self._poll_back_end())
            try:
                finished = await self._run_session(host, plan)
            finally:
                polling.cancel()
                claim.release()
            if finished.verdict:
                regroup = finished.verdict.why == external_backend.REGROUP
            else:
                regroup = finished.problem not in ("config", "node")
            if not regroup or self._exit_signal:
                return finished

    async def _poll_back_end(self) -> None:
        handler = self._worker_group.spec.rdzv_handler
        while True:
            await asyncio.sleep(_BACK_END_POLL_S)
            with contextlib.suppress(Exception):  # the job does not need the back end until it regroups
                if await in_thread(handler.num_nodes_waiting) > 0 and self._session:
                    self._session.driver.post(Requested("stop", external_backend.REGROUP))

    def _end_by_signal(self, signum: int) -> None:
        self._exit_signal = self._exit_signal or signum
        self._signalled.set()
        if self._session:
            self._session.driver.post(Signalled(signum))

    def _forward_signal(self, signum: int) -> None:
        """Signals the workers alone, since their own children may have no handler."""
        if self._session and (round := self._session.state.round):
            round.context.signal(signum, round.context.running(), whole_group=False)

    async def _result(self, finished: Finished) -> RunResult:
        session = self._session
        signum = self._exit_signal or (session.rules.exit_signal if session else None)
        if signum:
            raise SignalException(
                f"ended by {signal_name(signum)}; the workers are stopped", signal.Signals(signum)
            )
        verdict = self._verdict = finished.verdict
        if verdict is None:
            raise error_of(finished)
        job, round = (session.state.job, session.state.round) if session else (None, None)
        in_last_round = job is not None and round is not None and round.number == job.round
        if verdict.outcome == "succeeded":
            return RunResult(
                WorkerState.SUCCEEDED, self._monitor.return_values if self._monitor and in_last_round else {}
            )
        assert session and job
        words = last_words(session.facts.settings.job_id, job)
        if verdict.outcome == "failed" and not job.last_end:  # preflight left too few nodes for a first round
            raise RendezvousClosedError(words)
        self._last_words = words
        failures = dict(round.diagnosis.final_failures) if round and in_last_round else {}
        if verdict.outcome == "stopped" or not job.last_end or not (cause := job.last_end.failure):
            return RunResult(WorkerState.STOPPED)
        with contextlib.suppress(TimeoutError):
            await FileCalls().run(partial(write_launcher_error_file, cause), FLUSH_TIMEOUT_S)
        failures = {cause.rank: cause} | failures  # the root cause first
        return failed_result(failures, round.diagnosis.error_files if round and in_last_round else {})
