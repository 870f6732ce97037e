"""Listens for the first worker or node that asks for the holder, and then starts its supervisor."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from elaunch.agent.checkpoints import SAVE, START, CheckpointOptions
from elaunch.agent.checkpoints.addresses import PORT_VERB, HolderAddress
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import Service
from elaunch.endpoints import BACKLOG
from elaunch.net.calls import PeerError
from elaunch.net.tree import Part, Query
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Outcome, Report
from elaunch.threads import preload, within
from elaunch.worker.folder import CHECKPOINT_FOLDER_VARIABLE, CHECKPOINT_SOCKET_VARIABLE

if TYPE_CHECKING:
    from elaunch.agent.checkpoints.supervisor import Supervisor

HAND_OVER_S = 20.0  # the rules allow a sweep 25 s beyond the grace period


class Checkpoints(Service):
    title = "checkpointing"
    round_over_timeout_s = close_timeout_s = 86_400.0  # both have deadlines of their own

    _listener: socket.socket | None = None
    _supervisor: "Supervisor | None" = None
    _round: LocalRound | None = None  # the current one, or the last
    _outcome: Outcome | None = None  # of its workers, once they have ended
    _seen = (0, 0, -2)  # a run, and the first and the last of the rounds in a row that this node was in
    _held_after: int | None = None  # the round whose failure was held for someone to mend

    async def open(self) -> None:
        node = self.node
        options = node.host.options(CheckpointOptions)
        is_checked = node.job and START in node.host.kept
        if ((folder := options.checkpoint_dir) or options.resume_from) and not is_checked:
            await preload("elaunch.agent.checkpoints.launch_checks")
            from elaunch.agent.checkpoints.launch_checks import check_folders

            node.host.kept[START] = await check_folders(options, node.say)
        self._query: Query[None, list[HolderAddress]] = Query(
            "checkpoint-holders", None, list[HolderAddress], self._address, _join
        )
        # Workers and templates keep the name, so a service that is opened again takes the same.
        name = f"elaunch-checkpoints-{node.facts.id}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + name)
        self._listener.listen(BACKLOG)
        node.host.environment[CHECKPOINT_SOCKET_VARIABLE] = name
        if folder:
            inherited = node.host.environment.get("ELAUNCH_CHECKPOINT_DIR", "").strip()
            node.host.environment[CHECKPOINT_FOLDER_VARIABLE] = f"{inherited}\n{folder}"
        asyncio.get_running_loop().add_reader(self._listener, self._worker_called)
        self.serve(PORT_VERB, bool, self._port)
        self.offer(self._query)
        self.offer_action(SAVE.name, self._save_now)
        self.offer_action("pin", self._pin)

    def job_changed(self, job: Job) -> None:
        if job.standby and job.standby.verdict:
            self._held_after = job.round
        if self._supervisor:
            self._supervisor.job_changed(job)

    async def start_workers(self, round: LocalRound) -> None:
        self.round_started(round)  # early, so that the checkpoint is chosen while the workers start

    def round_started(self, round: LocalRound) -> None:
        if round is not self._round:
            self._round, self._outcome, job = round, None, round.start.job
            run, first, last = self._seen
            self._seen = job.run, first if (run, last + 1) == (job.run, job.round) else job.round, job.round
            self._tell_of_round()

    async def before_planned_stop(self, round: LocalRound) -> None:
        if self._supervisor:
            await self._supervisor.save_last(round)

    async def round_over(self, round: LocalRound, report: Report) -> None:
        self._outcome = report.outcome if round is self._round else "stopped"
        if self._supervisor:
            self._supervisor.workers_ended(self._outcome)
            if self.node.is_leaving:
                # Other nodes' workers may be saving until the grace period ends, and may need our coordinator.
                grace_left_s = max(0, (round.context.told_at or 0) + self.node.host.grace_s - time.time())
                with contextlib.suppress(TimeoutError):
                    await within(self._supervisor.hand_over(), grace_left_s + HAND_OVER_S)

    async def close(self, finished: Finished | None) -> None:
        try:
            if self._supervisor:
                await self._supervisor.close(finished)
        finally:
            if self._listener:
                asyncio.get_running_loop().remove_reader(self._listener)
                self._listener.close()

    def _tell_of_round(self) -> None:
        if self._supervisor and self._round and self._outcome in (None, "succeeded"):
            self._supervisor.round_began(
                self._round, self._seen[1], self._held_after == self._round.number - 1
            )
            if self._outcome:
                self._supervisor.workers_ended(self._outcome)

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
            if self.node.job:
                self._supervisor.job_changed(self.node.job)
            self._tell_of_round()
        return self._supervisor

    async def _save_now(self, _: str) -> str:
        """Has the workers save once, and waits until that is safe."""
        problem = "its workers have not called elaunch.checkpoint.due()"
        if self._supervisor:
            problem = await self._supervisor.save_now()
        if problem or not (status := self.node.statuses["checkpoint"]):
            raise PeerError(f"job {self.node.facts.settings.job_id} made no checkpoint: {problem}")
        return status.describe()

    async def _pin(self, step: str) -> str:
        """Pins the stored step that an operator names, and returns its folder's name."""
        return await (await self._supervise()).pin(step)

    async def _port(self, start: bool) -> int:
        if not self._supervisor and (not start or self.scope.closed):
            return 0
        return (await self._supervise()).port

    async def _address(self, _: None) -> list[HolderAddress]:
        port, round, record = await self._port(True), self._round, self.node.record
        if not round or not port or self._outcome not in (None, "succeeded"):
            return []
        workers = round.context.workers
        return [
            (
                round.start.group_rank,
                record.id,
                record.name,
                round.address,
                port,
                round.start.placement.first_worker,
                len(workers),
            )
        ]


def _join(parts: Sequence[Part[list[HolderAddress]]]) -> list[HolderAddress]:
    return [address for part in parts for address in part.value]
