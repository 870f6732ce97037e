"""Decides whether a round starts warm, and prepares in the background for the next."""

import asyncio
import contextlib
import signal
import time

from elaunch.agent.host import EVERY_ROLE_RESTARTS, Host
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.rounds import LocalRound
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode, Service
from elaunch.agent.warm import WarmOptions
from elaunch.agent.warm.builder import Builder
from elaunch.agent.warm.forking import TemplateError
from elaunch.agent.warm.import_cache import Cache, ListSharing, script_of
from elaunch.agent.warm.imports import Learner
from elaunch.agent.warm.joining import job_that_would_stop
from elaunch.agent.warm.listeners import WorkerListeners
from elaunch.agent.warm.restart_points import RestartPoints
from elaunch.agent.warm.teardowns import Teardowns
from elaunch.agent.warm.variables import per_worker_names
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Report
from elaunch.threads import in_thread, within
from elaunch.worker.template.learning.change_keys import IMPORTED_AFRESH, KEPT, STARTED_AGAIN, STUCK
from elaunch.worker.template.process.surroundings import describe

QUICK_FAILURE_S = 10.0
JOIN_DELAY_S = 60.0

_QUIET_S = 0.3  # without an import, after which a template no longer competes with the workers' own start
_MAX_UNQUIET_S = 60.0  # a script that never stops importing gets a template too
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.1, 5.0
_MAX_FAILED_BUILDS = 3
_CACHE_TIMEOUT_S = 2.0
_JOIN_POLL_S = 0.5
_FORK_AHEAD_AFTER_S = 0.2  # so that it does not slow the start of the round
_NAMED_CHANGES = 5
_THREAD_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OUTCOMES = {
    STARTED_AGAIN: "started again, cold",
    IMPORTED_AFRESH: "imported a preloaded module afresh",
    KEPT: "keeps a preloaded module that does not read the change",
    STUCK: "cannot go on with a preloaded module",
}


