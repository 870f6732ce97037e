import contextlib
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from elaunch.store import TCPStore
from elaunch.transport import (
    CHUNK_BYTES,
    LinkOptions,
    PeerLost,
)
from tests.support.waiting import freeze, wait_until
from tests.transport.meshes import KEY, pair, take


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
    call = second._loop.call

    def dawdle(callback):  # as a thread does that loses its core
        call(callback)
        time.sleep(0.1)

    monkeypatch.setattr(second._loop, "call", dawdle)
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
