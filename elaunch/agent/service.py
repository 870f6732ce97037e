"""Services act on the node through `LocalNode`: health checks, warm starts, hang detection and elaunchctl."""

import signal
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from elaunch.agent.events import Event, Notice
from elaunch.agent.host import Host
from elaunch.agent.observer import Observer, ReadOnlyNode
from elaunch.agent.rounds import LocalRound
from elaunch.agent.rules import Abandoned, Ordered, Requested, Signalled, Unfit
from elaunch.agent.status import Status
from elaunch.net.calls import PeerError, Peers
from elaunch.net.tree import Gathered, Q, Query, R, Tree
from elaunch.parsing import quoted
from elaunch.rendezvous.coordinators.contract import Coordinator, Entry, Txn, Unreachable
from elaunch.rendezvous.protocol.messages import Checked, RunCheck
from elaunch.rendezvous.protocol.records import Amendment, Failure, Job, Node, Order, Reason, Report
from elaunch.rendezvous.round_ports import NodeEndpoints
from elaunch.timing import boot_time


class LocalNode(ReadOnlyNode, frozen=True):
    """What a service may see of the agent, and do to it."""

    secret: bytes | None
    peers: Peers  # for calls to other nodes; verbs are offered through `Service.serve`
    endpoints: NodeEndpoints
    _tree: Tree
    _coordinator: Coordinator
    _check_workers: Callable[[], None]
    _publish: Callable[[Event], None]

    @property
    def host(self) -> Host:
        return self._host

    @property
    def round(self) -> LocalRound | None:
        """Returns the current round, or else the last."""
        return self._state.round

    @property
    def record(self) -> Node:
        """Returns what this node has told the coordinator about itself."""
        return self._rules.participant.record

    @property
    def is_running(self) -> bool:
        """Returns whether the node is in a round that nobody has begun to stop."""
        return self._rules.stage == "running"

    @property
    def is_leaving(self) -> bool:
        return self._rules.exit_signal is not None

    @property
    def lacks_coordinator(self) -> bool:
        return self._rules.participant.lacks_coordinator

    @property
    def member_until(self) -> float:
        """Returns the time, by `boot_time`, before which no other node goes on without this one."""
        return self._rules.participant.member_until

    @property
    def clock_s(self) -> float:
        """Returns the time on the job's clock."""
        return self._rules.participant.run.clock_s(boot_time())

    @property
    def units(self) -> dict[str, str]:
        return self._state.units

    def publish(self, round: LocalRound | None, name: str, facts: Mapping[str, Any]) -> None:
        """Adds a `Notice` to the stream of events."""
        number = round.number if round else None
        self._publish(Notice(name, number, {"run_id": self.facts.settings.job_id, "round": number, **facts}))

    def end_round(self, reason: Reason, detail: str) -> bool:
        """Asks the job to restart or stop. Returns false if the round is ending for another reason already."""
        self._driver.post(Requested(reason, detail))
        alarm = self.record.alarm
        return alarm is not None and alarm.reason == reason

    def end_standby(self, action: Literal["resume", "stop"], detail: str) -> bool:
        """Asks a job that is held or paused to go on, or to end. Returns false if it is neither."""
        if job := self.job if self.job and self.job.standby else None:
            self._driver.post(Ordered(Order(job.run, job.round, action, detail)))
        return job is not None

    def stop_without_coordinator(self, detail: str) -> bool:
        """Ends the job on the nodes that this one can reach. Returns false if the job has a coordinator."""
        if lacks_coordinator := self.lacks_coordinator:
            self._driver.post(Abandoned(detail))
        return lacks_coordinator

    def amend(self, amendment: Amendment, detail: str) -> None:
        """Asks the job to go on with this amendment, from a round or a standby. The job's record shows if it does."""
        if (job := self.job) and job.standby:
            self._driver.post(Ordered(Order(job.run, job.round, "resume", detail, amendment)))
        else:
            self._driver.post(Requested("restart", detail, amendment))

    def declare_failure(self, round: LocalRound, failure: Failure) -> None:
        """Fails the round for something that no exit shows, such as a hang. The rank may be another node's."""
        round.diagnosis.declare(failure)
        self._check_workers()

    def declare_success(self, round: LocalRound) -> None:
        """Ends a round that has no workers of its own."""
        round.has_succeeded = True
        self._check_workers()

    def delay_planned_stop(self, extra_s: float = 0.0) -> None:
        """Has a planned stop of the running round begin with `Service.before_planned_stop`."""
        self._rules.saves_first, self._rules.extra_saving_s = True, extra_s

    @property
    def planned_stop_s(self) -> float:
        """Returns how long a planned stop may take."""
        return self._host.grace_s + self._rules.extra_saving_s

    def show(self, name: str, status: Status) -> None:
        """Updates a status that the feature has declared, for elaunchctl, /metrics and the event log."""
        self._state.statuses[name] = status

    def report_unstored(self, problem: str) -> None:
        """Has the agent end with this message, and with a status that is no success or planned stop."""
        self._state.unstored = problem

    def give_up(self, why: str, problem: Literal["config", "node"] = "node") -> None:
        """Leaves the job, because this node is broken or has the wrong settings."""
        self._driver.post(Unfit(why, problem))

    async def act(self, name: str, argument: str) -> str:
        """Carries out an action that some service offers, and returns what it did. Raises `PeerError`."""
        if name not in self._state.actions:
            raise PeerError(f"node {self.record.name} has no action {quoted(name)}")
        return await self._state.actions[name](argument)

    def report_check(self, result: object) -> None:
        """Gives the lead the result of `Service.run_check`."""
        self._driver.post(Checked(result))

    def leave(self) -> None:
        """Leaves the job as at SIGTERM. A second call does nothing, since it would cut the grace period short."""
        if not self.is_leaving:
            self._driver.post(Signalled(signal.SIGTERM))

    async def gather(self, query: Query[Q, R], request: Q, timeout_s: float) -> Gathered[R]:
        """Asks every member of this node's last round, through its tree. Each must `Service.offer` the query."""
        return await self._tree.gather(query, request, timeout_s)

    async def read_keys(self, prefixes: tuple[str, ...], timeout_s: float) -> tuple[Entry, ...]:
        """Reads keys from the coordinator. Raises `Unreachable` or `ConfigError`."""
        if self._state.closing:  # a request now would open the coordinator again
            raise Unreachable("this node is leaving")
        return tuple((await self._coordinator.commit(Txn(reads=prefixes), timeout_s)).entries)


