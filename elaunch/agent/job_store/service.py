"""Offers the job's store to a job without roles. Most jobs never use it, so it is loaded at the first call."""

import asyncio
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from elaunch.agent.job_store import ORDER_QUERY, SUBMIT_VERB
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import Service
from elaunch.endpoints import LOOPBACK, Endpoint, listen
from elaunch.net.tree import Part, Query
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Report
from elaunch.threads import preload
from elaunch.worker.folder import JOB_STORE_VARIABLE

if TYPE_CHECKING:
    from elaunch.agent.job_store.shared_state import SharedState

_ASK_EVERY_S, _ASK_TIMEOUT_S = 0.05, 2.0


class JobStore(Service):
    title = "the job's store"
    round_over_timeout_s = 20.0  # The rules allow a sweep 25 s.

    _shared: "SharedState | None" = None
    _round: LocalRound | None = None
    _listener: socket.socket | None = (
        None  # Callers wait in its backlog until this node's copy is up to date.
    )

    async def open(self) -> None:
        self._has_workers: Query[None, bool] = Query("has-workers", None, bool, self._answer, _any)
        if self.node.facts.settings.size.max_nodes > 1:
            self.offer(self._has_workers)
            self.offer_lazily(ORDER_QUERY, self._load_query)
            self.serve(SUBMIT_VERB, msgspec.Raw, self._load_and_refuse)

    async def start_workers(self, round: LocalRound) -> None:
        self._stop_serving()
        last, self._round = self._round, round
        self._listener = listen(LOOPBACK, 0)
        for worker in round.context.workers:
            worker.variables[JOB_STORE_VARIABLE] = str(Endpoint(LOOPBACK, self._listener.getsockname()[1]))
        if self._shared:
            self._enter(self._shared, is_new_run=not last or last.start.job.run != round.start.job.run)
        else:
            asyncio.get_running_loop().add_reader(self._listener, self._worker_called)

    def job_changed(self, job: Job) -> None:
        if self._shared and self._round and job.round > self._round.number:
            self._shared.leave_round()

    async def round_over(self, round: LocalRound, report: Report) -> None:
        """Keeps a node that leaves until the others' workers have stopped too, since their writes need it."""
        while self._shared and self.node.is_leaving:
            answers = await self.node.gather(self._has_workers, None, _ASK_TIMEOUT_S)
            if answers.gaps or not answers.value:
                return
            await asyncio.sleep(_ASK_EVERY_S)

    async def close(self, finished: Finished | None) -> None:
        self._stop_serving()

    def _worker_called(self) -> None:
        assert self._listener
        asyncio.get_running_loop().remove_reader(self._listener)
        self.scope.start(self._load())

    async def _load(self) -> "SharedState":
        await preload("elaunch.agent.job_store.shared_state")
        from elaunch.agent.job_store.shared_state import SharedState

        if not self._shared:
            self._shared = SharedState(self, self._copy_changed)
            if self._round:
                self._enter(self._shared, is_new_run=True)
        return self._shared

    async def _load_query(self) -> Query[Any, Any]:
        return (await self._load()).query

    async def _load_and_refuse(self, _: msgspec.Raw) -> bool:
        """Has the caller ask again, by when the store itself serves this verb."""
        await self._load()
        return False

    def _enter(self, shared: "SharedState", is_new_run: bool) -> None:
        from elaunch.agent.job_store.replication import NO_WRITE, Replica

        assert self._round
        if is_new_run or not shared.replica:
            shared.replica = Replica(self.node.facts.id)
        shared.enter_round(self._round)
        shared.submit(NO_WRITE)  # The round's first node may be new, and have yet to load the store.

    def _copy_changed(self) -> None:
        shared, round, listener = self._shared, self._round, self._listener
        if shared and shared.replica and round and listener and shared.replica.members_round == round.number:
            asyncio.get_running_loop().remove_reader(listener)
            shared.open_store(listener, self.node.endpoints.round_key(round.start.job))
            self._listener = None

    def _stop_serving(self) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        if self._shared:
            self._shared.close()

    async def _answer(self, _: None) -> bool:
        return bool(self._round and self._round.context.running())


def _any(parts: Sequence[Part[bool]]) -> bool:
    return any(part.value for part in parts)
