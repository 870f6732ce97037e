import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from elaunch import codec
from elaunch.collectives import StoreCollectives
from elaunch.errors import ConfigError
from elaunch.net.handshake import GREETING, MAX_STRANGERS, PROOF_BYTES, Handshake
from elaunch.store import StoreError, StoreTimeout, StoreUnavailable, TCPStore, connect, connection, wire
from elaunch.store.requests import Get
from elaunch.store.server import StoreServer
from tests.store.stores import KEY, serve
from tests.support.waiting import free_port, freeze, wait_until

SERVER = """
import resource, socket, sys
from elaunch.store.server import StoreServer
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
StoreServer(listener, None)
sys.stdin.read()
"""


@pytest.fixture
def port():
    with serve() as (_, port):
        yield port


@pytest.fixture
def store(port):
    with TCPStore("127.0.0.1", port, timeout=60, key=KEY) as store:
        yield store


@pytest.fixture
def server_process():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=-1, stdout=-1) as process:
        process.port = int(process.stdout.readline())
        yield process
        process.kill()


def dial(port, authenticate=False):
    sock = socket.create_connection(("127.0.0.1", port), 60)
    if authenticate:
        handshake = Handshake(wire.MAGIC, KEY)
        greeting = codec.receive_into(sock, memoryview(bytearray(GREETING.size)))
        sock.sendall(handshake.answer_greeting(GREETING.unpack(greeting)[2]))
        assert handshake.is_servers_proof(codec.receive_into(sock, memoryview(bytearray(PROOF_BYTES))))
    return sock


def read_to_end(sock):
    data = b""
    with suppress(ConnectionError):
        while chunk := sock.recv(4096):
            data += chunk
    return data


def test_importing_the_server_is_light():
    code = "import sys, elaunch.store.server; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "elaunch.store" in modules
    assert not {"numpy", "zmq", "httptools", "torch", "elaunch.etcd.gateway"} & set(modules)


@pytest.mark.parametrize("key", [b"another", None])
def test_a_client_without_the_key_is_refused(store, key):
    with pytest.raises(ConfigError, match=r"secret.*ELAUNCH_TOKEN"):
        TCPStore("127.0.0.1", store.port, key=key)
    assert store.add("still served", 1) == 1


def test_a_server_without_the_key_is_refused():
    with serve(key=None) as (_, port), pytest.raises(ConfigError, match="has no secret"):
        TCPStore("127.0.0.1", port, key=KEY)


def test_connect_uses_the_rounds_address_and_key(store, monkeypatch):
    monkeypatch.setenv("ELAUNCH_STORE", f"127.0.0.1:{store.port}")
    monkeypatch.setenv("ELAUNCH_ROUND_KEY", KEY.hex())
    with connect() as connected:
        connected.set("key", "value")
    assert store.get("key") == b"value"
    monkeypatch.setenv("ELAUNCH_STORE", f"127.0.0.1:{free_port()}")
    with pytest.raises(StoreUnavailable, match="refused"):
        connect()
    monkeypatch.delenv("ELAUNCH_STORE")
    with pytest.raises(ConfigError, match="Start it with elaunch"):
        connect()


@pytest.mark.parametrize("authenticated", [False, True])
def test_garbage_ends_only_its_own_connection(store, authenticated):
    noise = random.Random(0).randbytes(200)
    bodies = [
        noise,
        b"",
        b"\x92\x63\x90",
        b"\x92\x01\xdd\xff\xff\xff\xff",
        b"\x92\x01\x91\xa1\xff",
        b"\x91" * 10**5,
    ]
    messages = [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4, codec.frame(Get(["absent"])) * 2]
    for message in messages + [codec.HEADER.pack(len(body)) + body for body in bodies]:
        with dial(store.port, authenticated) as sock:
            with suppress(ConnectionError):
                sock.sendall(message)
            assert len(read_to_end(sock)) <= (0 if authenticated else GREETING.size)
    store.set("absent", "until now")
    assert store.get("absent") == b"until now"


def test_silent_strangers_cannot_crowd_out_clients(store):
    with ExitStack() as stack:
        strangers = [stack.enter_context(dial(store.port)) for _ in range(MAX_STRANGERS + 1)]
        assert len(read_to_end(strangers[0])) == GREETING.size
        with TCPStore("127.0.0.1", store.port, key=KEY) as newcomer:
            assert newcomer.add("n", 1) == 1
        assert store.add("n", 1) == 2


def test_a_client_that_does_not_read_holds_up_nobody(store):
    value = random.Random(0).randbytes(2**25)
    store.set("big", value)
    with dial(store.port, authenticate=True) as sock:
        sock.sendall(codec.frame(Get(["big"])) * 100)
        sock.recv(1)
        assert store.get("big") == value


def test_size_limits_refuse_the_call_and_keep_the_store(store):
    value = bytes(2**25)
    store.set("big", value)
    with pytest.raises(StoreError, match=r"a request of .* over the limit of 64 MiB"):
        store.multi_set(["a", "b", "c"], [value] * 3)
    with pytest.raises(StoreError, match=r"an answer of .* over the limit of 64 MiB"):
        store.multi_get(["big"] * 3)
    with pytest.raises(StoreError, match="over the limit of 32 MiB"):
        store.append("big", "x")
    for rank in range(2):
        StoreCollectives(store, rank, 4).gather_send("foo", value)
    for rank in range(2, 4):
        with pytest.raises(StoreError, match=r"the gather of .* over the limit of 64 MiB"):
            StoreCollectives(store, rank, 4).gather_send("foo", "x")
    assert store.list_keys() == ["big"]


