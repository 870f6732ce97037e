import random
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from elaunch.errors import ConfigError
from elaunch.store import HashStore
from elaunch.transport import (
    CHUNK_BYTES,
    CHUNKS_AHEAD,
    LinkOptions,
    MeshClosed,
    PeerLost,
    local_address,
    wire,
)
from tests.transport.meshes import KEY, every_route, pair, take


@every_route
def test_messages_of_every_size_arrive_whole_and_in_order(make, rings, route):
    sender, receiver = pair(make, route)
    draw = random.Random(1)
    edges = [0, 1, 63, 64, wire.SMALL_BYTES, wire.SMALL_BYTES + 1, CHUNK_BYTES]
    noise = draw.randbytes(2 * CHUNK_BYTES)
    cuts = [
        (draw.randrange(CHUNK_BYTES), draw.choice([*edges, draw.randrange(CHUNK_BYTES)])) for _ in range(300)
    ]
    assert sum(size for _, size in cuts) > 3 * wire.WINDOW_BYTES

    def send():
        for number, (start, size) in enumerate(cuts):
            sender.send(1, 0, b"%d" % number, memoryview(noise)[start : start + size], 60)

    with ThreadPoolExecutor() as threads:
        sending = threads.submit(send)
        for number, (start, size) in enumerate(cuts):
            assert take(receiver) == (0, b"%d" % number, noise[start : start + size])
        sending.result()
    assert bool(rings()) == (route == "shared")


@pytest.mark.parametrize("route", ["shared", "tcp"])
@pytest.mark.parametrize("size", [0, CHUNK_BYTES])
def test_an_unread_channel_holds_up_its_sender_and_loses_nothing(make, route, size):
    sender, receiver = pair(make, route)
    data, sent = bytes(size), 0
    with pytest.raises(TimeoutError, match="rank 1 took no data"):
        while sent < 100_000:
            sender.send(1, 0, b"", data, 0)
            sent += 1
    assert sent >= CHUNKS_AHEAD and sent * size <= wire.WINDOW_BYTES
    assert not sender.wait_for_room(1, 0, 0)
    sender.send(1, 1, b"another channel", timeout_s=0)
    assert take(receiver, 1) == (0, b"another channel", b"")
    for _ in range(sent):
        assert take(receiver) == (0, b"", data)
    sender.send(1, 0, b"last", data, 30)
    assert take(receiver)[1] == b"last"


def test_an_encrypted_loan_ends_at_once(make):
    sender, receiver = pair(make, "encrypted")
    data = bytearray(CHUNK_BYTES)
    sender.send(1, 0, b"lent", data, lend=True)
    assert sender.wait_for_loans(1, 0, 0)
    data[-1] = 1
    assert take(receiver) == (0, b"lent", bytes(CHUNK_BYTES))


def test_a_loan_ends_when_the_peer_has_read_it_or_is_lost(make):
    sender, receiver = pair(make, "tcp")
    data = bytes(CHUNK_BYTES)
    sender.send(1, 0, b"lent", data, lend=True)
    assert not sender.wait_for_loans(1, 0, 0.05)
    assert take(receiver) == (0, b"lent", data)
    assert receiver.receive(0, 0) is None
    assert sender.wait_for_loans(1, 0, 30)
    sender.send(1, 0, b"never read", data, lend=True)
    receiver.close()
    assert sender.wait_for_loans(1, 0, 30)


@every_route
def test_a_peer_that_closes_is_reported_once_after_its_last_message(make, route):
    sender, receiver = pair(make, route)
    for number in range(CHUNKS_AHEAD):
        sender.send(1, 0, b"%d" % number, bytes(CHUNK_BYTES))
    sender.close()
    assert [take(receiver)[1] for _ in range(CHUNKS_AHEAD)] == [b"%d" % n for n in range(CHUNKS_AHEAD)]
    for channel in (0, 1):
        loss = take(receiver, channel)
        assert (loss.rank, loss.orderly) == (0, True)
        assert [receiver.receive(channel, 0.02) for _ in range(3)] == [None] * 3
    with pytest.raises(PeerLost, match="rank 0 is gone"):
        receiver.send(0, 0, b"")


