"""Idle connections to other agents, whose only use is to break when one of them dies."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Literal

import msgspec

from elaunch.endpoints import Endpoint, probe_when_idle
from elaunch.net.calls import SERVICE, PeerError, Peers, decode_reply
from elaunch.net.channel import Channel, WrongService

# "refused": nothing listens on its port, or something else does. "left": it said goodbye.
LinkState = Literal["up", "reset", "refused", "left"]

MAX_LINKS = 256  # that other agents hold to this one

_VERB = "link"
_CONNECT_TIMEOUT_S = 10.0
_FIRST_PAUSE_S = 0.002  # a dying process closes its listener just after its connections
_LONGEST_PAUSE_S = 30.0
_PROBE_AFTER_S = 60  # so that a NAT on the way remembers the connection


class Links:
    def __init__(self, peers: Peers, node: str) -> None:
        self._peers, self._node = peers, node
        self._dialled: set[Channel] = set()
        self._accepted: set[Channel] = set()
        peers.offer_channel(_VERB, str, self._hold)

    async def keep(self, endpoint: Endpoint, node: str, report: Callable[[LinkState], None]) -> None:
        """Dials that node again after each break, until it leaves or this is cancelled."""
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                with contextlib.closing(await self._dial(endpoint, node)) as channel:
                    report("up")
                    pause_s = _FIRST_PAUSE_S
                    if await self._wait_for_end(channel, report):
                        return
            except (ConnectionRefusedError, WrongService, PeerError):
                report("refused")
            except OSError:
                pass
            await asyncio.sleep(pause_s)
            pause_s = min(4 * pause_s, _LONGEST_PAUSE_S)

    def ping(self) -> None:
        """A firewall that rejects packets resets an idle connection only once something is sent on it."""
        for channel in self._dialled:
            channel.send(None)

    def say_goodbye(self) -> None:
        for channel in self._accepted:
            channel.send(None)

    async def _dial(self, endpoint: Endpoint, node: str) -> Channel:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            channel = await Channel.connect(endpoint, SERVICE, self._peers.secret)
            try:
                channel.send((_VERB, node))
                error, body = await channel.receive(tuple[str, msgspec.Raw])
                decode_reply(error, body, None)
                _keep_open(channel)
            except BaseException:
                channel.close()
                raise
        return channel

    async def _wait_for_end(self, channel: Channel, report: Callable[[LinkState], None]) -> bool:
        """Returns whether the other agent said goodbye."""
        self._dialled.add(channel)
        try:
            await channel.receive(None)
        except ConnectionError:
            report("reset")
            return False
        finally:
            self._dialled.remove(channel)
        report("left")
        return True

    async def _hold(self, node: str, channel: Channel) -> None:
        if node != self._node:
            raise PeerError("it is gone, and another agent has its port")
        if len(self._accepted) >= MAX_LINKS:
            return  # without an error, which would read as this agent's death
        _keep_open(channel)
        channel.send(("", None))
        self._accepted.add(channel)
        try:
            while True:
                await channel.receive(None)
        finally:
            self._accepted.remove(channel)


def _keep_open(channel: Channel) -> None:
    probe_when_idle(channel.socket, after_s=_PROBE_AFTER_S, every_s=10, probes=6)
