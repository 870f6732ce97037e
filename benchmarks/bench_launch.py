"""Launch and supervision, with workers that import nothing.

Launch times are medians of 9 runs, taken in turns with torchrun. Memory is the summed RSS of every process but the
4 workers, and idle CPU is their share of one core over 20 s. The restart is the median of 15 kills of one of
4 workers on two nodes, until the last new worker runs; elaunch is on etcd with `--warm off`, and torchrun on c10d
(its etcd back ends need etcd's retired v2 API) with `--monitor-interval 0.01`.
"""

import os
import signal
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.launchers import ANNOUNCE, OURS, QUICK, TORCHRUN, scratch_lab, seconds_until_up, workers_up
from benchmarks.results import Row
from tests.support.agents import embedded_flags, etcd_flags
from tests.support.etcd import EtcdCluster

LAUNCHES, KILLS, IDLE_S = (3, 4, 5) if QUICK else (9, 15, 20)
SLEEPER = ANNOUNCE + "time.sleep(1000)"


def launch_s(lab, launcher):
    command = [*launcher, "--nproc-per-node=4", lab.script("", prelude="")]
    began = time.perf_counter()
    subprocess.run(["timeout", "60", *command], cwd=lab.folder, env=lab.env, check=True, capture_output=True)
    return time.perf_counter() - began


def cpu_s(processes):
    """From the scheduler's nanosecond counters, since clock ticks are too coarse for an idle process."""
    paths = [path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")]
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def footprint(launcher):
    with scratch_lab() as lab:
        agent = lab.spawn(*launcher, "--nproc-per-node=4", lab.script(SLEEPER, prelude=""))
        workers = {worker["pid"] for worker in agent.wait_told("up", 4)}
        time.sleep(1)
        helpers = [process for process in agent.tree() if process.pid not in workers]
        before_s = cpu_s(helpers)
        time.sleep(IDLE_S)
        return sum(p.memory_info().rss for p in helpers) / 2**20, 100 * (cpu_s(helpers) - before_s) / IDLE_S


def restart_s(launcher, *flags):
    with scratch_lab() as lab:
        shared = [
            "--nnodes=2",
            "--nproc-per-node=2",
            "--max-restarts=100",
            *flags,
            lab.script(SLEEPER, prelude=""),
        ]
        since, agents, times_s = time.time(), [lab.spawn(*launcher, *shared) for _ in range(2)], []
        for kill in range(KILLS):
            workers = workers_up(agents, 4, since, 60)
            time.sleep(0.5)
            since = time.time()
            os.kill(next(worker["pid"] for worker in workers if worker["rank"] == kill % 4), signal.SIGKILL)
            times_s.append(seconds_until_up(agents, 4, since))
        return statistics.median(times_s)


def run():
    with scratch_lab() as lab:
        pairs = [(launch_s(lab, OURS), launch_s(lab, TORCHRUN)) for _ in range(LAUNCHES)]
    ours, peer = map(statistics.median, zip(*pairs, strict=True))
    yield Row("Launch to exit, 4 no-op workers", "s", ours, peer, "torchrun", min_ratio=8)
    (our_mib, our_cpu), (peer_mib, peer_cpu) = footprint(OURS), footprint(TORCHRUN)
    yield Row("Memory of the agent and its helpers", "MiB", our_mib, peer_mib, "torchrun", min_ratio=4)
    yield Row("CPU while idle", "%", our_cpu, peer_cpu, "torchrun", limit=0.2)
    with scratch_lab() as lab, EtcdCluster(lab.folder) as etcd:
        ours = restart_s(OURS, "--warm=off", *etcd_flags(etcd))
    peer = restart_s(TORCHRUN, "--monitor-interval=0.01", *embedded_flags())
    yield Row("Killed worker to all respawned, 2 nodes", "s", ours, peer, "torchrun", min_ratio=8)
