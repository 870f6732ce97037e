"""The processes of the array benchmark. Prints one JSON object of times in microseconds."""

import json
import multiprocessing
import os
import signal
import statistics
import time
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from elaunch.collectives import Group, Unavailable
from elaunch.store import PrefixStore, TCPStore

BLOCKS = 7
REPEATS = {2**12: 200, 2**20: 30, 2**26: 1}  # in a block, by size in bytes
LINKS = {"shared": ("0", "0"), "tcp": ("1", "0"), "encrypted": ("1", "1")}  # TCP only, encrypted
KEY = os.urandom(32)
fork = multiprocessing.get_context("fork")


def open_stores(rank, ports):
    timeout = timedelta(seconds=60)
    ours_port, theirs_port = (0, 0) if rank == 0 else ports.get(timeout=60)
    ours = TCPStore("127.0.0.1", ours_port, None, rank == 0, timeout, key=KEY)
    theirs = dist.TCPStore("127.0.0.1", theirs_port, None, rank == 0, timeout)
    if rank == 0:
        ports.put((ours.port, theirs.port))
    return ours, theirs


def time_all_reduces(rank, calls, line_up):
    times = {}
    for size_bytes, repeats in REPEATS.items():
        tensor = torch.empty(size_bytes // 4)
        blocks = {name: [] for name in calls}
        for _ in range(BLOCKS + 1):
            for name, all_reduce in calls.items():
                tensor.fill_(2.0**-120 * (rank + 1))  # doubles with each call, and stays a normal number
                line_up()
                started = time.perf_counter()
                for _ in range(repeats):
                    all_reduce(tensor)
                blocks[name].append((time.perf_counter() - started) / repeats * 1e6)
                assert tensor.min() == tensor.max() == 3 * 2.0 ** (repeats - 121)
        times |= {f"{name} {size_bytes}": statistics.median(each[1:]) for name, each in blocks.items()}
    return times


def run_rank(rank, ports, killed_at, results):
    torch.set_num_threads(1)
    ours, theirs = open_stores(rank, ports)
    dist.init_process_group("gloo", store=theirs, rank=rank, world_size=2, timeout=theirs.timeout)
    groups = {}
    for name, (tcp_only, encrypt) in LINKS.items():
        os.environ.update(ELAUNCH_LINK_TCP_ONLY=tcp_only, ELAUNCH_LINK_ENCRYPT=encrypt)
        groups[name] = Group(PrefixStore(name, ours), rank, 2, 60, key=KEY)
    calls = {name: group.all_reduce for name, group in groups.items()} | {"gloo": dist.all_reduce}
    times = time_all_reduces(rank, calls, groups["shared"].barrier)
    groups["tcp"].barrier()
    ours.set(f"past the barrier {rank}", "")
    if rank == 1:
        ours.wait(["past the barrier 0"])  # or the kill could take our last message with it
        killed_at.value = time.monotonic()
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        while True:
            groups["tcp"].barrier()
    except Unavailable:
        results.put(times | {"death": (time.monotonic() - killed_at.value) * 1e6})


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results = fork.Queue()
    work = partial(run_rank, ports=fork.Queue(), killed_at=fork.RawValue("d"), results=results)
    for rank in range(2):
        fork.Process(target=work, args=(rank,), daemon=True).start()
    print(json.dumps(results.get(timeout=150)))


if __name__ == "__main__":
    main()
