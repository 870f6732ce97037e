"""Large jobs, with default settings. Every run counts, and each time is that of the slowest.

**First rounds** form on a real etcd. Simulated nodes run the real protocol, driver and etcd client, each with its
own port and connections, and start no workers. They share a few processes, and those share the cores with etcd. The
time runs from the moment that all start until the last knows its rank. Requests count everything but keep-alives,
which go by time. A round that has not formed after three times its target, or that ends before
every node is in it, counts as that long.

**The pause** stops etcd with SIGSTOP under real agents, each with a sleeping worker, and then waits two leases more.

**Traffic** is counted in the simulator, through a restart and an outage of two leases. The bytes are the keys and
values that the coordinator sends to a member other than the lead for the restart.
"""

import asyncio
import gc
import multiprocessing
import queue
import signal
import statistics
import sys
import time

import psutil

from benchmarks.launchers import OURS, QUICK, scratch_lab, workers_up
from benchmarks.results import Row
from elaunch.agent.host import lift_descriptor_limit
from elaunch.rendezvous.coordinators.etcd import EtcdCoordinator
from elaunch.rendezvous.protocol.records import Size
from elaunch.rendezvous.protocol.settings import Settings, default_lease_ttl_s
from tests.simulation.scale import measure
from tests.support.agents import etcd_flags
from tests.support.etcd import EtcdCluster
from tests.support.nodes import BareNode

ROUNDS = {1024: (20, 6), 4096: (5, 40)}  # by nodes: the runs, and the target in seconds
NODES_A_PROCESS = 1024  # each needs about a dozen descriptors
AGENTS, PAUSE_S = 60, 30
SLEEPER = """printf 'TOLD {"what": "up", "round": 0, "rank": %s, "world": %s, "pid": %s, "at": %s}\\n' \
$RANK $WORLD_SIZE $$ $(date +%s.%N); exec sleep 1000"""


class Counting(EtcdCoordinator):
    requests = 0

    def _post(self, path, *arguments, **options):
        Counting.requests += path != "lease/keepalive"
        return super()._post(path, *arguments, **options)

    def watch(self, *arguments):
        Counting.requests += 1
        return super().watch(*arguments)


async def join(endpoint, size, names, all_loaded, results):
    shared = {"size": Size(size, size), "coordinator": "etcd", "lease_ttl_s": default_lease_ttl_s(size)}
    nodes = [BareNode(endpoint, Settings("job", name=name, **shared), Counting) for name in names]
    all_loaded.wait()
    began_at = time.time()
    running = asyncio.gather(*(node.run() for node in nodes))
    starts = [await node.starts.get() for node in nodes]
    for end in {start.job.last_end for start in starts} - {None}:
        print(f"round {end.round} of {size:,} nodes ended: {end.detail}", file=sys.stderr)
    results.put((began_at, time.time(), Counting.requests, [(s.job.round, s.group_rank) for s in starts]))
    await running  # the other processes' nodes still need ours


def share(*arguments):
    gc.disable()  # a real agent's heap is a five-hundredth of this one
    asyncio.run(join(*arguments))


def form_round(nodes, patience_s):
    """The seconds, and the requests a node. The latter is None if the round did not form."""
    lift_descriptor_limit()
    context, count = multiprocessing.get_context("fork"), max(2, nodes // NODES_A_PROCESS)
    with scratch_lab() as lab, EtcdCluster(lab.folder) as etcd:
        names = [f"gpu-node-{n:04}" for n in range(nodes)]
        all_loaded, results = context.Barrier(count), context.Queue()
        processes = [
            context.Process(target=share, args=(etcd.endpoint, nodes, names[n::count], all_loaded, results))
            for n in range(count)
        ]
        try:
            for process in processes:
                process.start()
            began, ended, requests, starts = zip(
                *(results.get(timeout=patience_s) for _ in processes), strict=True
            )
        except queue.Empty:
            return patience_s, None
        finally:
            for process in processes:
                process.kill()
    rounds, ranks = zip(*(start for taken in starts for start in taken), strict=True)
    if any(rounds):
        return patience_s, None
    assert sorted(ranks) == list(range(nodes)), "the round's ranks are not dense"
    return max(ended) - min(began), sum(requests) / nodes


def first_rounds(nodes):
    runs, limit_s = ROUNDS[nodes]
    times_s, requests = zip(
        *(form_round(nodes, 3 * limit_s) for _ in range(1 if QUICK else runs)), strict=True
    )
    counts = list(filter(None, requests))
    note = f"{len(counts)} of {len(times_s)} formed; median {statistics.median(times_s):.3g} s"
    if counts:
        note += f"; {statistics.median(counts):.1f} requests a node"
    return Row(f"First round of {nodes:,} nodes", "s", max(times_s), limit=limit_s, note=note)


def pause_of_etcd():
    with scratch_lab() as lab, EtcdCluster(lab.folder) as etcd:
        since, flags = (
            time.time(),
            [f"--nnodes={AGENTS}", *etcd_flags(etcd), "--no-python", "sh", "-c", SLEEPER],
        )
        agents = [lab.spawn(*OURS, *flags) for _ in range(AGENTS)]
        workers = workers_up(agents, AGENTS, since, 300)
        assert workers, agents[0]
        etcd.members[0].process.send_signal(signal.SIGSTOP)
        time.sleep(PAUSE_S)
        sockets = sum(len(psutil.Process(agent.pid).net_connections()) for agent in agents)
        etcd.members[0].process.send_signal(signal.SIGCONT)
        time.sleep(2 * default_lease_ttl_s(AGENTS))
        kept = sum(psutil.pid_exists(worker["pid"]) for worker in workers)
    work = f"Workers of {AGENTS} real agents that outlive a {PAUSE_S} s pause of etcd"
    return Row(
        work, "workers", kept, higher_is_better=True, limit=AGENTS, note=f"{sockets} sockets at its end"
    )


def traffic():
    nodes = 2000 if QUICK else 10_000
    small, large = measure(1000), measure(nodes)
    yield Row(
        f"Messages from other nodes, on the busiest of {nodes:,}", "a second", large.busiest_second, limit=100
    )
    yield Row(
        f"Bytes that a member receives for a round, at {nodes:,} nodes over those at 1,000",
        "times",
        large.round_bytes / small.round_bytes,
        limit=1.1,
        note=f"on average {large.round_bytes:,.0f} and {small.round_bytes:,.0f}; "
        f"at most {large.most_round_bytes:,} and {small.most_round_bytes:,}",
    )


def run():
    yield from map(first_rounds, ROUNDS)
    yield pause_of_etcd()
    yield from traffic()