def test_close_ends_waits_and_frees_everything(make):
    before = psutil.Process().num_fds()
    sender, receiver = pair(make, store=HashStore())
    sender.send(1, 0, b"", b"x")
    take(receiver)

    def listen():
        while True:
            receiver.receive(0)

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(listen)
        receiver.close()
        assert isinstance(waiting.exception(30), MeshClosed)
    sender.close()
    with pytest.raises(MeshClosed):
        sender.send(1, 0, b"")
    assert psutil.Process().num_fds() <= before


def test_wake_sending_to_oneself_and_the_size_limit(make):
    mesh = make(0)
    mesh.connect(0, 1)
    mesh.wake(0)
    assert mesh.receive(0) is None
    mesh.send(0, 0, b"me", b"too")
    assert take(mesh) == (0, b"me", b"too")
    with pytest.raises(ValueError, match="a message holds"):
        mesh.send(0, 0, b"", bytes(CHUNK_BYTES + 1))


def test_the_socket_serves_where_shared_memory_is_refused(make, rings):
    sender, receiver = pair(make)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (wire.WINDOW_BYTES - 1, limits[1]))
    try:
        sender.send(1, 0, b"", b"x" * CHUNK_BYTES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert take(receiver) == (0, b"", b"x" * CHUNK_BYTES)
    assert not rings()


def test_ipv6(make):
    sender, receiver = pair(make, "encrypted", address="::1")
    sender.send(1, 0, b"six")
    assert take(receiver)[1] == b"six"


@pytest.mark.parametrize("route", ["shared", "tcp"])
def test_signals_do_not_prolong_a_wait(make, route):
    mesh, over, alarms = make(0, route), threading.Event(), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: alarms.append(None))

    def pester():
        while len(alarms) < 1000 and not over.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    with ThreadPoolExecutor() as threads:
        threads.submit(pester)
        while not alarms:
            assert mesh.receive(0, 0.2) is None
        over.set()
    signal.signal(signal.SIGUSR1, previous)
    assert len(alarms) < 1000


def test_bad_settings_name_their_remedy(make, monkeypatch):
    with pytest.raises(TimeoutError, match="rank 2 did not join"):
        make(0, "tcp").connect(2, 0.01)
    with pytest.raises(ConfigError, match="ELAUNCH_LINK_ENCRYPT the same"):
        make(1, "encrypted").connect(0, 5)
    with pytest.raises(ConfigError, match="outside a world of 3"):
        make(3)
    with pytest.raises(ConfigError, match="Set ELAUNCH_LOCAL_ADDR"):
        make(2, address="192.0.2.1")  # binding only: this host has no such address
    elsewhere = msgspec.structs.replace(make(1).card, network="another host")
    make.store.set("card/1", elsewhere.sign(KEY))
    with pytest.raises(ConfigError, match=r"different hosts, but rank 0 listens on 127.0.0.1"):
        make(0).connect(1, 5)
    for name, value in [("ENCRYPT", "maybe"), ("TIMEOUT", "soon"), ("TIMEOUT", "nan"), ("TIMEOUT", "0")]:
        with monkeypatch.context() as patch, pytest.raises(ConfigError, match=f"ELAUNCH_LINK_{name}"):
            patch.setenv(f"ELAUNCH_LINK_{name}", value)
            LinkOptions()


def test_switches_come_from_the_environment(monkeypatch):
    assert LinkOptions() == LinkOptions(encrypt=True, tcp_only=False, heartbeat_timeout_s=30)
    for name, value in {"ENCRYPT": " Off\r", "TCP_ONLY": "TRUE", "TIMEOUT": "2.5"}.items():
        monkeypatch.setenv(f"ELAUNCH_LINK_{name}", value)
    assert LinkOptions() == LinkOptions(encrypt=False, tcp_only=True, heartbeat_timeout_s=2.5)
    assert local_address("localhost") == "127.0.0.1"
    monkeypatch.setenv("ELAUNCH_LOCAL_ADDR", "[::1]")
    assert local_address("localhost") == "::1"
