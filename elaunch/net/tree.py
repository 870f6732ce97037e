"""Asks every node of a round, and combines the answers on their way back.

The round's members form a tree by group rank, and each calls only its parent and its children. Any member can
start a query, which spreads from there along the tree's edges.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from elaunch import codec
from elaunch.endpoints import Endpoint, describe_network_error
from elaunch.net.calls import PeerError, Peers, call_each, decode_body

Q = TypeVar("Q")
R = TypeVar("R")

FAN_OUT = 16
MAX_TIMEOUT_S = 3600.0

_GATHER, _VOUCH = "gather", "vouch"
_RELAY_SHARE = 0.9  # of its caller's time-out, so that a relay can still say who gave it no answer


def neighbours_of(rank: int, size: int, fan_out: int = FAN_OUT) -> list[int]:
    """Returns the rank's parent, unless it is the root, and then its children."""
    parent = [(rank - 1) // fan_out] if rank else []
    return [*parent, *range(rank * fan_out + 1, min(size, (rank + 1) * fan_out + 1))]


def depth_of(rank: int, fan_out: int = FAN_OUT) -> int:
    return 1 + depth_of((rank - 1) // fan_out, fan_out) if rank > 0 else 0


class Neighbour(NamedTuple):
    rank: int
    name: str
    endpoint: Endpoint


class Position(NamedTuple):
    """This node's place in one round's tree."""

    round: tuple[int, int]  # the run, and the round's number
    rank: int
    neighbours: Sequence[Neighbour]


class Part(NamedTuple, Generic[R]):
    """This node's answer, or the combined answers that came through one neighbour."""

    value: R
    clock_offset_s: float = 0.0  # add it to a `time.monotonic()` of that neighbour to get ours
    clock_error_s: float = 0.0


class Gap(Struct, array_like=True):
    """A node that gave no answer. Nor are there any from the nodes beyond it."""

    rank: int
    name: str
    why: str
    between_rounds: bool = False  # it has yet to start this round, or has started a later one


class Gathered(NamedTuple, Generic[R]):
    value: R
    nodes: int  # how many answered
    gaps: list[Gap]


@dataclass(frozen=True)
class Query(Generic[Q, R]):
    """A question that every node offers. `answer` may run twice for one request, and may raise `PeerError`."""

    name: str
    request_type: Any
    result_type: Any
    answer: Callable[[Q], Awaitable[R]]
    combine: Callable[[Sequence[Part[R]]], R]  # our own part comes first; the result must fit in a message
    members_only: bool = False  # in a job without a secret, a caller must prove that it is a neighbour


class _Call(Struct, array_like=True):
    query: str
    round: tuple[int, int]
    caller: int
    ticket: bytes
    timeout_s: float
    request: msgspec.Raw


class _Reply(Struct, array_like=True):
    value: msgspec.Raw
    nodes: int
    gaps: list[Gap]
    received_at: float
    sent_at: float


class Tree:
    def __init__(self, peers: Peers) -> None:
        self.position: Position | None = None
        self._peers = peers
        self._queries: dict[str, Callable[[], Awaitable[Query[Any, Any]]]] = {}
        self._tickets: set[bytes] = set()  # of our calls that await an answer
        peers.offer(_GATHER, _Call, self._relay)
        peers.offer(_VOUCH, bytes, self._vouch)

    def offer(self, query: Query[Any, Any]) -> None:
        async def loaded() -> Query[Any, Any]:
            return query

        self.offer_lazily(query.name, loaded)

    def offer_lazily(self, name: str, load: Callable[[], Awaitable[Query[Any, Any]]]) -> None:
        """Offers a query whose code most jobs never need. `load` is called for each request."""
        self._queries[name] = load

    async def gather(self, query: Query[Q, R], request: Q, timeout_s: float) -> Gathered[R]:
        """Asks all members of the round that this node started last. It raises only what our own `answer` does."""
        return await self._gather(query, request, timeout_s, caller=None)

    async def _gather(
        self, query: Query[Q, R], request: Q, timeout_s: float, caller: int | None
    ) -> Gathered[R]:
        position = self.position
        assert position, "no round has started"
        onward = [neighbour for neighbour in position.neighbours if neighbour.rank != caller]
        call = _Call(query.name, position.round, position.rank, os.urandom(16), timeout_s, codec.raw(request))
        self._tickets.add(call.ticket)
        asking = asyncio.create_task(call_each(onward, lambda n: self._ask(n, call, query.result_type)))
        try:
            parts = [Part(await query.answer(request))]
            replies = await asking
        finally:
            asking.cancel()
            self._tickets.remove(call.ticket)
        nodes, gaps = 1, []
        for neighbour, reply in zip(onward, replies, strict=True):
            if reply is None:
                gaps.append(Gap(neighbour.rank, neighbour.name, "it is not in this round", True))
            elif isinstance(reply, Exception):
                why = describe_network_error(reply) if isinstance(reply, OSError) else str(reply)
                gaps.append(Gap(neighbour.rank, neighbour.name, why))
            else:
                parts.append(reply.value)
                nodes += reply.nodes
                gaps += reply.gaps
        return Gathered(query.combine(parts), nodes, gaps)

    async def _ask(self, neighbour: Neighbour, call: _Call, result_type: Any) -> Gathered[Part[Any]] | None:
        sent_at = time.monotonic()
        reply = await self._peers.call(neighbour.endpoint, _GATHER, call, _Reply | None, call.timeout_s)
        if reply is None:
            return None
        # As in NTP: the time that the neighbour held the call is no part of the error.
        error_s = (time.monotonic() - sent_at - (reply.sent_at - reply.received_at)) / 2
        value = decode_body(reply.value, result_type)
        return Gathered(
            Part(value, sent_at + error_s - reply.received_at, abs(error_s)), reply.nodes, reply.gaps
        )

    async def _relay(self, call: _Call) -> _Reply | None:
        received_at = time.monotonic()
        if call.query not in self._queries:
            raise PeerError(f"this agent does not offer {call.query[:50]!r}")
        query, position = await self._queries[call.query](), self.position
        if position is None or position.round != call.round:
            return None
        caller = next((neighbour for neighbour in position.neighbours if neighbour.rank == call.caller), None)
        if caller is None or not 0 < call.timeout_s <= MAX_TIMEOUT_S:
            raise PeerError("the call is not from a neighbour, or has no valid time-out")
        if query.members_only and not self._peers.secret:
            await self._call_back(caller, call)
            if self.position is not position:
                return None
        request = decode_body(call.request, query.request_type)
        value, nodes, gaps = await self._gather(query, request, call.timeout_s * _RELAY_SHARE, caller.rank)
        return _Reply(codec.raw(value), nodes, gaps, received_at, time.monotonic())

    async def _call_back(self, caller: Neighbour, call: _Call) -> None:
        """Asks the neighbour, at its published address, whether the call is its own, for a job without a secret."""
        try:
            vouched = await self._peers.call(caller.endpoint, _VOUCH, call.ticket, bool, call.timeout_s)
        except OSError:
            vouched = False
        if not vouched:
            raise PeerError(f"only a node of this round may ask for {call.query}")

    async def _vouch(self, ticket: bytes) -> bool:
        return ticket in self._tickets
