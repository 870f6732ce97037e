"""The service that watches this node's workers. It loads the rest of the package only when there is a reason."""

import asyncio
import os
from collections.abc import Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from elaunch.agent.hangs import HangOptions, stack_files
from elaunch.agent.inspection.capture import capture
from elaunch.agent.inspection.pace import Pace
from elaunch.agent.rounds import LocalRound
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode, Service
from elaunch.errors import ConfigError
from elaunch.net.tree import Query
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.policy.restarts import name_ranks
from elaunch.rendezvous.protocol.records import Report
from elaunch.threads import preload
from elaunch.timing import AwakeClock

if TYPE_CHECKING:
    from elaunch.agent.hangs.hang_check import HangCheck
    from elaunch.agent.hangs.survey import Survey

VERB = "watch"
QUERIES = ("progress", "stacks")
SILENCE_VARIABLE = "ELAUNCH_SILENCE_WARNING"
DEFAULT_SILENCE_WARNING_S = 600.0
SURVIVORS_TIMEOUT_S = 0.05  # only a worker that cannot answer makes a restart wait this long

_TICK_S = 1.0
_IDLE_TICK_S = 3.0  # while only the warning of a long silence is to be timed


class Watcher(Service):
    title = "hang detection"

    def __init__(self, node: LocalNode, scope: Scope) -> None:
        super().__init__(node, scope)
        self._hang_timeout_s = node.host.options(HangOptions).hang_timeout
        self._silence_warning_s = DEFAULT_SILENCE_WARNING_S
        self._busy_tick_s = min(_TICK_S, max(0.05, (self._hang_timeout_s or 1e9) / 8))
        self._clock = AwakeClock(self._busy_tick_s)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._survey: Survey | None = None
        self._hangs: HangCheck | None = None
        self._survivors: tuple[int, asyncio.Future[str | None]] | None = None  # the round, and the file

    async def open(self) -> None:
        self._silence_warning_s = _silence_warning_s()
        self.serve(VERB, int, self._answer)
        for name in QUERIES:
            self.offer_lazily(name, partial(self._load_query, name))

    def round_started(self, round: LocalRound) -> None:
        self._clock.reset()
        self._hangs = None
        self._start("ticks", self._tick_forever(round))

    async def before_stop(self, round: LocalRound) -> None:
        context = round.context
        async with context.taking_stacks:
            dumps = await capture(context, context.running(), SURVIVORS_TIMEOUT_S, wake=True)
        if dumps:
            self._survivors = round.number, stack_files.save(round, "survivors", partial(_grouped, dumps))

    async def round_over(self, round: LocalRound, report: Report) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()

    async def close(self, finished: Finished | None) -> None:
        if self._survivors:
            (number, saving), job = self._survivors, self.node.job
            path = await stack_files.saved_path(saving)
            if path and job and job.round == number and job.verdict and job.verdict.outcome == "failed":
                self.node.say(f"the stacks of this node's surviving workers are in {path}")

    async def _answer(self, round_number: int) -> object:
        return await (await self._load_survey()).look(round_number, "progress")

    async def _load_query(self, name: str) -> Query[Any, Any]:
        survey = await self._load_survey()
        return survey.progress_query if name == "progress" else survey.stacks_query

    async def _load_survey(self) -> "Survey":
        await preload("elaunch.agent.hangs.survey")
        from elaunch.agent.hangs.survey import Survey

        self._survey = self._survey or Survey(self.node, VERB, self._clock.awake_since)
        return self._survey

    async def _tick_forever(self, round: LocalRound) -> None:
        while True:
            await asyncio.sleep(self._clock.step_s)
            await round.context.read_progress()
            self._clock.tick()
            if self.node.is_running:
                self._tick(round)

    def _tick(self, round: LocalRound) -> None:
        awake_since = self._clock.awake_since()
        paces = [Pace(round, worker, awake_since) for worker in round.context.workers]
        limits_s = [pace.section_left_s for pace in paces if pace.section_left_s is not None]
        overdue = any(left_s <= 0 for left_s in limits_s)
        quiet_s = 0 if limits_s else min(pace.quiet_s for pace in paces)
        is_idle = not (self._hang_timeout_s or limits_s or any(pace.file.beats for pace in paces))
        self._clock.step_s = _IDLE_TICK_S if is_idle and self._silence_warning_s > 60 else self._busy_tick_s
        if overdue or quiet_s >= (self._hang_timeout_s or self._silence_warning_s):
            self._start("hangs", self._check_hang(round, overdue))

    async def _check_hang(self, round: LocalRound, overdue: bool) -> None:
        await preload("elaunch.agent.hangs.hang_check")
        from elaunch.agent.hangs.hang_check import HangCheck

        survey = await self._load_survey()
        self._hangs = self._hangs or HangCheck(self.node, survey, round, self._silence_warning_s)
        await self._hangs.check(overdue)

    def _start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        if name in self._tasks and not self._tasks[name].done():
            work.close()
        else:
            self._tasks[name] = self.scope.start(work)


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
    """Shows each distinct dump once. Thread ids differ between processes, so they are not compared."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank, dump in dumps.items():
        groups.setdefault(tuple(line for line in dump.splitlines() if line[:1] == " "), []).append(rank)
    return "\n".join(f"{name_ranks(ranks)}:\n{dumps[ranks[0]]}" for ranks in groups.values())
