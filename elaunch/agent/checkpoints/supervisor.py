"""Keeps a holder running, tells it of rounds and stops, and passes on what it reports."""

import asyncio
import contextlib
import os
import signal
import socket

from elaunch.agent.checkpoint_status import CheckpointStatus
from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.addresses import HolderAddress
from elaunch.agent.checkpoints.process import HolderProcess
from elaunch.agent.rounds import LocalRound
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode
from elaunch.endpoints import Endpoint
from elaunch.errors import ConfigError
from elaunch.net.tree import Query
from elaunch.rendezvous.coordinators.contract import Unreachable
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Node, peer_endpoint
from elaunch.rendezvous.protocol.view import decode
from elaunch.text import printable

EVENT = "elaunch.checkpoint"

_MAX_QUICK_DEATHS = 3
_QUICK_DEATH_S = 10.0
_COORDINATOR_TIMEOUT_S = 1.0
_GATHER_TIMEOUT_S = 30.0
_FIRST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.5
_EXIT_CHECK_S = 0.05


class Supervisor:
    def __init__(
        self,
        node: LocalNode,
        scope: Scope,
        for_workers: socket.socket,
        addresses: Query[None, list[HolderAddress]],
    ) -> None:
        self._node, self._scope, self._addresses = node, scope, addresses
        spec = node.host.group.spec
        folder = spec.checkpoint_dir and os.fsencode(spec.checkpoint_dir)
        job = os.fsencode(node.facts.settings.job_id)
        self._setup = m.Setup(
            node.facts.id, job, node.secret, folder or None, spec.checkpoint_every, spec.checkpoint_copies
        )
        # The sockets are ours, so that callers wait in their backlogs while a holder starts.
        self._stack = contextlib.ExitStack()
        self._listeners = [for_workers, self._stack.enter_context(node.endpoints.listen())]
        self.port: int = self._listeners[1].getsockname()[1]
        self._round: LocalRound | None = None
        self._gathering: asyncio.Task[None] | None = None
        self._others: list[m.HolderNode] = []
        self.held_after: int | None = None  # the round whose failure was held for someone to mend
        self._holder = self._new_holder()
        self._warned = False
        # Not in the scope, which is closed before the last checkpoint is written.
        self._running = asyncio.create_task(self._keep_running())
        self._running.add_done_callback(self._gave_up)
        self._show(m.SafeStatus())

    def round_began(self, round: LocalRound) -> None:
        self._round, job = round, round.start.job
        end, workers = job.last_end, round.context.workers
        # A kill comes from outside, and so says nothing about the checkpoint.
        failed = bool(end and end.charged and not (end.failure and end.failure.exitcode == -signal.SIGKILL))
        key, ranks = (job.run, job.round), (workers[0].rank, len(workers))
        root, mended = peer_endpoint(job.first_member), self.held_after == job.round - 1
        self._holder.send(
            m.RoundBegan(key, round.start.group_rank, ranks, job.world_size, root, failed, mended)
        )
        self._stop_gathering()
        if round.start.group_rank == 0:
            self._gathering = self._scope.start(self._gather_roster(key, job.node_count))
            self._warn_once(job.size.max_nodes)

    async def save_last(self, round: LocalRound) -> None:
        done = self._holder.send(m.SaveSoon(last=True, leaving=self._node.is_leaving))
        running = len(round.context.running())
        while not done.done() and len(round.context.running()) == running > 0:
            await asyncio.wait([done], timeout=_EXIT_CHECK_S)

    async def round_over(self) -> None:
        self._round = None
        self._stop_gathering()
        self._holder.send(m.RoundOver())
        if self._node.is_leaving:
            self._others = await self._read_others()
            await self._holder.send(m.Leave(False, self._others, self._own()))

    async def close(self, finished: Finished | None) -> None:
        try:
            if not self._running.done():
                self._holder.send(m.RoundOver())
                job_is_over = not finished or bool(finished.verdict or finished.problem)
                await self._holder.send(m.Leave(job_is_over, self._others, self._own()))
        finally:
            self._running.cancel()
            await asyncio.wait([self._running])
            self._stack.close()

    async def _save_now(self) -> str:
        return await self._holder.send(m.SaveSoon(last=False))

    def _new_holder(self) -> HolderProcess:
        holder = HolderProcess(self._node.host, self._take_notice)
        holder.send(self._setup)
        return holder

    async def _keep_running(self) -> None:
        loop, quick_deaths = asyncio.get_running_loop(), 0
        while True:
            began_at = loop.time()
            what = f"the checkpoint holder {await self._holder.run(self._listeners)}"
            quick_deaths = quick_deaths + 1 if loop.time() < began_at + _QUICK_DEATH_S else 0
            if quick_deaths >= _MAX_QUICK_DEATHS:
                raise RuntimeError(what)
            self._node.say(
                f"{what} (pid {self._holder.pid}), and its copies are gone. Another takes its place."
            )
            self._holder = self._new_holder()
            self._show(m.SafeStatus())  # it reports only changes from this
            if self._round:
                self.round_began(self._round)
                # A new round chooses again from what is left, and makes the missing copies.
                self._node.end_round("restart", f"on node {self._node.record.name}, {what}")

    def _gave_up(self, running: "asyncio.Task[None]") -> None:
        if not running.cancelled() and (error := running.exception()):
            self._scope.fail(error)

    def _take_notice(self, notice: m.Notice) -> None:
        node = self._node
        match notice:
            case m.Notify(text):
                node.say(printable(text))
            case m.SafeStatus():
                self._show(notice)
            case m.SaveMade() if self._round:
                self._round.saved_checkpoint = True
            case m.LogEvent(facts) if node.round:
                node.publish(node.round, EVENT, facts)
            case m.DueCalled():
                node.delay_planned_stop()

    def _show(self, status: m.SafeStatus) -> None:
        safe, stored = (each.step if each else None for each in (status.safe, status.stored))
        folder = printable(os.fsdecode(self._setup.folder)) if self._setup.folder else None
        self._node.show_checkpoints(CheckpointStatus(safe, status.copies, stored, folder), self._save_now)

    def _warn_once(self, max_nodes: int) -> None:
        if not self._warned and not self._setup.folder:
            self._node.say(
                "checkpoints are kept only in memory, and end with the job: give --checkpoint-dir to keep them"
            )
        if not self._warned and not self._setup.secret and max_nodes > 1 and self._setup.copies > 1:
            self._node.say(
                "checkpoints are not copied to other nodes: give every node the same ELAUNCH_TOKEN for that"
            )
        self._warned = True

    def _stop_gathering(self) -> None:
        if self._gathering:
            self._gathering.cancel()

    async def _gather_roster(self, key: m.RoundKey, size: int) -> None:
        others, pause_s = await self._read_others(), _FIRST_PAUSE_S
        while (
            len(addresses := (await self._node.gather(self._addresses, None, _GATHER_TIMEOUT_S)).value) < size
        ):
            await asyncio.sleep(pause_s)
            pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)
        members = [
            m.HolderNode(node, name, Endpoint(address, port), (first, count))
            for _, node, name, address, port, first, count in sorted(addresses)
        ]
        present = {member.node for member in members}
        self._holder.send(
            m.RoundNodes(key, members, [agent for agent in others if agent.node not in present])
        )

    async def _read_others(self) -> list[m.HolderNode]:
        """The agents of all the job's other nodes, spares included."""
        try:
            entries = await self._node.read_keys(
                (self._node.facts.settings.keys.live,), _COORDINATOR_TIMEOUT_S
            )
            nodes = [decode(entry.key, entry.value or b"", Node) for entry in entries]
        except (Unreachable, ConfigError):
            return self._others
        others = (node for node in nodes if node.id != self._setup.node and node.peer_port)
        return [m.HolderNode(node.id, node.name, peer_endpoint(node)) for node in others]

    def _own(self) -> m.HolderNode:
        record = self._node.record
        return m.HolderNode(record.id, record.name, Endpoint(record.address, self.port))
