import asyncio
import socket
import struct

import pytest

from elaunch.endpoints import LOOPBACK, Endpoint, listen
from elaunch.launcher.roles.lifelines import wait_for_end


@pytest.mark.parametrize("how", ["closed", "reset"])
def test_a_refusal_proves_an_end_only_after_an_orderly_close(how):
    """A firewall that begins to reject gives a reset and then refusals, while the node's units still run."""

    async def has_ended():
        with listen(LOOPBACK, 0) as listener:
            listener.setblocking(False)
            waiting = asyncio.create_task(wait_for_end(Endpoint(*listener.getsockname())))
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", how == "reset", 0))
        connection.close()
        done, _ = await asyncio.wait([waiting], timeout=30 if how == "closed" else 0.3)
        waiting.cancel()
        return bool(done)

    assert asyncio.run(has_ended()) == (how == "closed")