def test_a_client_stays_on_tcp_if_the_servers_unix_socket_is_out_of_reach(store, monkeypatch):
    monkeypatch.setattr(wire, "unix_address", lambda name: f"\0elaunch-elsewhere-{name.hex()}")
    with TCPStore("127.0.0.1", store.port, key=KEY) as remote:
        remote.set("key", bytes(2**22))
        assert store.get("key") == remote.get("key") == bytes(2**22)
        assert [each._idle[0].sock.family for each in (store, remote)] == [socket.AF_UNIX, socket.AF_INET]


def test_connections_wait_in_the_backlog_until_the_server_starts():
    listener = socket.create_server(("127.0.0.1", 0))
    with dial(listener.getsockname()[1]) as early, closing(StoreServer(listener, KEY)):
        assert early.recv(len(wire.MAGIC)) == wire.MAGIC
    assert listener.fileno() == -1


@pytest.mark.parametrize("closed", ["server", "client"])
def test_closing_ends_waits(closed):
    with (
        serve() as (server, port),
        TCPStore("127.0.0.1", port, key=KEY) as store,
        ThreadPoolExecutor(1) as pool,
    ):
        waiting = pool.submit(store.get, "never")
        wait_until(lambda: server._table._waits)
        (server if closed == "server" else store).close()
        with pytest.raises(StoreUnavailable, match=f"127.0.0.1:{port}"):
            waiting.result()
        with pytest.raises(StoreUnavailable):
            store.set("key", "value")
        if closed == "client":
            wait_until(lambda: not server._table._waits, "the server to forget the wait")


def test_a_frozen_server_is_reported(server_process, monkeypatch):
    with TCPStore("127.0.0.1", server_process.port, key=None) as store:
        freeze(server_process.pid)
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="no answer"):
            patch.setattr(connection, "GRACE_S", 0.05)
            store.wait(["key"], 0.05)
        server_process.send_signal(signal.SIGCONT)
        assert store.add("n", 7) == 7


def test_the_server_outlasts_a_lack_of_file_descriptors(server_process):
    with TCPStore("127.0.0.1", server_process.port, key=None) as store, ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(dial(store.port))
        wait_until(lambda: psutil.Process(server_process.pid).num_fds() == 32)
        assert store.add("n", 1) == 1
    with TCPStore("127.0.0.1", server_process.port, key=None) as store:
        assert store.add("n", 1) == 2


def test_a_forked_child_and_its_parent_keep_their_own_answers():
    code = """
import os, sys
from elaunch.store import TCPStore
store = TCPStore("localhost", 0, is_master=True, timeout=60)
pid = os.fork()
counts = [store.add("parent" if pid else "child", 1 if pid else -1) for _ in range(200)]
assert counts == [(1 if pid else -1) * n for n in range(1, 201)]
if pid:
    assert os.waitpid(pid, 0)[1] == 0
    print(store.get("child").decode())
"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == b"-200\n"


def test_an_interrupted_wait_does_not_spoil_the_next_call():
    code = """
import signal
from elaunch.store import TCPStore
store = TCPStore("localhost", 0, is_master=True, timeout=60)
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    store.get("late")
except KeyboardInterrupt:
    store.multi_set(["late", "other"], ["wrong", "right"])
    print(store.get("other").decode())
"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == b"right\n"


def test_the_master_waits_for_clients_that_may_start_first():
    port = free_port()
    with pytest.raises(StoreTimeout, match="1/2 clients joined"):
        TCPStore("127.0.0.1", port, 2, True, 0.05)
    with pytest.raises(StoreUnavailable, match=f"127.0.0.1:{port}"):
        TCPStore("127.0.0.1", port, timeout=0.05)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(TCPStore, "localhost", port, 2)
        with TCPStore("localhost", port, 2, True) as master, early.result() as client:
            client.set("key", "value")
            assert (master.get("key"), master.num_keys(), master.host) == (b"value", 1, "localhost")


def test_masters_share_a_port_only_as_tenants():
    with TCPStore("127.0.0.1", 0, is_master=True, multi_tenant=True) as first:
        with pytest.raises(ConfigError, match="Choose another port"):
            TCPStore("127.0.0.1", first.port, is_master=True)
        second = TCPStore("127.0.0.1", first.port, is_master=True, multi_tenant=True)
        first.set("key", "value")
    with second:
        assert second.get("key") == b"value"


def test_a_server_that_gets_no_thread_leaves_only_its_listener_open(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        before = psutil.Process().num_fds()
        with monkeypatch.context() as patch, pytest.raises(RuntimeError):
            patch.setattr(threading.Thread, "start", refuse)
            StoreServer(listener, None)
        assert psutil.Process().num_fds() <= before
        StoreServer(listener, None).close()


def test_a_master_takes_over_a_bound_socket():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()) as store:
        assert (store.port, store.add("n", 1)) == (port, 1)


@pytest.mark.parametrize(
    ("host", "port"), [("localhost", 70000), ("localhost", "1"), ("localhost:1", 1), ("a b", 1)]
)
def test_bad_addresses_are_refused_at_once(host, port):
    with pytest.raises(ConfigError):
        TCPStore(host, port)
