"""The workers' store beside torch's `TCPStore` (libuv), both served from a separate process on loopback.

`get` reads 64 bytes from one client. The collectives run back to back on 16 processes, with 64 bytes each;
torch's `all_gather` is `_StoreCollectives`, and its barrier is the store's own `barrier`, the faster of its
two. Both stores take turns in 15 blocks, and the figure is the median block. elaunch's authenticates,
and moves clients on the server's host to a Unix socket; "TCP only" turns that off, as for other hosts.

For memory, two ranks' requests for a million collectives of all kinds are pipelined to a server, and its
resident size at the end is compared with that after the first 10,000.
"""

import json
import socket
import subprocess
import sys
import time

import psutil

from benchmarks.results import Row
from elaunch import codec
from elaunch.store.connection import Connection
from elaunch.store.requests import DONE, CollectiveCall, Reply

SERVER = """
import socket, sys
from elaunch.store.server import StoreServer
listener = socket.create_server(("127.0.0.1", 0))
StoreServer(listener, None)
print(listener.getsockname()[1], flush=True)
sys.stdin.read()
"""
# The collective, whether the first rank is its root, each rank's values, and what the second one gets.
COLLECTIVES = [
    ("barrier", False, [], [], []),
    ("broadcast", True, [b"a"], [], [b"a"]),
    ("scatter", True, [b"a", b"b"], [], [b"b"]),
    ("all_gather", False, [b"a"], [b"b"], [b"a", b"b"]),
    ("all_sum", False, [b"\1"], [b"\2"], [b"\3"]),
]
BATCH = 500


def run_collectives(sock, start, stop):
    for first in range(start, stop, BATCH):
        requests, expected = [], []
        for number in range(first, first + BATCH):
            collective, is_root, first_values, second_values, result = COLLECTIVES[number % len(COLLECTIVES)]
            requests.append(CollectiveCall(f"key{number}", collective, 0, 2, is_root, False, first_values))
            requests.append(CollectiveCall(f"key{number}", collective, 1, 2, False, True, second_values))
            expected += [DONE, Reply(result)]
        sock.sendall(b"".join(map(codec.frame, requests)))
        answers = b"".join(map(codec.frame, expected))
        assert sock.recv(len(answers), socket.MSG_WAITALL) == answers


def server_growth_mib():
    with (
        subprocess.Popen(
            [sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as server,
        socket.create_connection(("127.0.0.1", int(server.stdout.readline()))) as sock,
    ):
        Connection(sock).authenticate(None, "the benchmark's server", time.monotonic() + 60, tcp_only=True)
        sock.setblocking(True)
        run_collectives(sock, 0, 10_000)
        before = psutil.Process(server.pid).memory_info().rss
        run_collectives(sock, 10_000, 1_000_000)
        return (psutil.Process(server.pid).memory_info().rss - before) / 2**20


def run():
    times = json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.store_ranks"], timeout=180))
    for work, name, min_ratio in [
        ("Store `get`", "get", 1),
        ("Store `all_gather`, 16 processes", "all_gather", 2),
        ("Store barrier, 16 processes", "barrier", 1 / 1.5),
    ]:
        yield Row(work, "µs", times[name], times[f"torch {name}"], "TCPStore", min_ratio=min_ratio)
        yield Row(f"{work}, TCP only", "µs", times[f"tcp {name}"], times[f"torch {name}"], "TCPStore")
    yield Row("Store server's growth over a million collectives", "MiB", server_growth_mib(), limit=1)
