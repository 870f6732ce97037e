"""Calls an agent of this user on this host."""

import asyncio
import contextlib

from msgspec import Raw

from elaunch.agent.control.address import VERB, is_own_user
from elaunch.net.calls import SERVICE, PeerError, exchange
from elaunch.net.channel import Channel


async def call_local(address: str, request: object, timeout_s: float) -> Raw:
    """Returns the agent's reply, or raises `OSError` or `PeerError`."""
    async with asyncio.timeout(timeout_s):
        with contextlib.closing(Channel(*await asyncio.open_unix_connection(address))) as channel:
            if not is_own_user(channel.socket):
                raise ConnectionError("this name belongs to another user, or to another container")
            await channel.shake_hands(SERVICE, None, dialled=True)
            error, body = await exchange(channel, VERB, request)
    if error:
        raise PeerError(error)
    return body
