"""Calls between holders. Work may take long, so the callee says every few seconds that it is still at it."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import msgspec

from elaunch import codec
from elaunch.agent.checkpoints.addresses import PORT_VERB
from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.commands import Call, FindHolder
from elaunch.checkpoint.records import CheckpointError, Damaged, NoRoom, Refused, Unavailable
from elaunch.endpoints import describe_network_error
from elaunch.net.calls import PeerError, Peers, decode_body

_VERB = "call"
_ERRORS = {
    kind.__name__: kind for kind in (CheckpointError, Damaged, Unavailable, NoRoom, Refused, m.Unanswered)
}
_LONGEST_WAIT_S = 10.0
_UNCLAIMED_S = 60.0  # how long a result waits for a caller that has gone


class _Envelope(msgspec.Struct, array_like=True):
    node: str
    ticket: bytes  # the same while one call is asked after
    wait_s: float
    request: m.PeerRequest


class _Reply(msgspec.Struct, array_like=True):
    state: Literal["working", "done", "failed", "gone"]
    value: msgspec.Raw = msgspec.Raw(b"\xc0")


class PeerCalls:
    def __init__(self, peers: Peers, node: str, serve: Callable[[m.PeerRequest], Awaitable[object]]) -> None:
        self._peers, self._node, self._serve = peers, node, serve
        self._work: dict[bytes, asyncio.Task[_Reply]] = {}
        peers.offer(_VERB, _Envelope, self._answer)

    async def call(self, command: Call) -> Any:
        peer = command.peer
        envelope = _Envelope(peer.node, os.urandom(16), command.silence_s / 3, command.request)
        reply = _Reply("working")
        while reply.state == "working":
            reply = await self.ask(peer, _VERB, envelope, _Reply, command.silence_s)
        if reply.state == "gone":
            raise m.Gone(f"node {peer.name} is gone, and another holder has its port")
        try:
            if reply.state == "failed":
                kind, text = decode_body(reply.value, tuple[str, str])
                raise _ERRORS.get(kind, m.Unanswered)(text)
            return decode_body(reply.value, command.reply_type)
        except PeerError as error:
            raise CheckpointError(f"node {peer.name} runs another version of elaunch ({error})") from None

    async def find(self, command: FindHolder) -> int:
        port: int = await self.ask(command.agent, PORT_VERB, command.start, int, command.silence_s)
        return port

    async def ask(
        self, peer: m.HolderNode, verb: str, request: object, reply_type: Any, timeout_s: float
    ) -> Any:
        try:
            return await self._peers.call(peer.endpoint, verb, request, reply_type, timeout_s)
        except OSError as error:
            kind = m.Gone if isinstance(error, ConnectionRefusedError) else m.Unanswered
            raise kind(f"node {peer.name} does not answer ({describe_network_error(error)})") from None
        except PeerError as error:
            raise Unavailable(f"on node {peer.name}, {error}") from None

    async def _answer(self, envelope: _Envelope) -> _Reply:
        if envelope.node not in ("", self._node):
            return _Reply("gone")
        if not (work := self._work.get(ticket := envelope.ticket)):
            work = self._work[ticket] = asyncio.create_task(self._work_on(envelope.request))
        await asyncio.wait([work], timeout=max(0.1, min(envelope.wait_s, _LONGEST_WAIT_S)))
        if not work.done():
            loop = asyncio.get_running_loop()
            work.add_done_callback(lambda _: loop.call_later(_UNCLAIMED_S, self._work.pop, ticket, None))
            return _Reply("working")
        self._work.pop(ticket, None)
        return work.result()

    async def _work_on(self, request: m.PeerRequest) -> _Reply:
        try:
            return _Reply("done", codec.raw(await self._serve(request)))
        except CheckpointError as error:
            kind = (
                type(error).__name__
                if type(error).__name__ in _ERRORS or isinstance(error, m.Gone)
                else "CheckpointError"
            )
            return _Reply("failed", codec.raw((kind, as_text(error))))


def as_text(error: object) -> str:
    """Return text that can be sent, though a file's name in it may not be UTF-8."""
    return str(error).encode(errors="replace").decode()
