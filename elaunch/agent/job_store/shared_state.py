"""Runs the rules of replication over the round's tree, and serves this node's copy of the job's store."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable, Sequence

from elaunch import codec
from elaunch.agent.job_store import ORDER_QUERY, SUBMIT_VERB
from elaunch.agent.job_store import replication as rules
from elaunch.agent.job_store.replication import (
    Ack,
    AnyOrder,
    Batch,
    Operation,
    Outbox,
    Replica,
    Sequencer,
    Write,
)
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import Service
from elaunch.endpoints import Endpoint
from elaunch.net.calls import PeerError
from elaunch.net.tree import Part, Query
from elaunch.rendezvous.protocol.records import peer_endpoint
from elaunch.store import requests
from elaunch.store.base import too_large
from elaunch.store.clients import Client
from elaunch.store.requests import Reply
from elaunch.store.server import StoreServer
from elaunch.timing import backoff

_CALL_TIMEOUT_S = 10.0
_WAKE_EVERY_S = 1.0
_WRITES = (requests.Set, requests.Add, requests.Append, requests.CompareSet, requests.Delete)
_LEAVING = "this node has left the job, so the job's store takes no write from it"


class SharedState:
    """Calls `on_change` after each change of `replica`, which is None before the first round."""

    def __init__(self, service: Service, on_change: Callable[[], None]) -> None:
        self.replica: Replica | None = None
        self._node, self._scope, self._on_change = service.node, service.scope, on_change
        self._outbox = Outbox(self._node.facts.id)
        # It has one for each operation in the outbox.
        self._callbacks: deque[Callable[[Reply], object] | None] = deque()
        self._unanswered: dict[Client, Write] = {}
        self._sequencer: Sequencer | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._has_operations, self._has_batches, self._settled = (asyncio.Event() for _ in range(3))
        self._server: StoreServer | None = None
        self.query: Query[AnyOrder, list[Ack]] = Query(
            ORDER_QUERY, AnyOrder, list[Ack], self._answer, _join, members_only=True
        )
        # A job of one node needs no secret, so any user of its host could call these.
        if self._node.facts.settings.size.max_nodes > 1:
            service.offer(self.query)
            service.serve(SUBMIT_VERB, tuple[int, Batch], self._sequence)

    @property
    def leads(self) -> bool:
        return self._sequencer is not None

    def open_store(self, listener: socket.socket, key: bytes | None) -> None:
        self.close()
        self._server = StoreServer(listener, key, self._take_request)
        asyncio.get_running_loop().add_reader(self._server.fileno(), self._server.serve)
        self._serving = self._scope.start(self._serve_now_and_then(self._server))

    def enter_round(self, round: LocalRound) -> None:
        assert self.replica
        self.leave_round()
        self.replica.round, job = round.number, round.start.job
        if round.start.group_rank == 0:
            self._sequencer = Sequencer(self.replica, job.node_count)
            self._tasks.append(self._scope.start(self._lead(self._sequencer)))
        self._tasks.append(self._scope.start(self._send(self.replica, peer_endpoint(job.first_member))))

    def leave_round(self) -> None:
        """Stops working for a round that a later one has replaced. Until then it goes on, even once it has ended."""
        self._sequencer = None
        while self._tasks:
            self._tasks.pop().cancel()

    def submit(self, operation: Operation, then: Callable[[Reply], object] | None = None) -> None:
        """Has all nodes apply the operation, and then calls `then` with its reply."""
        self._outbox.add(operation)
        self._callbacks.append(then)
        self._has_operations.set()

    async def commit(self, operation: Operation) -> None:
        done = asyncio.Event()
        self.submit(operation, lambda _: done.set())
        await done.wait()

    def close(self) -> None:
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server.fileno())
            self._server.close()
            self._serving.cancel()
            self._server = None
        while self._unanswered:
            self._outbox.withdraw(self._unanswered.popitem()[1])

    async def _serve_now_and_then(self, server: StoreServer) -> None:
        """Wakes a server that has paused for lack of descriptors."""
        while server.serve():
            await asyncio.sleep(_WAKE_EVERY_S)

    async def _answer(self, order: AnyOrder) -> list[Ack]:
        if not (self.replica and (ack := self.replica.answer(order))):
            return []
        self._on_change()
        return [ack]

    async def _lead(self, sequencer: Sequencer) -> None:
        while True:
            self._has_batches.clear()
            if not (order := sequencer.order(self._node.clock_s)):
                await self._has_batches.wait()
                continue
            pauses = backoff(0.002, 0.5)
            while not sequencer.take((await self._node.gather(self.query, order, _CALL_TIMEOUT_S)).value):
                await asyncio.sleep(next(pauses))
            self._settled.set()
            self._settled.clear()

    async def _sequence(self, request: tuple[int, Batch]) -> bool:
        """Returns whether every member of that round has applied the batch."""
        (round, batch), sequencer = request, self._sequencer
        if not sequencer or sequencer.round != round:
            return False
        sequencer.submit(batch)
        self._has_batches.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CALL_TIMEOUT_S / 2):
                while sequencer.settled.get(batch.node, 0) < batch.number:
                    await self._settled.wait()
                return True
        return False

    async def _send(self, replica: Replica, lead: Endpoint) -> None:
        while True:
            self._has_operations.clear()
            if not (batch := self._outbox.batch()):
                await self._has_operations.wait()
                continue
            pauses = backoff(0.002, 0.5)
            while not await self._offer(lead, (replica.round, self._outbox.batch() or batch)):
                await asyncio.sleep(next(pauses))
            self._outbox.settle()
            for reply in replica.applied[batch.node][1]:
                if then := self._callbacks.popleft():
                    then(reply)

    async def _offer(self, lead: Endpoint, request: tuple[int, Batch]) -> bool:
        if self.leads:
            return await self._sequence(request)
        with contextlib.suppress(OSError, PeerError):
            return bool(await self._node.peers.call(lead, SUBMIT_VERB, request, bool, _CALL_TIMEOUT_S))
        return False

    def _take_request(self, request: requests.Request, client: Client) -> None:
        assert self.replica
        if isinstance(request, requests.CollectiveCall):
            client.answer(
                Reply(error="the job's store has no collectives. Use the role's own: store.connect().")
            )
        elif not isinstance(request, _WRITES):
            self.replica.table.apply(request, client)
        elif self._scope.closed:
            client.answer(Reply(error=_LEAVING))
        elif len(data := codec.encode(request)) > rules.MAX_WRITE_BYTES:
            client.answer(
                Reply(error=str(too_large("a write to the job's store", len(data), rules.MAX_WRITE_BYTES)))
            )
        else:
            self._write(Write(data), client)

    def _write(self, write: Write, client: Client) -> None:
        def withdraw() -> Reply:
            self._outbox.withdraw(self._unanswered.pop(client))
            return Reply(error="some node has not taken this write to the job's store in time, and may yet")

        def answer(reply: Reply) -> None:
            if self._unanswered.get(client) is write:
                del self._unanswered[client]
                client.answer(reply)

        client.withdraw, self._unanswered[client] = withdraw, write
        self.submit(write, answer)


def _join(parts: Sequence[Part[list[Ack]]]) -> list[Ack]:
    return [ack for part in parts for ack in part.value]
