"""Until a worker or another node first asks for the holder, this only listens."""

import asyncio
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from elaunch.agent.checkpoints.addresses import PORT_VERB, HolderAddress
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import Service
from elaunch.endpoints import BACKLOG
from elaunch.net.tree import Part, Query
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Report
from elaunch.threads import preload
from elaunch.worker.folder import CHECKPOINT_SOCKET_VARIABLE

if TYPE_CHECKING:
    from elaunch.agent.checkpoints.supervisor import Supervisor


class Checkpoints(Service):
    title = "checkpointing"
    round_over_timeout_s = 20.0  # only a node that leaves takes any, and the rules allow a sweep 25 s
    close_timeout_s = 86_400.0  # the holder gives up on storage that makes no progress

    _listener: socket.socket | None = None
    _supervisor: "Supervisor | None" = None
    _round: LocalRound | None = None  # while it runs

    async def open(self) -> None:
        node = self.node
        self._query: Query[None, list[HolderAddress]] = Query(
            "checkpoint-holders", None, list[HolderAddress], self._address, _join
        )
        # Workers and templates keep the name, so a service that is opened again takes the same.
        name = f"elaunch-checkpoints-{node.facts.id}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + name)
        self._listener.listen(BACKLOG)
        node.host.environment[CHECKPOINT_SOCKET_VARIABLE] = name
        asyncio.get_running_loop().add_reader(self._listener, self._worker_called)
        self.serve(PORT_VERB, bool, self._port)
        self.offer(self._query)

    def job_changed(self, job: Job) -> None:
        if self._supervisor and job.standby and job.standby.verdict:
            self._supervisor.held_after = job.round

    async def start_workers(self, round: LocalRound) -> None:
        self.round_started(round)  # early, so that the checkpoint is chosen while the workers start

    def round_started(self, round: LocalRound) -> None:
        if round is not self._round:
            self._round = round
            if self._supervisor:
                self._supervisor.round_began(round)

    async def before_planned_stop(self, round: LocalRound) -> None:
        if self._supervisor:
            await self._supervisor.save_last(round)

    async def round_over(self, round: LocalRound, report: Report) -> None:
        self._round = None
        if self._supervisor:
            await self._supervisor.round_over()

    async def close(self, finished: Finished | None) -> None:
        try:
            if self._supervisor:
                await self._supervisor.close(finished)
        finally:
            if self._listener:
                asyncio.get_running_loop().remove_reader(self._listener)
                self._listener.close()

    def _worker_called(self) -> None:
        assert self._listener
        asyncio.get_running_loop().remove_reader(self._listener)  # the holder will accept the call
        self.scope.start(self._supervise())

    async def _supervise(self) -> "Supervisor":
        await preload("elaunch.agent.checkpoints.supervisor")
        from elaunch.agent.checkpoints.supervisor import Supervisor

        if not self._supervisor:
            assert self._listener
            self._supervisor = Supervisor(self.node, self.scope, self._listener, self._query)
            if self._round:
                self._supervisor.round_began(self._round)
        return self._supervisor

    async def _port(self, start: bool) -> int:
        if not self._supervisor and (not start or self.scope.closed):
            return 0
        return (await self._supervise()).port

    async def _address(self, _: None) -> list[HolderAddress]:
        port, round, record = await self._port(True), self._round, self.node.record
        if not round or not port:
            return []
        workers = round.context.workers
        return [
            (
                round.start.group_rank,
                record.id,
                record.name,
                round.address,
                port,
                workers[0].rank,
                len(workers),
            )
        ]


def _join(parts: Sequence[Part[list[HolderAddress]]]) -> list[HolderAddress]:
    return [address for part in parts for address in part.value]
