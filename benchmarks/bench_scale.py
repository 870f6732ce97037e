"""Forming one round on a real etcd, with default settings.

Simulated agents run the real protocol, driver and etcd client, each with its own connections, and start no
workers. They share two processes, and those share the cores with etcd. The time runs from the moment that all
start until the last knows its rank. Requests count everything but keep-alives, which go by time.

Each figure is the median of 7 runs, and a round that has not formed after 30 s counts as 30 s. That happens when
the cores fall so far behind that renewals are late: every member then asks every other to confirm the round, and
two processes cannot ask a million questions.
"""

import asyncio
import gc
import multiprocessing
import queue
import random
import statistics
import time

from benchmarks.launchers import scratch_lab
from benchmarks.results import Row
from elaunch.agent.host import lift_descriptor_limit
from elaunch.endpoints import parse_endpoints
from elaunch.etcd.gateway import Credentials
from elaunch.net.calls import Peers
from elaunch.rendezvous.coordinators.etcd import EtcdCoordinator
from elaunch.rendezvous.driver import Driver
from elaunch.rendezvous.protocol.messages import Prepare, Prepared, StartRound
from elaunch.rendezvous.protocol.participant import Participant
from elaunch.rendezvous.protocol.records import Size
from elaunch.rendezvous.protocol.settings import Settings
from tests.support.etcd import EtcdCluster

PROCESSES = 2
RUNS = 7
PATIENCE_S = 30


class Counting(EtcdCoordinator):
    requests = 0

    def _post(self, path, *arguments, **options):
        Counting.requests += path != "lease/keepalive"
        return super()._post(path, *arguments, **options)

    def watch(self, *arguments):
        Counting.requests += 1
        return super().watch(*arguments)


def simulated_agent(endpoint, settings, seats):
    def perform(command):
        if isinstance(command, Prepare):
            driver.post(Prepared("127.0.0.1", 1, 2, 3))  # nothing listens on these ports
        elif isinstance(command, StartRound):
            seats.put_nowait((command.job.round, command.group_rank))

    coordinator = Counting(parse_endpoints(endpoint), Credentials())
    driver = Driver(Participant(settings, random.Random()), coordinator, Peers(None, print), perform)
    return driver


async def join(endpoint, nodes, names, start_at, results):
    seats = asyncio.Queue()
    drivers = [
        simulated_agent(endpoint, Settings("job", Size(nodes, nodes), "etcd", name=n), seats) for n in names
    ]
    await asyncio.sleep(start_at - time.time())
    running = asyncio.gather(*(driver.run() for driver in drivers))
    taken = [await seats.get() for _ in drivers]
    results.put((time.time() - start_at, Counting.requests, taken))
    await running  # the other process's nodes still need ours


def share(*arguments):
    gc.disable()  # a real agent's heap is a five-hundredth of this one
    asyncio.run(join(*arguments))


def form_round(nodes):
    """The seconds, and the requests a node. The latter is None if the round did not form."""
    lift_descriptor_limit()
    context = multiprocessing.get_context("spawn")
    with scratch_lab() as lab, EtcdCluster(lab.folder) as etcd:
        names, start_at, results = (
            [f"gpu-node-{n:04}" for n in range(nodes)],
            time.time() + 2.5,
            context.Queue(),
        )
        processes = [
            context.Process(target=share, args=(etcd.endpoint, nodes, names[n::PROCESSES], start_at, results))
            for n in range(PROCESSES)
        ]
        try:
            for process in processes:
                process.start()
            times_s, requests, seats = zip(*(results.get(timeout=PATIENCE_S) for _ in processes), strict=True)
        except queue.Empty:
            return PATIENCE_S, None
        finally:
            for process in processes:
                process.kill()
    assert sorted(seat for taken in seats for seat in taken) == [(0, rank) for rank in range(nodes)]
    return max(times_s), sum(requests) / nodes


def run():
    for nodes in (64, 256, 1024):
        times_s, requests = zip(*(form_round(nodes) for _ in range(RUNS)), strict=True)
        time_s, counts = statistics.median(times_s), list(filter(None, requests))
        note = f"{len(counts)} of {RUNS} formed; slowest {max(times_s):.3g} s"
        if counts:
            note += f"; {statistics.median(counts):.1f} requests a node"
        yield Row(
            f"First round of {nodes:,} nodes", "s", time_s, limit=6 if nodes == 1024 else None, note=note
        )
