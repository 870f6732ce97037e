import contextlib
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest
import zmq

from elaunch.errors import ConfigError
from elaunch.store import HashStore, TCPStore
from elaunch.transport import (
    CHUNK_BYTES,
    CHUNKS_AHEAD,
    LinkOptions,
    Mesh,
    MeshClosed,
    Message,
    PeerLost,
    local_address,
    security,
    wire,
)
from elaunch.transport.link import Link
from tests.support.waiting import freeze, wait_until

KEY = b"the key of this round"
ROUTES = {
    "shared": LinkOptions(tcp_only=False),
    "tcp": LinkOptions(tcp_only=True, encrypt=False),
    "curve": LinkOptions(tcp_only=True, encrypt=True),
}
every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture
def make():
    store, meshes = HashStore(), []

    def make(rank, route="shared", key=KEY, store=store, **kwargs):
        kwargs.setdefault("options", ROUTES[route])
        meshes.append(Mesh(store, rank, 3, key=key, channels=2, **kwargs))
        return meshes[-1]

    make.store = store
    yield make
    for mesh in meshes:
        mesh.close()


def pair(make, route="shared", **kwargs):
    first, second = make(0, route, **kwargs), make(1, route, **kwargs)
    first.connect(1, 30)
    return first, second


def take(mesh, channel=0):
    item = wait_until(lambda: mesh.receive(channel, 1), "a message")
    return (item.peer, item.header, bytes(item.data)) if isinstance(item, Message) else item


@pytest.fixture
def rings():
    """Lists the rings that this process has mapped since the test began."""

    def mapped():
        return {mapping.path for mapping in psutil.Process().memory_maps() if "elaunch-ring" in mapping.path}

    before = mapped()
    return lambda: mapped() - before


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


@pytest.mark.parametrize("route", ["tcp", "curve"])
def test_a_loan_ends_when_the_peer_has_read_it_or_is_lost(make, route):
    sender, receiver = pair(make, route)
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


def test_a_mesh_without_a_key_works_but_not_with_one_that_has_a_key(make):
    sender, receiver = pair(make, "curve", key=None)
    sender.send(1, 0, b"open")
    assert take(receiver)[1] == b"open"
    with pytest.raises(ConfigError, match="same ELAUNCH_TOKEN"):
        make(2, "curve").connect(0, 5)


def test_ipv6(make):
    sender, receiver = pair(make, "curve", address="::1")
    sender.send(1, 0, b"six")
    assert take(receiver)[1] == b"six"


@every_route
@pytest.mark.parametrize("fault", ["another key", "an earlier incarnation"])
def test_a_link_with_wrong_credentials_is_refused_and_service_goes_on(make, route, fault):
    sender, receiver = pair(make, route)
    key, card = KEY, receiver.card
    if fault == "another key":
        key = b"the key of the last round"
    else:  # as if the port had been reused
        card = msgspec.structs.replace(card, incarnation=card.incarnation + 1, network="")
    with zmq.Context() as context:
        link = Link(context, key, sender.card, card, 0)
        link.signal(wire.HELLO, body=sender.card.sign(KEY))
        link.send(b"stranger", b"", 0)
        assert link.monitor.poll(30_000) and link.next_event() != zmq.EVENT_HANDSHAKE_SUCCEEDED
        link.close(MeshClosed)
        link.release_ring()
    sender.send(1, 0, b"member")
    assert take(receiver)[1] == b"member"
    assert receiver.receive(0, 0.05) is None


@pytest.mark.parametrize("route", ["tcp", "curve"])
def test_clients_that_do_not_authenticate_get_nothing_through(make, route):
    sender, receiver = pair(make, route)
    with socket.create_connection(("127.0.0.1", receiver.card.ports[0]), 30) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with contextlib.suppress(ConnectionError):
            assert any(not browser.recv(4096) for _ in range(10))
    with zmq.Context() as context, context.socket(zmq.PUSH) as plain:
        plain.linger = 0
        with plain.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            plain.connect(receiver.card.tcp_endpoint(0))
            plain.send(wire.PREFIX.pack(7, 0, 0, wire.HELLO) + sender.card.sign(KEY))
            plain.send(wire.PREFIX.pack(7, 0, 0, wire.INLINE) + b"stranger")
            assert monitor.poll(30_000)
            plain.disable_monitor()
    sender.send(1, 0, b"member")
    assert take(receiver)[1] == b"member"


def test_a_ticket_works_once(make):
    card = make(0, "tcp").card
    outcomes = []
    with zmq.Context() as context:
        for _ in range(2):
            with context.socket(zmq.PUSH) as client:
                security.present_ticket(client, KEY, card.incarnation, 7, 1, (-1, -1))
                events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
                with client.get_monitor_socket(events, f"inproc://try{len(outcomes)}") as monitor:
                    client.connect(card.tcp_endpoint(0))
                    outcomes.append(int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder))
                    client.disable_monitor()
    assert outcomes == [zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_DISCONNECTED]


@contextlib.contextmanager
def relay(port, seen):
    """Passes one connection on to `port`, and records what the client sends."""

    def pump(source, target, record):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                record += data
                target.sendall(data)

    def serve():
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
            threading.Thread(target=pump, args=(server, client, bytearray()), daemon=True).start()
            pump(client, server, seen)
            server.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


