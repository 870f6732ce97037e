"""The node that wrote a change of the job record runs the command for it, so it runs once for the whole job."""

import asyncio
import time

import msgspec

from elaunch.agent.events import Event, JobEvent, Notice
from elaunch.agent.notifications import NotificationOptions
from elaunch.agent.notifications.format import Notification, notification_of_alert, notifications_of
from elaunch.agent.processes.commands import run_shell
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode, Service
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.text import printable

TIMEOUT_S = 60.0
EXIT_WAIT_S = 10.0
BURST = 5
REFILL_S = 60.0  # after a burst, one event in so long

_ORDER_WAIT_S = 2.0  # for the command before, so that events arrive in order unless it is slow


class Notifier(Service):
    title = "--on-event"

    def __init__(self, node: LocalNode, scope: Scope) -> None:
        super().__init__(node, scope)
        # Commands outlast `scope`, which is closed as soon as there is a verdict.
        self._commands = Scope(scope.fail)
        self._running: list[asyncio.Task[None]] = []
        self._credit, self._credit_at = float(BURST), time.monotonic()
        self._delayed: Notification | None = None
        self._skipped = 0
        self._complained = False

    def read(self, event: Event) -> None:
        if isinstance(event, JobEvent) and event.job.decided_by == self.node.record.id:
            for notification in notifications_of(self.node.facts.settings.job_id, event):
                if notification.event not in self._left_to_others():
                    self._offer(notification)
        elif (
            isinstance(event, Notice)
            and self.node.facts.notices.get(event.name.removeprefix("elaunch.")) == "alert"
        ):
            self._send(notification_of_alert(self.node.facts.settings.job_id, event))

    async def close(self, finished: Finished | None) -> None:
        if self._delayed:
            self._send(self._delayed)
        if self._running and (await asyncio.wait(self._running, timeout=EXIT_WAIT_S))[1]:
            self._complain(f"did not end within {EXIT_WAIT_S:g} s of the job")
        await self._commands.close(1)

    def _left_to_others(self) -> tuple[str, ...]:
        """Returns the events of a job of roles that the job's agents report for a unit, or the units' for the job."""
        if self.node.unit:
            return "verdict", "lost_node"
        return () if self.node.facts.settings.workers else ("restart", "hang")

    def _offer(self, event: Notification) -> None:
        """Sends an event, or in a crash loop keeps only the latest for its turn. A hold or verdict never waits."""
        was_waiting = self._delayed is not None
        if was_waiting:
            self._delayed, self._skipped = None, self._skipped + 1
        if event.event in ("hold", "verdict") or (not was_waiting and self._refill() >= 1):
            self._send(event)
            return
        self._delayed = event
        if not was_waiting:
            self.scope.start(self._send_delayed())

    async def _send_delayed(self) -> None:
        while self._delayed and (credit := self._refill()) < 1:
            await asyncio.sleep((1 - credit) * REFILL_S)
        if self._delayed:
            self._send(self._delayed)

    def _refill(self) -> float:
        now = time.monotonic()
        self._credit, self._credit_at = min(BURST, self._credit + (now - self._credit_at) / REFILL_S), now
        return self._credit

    def _send(self, event: Notification) -> None:
        if unit := self.node.unit:
            event.job_id, event.role, event.unit = unit.job_id, self.node.facts.settings.role, unit.name
        elif self.node.facts.settings.workers and (
            event.root_cause or event.event not in ("verdict", "lost_node")
        ):
            event.role = self.node.facts.settings.role
        event.skipped, self._skipped, self._delayed = self._skipped, 0, None
        self._credit = max(0, self._refill() - 1)
        earlier = [task for task in self._running if not task.done()]
        self._running = [*earlier, self._commands.start(self._run(event, earlier))]

    async def _run(self, event: Notification, earlier: list["asyncio.Task[None]"]) -> None:
        if earlier:
            await asyncio.wait(earlier, timeout=_ORDER_WAIT_S)
        host, command = self.node.host, self.node.host.options(NotificationOptions).on_event
        assert command
        stdin = msgspec.json.encode(event) + b"\n"
        problem = await run_shell(host.keeper, command, host.environment, TIMEOUT_S, stdin=stdin, spared=True)
        if problem:
            self._complain(problem)
        else:
            self._complained = False

    def _complain(self, problem: str) -> None:
        """Reports a problem once, until the command has worked again."""
        if not self._complained:
            self._complained = True
            self.node.say(printable(f"the --on-event command {problem}"))
