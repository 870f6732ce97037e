"""Observers are told what happened, and can change nothing: messages, metrics and the event log."""

import asyncio
from collections.abc import Callable, Mapping
from typing import ClassVar

from msgspec import Struct

from elaunch.agent.events import Event
from elaunch.agent.host import Host, T, Unit
from elaunch.agent.output.files import LogFolder
from elaunch.agent.rounds import SessionState
from elaunch.agent.rules import NodeRules
from elaunch.agent.scope import Scope
from elaunch.agent.snapshots import NodeFacts, RoundSnapshot
from elaunch.agent.status import Status
from elaunch.rendezvous.driver import Driver
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job
from elaunch.timing import boot_time

_TURN_WAIT_S = 0.002


class ReadOnlyNode(Struct, frozen=True):
    """What an observer may see of the agent. All but the coroutines may be used from any thread."""

    facts: NodeFacts
    say: Callable[[str], None]
    logs: LogFolder | None
    statuses: Mapping[str, Status | None]  # what the features have last given to `LocalNode.show`
    _host: Host
    _state: SessionState
    _rules: NodeRules
    _driver: Driver

    @property
    def job(self) -> Job | None:
        return self._state.job

    @property
    def unit(self) -> Unit | None:
        return self._host.unit

    @property
    def restarts_left(self) -> int | None:
        """Returns the restarts left now. Under --restart-window, they come back as time passes."""
        job = self._state.job
        return job.restarts_left(self._rules.participant.run.clock_s(boot_time())) if job else None

    @property
    def exit_signal(self) -> int | None:
        """Returns the signal that is ending this agent, if any."""
        return self._rules.exit_signal

    def options(self, kind: type[T]) -> T:
        return self._host.options(kind)

    def unstored(self, finished: Finished | None) -> str:
        """Returns why the last save is not in storage, if the agent's status is to say so."""
        return (
            self._state.unstored if self._state.ends_unstored(finished.verdict if finished else None) else ""
        )

    def round_snapshot(self) -> RoundSnapshot | None:
        """Returns a snapshot of the current round, or else of the last."""
        round = self._state.round
        return RoundSnapshot.of(round, self._host.group) if round else None

    async def read_progress(self) -> None:
        """Brings the workers' progress up to date for the next snapshot."""
        if (round := self._state.round) and not round.swept_at:
            await round.context.read_progress()

    async def health_problem(self) -> str:
        """Returns the agent's problem, if any, once the rules have had a turn. An idle agent is woken for one."""
        asked_at = boot_time()
        self._driver.wake()
        await asyncio.sleep(0)
        while self._driver.turned_at < asked_at and not (self.job and self.job.verdict):
            await asyncio.sleep(_TURN_WAIT_S)
        return "" if self._host.keeper.answers else "the keeper process does not answer"


class Observer:
    """Reads the stream of events on the agent's loop, so it must not block or touch files.

    One that raises is switched off.
    """

    title: ClassVar[str]  # as a message names it
    close_timeout_s = 40.0  # the event log may have a slow disk to wait for

    def __init__(self, node: ReadOnlyNode, scope: Scope) -> None:
        self.node, self.scope = node, scope

    async def open(self) -> None:
        """Runs before the node joins. A `ConfigError` stops the launch."""

    def read(self, event: Event) -> None:
        """Takes the next event of the stream."""

    async def close(self, finished: Finished | None) -> None:
        """Runs after its tasks have ended, also if `open` failed. None means an exception, the agent's or its own."""