@pytest.mark.parametrize("route", ["tcp", "curve"])
def test_the_key_never_travels_and_curve_hides_the_data(make, route):
    sender, receiver, seen = make(0, route), make(1, route), bytearray()
    with relay(receiver.card.ports[0], seen) as port:
        detour = msgspec.structs.replace(receiver.card, ports=(port, *receiver.card.ports[1:]))
        make.store.set("card/1", detour.sign(KEY))
        sender.connect(1, 5)
        sender.send(1, 0, b"", b"private words")
        assert take(receiver)[2] == b"private words"
    assert (b"private words" in seen) == (route == "tcp")
    assert KEY not in seen and KEY.hex().encode() not in seen


def test_a_restarted_rank_is_told_apart_from_the_pinned_one(make):
    watcher, first = pair(make)
    assert watcher.probe(first.card, 30)
    first.close()
    assert take(watcher).rank == 1
    assert not watcher.probe(first.card, None)
    second = make(1)
    assert watcher.pinned(1) == first.card and watcher.lookup(1, 5) == second.card
    assert watcher.probe(second.card, 30)
    second.connect(0, 5)
    assert "given this worker up" in take(second).reason


def test_a_restarted_rank_hears_it_even_if_the_notice_overtakes_its_own_connect(make, monkeypatch):
    watcher, first = pair(make)
    first.close()
    assert take(watcher).rank == 1
    second = make(1)
    call = second._watch.call

    def dawdle(callback):  # as a thread does that loses its core
        call(callback)
        time.sleep(0.1)

    monkeypatch.setattr(second._watch, "call", dawdle)
    second.connect(0, 5)
    assert "given this worker up" in take(second).reason


def test_a_peer_that_was_given_up_before_it_knew_us_learns_it_when_it_connects(make):
    watcher, late = make(0, "tcp"), make(1, "tcp")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        unreachable = msgspec.structs.replace(late.card, ports=(deaf.getsockname()[1],) * 3)
        make.store.set("card/1", unreachable.sign(KEY))
        watcher.connect(1, 5)
        assert "cannot be reached" in take(watcher).reason
    late.connect(0, 5)
    assert "given this worker up" in take(late).reason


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
        make(1, "curve").connect(0, 5)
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


PEER = """
import ctypes, os, sys
from elaunch.store import TCPStore
from elaunch.transport import ForkedError, Mesh, Message
mesh = Mesh(TCPStore("127.0.0.1", int(sys.argv[1]), key=None), 1, 3, key=%r, channels=2)
mesh.connect(0, 60)
mesh.send(0, 0, b"hello", bytes(1 << 20))
for line in sys.stdin:
    if line == "fork\\n" and os.fork() == 0:
        try:
            mesh.send(0, 0, b"from the child")
        except ForkedError as error:
            print(error, flush=True)
        sys.stdin.read()
        sys.exit()
    if line == "hold the GIL\\n":
        ctypes.PyDLL(None).sleep(3)
        mesh.send(0, 0, b"back")
    if line == "listen\\n":
        while (item := mesh.receive(0)) is None:
            pass
        print(item, flush=True)
"""


@pytest.fixture
def with_peer(make):
    with contextlib.ExitStack() as stack:

        def start(tcp_only=False, heartbeat_s=30):
            store = stack.enter_context(TCPStore("127.0.0.1", 0, is_master=True, key=None))
            mesh = make(
                0, store=store, options=LinkOptions(tcp_only=tcp_only, heartbeat_timeout_s=heartbeat_s)
            )
            command = [sys.executable, "-c", PEER % KEY, str(store.port)]
            peer = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
            )
            stack.enter_context(peer)
            stack.callback(peer.kill)
            assert take(mesh)[1] == b"hello"
            return mesh, peer

        yield start


@pytest.mark.parametrize("tcp_only", [False, True])
def test_a_killed_peer_frees_a_blocked_sender_and_leaves_no_shared_memory(with_peer, rings, tcp_only):
    mesh, peer = with_peer(tcp_only, heartbeat_s=3600)
    assert {path.partition(":")[0] for path in rings()} == (set() if tcp_only else {"/memfd"})

    def flood():
        for _ in range(100):
            mesh.send(1, 0, b"", bytes(CHUNK_BYTES))

    with ThreadPoolExecutor() as threads:
        flooding = threads.submit(flood)
        wait_until(lambda: not mesh.wait_for_room(1, 0, 0), "a full window")
        peer.kill()
        assert isinstance(flooding.exception(30), PeerLost)
    assert not take(mesh).orderly
    wait_until(lambda: not rings(), "the rings to be unmapped")


def test_a_forked_child_gets_an_error_and_does_not_hide_its_parents_death(with_peer):
    mesh, peer = with_peer(heartbeat_s=3600)
    peer.stdin.write("fork\n")
    assert "cannot be used after fork" in peer.stdout.readline()
    assert mesh.probe(mesh.pinned(1), 30)
    peer.kill()
    assert take(mesh).reason == "its process has ended"
    peer.stdin.close()
    assert peer.stdout.read() == ""  # the child has gone too


def test_a_busy_peer_stays_and_a_frozen_one_is_lost_and_learns_it(with_peer):
    mesh, peer = with_peer(heartbeat_s=2)
    assert mesh.probe(mesh.pinned(1), 30)
    wait_until(
        lambda: all(link.established for link in mesh._peers.pinned[1].links.values()), "the handshake"
    )
    peer.stdin.write("hold the GIL\n")
    assert take(mesh)[1] == b"back"
    freeze(peer.pid)
    started = time.monotonic()
    assert not mesh.probe(mesh.pinned(1), 0.1)
    assert "silent for 2 s" in take(mesh).reason
    assert time.monotonic() - started > 1
    peer.send_signal(signal.SIGCONT)
    peer.stdin.write("listen\n")
    assert "given this worker up" in peer.stdout.readline()
