"""Forks of a template that wait for the next round, so that a restart need not wait for them."""

import asyncio
import contextlib
import time
from typing import NamedTuple

from elaunch.agent.processes.context import ProcessContext
from elaunch.agent.processes.keeper import Keeper
from elaunch.agent.warm.forking import FORK_TIMEOUT_S, ForkChannel, TemplateError, assign, fork_timeout_s
from elaunch.threads import within
from elaunch.worker.template.forks import wire

# The template may look for changed packages this long before a round starts, which lets it do so while the old
# workers stop. A cold worker's imports are spread over a much longer time.
_CHECK_HOLDS_S = 0.1


class _Fork(NamedTuple):
    channel: ForkChannel  # the fork exits when it is closed
    pid: int
    exit: asyncio.Future[int]


class IdleForks:
    """Holds the forks. Each request brings its own channel, so one that is given up leaves no answer behind."""

    def __init__(self, keeper: Keeper, template: ForkChannel) -> None:
        self._keeper, self._template = keeper, template
        self._forks: list[_Fork] = []
        self._check: ForkChannel | None = None
        self._checked_at = 0.0
        self._ended = False

    async def fill(self, count: int) -> None:
        """Forks until `count` are waiting. If that fails, the round's start forks the rest, and reports any problem."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
            missing = range(min(count, wire.MAX_FDS) - len(self._forks))
            if channels := [on_error.enter_context(contextlib.closing(ForkChannel())) for _ in missing]:
                self._template.send(("fork ahead",), [channel.theirs for channel in channels])
                forks = await within(self._take_over(channels), fork_timeout_s(count))
                if not self._ended:
                    self._forks += forks
                    on_error.pop_all()

    def check_template(self) -> None:
        """Has the template begin to look for changed files. Call it when a round may start soon."""
        if self._forks:
            with contextlib.suppress(OSError):
                self._ask_template()

    async def start_workers(self, context: ProcessContext) -> None:
        """Gives a fork to each worker without a process, while they last. Raises `TemplateError` or `OSError`."""
        workers = [worker for worker in context.workers if worker.pid is None]
        if not self._forks:
            return
        try:
            with contextlib.closing(ForkChannel()) as last_look:
                thorough = self._ask_template()
                # That check may have begun before the old workers wrote their last files.
                self._template.send(("check", False), [last_look.theirs])
                for check in (thorough, last_look):
                    if problem := await within(check.receive(), FORK_TIMEOUT_S):
                        raise TemplateError(problem)
        finally:
            self._forget_check()
        forks, self._forks = self._forks[: len(workers)], self._forks[len(workers) :]
        try:
            claims = await asyncio.gather(*(self._keeper.claim(fork.pid) for fork in forks))
            for worker, fork, claimed in zip(workers, forks, claims, strict=False):
                if claimed and not fork.exit.done():  # or its pid may be another process's by now
                    assign(context, worker, fork.channel, fork.pid)
        finally:
            for fork in forks:
                fork.channel.close()

    def end(self) -> None:
        self._ended = True
        self._forget_check()
        while self._forks:
            self._forks.pop().channel.close()

    async def _take_over(self, channels: list[ForkChannel]) -> list[_Fork]:
        forks = []
        for channel in channels:
            _, pid = await channel.receive()
            if not await self._keeper.claim(pid, spared=True):
                raise ProcessLookupError  # a round ended just then, and its sweep took the fork
            forks.append(_Fork(channel, pid, self._keeper.exit_of(pid)))
        return forks

    def _ask_template(self) -> ForkChannel:
        if self._check is None or time.monotonic() - self._checked_at > _CHECK_HOLDS_S:
            self._forget_check()
            self._check, self._checked_at = ForkChannel(), time.monotonic()
            self._template.send(("check", True), [self._check.theirs])
        return self._check

    def _forget_check(self) -> None:
        if self._check:
            self._check.close()
        self._check = None
