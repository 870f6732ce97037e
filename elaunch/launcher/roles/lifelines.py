"""Tells a node whose agent has ended from one that is only out of reach, and whose units may still run.

A refusal may come from a firewall. So it counts only after a connection to that agent has been closed in order, which
the kernel does for a process that has died. Neither end sends anything.
"""

import asyncio
import contextlib
import socket

from elaunch.endpoints import Endpoint
from elaunch.net.listener import accept_forever
from elaunch.timing import backoff

_CONNECT_TIMEOUT_S = 3.0


async def hold(listener: socket.socket, held: list[socket.socket], most: int) -> None:
    """Accepts connections into `held`. One that makes room is closed, and its owner dials again."""

    def take(connection: socket.socket) -> None:
        held.append(connection)
        if len(held) > most:
            held.pop(0).close()

    await accept_forever(listener, take)


async def wait_for_end(endpoint: Endpoint) -> None:
    """Returns once the agent that holds connections there has ended."""
    pauses, was_closed = backoff(0.01, 2.0), False
    while True:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        except ConnectionRefusedError:
            if was_closed:
                return
        except ConnectionResetError:  # A process that is dying may close its listener last.
            pass
        except OSError:
            was_closed = False
        else:
            with contextlib.closing(writer):
                dialled_at = asyncio.get_running_loop().time()
                try:
                    was_closed = not await reader.read(1)
                except OSError:
                    was_closed &= asyncio.get_running_loop().time() - dialled_at < _CONNECT_TIMEOUT_S
        await asyncio.sleep(next(pauses))
