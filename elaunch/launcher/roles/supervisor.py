"""The service that runs this node's seats, and turns the board's outcome into the job's verdict.

Its agent has no workers. A round of that agent's job only says which nodes there are, and the units outlast it.
"""

import asyncio
import contextlib
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from elaunch.agent import error_file
from elaunch.agent.job_store.shared_state import SharedState
from elaunch.agent.processes.keeper import Keeper
from elaunch.agent.reporting.records import ROLES_FOLDER
from elaunch.agent.rounds import LocalRound, run_name
from elaunch.agent.service import Service
from elaunch.agent.types import HEALTH_PORT_VARIABLE
from elaunch.auth import TOKEN_VARIABLE, derive_key
from elaunch.endpoints import LOOPBACK, Endpoint, listen
from elaunch.errors import ConfigError
from elaunch.launcher.config import LaunchConfig
from elaunch.launcher.roles import lifelines, status
from elaunch.launcher.roles import unit_messages as m
from elaunch.launcher.roles.definition import RolePlan
from elaunch.launcher.roles.folders import uses_the_jobs
from elaunch.launcher.roles.orders import Orders
from elaunch.launcher.roles.rules import decisions, seats
from elaunch.launcher.roles.rules import records as r
from elaunch.launcher.roles.rules.replica import BoardReplica, change_of
from elaunch.launcher.roles.sites import OpenedSite
from elaunch.launcher.roles.unit_process import UnitProcess
from elaunch.metrics import dispatch
from elaunch.net.calls import PeerError
from elaunch.parsing import quoted
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Failure, Job, Report
from elaunch.text import count, printable
from elaunch.timing import boot_time
from elaunch.worker.folder import ROLE_VARIABLES

_TICK_S = 0.5
_GO_AHEAD_S = 0.25  # after which a restart no longer waits for the board
_REPORT_S = 2.0  # for the board to learn that a leaving node's seats are empty
_STORING_S = 3600.0  # beyond the grace period, for a last checkpoint
_WITHHELD = (TOKEN_VARIABLE, HEALTH_PORT_VARIABLE, error_file.VARIABLE, *ROLE_VARIABLES)
_HALTS = ("stop", "time_limit", "pause", "restart")


@dataclass
class RolesJob:
    """What an agent keeps of its job of roles from one session to the next."""

    config: LaunchConfig
    plans: Mapping[str, RolePlan]
    spec: r.JobSpec
    mark: int
    devices: Sequence[Mapping[str, str]]
    ports: range
    checkpoint_dir: str  # the default one, without the run's name
    serves_metrics: bool
    relays_metrics: bool
    keeper: Keeper | None = None  # of the units' agents
    processes: dict[str, UnitProcess] = field(default_factory=dict)  # by seat
    values: dict[str, dict[int, bytes | None]] = field(default_factory=dict)  # by role or replica, and rank
    on_leaving: Callable[[], None] = lambda: None


