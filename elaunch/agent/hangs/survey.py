"""Asks the round's nodes about their workers."""

import asyncio
import os
import time
from collections.abc import Callable

import msgspec
from msgspec import Struct

from elaunch.agent.inspection.look import WITH_STACKS, Depth, look
from elaunch.agent.inspection.views import NodeView
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode
from elaunch.net.calls import PeerError
from elaunch.rendezvous.protocol.records import peer_endpoint

CALL_TIMEOUT_S = 15.0
MAX_CALLS_AT_ONCE = 64


class Look(Struct, tag=True):
    run: int
    round: int
    depth: Depth
    asker: int  # its group rank
    ticket: bytes


class Vouch(Struct, tag=True):
    """Did you send the `Look` with this ticket?"""

    ticket: bytes


class Answer(Struct):
    """A node's view, and how to turn its clock into ours."""

    view: NodeView
    clock_offset_s: float = 0.0
    clock_error_s: float = 0.0


class Survey:
    def __init__(self, node: LocalNode, verb: str, awake_since: Callable[[], float]) -> None:
        self._node, self._verb, self._awake_since = node, verb, awake_since
        self._tickets: set[bytes] = set()
        self._calls = asyncio.Semaphore(MAX_CALLS_AT_ONCE)

    async def ask_all(self, round: LocalRound, depth: Depth) -> list[Answer | None]:
        """By group rank. None for a node that gave no answer."""
        members = range(len(round.start.job.members))
        return await asyncio.gather(*(self.ask(round, group_rank, depth) for group_rank in members))

    async def ask(self, round: LocalRound, group_rank: int, depth: Depth) -> Answer | None:
        if group_rank == round.start.group_rank:
            return Answer(await self.look(round, depth))
        request = Look(round.start.job.run, round.number, depth, round.start.group_rank, os.urandom(16))
        self._tickets.add(request.ticket)
        try:
            async with self._calls:
                sent_at = time.monotonic()
                view = await self._node.peers.call(
                    peer_endpoint(round.start.job.members[group_rank]),
                    self._verb,
                    request,
                    NodeView,
                    CALL_TIMEOUT_S,
                )
        except (OSError, PeerError):
            return None
        finally:
            self._tickets.remove(request.ticket)
        error_s = (time.monotonic() - sent_at) / 2
        return Answer(view, sent_at + error_s - view.clock, error_s)

    async def answer(self, body: msgspec.Raw) -> NodeView | bool:
        request = msgspec.msgpack.decode(body, type=Look | Vouch)
        if isinstance(request, Vouch):
            return request.ticket in self._tickets
        round = self._node.round
        if not round or (round.start.job.run, round.number) != (request.run, request.round):
            return NodeView("between")
        if request.depth in WITH_STACKS and not await self._is_from_member(round, request):
            raise PeerError("only a node of this round may ask for stacks")
        return await self.look(round, request.depth)

    async def look(self, round: LocalRound, depth: Depth) -> NodeView:
        return await look(self._node, round, depth, self._awake_since())

    async def _is_from_member(self, round: LocalRound, request: Look) -> bool:
        """Without a secret anyone can call us, so we call the member back at the address that it published."""
        if self._node.secret:
            return True
        if not 0 <= request.asker < len(round.start.job.members):
            return False
        try:
            endpoint = peer_endpoint(round.start.job.members[request.asker])
            return bool(
                await self._node.peers.call(endpoint, self._verb, Vouch(request.ticket), bool, CALL_TIMEOUT_S)
            )
        except OSError:
            return False