class WarmStarts(Service):
    title = "warm starting"
    start_timeout_s = 3600.0  # --warm always builds a template first, and each step of that has its own limit

    def __init__(self, node: LocalNode, scope: Scope) -> None:
        super().__init__(node, scope)
        self._say, self._spec, host = node.say, node.host.options(WarmOptions), node.host
        self._learner = Learner(per_worker_names(host), self._diverged)
        self._builder = Builder(host, node.say)
        self._listeners = WorkerListeners(scope)
        self._restart_points = RestartPoints(self._listeners, node.say)
        # With a fixed MASTER_PORT, the next round's rank 0 needs the port of this one's.
        self._teardowns = None if host.group.spec.master_port else Teardowns(self._listeners, host)
        self._cache = Cache(host.program.interpreter[0], script_of(node))
        self._list_sharing = ListSharing(self, self._learner) if node.peers.secret else None
        self._impossible = _why_impossible(host)
        self._why_no_template = ""
        self._built_version = self._saved_version = -1
        self._failed_builds = 0
        self._building = asyncio.Lock()
        self._woken, self._wants_forks = asyncio.Event(), asyncio.Event()
        self._last_round: LocalRound | None = None
        self._in_round = self._has_diverged = self._was_checked = self._cache_read = False
        self._was_asked_for = False  # since this node's last round
        self._waits_for_quiet = self._was_quiet = True
        self._active_at = self._quiet_at = time.monotonic()
        scope.start(self._prepare_forever())
        scope.start(self._fork_ahead_forever())

    async def check_node(self, thorough: bool) -> str:
        """Builds a template before this node joins, and so stops, a running job. It waits only while the job runs."""
        was_checked, self._was_checked = self._was_checked, True
        if was_checked or self._impossible or not (job := await job_that_would_stop(self.node)):
            return ""
        limit_s = min(JOIN_DELAY_S, self.node.facts.settings.join_timeout_s / 2)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                await self._find_list(job)
                if self._learner.imports or self._spec.preload:
                    self._say(f"the job is running, so this node gets warm first, for up to {limit_s:g} s")
                    building = self.scope.start(self._build(in_a_hurry=True))
                    while not building.done() and await job_that_would_stop(self.node):
                        await asyncio.wait([building], timeout=_JOIN_POLL_S)
        return ""

    async def start_workers(self, round: LocalRound) -> None:
        """Forks the workers that can start warm, and leaves the others without a pid."""
        self._in_round, self._has_diverged = True, False
        # A job that keeps restarting might never be quiet.
        self._waits_for_quiet, self._was_quiet = self._was_quiet, False
        always, first = self._spec.warm == "always", self._last_round is None
        context, number, amendment = round.context, round.number, round.start.job.amendment
        if amendment and amendment.arguments and not self._builder.are_arguments_changed:
            self._builder.are_arguments_changed = True
            self._discard("the template was made for other arguments")
        was_asked_for, self._was_asked_for = self._was_asked_for or _is_asked_for(round.start.job), False
        ready = self._builder.ready
        if was_asked_for and (self._building.locked() or (ready and ready.has_unknown_libraries)):
            self._discard(
                "the restart was asked for, and native code may have read a file that has been edited"
            )
        if always and first and not self._impossible:
            await self._read_cache()
            # As a task, so that the build goes on if this round ends meanwhile.
            await asyncio.wait([self.scope.start(self._build(in_a_hurry=True))])
        if not self._impossible:
            await asyncio.gather(self._learner.follow(context), self._listeners.listen(context))
        forbidden = (failure := self._quick_failure()) and f"{failure} after it began"
        if was_asked_for:
            forbidden = "the restart was asked for"
        if self._last_round and self._last_round.start.job.amendment != round.start.job.amendment:
            forbidden = "its arguments or its step have been changed"
        if why_from_the_top := await self._restart_points.start_workers(context, forbidden):
            self._say(f"round {number} starts from the top of the script: {why_from_the_top}")
        if (always or number > 0) and any(worker.pid is None for worker in context.workers):
            why_cold = self._impossible or self._why_last_round_forbids() or await self._start_warm(context)
            if why_cold:
                self._say(f"round {number} starts cold: {why_cold}")
        self._active_at = time.monotonic()
        self._woken.set()
        self._wants_forks.set()

    def job_changed(self, job: Job) -> None:
        if job.phase == "ending":
            self._check_ahead()
        if job.phase == "forming" and _is_asked_for(job):
            self._was_asked_for = True
        if not self._in_round and not self._learner.is_own:
            self._woken.set()

    async def round_over(self, round: LocalRound, report: Report) -> None:
        self._check_ahead()
        await self._learner.read()
        self._learner.stop_following()
        await self._listeners.stop_listening()
        self._in_round, self._last_round = False, round
        if self._built_version != self._learner.version:
            self._builder.drop_if_contradicted(self._learner.imports)

    async def close(self, finished: Finished | None) -> None:
        self._builder.discard()
        self._restart_points.discard()
        await self._listeners.stop_listening()
        if self._in_round:  # the workers may still be using them
            for path in self._restart_points.temporary_folders():
                self.node.host.keeper.remove_at_end(path)
        else:
            self._restart_points.remove_unused_folders()
        await self._save()
        await self._restart_points.wait_for_removals()
        if self._teardowns:
            await self._teardowns.wait()

    async def _start_warm(self, context: ProcessContext) -> str:
        """Forks the workers from the template, or returns why it cannot."""
        async with self._builder.handing_over:
            if not self._builder.ready:
                return self._why_no_template or "the template is not ready yet"
            try:
                await self._builder.ready.start_workers(context)
            except TemplateError as error:
                self._discard("")
                return str(error)
        return ""

    def _check_ahead(self) -> None:
        if self._builder.ready:
            self._builder.ready.idle_forks.check_template()

    async def _fork_ahead_forever(self) -> None:
        while await self._wants_forks.wait():
            await asyncio.sleep(_FORK_AHEAD_AFTER_S)
            self._wants_forks.clear()
            if self._builder.ready:
                await self._builder.ready.idle_forks.fill(len(self.node.host.group.workers))

    def _why_last_round_forbids(self) -> str:
        job, failure = self.node.job, self._quick_failure()
        if failure and job and job.last_end and job.last_end.failure and job.last_end.failure.warm:
            return f"{failure} after a warm start, which may be the cause"
        return ""

    def _quick_failure(self) -> str:
        """Describes the last round's failure if it came soon after the start, or returns nothing."""
        # It goes by the root cause, so every node decides alike, and ranks that only followed do not count.
        last, job = self._last_round, self.node.job
        end = job.last_end if job else None
        if not last or not end or end.round != last.number or end.reason != "failure" or not end.failure:
            return ""
        lasted_s = max(0.0, (last.context.told_at or last.swept_at) - last.started_at)
        if end.failure.exitcode != -signal.SIGKILL and lasted_s < QUICK_FAILURE_S:
            return f"round {last.number} failed {lasted_s:.1f} s"
        return ""

    def _diverged(self, worker: WorkerProcess, module: str, keys: list[bytes], outcome: str) -> None:
        worker.warm = outcome != STARTED_AGAIN
        if outcome == STUCK and self.node.is_running:
            self.node.end_round("restart", f"rank {worker.rank} has to import {module} afresh")
        if self._has_diverged:
            return
        self._has_diverged = True
        names = ", ".join(sorted(map(describe, keys))[:_NAMED_CHANGES])
        what = f"the script set {names} otherwise than before importing {module}"
        self._say(f"rank {worker.rank} {_OUTCOMES[outcome]}: {what}")
        if self._learner.start_over(keys):
            self._builder.exclude(module, "is imported after a change that varies")
        self._discard("the imports are being learned again")

    def _discard(self, why: str) -> None:
        self._builder.discard()
        self._why_no_template, self._built_version = why, -1

    async def _prepare_forever(self) -> None:
        """Keeps the template up to date. It looks at the journals ever less often while nothing happens in them."""
        while not self._impossible:
            pause_s = min(max((time.monotonic() - self._active_at) / 3, _MIN_PAUSE_S), _MAX_PAUSE_S)
            with contextlib.suppress(TimeoutError):
                await within(self._woken.wait(), pause_s)
            self._woken.clear()
            if await self._learner.read() or self._learner.is_importing():
                self._active_at = time.monotonic()
            now = time.monotonic()
            if not self._in_round and not self._learner.is_own:
                await self._find_list(self.node.job)
            busy = now - self._active_at < _QUIET_S and now - self._quiet_at < _MAX_UNQUIET_S
            if busy and self._waits_for_quiet:
                continue
            self._quiet_at, self._was_quiet = now, self._was_quiet or not busy
            if self._in_round or self._last_round or self._learner.imports or self._spec.preload:
                await self._save()
                await self._build(in_a_hurry=False)

    async def _build(self, in_a_hurry: bool) -> None:
        async with self._building:
            version, imports = self._learner.version, dict(self._learner.imports)
            if version == self._built_version:
                return
            self._builder.drop_if_contradicted(imports)
            try:
                await self._builder.build(imports, in_a_hurry)
            except (TemplateError, OSError) as error:
                self._discard(str(error))
                self._failed_builds += 1
                if self._failed_builds >= _MAX_FAILED_BUILDS:
                    self._impossible = str(error)
                return
            if self._builder.ready:
                self._built_version, self._failed_builds, self._why_no_template = version, 0, ""
                self._wants_forks.set()
            self._woken.set()  # the workers may have imported more meanwhile

    async def _find_list(self, job: Job | None) -> None:
        await self._read_cache()
        if self._list_sharing and job and (shared := await self._list_sharing.fetch(job)):
            self._learner.adopt(shared)

    async def _read_cache(self) -> None:
        if not self._cache_read:
            with contextlib.suppress(TimeoutError):
                self._learner.adopt(await within(in_thread(self._cache.load), _CACHE_TIMEOUT_S))
            self._cache_read = True

    async def _save(self) -> None:
        learner = self._learner
        if learner.is_own and learner.version != self._saved_version:
            self._saved_version, imports = learner.version, dict(learner.imports)
            with contextlib.suppress(TimeoutError):
                await within(in_thread(lambda: self._cache.save(imports)), _CACHE_TIMEOUT_S)


def _is_asked_for(job: Job) -> bool:
    """Returns whether somebody has had the job restart or wait, which is how an edit is meant to take effect."""
    end = job.last_end
    return bool(
        job.standby or (end and end.reason in ("restart", "pause") and end.detail != EVERY_ROLE_RESTARTS)
    )


def _why_impossible(host: Host) -> str:
    arguments = host.program.arguments
    if "${local_rank}" in arguments[arguments[0] == "-m"]:
        return "each worker runs another script"
    pinning = [name for name in _THREAD_PINNING if name in host.environment]
    if pinning and any(cpus != host.cpu_sets[0] for cpus in host.cpu_sets):
        return f"{pinning[0]} pins threads as libraries load, and each worker has other CPUs"
    return ""
