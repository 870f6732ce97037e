"""The companion that watches this node's workers. It loads the rest of the package only when there is a reason."""

import asyncio
import os
import time
from collections.abc import Coroutine
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec

from elaunch.agent.companion import Companion, LocalRound
from elaunch.agent.hangs import stack_files
from elaunch.agent.inspection.capture import capture
from elaunch.agent.processes.context import WorkerProcess
from elaunch.agent.processes.progress import ProgressFile
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Report
from elaunch.rendezvous.protocol.restart_policy import rank_ranges

if TYPE_CHECKING:
    from elaunch.agent.hangs.hang_check import HangCheck
    from elaunch.agent.hangs.stragglers import StragglerCheck
    from elaunch.agent.hangs.survey import Survey
    from elaunch.agent.session import Session

VERB = "watch"
SILENCE_VARIABLE = "ELAUNCH_SILENCE_WARNING"
DEFAULT_SILENCE_WARNING_S = 600.0
SURVIVORS_TIMEOUT_S = 0.05  # only a worker that cannot answer makes a restart wait this long

_TICK_S = 1.0
_STALL_S = 2.0  # a tick this late means that the node was suspended


class Pace:
    """How one worker is getting on, at one moment."""

    def __init__(self, round: LocalRound, worker: WorkerProcess, awake_since: float) -> None:
        file = self.file = ProgressFile(worker)
        now = time.monotonic()
        signs = [file.section_changed_at]
        signs.append(file.last_beat_at or round.context.output.last_output_at(worker.local_rank) or 0)
        if worker.exitcode is not None:
            signs.append(now - max(0.0, time.time() - worker.exited_at))
        self.progress_age_s = now - max(signs) if any(signs) else None
        self.quiet_s = now - max(*signs, awake_since)
        self.section_left_s = None
        if file.section_due_at and worker.exitcode is None:
            self.section_left_s = max(file.section_due_at, awake_since + file.section_timeout_s) - now


class Watcher(Companion):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self.silence_warning_s = DEFAULT_SILENCE_WARNING_S
        self._tick_s = min(_TICK_S, max(0.05, (session.spec.hang_timeout or 1e9) / 8))
        self._timer: asyncio.TimerHandle | None = None
        self._awake_since = self._ticked_at = time.monotonic()
        self._checks: dict[str, asyncio.Task[None]] = {}
        self._hangs: HangCheck | None = None
        self._stragglers: StragglerCheck | None = None
        self._survivors: tuple[int, asyncio.Future[str | None]] | None = None  # the round, and the file

    @cached_property
    def survey(self) -> "Survey":
        from elaunch.agent.hangs.survey import Survey

        return Survey(self)

    def pace_of(self, round: LocalRound, worker: WorkerProcess) -> Pace:
        if self._timer and time.monotonic() - self._ticked_at > self._tick_s + _STALL_S:
            self._awake_since = time.monotonic()
        return Pace(round, worker, self._awake_since)

    async def open(self) -> None:
        self.silence_warning_s = _silence_warning_s()
        self.session.peers.offer(VERB, msgspec.Raw, lambda request: self.survey.answer(request))

    def round_started(self, round: LocalRound) -> None:
        self._awake_since = time.monotonic()
        self._hangs = self._stragglers = None
        self._wait_for_tick(round)

    async def before_stop(self, round: LocalRound) -> None:
        context = round.context
        survivors = context.running()
        dumps = await capture(context, survivors, SURVIVORS_TIMEOUT_S, wake=True)
        if dumps:
            self._survivors = round.number, stack_files.save(round, "survivors", partial(_grouped, dumps))

    def round_over(self, round: LocalRound, report: Report) -> None:
        self._stop_watching()

    async def close(self, finished: Finished | None) -> None:
        self._stop_watching()
        if self._survivors:
            (number, saving), job = self._survivors, self.session.job
            path = await stack_files.saved_path(saving)
            if path and job and job.round == number and job.verdict and job.verdict.outcome == "failed":
                self.session.say(f"the stacks of this node's surviving workers are in {path}")

    def _stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._checks:
            self._checks.popitem()[1].cancel()

    def _wait_for_tick(self, round: LocalRound) -> None:
        self._ticked_at = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._tick, round)

    def _tick(self, round: LocalRound) -> None:
        paces = [self.pace_of(round, worker) for worker in round.context.workers]
        self._wait_for_tick(round)
        if self.session.rules.stage != "running":
            return
        limits_s = [pace.section_left_s for pace in paces if pace.section_left_s is not None]
        overdue = any(left_s <= 0 for left_s in limits_s)
        quiet_s = 0 if limits_s else min(pace.quiet_s for pace in paces)
        if overdue or quiet_s >= (self.session.spec.hang_timeout or self.silence_warning_s):
            from elaunch.agent.hangs.hang_check import HangCheck

            self._hangs = self._hangs or HangCheck(self, round)
            self._start("hangs", self._hangs.check(overdue))
        elif round.start.group_rank == 0 and any(pace.file.beats for pace in paces):
            from elaunch.agent.hangs.stragglers import StragglerCheck

            self._stragglers = self._stragglers or StragglerCheck(self, round)
            if self._stragglers.is_due():
                self._start("stragglers", self._stragglers.check())

    def _start(self, name: str, check: Coroutine[Any, Any, None]) -> None:
        if name in self._checks and not self._checks[name].done():
            check.close()
        else:
            self._checks[name] = self.session.driver.start(check)


def _silence_warning_s() -> float:
    text = os.environ.get(SILENCE_VARIABLE, "").strip()
    try:
        seconds = float(text or DEFAULT_SILENCE_WARNING_S)
    except ValueError:
        seconds = -1
    if not seconds >= 0:
        raise ConfigError(f"{SILENCE_VARIABLE} is {text!r}. Give a number of seconds, or 0 for no warning.")
    return seconds or float("inf")


def _grouped(dumps: dict[int, str]) -> str:
    """Thread ids differ between processes, so they are left out of the comparison."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank, dump in dumps.items():
        groups.setdefault(tuple(line for line in dump.splitlines() if line[:1] == " "), []).append(rank)
    return "\n".join(
        f"rank{'s' * (len(ranks) > 1)} {rank_ranges(ranks)}:\n{dumps[ranks[0]]}" for ranks in groups.values()
    )
