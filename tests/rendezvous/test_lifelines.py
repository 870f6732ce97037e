"""What the holder of a lifeline makes of each way in which it can break."""

import asyncio
import socket
import struct

import pytest

from elaunch.endpoints import LOOPBACK, listen
from elaunch.net.calls import Peers
from elaunch.rendezvous.lifelines import Lifelines
from elaunch.rendezvous.protocol.records import Member
from elaunch.rendezvous.protocol.succession.messages import Died, Heard, Standing


def hold(end, *, port_stays):
    """Returns the kinds of events of half a second, in which an agent ends each lifeline after one standing."""

    async def scenario():
        sock, agent, events = listen(LOOPBACK, 0), Peers(None, print), asyncio.Queue()
        member = Member("a1", "a", LOOPBACK, sock.getsockname()[1], 1, "default")
        kinds, closing = [], []

        async def serve(_, channel):
            channel.send(("", (*channel.socket.getsockname(), *channel.socket.getpeername())))
            channel.send(Standing(member, "host", (0, "a1"), None))
            await events.get()
            if end == "reset":
                channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            elif end == "garbage":
                channel.send("no standing")
            if not port_stays:
                closing.append(asyncio.create_task(agent.close()))

        def post(event):
            kinds.append(type(event))
            events.put_nowait(event)

        agent.offer_channel("lifeline", str, serve)
        await agent.listener.start(sock)
        keeping = asyncio.create_task(Lifelines(Peers(None, print), post).keep(member))
        await asyncio.wait([keeping], timeout=30 if end == "close" and not port_stays else 0.5)
        keeping.cancel()
        await asyncio.gather(agent.close(), *closing)
        return kinds

    return asyncio.run(scenario())


def test_a_close_and_then_a_refusal_prove_the_end():
    assert hold("close", port_stays=False) == [Heard, Died]


@pytest.mark.parametrize("end", ["reset", "garbage"])
def test_any_other_break_proves_nothing(end):
    assert Died not in hold(end, port_stays=False)


def test_a_lifeline_that_keeps_breaking_is_dialled_ever_more_slowly():
    assert len(hold("reset", port_stays=True)) <= 6
