"""What a program that relays or records a connection between two hosts can see and do."""

import asyncio
import contextlib
import random
import socket
import threading

import pytest

from elaunch import codec
from elaunch.endpoints import Endpoint, leaves_host, listen
from elaunch.net import channel
from elaunch.net.calls import Peers
from elaunch.net.handshake import GREETING, HELLO, Handshake
from elaunch.store import StoreUnavailable, TCPStore, connection, server
from tests.store.stores import KEY, serve

WORDS = "words that only the job may read"


@contextlib.contextmanager
def relay(port, flip_at=None):
    """Yields the port of a relay for one connection, and all that passes. It may damage one byte of the caller's."""
    seen = {"up": bytearray(), "down": bytearray()}

    def copy(source, target, way):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(65536)):
                if way == "up" and flip_at and 0 <= flip_at - len(seen[way]) < len(data):
                    data[flip_at - len(seen[way])] ^= 1
                seen[way] += data
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def run():
        with listener.accept()[0] as caller, socket.create_connection(("127.0.0.1", port)) as callee:
            (back := threading.Thread(target=copy, args=(callee, caller, "down"))).start()
            copy(caller, callee, "up")
            back.join()

    with listen("127.0.0.1", 0) as listener:
        (thread := threading.Thread(target=run, daemon=True)).start()
        yield listener.getsockname()[1], seen
        thread.join(30)


def call_through_relay(monkeypatch, remote_for, secret=KEY, flip_at=None):
    async def echo(text):
        return text

    async def scenario():
        peers, sock = Peers(secret, print), listen("127.0.0.1", 0)
        address = sock.getsockname()
        monkeypatch.setattr(
            channel,
            "leaves_host",
            lambda end: remote_for == ("server" if end.getsockname() == address else "caller"),
        )
        peers.offer("echo", str, echo)
        await peers.listener.start(sock)
        with relay(address[1], flip_at) as (port, seen):
            try:
                assert await peers.call(Endpoint("127.0.0.1", port), "echo", WORDS, str, 30) == WORDS
            finally:
                await peers.close()
        return [WORDS.encode() in data for data in seen.values()]

    return asyncio.run(scenario())


@pytest.mark.parametrize("remote_for", ["caller", "server"])
def test_calls_are_encrypted_if_either_end_sees_another_host(monkeypatch, remote_for):
    assert call_through_relay(monkeypatch, remote_for) == [False, False]


@pytest.mark.parametrize(("remote_for", "secret"), [("neither", KEY), ("caller", None)])
def test_calls_on_one_host_or_without_a_secret_are_not(monkeypatch, remote_for, secret):
    assert call_through_relay(monkeypatch, remote_for, secret) == [True, True]


def test_an_altered_call_ends_its_connection(monkeypatch):
    with pytest.raises(ConnectionResetError):
        call_through_relay(monkeypatch, "caller", flip_at=HELLO.size + codec.HEADER.size + 10)


def test_a_caller_that_wants_encryption_refuses_a_proof_without_it():
    callee, caller = Handshake(b"magic", KEY), Handshake(b"magic", KEY)
    proof = callee.answer_hello(caller.answer_greeting(GREETING.unpack(callee.greet())[2]))
    assert caller.is_servers_proof(proof)
    caller.encrypts = True
    assert not caller.is_servers_proof(proof)


@pytest.mark.parametrize("end", [connection, server, None])
def test_the_store_is_encrypted_if_either_end_sees_another_host(monkeypatch, end):
    monkeypatch.setattr(connection.Connection, "_move_to_unix", lambda *_: False)
    if end:
        monkeypatch.setattr(end, "leaves_host", lambda _: True)
    value = WORDS.encode() + random.Random(0).randbytes(2**23)
    with serve() as (_, port), relay(port) as (port, seen), TCPStore("127.0.0.1", port, key=KEY) as store:
        store.set("key", value)
        assert store.get("key") == value
    assert [WORDS.encode() in data for data in seen.values()] == [not end] * 2


def test_an_altered_request_never_reaches_the_store(monkeypatch):
    monkeypatch.setattr(TCPStore, "_tcp_only", True)
    with serve() as (_, port), TCPStore("127.0.0.1", port, key=KEY) as direct:
        with (
            relay(port, flip_at=500) as (port, _),
            TCPStore("127.0.0.1", port, key=KEY) as store,
            pytest.raises(StoreUnavailable),
        ):
            store.set("key", bytes(1000))
        assert direct.list_keys() == []


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.1.1"])
def test_loopback_does_not_leave_the_host(address):
    with (
        listen("", 0) as listener,
        socket.create_connection((address, listener.getsockname()[1])) as caller,
        listener.accept()[0] as callee,
    ):
        assert not leaves_host(caller) and not leaves_host(callee)