class Supervisor(Service):
    title = "running the roles"
    round_over_timeout_s = 20.0  # The rules allow a sweep 25 s.
    close_timeout_s = 86_400.0  # It has a deadline of its own.

    async def open(self) -> None:
        self._job: RolesJob = self.node.host.kept[status.NAME]
        assert self._job.keeper
        self._keeper, self._processes = self._job.keeper, self._job.processes
        self._seats = seats.NodeSeats(self.node.facts.id, self._job.spec.linger_s)
        self._shared = SharedState(self, self._state_changed)
        self._replica: BoardReplica | None = None
        self._orders: Orders | None = None
        self._sites: dict[str, OpenedSite] = {}
        # These outlast `scope`, which is closed before the units have ended.
        self._agents: set[asyncio.Task[None]] = set()
        self._held = contextlib.ExitStack()
        self._lifelines: dict[str, asyncio.Task[None]] = {}  # by node; each ends when that node's agent has
        self._held_lifelines: list[socket.socket] = []  # by other nodes
        self._lifeline_port = 0
        self._unstored: list[str] = []
        self._default_folder = ""  # once a role has saved there
        self._seen_changes, self._fresh_starts, self._halted_round = 0, 0, -1
        self._job.on_leaving = self._leave
        self._keeper.on_fenced = partial(self.node.say, "this node is out of touch, so its roles are killed")
        self.offer_action(status.SCALE, self._scale)
        self.scope.start(self._tick_forever())
        self.scope.start(self._look_after_the_board())

    def round_started(self, round: LocalRound) -> None:
        replica, job = self._replica, round.start.job
        if self._orders and self._orders.run != run_name(job) and replica and replica.board.has_started:
            self.node.give_up("another run has taken the place of the one whose roles this node ran")
            return
        if not self._orders or self._orders.run != run_name(job):
            self._begin_run(job)
        # A node that left before its units had ended would have their seats given to another.
        self.node.delay_planned_stop(self.node.host.grace_s + _STORING_S)
        self._stay()
        self._shared.enter_round(round)

    def job_changed(self, job: Job) -> None:
        if not (replica := self._replica):
            return
        if job.round > replica.round:
            self._shared.leave_round()
        elif job.ending and job.ending.reason in _HALTS and job.round > self._halted_round:
            self._halted_round = job.round
            self._submit(r.Halt(job.round, afresh=job.ending.reason == "restart"))
            for process in self._processes.values():  # without waiting for the board, which needs every node
                process.stop()

    async def before_planned_stop(self, round: LocalRound) -> None:
        await self._wait_for_units(round)

    async def round_over(self, round: LocalRound, report: Report) -> None:
        await self._wait_for_units(round)

    async def close(self, finished: Finished | None) -> None:
        if self.scope.failed:
            self.node.give_up("this node cannot run its roles")
        if self.node.is_leaving or (finished and finished.verdict):
            self._keeper.kill_workers_at(math.inf)
        self._seats.is_leaving = True
        for signum, patience_s in (
            (signal.SIGTERM, self.node.host.grace_s + _STORING_S),
            (signal.SIGKILL, None),
        ):
            for process in self._processes.values():
                process.stop(signum)
            if self._agents:
                await asyncio.wait(self._agents, timeout=patience_s)
        self._keeper.kill_workers_at(math.inf)
        self._shared.close()
        while self._sites:
            self._sites.popitem()[1].close()
        self._held.close()
        while self._held_lifelines:
            self._held_lifelines.pop().close()
        if self._default_folder and not self._unstored:
            self.node.say(printable(f"to resume, add --checkpoint-dir {self._default_folder}"))

    def _submit(self, operation: r.BoardOperation) -> None:
        self._shared.submit(change_of(operation))

    async def _commit(self, operation: r.BoardOperation) -> None:
        await self._shared.commit(change_of(operation))

    def _begin_run(self, job: Job) -> None:
        node, own, settings = self.node, self._job, self.node.facts.settings
        secret = node.secret or (os.urandom(32) if own.spec.max_nodes == 1 else None)
        key = derive_key(secret, "roles", job.run) if secret else None
        address, run = node.endpoints.for_workers(node.endpoints.address), run_name(job)
        assert node.round
        order = node.round.start.group_rank if settings.node_rank is None else settings.node_rank
        if own.spec.max_nodes > 1 and not self._lifeline_port:
            self._hold_lifelines()
        info = r.NodeInfo(
            node.facts.id, settings.name, address, len(own.devices), order, own.mark, self._lifeline_port
        )
        self._replica = self._shared.replica = BoardReplica(r.Board.of(own.spec, own.mark), info)
        self._seen_changes, listener = 0, listen(LOOPBACK, 0)
        self._shared.open_store(listener, key)
        self._orders = Orders(
            own.config,
            own.plans,
            own.devices,
            settings,
            run,
            key,
            address,
            Endpoint(LOOPBACK, listener.getsockname()[1]),
            os.path.join(node.logs.run_folder(settings.job_id, run), ROLES_FOLDER) if node.logs else None,
            own.checkpoint_dir + run,
            own.serves_metrics,
            own.relays_metrics,
        )

    def _hold_lifelines(self) -> None:
        listener = self._held.enter_context(self.node.endpoints.listen())
        self._lifeline_port = listener.getsockname()[1]
        self.scope.start(lifelines.hold(listener, self._held_lifelines, 2 * self._job.spec.max_nodes))

    def _watch_nodes(self, board: r.Board) -> None:
        """Has the round's first node watch all others, and these watch it."""
        for id in self._lifelines.keys() - board.nodes.keys():
            self._lifelines.pop(id).cancel()
        first = self.node.round.start.job.first_member.id if self.node.round else ""
        for id, node in board.nodes.items():
            if id not in self._lifelines and (id == first) != (self.node.facts.id == first):
                endpoint = Endpoint(node.info.address, node.info.lifeline_port)
                self._lifelines[id] = self.scope.start(lifelines.wait_for_end(endpoint))

    def _state_changed(self) -> None:
        replica = self._replica
        assert replica
        while replica.said:
            said = replica.said.pop(0)
            self.node.say(printable(said.text))
            if said.restarted_by and self._shared.leads:
                self.node.publish(None, "elaunch.restart", {"summary": said.text, "role": said.restarted_by})
        if replica.board_changes != self._seen_changes:
            self._seen_changes = replica.board_changes
            self.node.show(status.NAME, status.RolesStatus.of(replica.board, self.node.clock_s))
            self._watch_nodes(replica.board)
            self._advance()

    def _advance(self) -> None:
        if not (replica := self._replica) or not self._orders or self.scope.closed:
            return
        board = replica.board
        if board.mark != self._job.mark:
            self.node.give_up("this node's roles differ from the job's. Give every node the same.", "config")
            return
        if board.fresh_starts != self._fresh_starts:  # The finished units run again too.
            self._fresh_starts = board.fresh_starts
            self._keeper.kill_adopted()
        for command in list(self._seats.advance(board, boot_time())):
            self._perform(command, board, self._orders)
        for unit, seat in board.seats():
            process = self._processes.get(seat.id)
            if not process or (number := process.awaits_go) is None or process.is_told_to_stop:
                continue
            if not seats.may_start_workers(board, unit, seat, number, process.go_is_overdue):
                continue
            if (variables := self._orders.round_variables(board, unit, seat)) is not None:
                process.send(m.Go(number, variables))
                process.awaits_go = None
        if (outcome := board.final_outcome) and (round := self.node.round) and self.node.is_running:
            self._declare(round, outcome)

    def _perform(self, command: seats.Command, board: r.Board, orders: Orders) -> None:
        match command:
            case seats.Start(unit, seat):
                process = self._processes[seat.id] = UnitProcess(
                    self._keeper, orders.for_seat(board, unit, seat)
                )
                label = unit.name if board.roles[unit.role].spec.replicas else unit.role
                self._agents.add(task := asyncio.create_task(self._run_agent(process, label)))
                task.add_done_callback(self._agent_task_ended)
            case seats.Stop(seat_id):
                self._processes[seat_id].stop()
            case seats.Kill(seat_id):
                self._processes[seat_id].stop(signal.SIGKILL)
            case seats.EndRound(seat_id, number):
                self._processes[seat_id].send(m.EndRound(number))
            case seats.OpenSite(site):
                key = next(key for key, each in board.sites.items() if each is site)
                self._open_site(site, board.roles[key.partition(":")[0]].spec, orders)
            case seats.CloseSite(site_id) if site_id in self._sites:
                self._sites.pop(site_id).close()
            case r.Exited():
                self._submit(command)

    def _open_site(self, site: r.Site, role: r.RoleSpec, orders: Orders) -> None:
        try:
            if site.id not in self._sites:
                self._sites[site.id] = OpenedSite(site, self._job.ports, role.restart == "worker")
            self._sites[site.id].serve_empty_store(orders.site_key(site))
        except (ConfigError, OSError) as error:
            self.node.give_up(f"role {role.name} gets no ports: {error}", "config")
        else:
            self._submit(r.Opened(site.id, self._sites[site.id].ports, site.stores_wanted))

    async def _run_agent(self, process: UnitProcess, label: str) -> None:
        seat, secret = process.order.seat, self.node.secret
        environment = {k: v for k, v in os.environ.items() if k not in _WITHHELD}
        if secret:
            environment[TOKEN_VARIABLE] = derive_key(secret, "units").hex()
        self.node.units[process.name] = process.order.unit.address
        try:
            exited = await process.run(environment, partial(self._take_message, process, label))
        finally:
            del self._processes[seat]
            if self.node.units.get(process.name) == process.order.unit.address:
                del self.node.units[process.name]
        if exited.how == "broken" and boot_time() >= self._seats.kill_at:  # The keeper has killed it.
            exited = r.Exited(seat, "killed")
        # The board may hear nothing more from a node that is ending, so that reports a lost checkpoint itself.
        is_ending = self._seats.is_leaving or self._halted_round == self.node.record.round
        if is_ending and (exited.how == "unstored" or (exited.how == "killed" and process.saves)):
            why = exited.why or "its agent was killed before its last checkpoint was known to be in storage"
            self._unstored.append(f"{process.name}: {why}")
            self.node.report_unstored("\n".join(self._unstored))
            exited = r.Exited(seat) if self.node.is_leaving else replace(exited, how="unstored", why=why)
        self._seats.agent_ended(seat)
        self._submit(exited)
        self._advance()

    def _agent_task_ended(self, task: "asyncio.Task[None]") -> None:
        self._agents.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.scope.fail(error)

    def _take_message(self, process: UnitProcess, label: str, message: Any) -> None:
        match message:
            case m.Message(text):
                self.node.say(f"{process.name}: {text}")
            case m.Item(item):
                dispatch.deliver(item)
            case m.Returned(rank, value):
                self._job.values.setdefault(label, {})[rank] = value
            case r.Began(round=round):
                process.has_begun, process.awaits_go, process.go_is_overdue = True, round, False
                self._submit(message)
                self.scope.start(self._go_ahead(process, round))
            case r.Saved():
                process.saves = True
                self._submit(message)
                self._tell_of_default_folder(process)
            case _:
                self._submit(message)

    async def _go_ahead(self, process: UnitProcess, round: int) -> None:
        await asyncio.sleep(_GO_AHEAD_S)
        if process.awaits_go == round:
            process.go_is_overdue = True
            self._advance()

    def _tell_of_default_folder(self, process: UnitProcess) -> None:
        job, role = self._job.config, self._job.plans[process.order.config.role].config
        if self._orders and not (self._default_folder or job.checkpoint_dir) and uses_the_jobs(role, job):
            folder = self._default_folder = self._orders.default_checkpoint_dir
            self.node.say(printable(f"checkpoints go to {folder}, since no --checkpoint-dir was given"))

    def _declare(self, round: LocalRound, outcome: r.Outcome) -> None:
        verdict = outcome.verdict
        if verdict.outcome == "succeeded":
            self.node.declare_success(round)
        elif verdict.outcome == "stopped":
            self.node.end_round("stop", verdict.why)
        else:
            cause = outcome.failure or Failure(-1, -1, "", "", 0, verdict.status, 0, verdict.why)
            cause = replace(cause, fatal=True, why=verdict.why, timestamp=cause.timestamp or time.time())
            self.node.declare_failure(round, cause)

    def _leave(self) -> None:
        if not self._seats.is_leaving:
            self._seats.is_leaving = True
            self._submit(r.Leaving(self.node.facts.id))
            self._advance()

    async def _wait_for_units(self, round: LocalRound) -> None:
        """Keeps a node in the round while its units stop, so that they have the job's store until they have ended."""
        if self.node.is_leaving:
            self._leave()
        elif self._halted_round != round.number:
            return
        if self._agents:
            await asyncio.wait(self._agents)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_S):
                    await self._commit(r.Tick())

    def _stay(self) -> None:
        """Moves the time at which the keeper kills the units, in case this node is cut off or stands still."""
        if self._job.spec.max_nodes == 1:
            self._seats.stay(math.inf)
        elif boot_time() < self._seats.kill_at or not self._processes:
            self._seats.stay(self.node.member_until)
            self._keeper.kill_workers_at(
                self._seats.kill_at if self._seats.kill_at > boot_time() else math.inf
            )

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            if self.node.is_leaving:
                self._leave()
            could_start = boot_time() < self._seats.kill_at
            self._stay()
            if not could_start:
                self._advance()

    async def _look_after_the_board(self) -> None:
        """Tells the board of agents that have ended. The lead also gives it the time when it waits for that."""
        while True:
            await asyncio.sleep(_TICK_S / 2)
            if not (replica := self._replica) or replica.board.final_outcome:
                continue
            for id, lifeline in list(self._lifelines.items()):
                node = replica.board.nodes.get(id)
                if lifeline.done() and node and node.absent_since_s is not None:
                    await self._commit(r.Gone(id))
            if self._shared.leads and decisions.due_at_s(replica.board) <= self.node.clock_s:
                await self._commit(r.Tick())

    async def _scale(self, argument: str) -> str:
        name, _, number = argument.partition(" ")
        spec = next((role for role in self._job.spec.roles if role.name == name), None)
        if not spec or not number.isdecimal() or len(number) > 9:
            raise PeerError(f"there is no role {quoted(name)} to scale to {quoted(number)}")
        if not spec.has_many_units:
            raise PeerError(
                f"the workers of role {name} restart together, so it takes its size from its nodes. "
                'Only a role with restart = "worker" or with replicas can be scaled.'
            )
        wanted, least = int(number), 0 if spec.service else 1
        if not least <= wanted <= r.MAX_UNITS:
            raise PeerError(f"role {name} can be scaled from {least} to {r.MAX_UNITS}, and not to {wanted}")
        await self._commit(r.Scale(name, wanted))
        assert self._replica
        if self._replica.board.outcome:
            raise PeerError("the job is ending, so no role is scaled")
        units = self._replica.board.roles[name].active
        waiting = sum(not (unit.seats or unit.ended) for unit in units)
        text = f"role {name} is scaled to {count(wanted, 'replica' if spec.replicas else 'worker')}"
        return f"{text}; {waiting} must wait for a node with room" if waiting else text