class Service(Observer):
    """An observer that may also act on the node, and for whose hooks the core waits.

    Hooks and tasks run on the agent's loop, so they must not block, touch files or import there. A service that
    raises is closed, and a new one is opened and told of the job and the running round. One that keeps raising is
    switched off.
    """

    node: LocalNode
    check_timeout_s = 120.0  # for `check_node`
    start_timeout_s = 30.0  # for `start_workers`
    stop_timeout_s = 1.5  # for `before_stop`
    round_over_timeout_s = 1.5  # every node's restart waits for it

    def job_changed(self, job: Job) -> None:
        """Takes a new version of the job's record. A node may miss some."""

    async def check_node(self, thorough: bool) -> str:
        """Returns a problem for which the node must sit out, or nothing if it may offer itself for a round.

        `thorough` is true at first, after a failure on this node, and every few seconds while it sits out.
        """
        return ""

    def run_check(self, order: RunCheck) -> None:
        """Begins the check that the job's `Gate` has ordered. The node has no workers."""

    async def start_workers(self, round: LocalRound) -> None:
        """May give workers a process, and leaves the rest to start cold. It is cancelled if the round ends."""

    def round_started(self, round: LocalRound) -> None:
        """Runs once every worker has been started."""

    async def before_stop(self, round: LocalRound) -> None:
        """Runs when the round has failed, before its surviving workers are signalled. The restart waits for it."""

    async def before_planned_stop(self, round: LocalRound) -> None:
        """Runs only after `delay_planned_stop`. The workers go on until it returns, for most of the grace period."""

    async def round_over(self, round: LocalRound, report: Report) -> None:
        """Runs when no process of the round is left. After about a second, the workers' folders are removed."""

    def serve(
        self,
        verb: str,
        request_type: Any,
        handler: Callable[[Any], Awaitable[object]],
        on: Peers | None = None,
    ) -> None:
        """Offers a verb to other nodes. The handler refuses a call by raising `PeerError`."""
        (on or self.node.peers).offer(verb, request_type, self._guard(handler))

    def offer_action(self, name: str, act: Callable[[str], Awaitable[str]]) -> None:
        """Carries out an action of elaunchctl. `act` takes its argument, and returns a text or raises `PeerError`."""
        self.node._state.actions[name] = self._guard(act)

    def offer(self, query: Query[Any, Any]) -> None:
        """Takes part in other nodes' `LocalNode.gather`."""
        self.node._tree.offer(replace(query, answer=self._guard(query.answer)))

    def offer_lazily(self, name: str, load: Callable[[], Awaitable[Query[Any, Any]]]) -> None:
        """Offers a query whose code most jobs never need. `load` is called for each request."""

        async def load_guarded(_: None) -> Query[Any, Any]:
            query = await load()
            return replace(query, answer=self._guard(query.answer))

        self.node._tree.offer_lazily(name, partial(self._guard(load_guarded), None))

    def _guard(self, handler: Callable[[Q], Awaitable[R]]) -> Callable[[Q], Awaitable[R]]:
        async def guarded(request: Q) -> R:
            if self.scope.failed:
                raise PeerError(f"{self.title} is not running on this node")
            try:
                return await handler(request)
            except PeerError:
                raise
            except Exception as error:
                self.scope.fail(error)
                raise PeerError(f"{self.title} failed on this node") from None

        return guarded
