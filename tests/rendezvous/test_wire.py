import asyncio
import contextlib
import gc
import socket

import pytest

from elaunch.endpoints import Endpoint, listen, parse_endpoints
from elaunch.net.calls import SERVICE, PeerError, Peers
from elaunch.net.channel import MAX_MESSAGE_BYTES, Channel, Listener, WrongSecret


@contextlib.asynccontextmanager
async def serving(said):
    async def double(number):
        return 2 * number

    peers, sock = Peers(b"secret", said.append), listen("127.0.0.1", 0)
    peers.offer("double", int, double)
    await peers.listener.start(sock)
    endpoint = Endpoint(*sock.getsockname())
    yield peers, endpoint
    assert await peers.call(endpoint, "double", 21, int, 30) == 42
    await peers.close()


@pytest.mark.parametrize("secret", [b"other", None])
def test_a_caller_without_the_secret_is_refused(secret):
    async def scenario():
        async with serving([]) as (_, endpoint):
            with pytest.raises(WrongSecret):
                await Peers(secret, print).call(endpoint, "double", 1, int, 30)

    asyncio.run(scenario())


def test_unknown_verbs_and_wrong_types_get_an_answer():
    async def scenario():
        async with serving([]) as (peers, endpoint):
            with pytest.raises(PeerError, match="does not offer 'triple'"):
                await peers.call(endpoint, "triple", 1, int, 30)
            with pytest.raises(PeerError, match="Expected `int`"):
                await peers.call(endpoint, "double", "one", int, 30)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        ((MAX_MESSAGE_BYTES + 1).to_bytes(4), "over the limit"),
        ((1).to_bytes(4) + bytes(33), "failed authentication"),
    ],
)
def test_an_oversized_or_forged_message_ends_only_its_connection(frame, words):
    async def scenario():
        async with serving(said := []) as (_, endpoint):
            channel = await Channel.connect(endpoint, SERVICE, b"secret")
            channel._writer.write(frame)
            with pytest.raises(ConnectionResetError):
                await asyncio.wait_for(channel.receive(object), 30)
            channel.close()
        assert len(said) == 1 and words in said[0]

    asyncio.run(scenario())


def test_endpoints_as_people_type_them():
    found = parse_endpoints(" a:1; HTTPS://b/ ,\r\n[::1]:3 :4", 2379)
    assert found == [("a", 1, ""), ("b", 2379, "https"), ("::1", 3, ""), ("localhost", 4, "")]
    for text in ("a:99999", "::1:5", "a..b", "a:b"):
        with pytest.raises(ValueError, match="is not an endpoint"):
            parse_endpoints(text, 2379)


@pytest.mark.parametrize("passes", range(5))
def test_a_client_that_arrives_as_the_listener_closes_is_hung_up_on(passes):
    async def scenario():
        listener, sock = Listener("test", None, Channel.receive, print), listen("127.0.0.1", 0)
        await listener.start(sock)
        client = socket.create_connection(sock.getsockname(), 10)
        for _ in range(passes):
            await asyncio.sleep(0)
        await listener.close()
        return client

    gc.disable()  # which would close a forgotten connection, with a traceback on Python 3.13
    try:
        with asyncio.run(scenario()) as client, contextlib.suppress(ConnectionResetError):
            assert any(not client.recv(4096) for _ in range(3))
    finally:
        gc.enable()
