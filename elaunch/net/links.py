"""Idle connections to other agents, whose only use is to break when one of them dies."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Literal

from elaunch.endpoints import Endpoint, probe_when_idle
from elaunch.net.calls import SERVICE, PeerError, Peers, exchange
from elaunch.net.channel import Channel, WrongService
from elaunch.timing import backoff

# "refused": nothing listens on its port, or something else does. "left": it said goodbye.
LinkState = Literal["up", "reset", "refused", "left"]

MAX_LINKS = 256  # that other agents hold to this one

_VERB = "link"
_CONNECT_TIMEOUT_S = 10.0
_PROBE_AFTER_S = 60  # so that a NAT on the way remembers the connection
# The first pause is short, since a dying process closes its listener just after its connections.
_pauses = partial(backoff, 0.002, 30.0, factor=4)


class Links:
    def __init__(self, peers: Peers, node: str) -> None:
        self._peers, self._node = peers, node
        self._dialled: set[Channel] = set()
        self._accepted: set[Channel] = set()
        peers.offer_channel(_VERB, str, self._hold)

    async def keep(self, endpoint: Endpoint, node: str, report: Callable[[LinkState], None]) -> None:
        """Dials that node again after each break, until it leaves or this is cancelled."""
        pauses = _pauses()
        while True:
            try:
                with contextlib.closing(await self._dial(endpoint, node)) as channel:
                    report("up")
                    pauses = _pauses()
                    if await self._wait_for_end(channel, report):
                        return
            except (ConnectionRefusedError, WrongService, PeerError):
                report("refused")
            except OSError:
                pass
            await asyncio.sleep(next(pauses))

    def ping(self) -> None:
        """Sends on each link, since a firewall that rejects packets resets an idle connection only then."""
        for channel in self._dialled:
            channel.send(None)

    def say_goodbye(self) -> None:
        for channel in self._accepted:
            channel.send(None)

    async def _dial(self, endpoint: Endpoint, node: str) -> Channel:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            channel = await Channel.connect(endpoint, SERVICE, self._peers.secret)
            try:
                error, _ = await exchange(channel, _VERB, node)
                if error:
                    raise PeerError(error)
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
