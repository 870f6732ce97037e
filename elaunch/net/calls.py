"""Calls from one agent to another, which work without the coordinator."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import msgspec

from elaunch import codec
from elaunch.endpoints import Endpoint
from elaunch.net.channel import Channel
from elaunch.net.listener import Listener

N = TypeVar("N")
T = TypeVar("T")

SERVICE = "agent"
MAX_CALLS_AT_ONCE = 64

_IDLE_S = 60.0


class PeerError(Exception):
    """The other agent turned the call down, and says why."""


async def call_each(nodes: Iterable[N], call: Callable[[N], Awaitable[T]]) -> list[T | OSError | PeerError]:
    """Asks these nodes, a bounded number at a time. The place of one that gave no answer holds the reason."""
    room = asyncio.Semaphore(MAX_CALLS_AT_ONCE)

    async def call_one(node: N) -> T | OSError | PeerError:
        async with room:
            try:
                return await call(node)
            except (OSError, PeerError) as error:
                return error

    return await asyncio.gather(*map(call_one, nodes))


class Peers:
    """Serves verbs to whoever holds the job's secret (to anyone, in a job without one), and calls them."""

    def __init__(self, secret: bytes | None, say: Callable[[str], None]) -> None:
        self.listener = Listener(SERVICE, secret, self.serve, say)
        self.secret = secret
        self._verbs: dict[str, tuple[Any, Callable[[Any], Awaitable[object]]]] = {}
        self._channel_verbs: dict[str, tuple[Any, Callable[[Any, Channel], Awaitable[None]]]] = {}
        self._idle: dict[Endpoint, Channel] = {}

    def offer(self, verb: str, request_type: Any, handler: Callable[[Any], Awaitable[object]]) -> None:
        self._verbs[verb] = (request_type, handler)

    def offer_channel(
        self, verb: str, request_type: Any, take: Callable[[Any, Channel], Awaitable[None]]
    ) -> None:
        """Offers a verb that keeps the connection to itself until `take` returns."""
        self._channel_verbs[verb] = (request_type, take)

    async def call(
        self, endpoint: Endpoint, verb: str, request: object, reply_type: Any, timeout_s: float
    ) -> Any:
        """Returns the reply, or raises `OSError` or `PeerError`. A verb must be safe to run twice for one call."""
        async with asyncio.timeout(timeout_s):
            if channel := self._idle.pop(endpoint, None):
                try:
                    return await self._call(channel, endpoint, verb, request, reply_type)
                except OSError:
                    pass  # it was closed while idle
            channel = await Channel.connect(endpoint, SERVICE, self.secret)
            return await self._call(channel, endpoint, verb, request, reply_type)

    async def serve(self, channel: Channel) -> None:
        while True:
            async with asyncio.timeout(_IDLE_S):
                verb, body = await channel.receive(tuple[str, msgspec.Raw])
            try:
                if verb in self._channel_verbs:
                    request_type, take = self._channel_verbs[verb]
                    await take(decode_body(body, request_type), channel)
                    return
                if verb not in self._verbs:
                    raise PeerError(f"this agent does not offer {verb[:50]!r}")
                request_type, handler = self._verbs[verb]
                channel.send(("", await handler(decode_body(body, request_type))))
            except PeerError as error:
                channel.send((str(error), None))

    def hang_up(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()

    async def close(self) -> None:
        self.hang_up()
        await self.listener.close()

    async def _call(
        self, channel: Channel, endpoint: Endpoint, verb: str, request: object, reply_type: Any
    ) -> Any:
        try:
            error, body = await exchange(channel, verb, request)
        except BaseException:
            channel.close()
            raise
        if self._idle.setdefault(endpoint, channel) is not channel:
            channel.close()
        if error:
            raise PeerError(error)
        return decode_body(body, reply_type)


async def exchange(channel: Channel, verb: str, request: object) -> tuple[str, msgspec.Raw]:
    """Makes one call, and returns the other agent's reason to turn it down, if any, and its reply."""
    channel.send((verb, request))
    reply: tuple[str, msgspec.Raw] = await channel.receive(tuple[str, msgspec.Raw])
    return reply


def decode_body(body: msgspec.Raw, kind: Any) -> Any:
    """Decodes a request or a reply. A malformed one raises `PeerError`, since its connection is still good."""
    try:
        return codec.decode(body, kind)
    except codec.Malformed as malformed:
        raise PeerError(f"a message is malformed: {malformed}") from None
