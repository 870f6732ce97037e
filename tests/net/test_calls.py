import asyncio
import contextlib
import gc
import socket
import time

import pytest

from elaunch.auth import SIGNATURE_BYTES
from elaunch.endpoints import Endpoint, listen, parse_endpoints
from elaunch.net.calls import MAX_CALLS_AT_ONCE, SERVICE, PeerError, Peers, call_each
from elaunch.net.channel import MAX_MESSAGE_BYTES, Channel, WrongSecret
from elaunch.net.handshake import GREETING, HELLO, MAGIC_BYTES, MAX_STRANGERS, REFUSAL
from elaunch.net.listener import Listener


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
        ((MAX_MESSAGE_BYTES + SIGNATURE_BYTES + 1).to_bytes(4), "over the limit"),
        ((33).to_bytes(4) + bytes(33), "failed authentication"),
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


def test_a_caller_that_has_not_proved_the_secret_gets_nothing_derived_from_it():
    async def scenario():
        async with serving([]) as (_, endpoint):
            reader, writer = await asyncio.open_connection(*endpoint[:2])
            greeting = await reader.readexactly(GREETING.size)
            writer.write(HELLO.pack(greeting[:MAGIC_BYTES], b"nonce", b"a guess"))
            assert await reader.read() == REFUSAL
            writer.close()

    asyncio.run(scenario())


def test_silent_strangers_are_capped_and_crowd_out_no_agent():
    async def scenario():
        async with serving([]) as (peers, endpoint):
            strangers = [await asyncio.open_connection(*endpoint[:2]) for _ in range(MAX_STRANGERS + 20)]
            assert await peers.call(endpoint, "double", 1, int, 30) == 2
            async with asyncio.timeout(5):  # well before the handshake's own time-out
                for reader, _ in strangers[:20]:
                    assert len(await reader.read()) == GREETING.size
            for _, writer in strangers:
                writer.close()

    asyncio.run(scenario())


@pytest.mark.parametrize("stall_s", [0, 0.6])
def test_more_agents_than_the_cap_can_call_at_once(stall_s):
    async def stall_at_the_cap(listener):
        while len(listener._strangers) < MAX_STRANGERS:
            await asyncio.sleep(0)
        time.sleep(stall_s)

    async def scenario():
        async with serving([]) as (peers, endpoint):
            stall = asyncio.create_task(stall_at_the_cap(peers.listener))
            numbers = range(MAX_STRANGERS + 50)
            calls = (peers.call(endpoint, "double", n, int, 60) for n in numbers)
            assert await asyncio.gather(*calls) == [2 * n for n in numbers]
            assert stall.done()

    asyncio.run(scenario())


def test_asking_many_nodes_is_bounded_and_keeps_each_ones_place():
    active, most = set(), 0

    async def call(node):
        nonlocal most
        active.add(node)
        most = max(most, len(active))
        await asyncio.sleep(0)
        active.remove(node)
        if node == 7:
            raise ConnectionRefusedError
        return -node

    answers = asyncio.run(call_each(range(200), call))
    assert isinstance(answers.pop(7), ConnectionRefusedError)
    assert answers == [-node for node in range(200) if node != 7]
    assert most == MAX_CALLS_AT_ONCE
