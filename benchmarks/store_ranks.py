"""The processes of the store benchmark. Prints one JSON object of median times in microseconds."""

import itertools
import json
import multiprocessing
import os
import random
import socket
import statistics
import threading
import time
from datetime import timedelta

import torch.distributed as dist

from elaunch.collectives import StoreCollectives
from elaunch.store import TCPStore
from elaunch.store.server import StoreServer

RANKS = 16
BLOCKS = 15
TIMEOUT = timedelta(seconds=60)
KEY = os.urandom(32)
VALUE = "x" * 64
fork = multiprocessing.get_context("fork")


class RemoteStore(TCPStore):
    _tcp_only = True


def serve(ports):
    listener = socket.create_server(("127.0.0.1", 0))
    StoreServer(listener, KEY)
    theirs = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=TIMEOUT)
    ports.put((listener.getsockname()[1], theirs.port))
    threading.Event().wait(300)


def median_times_us(calls, repeats, before_block):
    """Times the calls in turn, block after block, so that each meets the same machine."""
    numbers, times = itertools.count(), {name: [] for name in calls}
    order = random.Random(0)  # the same on every rank
    for _ in range(BLOCKS + 1):
        for name, call in order.sample(list(calls.items()), len(calls)):
            keys = [f"key{next(numbers)}" for _ in range(repeats)]
            before_block()
            started = time.perf_counter()
            for key in keys:
                call(key)
            times[name].append((time.perf_counter() - started) / repeats * 1e6)
    return {name: statistics.median(blocks[1:]) for name, blocks in times.items()}


def run_rank(rank, ports, gate, results):
    ours = TCPStore("127.0.0.1", ports[0], timeout=TIMEOUT, key=KEY)
    remote = RemoteStore("127.0.0.1", ports[0], timeout=TIMEOUT, key=KEY)
    remote_ranks = StoreCollectives(remote, rank, RANKS)
    theirs = dist.TCPStore("127.0.0.1", ports[1], timeout=TIMEOUT)
    our_ranks, their_ranks = StoreCollectives(ours, rank, RANKS), dist._StoreCollectives(theirs, rank, RANKS)
    assert our_ranks.all_gather("check", str(rank)) == their_ranks.all_gather("check", str(rank))
    collectives = {
        "all_gather": lambda key: our_ranks.all_gather(key, VALUE),
        "tcp all_gather": lambda key: remote_ranks.all_gather(key, VALUE),
        "torch all_gather": lambda key: their_ranks.all_gather(key, VALUE),
        "barrier": our_ranks.barrier,
        "tcp barrier": remote_ranks.barrier,
        "torch barrier": lambda key: theirs.barrier(key, RANKS),
    }
    times = median_times_us(collectives, 80, lambda: gate.wait(60))
    if rank == 0:
        for store in (ours, theirs):
            store.set("key", VALUE)
        gets = {
            "get": lambda _: ours.get("key"),
            "tcp get": lambda _: remote.get("key"),
            "torch get": lambda _: theirs.get("key"),
        }
        results.put(times | median_times_us(gets, 300, lambda: None))
    gate.wait(60)


def main():
    queue, gate = fork.Queue(), fork.Barrier(RANKS)
    fork.Process(target=serve, args=(queue,), daemon=True).start()
    ports = queue.get(timeout=60)
    for rank in range(RANKS):
        fork.Process(target=run_rank, args=(rank, ports, gate, queue), daemon=True).start()
    print(json.dumps(queue.get(timeout=120)))


if __name__ == "__main__":
    main()
