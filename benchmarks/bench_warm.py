"""An unmodified DDP script with two workers loses one to SIGKILL or to an exception, under elaunch and under torchrun.

The script trains a small model over gloo, saves a checkpoint every 50 steps and resumes from it. A restart is
timed from the kill until every rank has finished its next optimizer step. The ranks are killed in turn: 50 times
under elaunch, once its template is ready, and 15 times under torchrun. A restart is clean when it took one round
and was blamed on the kill. Two nodes are two agents on this host, with one worker each: elaunch's meet in etcd,
and torchrun's in its own c10d store. torchrun polls every 10 ms and has `TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1`,
without which most of its restarts fail. Exceptions are raised 5 times under each launcher, and timed from the `raise`.

The first round is timed from launch to the first step, 15 times in turns with `--warm off`. Memory is RSS, of all of a
node's templates together with what its idle forks do not share, beside that of one worker that was started cold.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.launchers import QUICK
from benchmarks.results import Row
from benchmarks.warm_job import running
from elaunch.worker.template.forks.wire import IDLE_TITLE
from tests.support.etcd import EtcdCluster

KILLS, PEER_KILLS = (10, 1) if QUICK else (50, 15)
EXCEPTIONS = 1 if QUICK else 5
LAUNCHES = 1 if QUICK else 15
BETWEEN_KILLS_S = 0.3


def restart_times_ms(job, kills):
    times_ms = []
    for _ in range(kills):
        time.sleep(BETWEEN_KILLS_S)
        times_ms.append(job.kill() * 1e3)
    return times_ms


def restarts(where, nodes, min_ratio, etcd=None):
    with running("elaunch", nodes, etcd) as job:
        job.wait_for_templates()
        ours, clean = restart_times_ms(job, KILLS), job.clean_restarts()
    with running("torchrun", nodes) as job:
        peer = restart_times_ms(job, PEER_KILLS)
    work = f"Killed worker to next DDP step, {where}"
    yield Row(f"{work}, median", "ms", median(ours), median(peer), "torchrun", min_ratio=min_ratio)
    yield Row(
        f"{work}, slowest of {KILLS}",
        "ms",
        max(ours),
        max(peer),
        "torchrun",
        note=f"torchrun: of {PEER_KILLS}",
    )
    yield Row(f"Clean DDP restarts, {where}", f"of {KILLS}", clean, higher_is_better=True, limit=KILLS)


def exceptions():
    times_ms = {}
    for launcher in ("elaunch", "torchrun"):
        with running(launcher) as job:
            if launcher == "elaunch":
                job.wait_for_templates()
            times_ms[launcher] = [job.raise_exception() * 1e3 for _ in range(EXCEPTIONS)]
    ours, peer = map(median, times_ms.values())
    note = f"slowest {max(times_ms['elaunch']):,.0f} ms"
    yield Row(
        "Exception to next DDP step, one node, median", "ms", ours, peer, "torchrun", min_ratio=15, note=note
    )


def memory():
    with running("elaunch") as job:
        job.wait_for_templates()
        templates = job.templates()
        template_mib = sum(process.memory_info().rss for process in templates) / 2**20
        idle = [p for p in job.agents[0].tree() if IDLE_TITLE in p.cmdline()]
        template_mib += sum(process.memory_full_info().uss for process in idle) / 2**20
        worker_mib = min(psutil.Process(pid).memory_info().rss for pid in job.pids()) / 2**20
    note = f"{len(templates)} on the node, and {len(idle)} idle forks"
    yield Row("Memory of the template", "MiB", template_mib, worker_mib, "one worker", min_ratio=1, note=note)


def first_round():
    def launch_s(mode):
        with running("elaunch", flags=[f"--warm={mode}"]) as job:
            return job.launch_s

    learning, plain = zip(*((launch_s("auto"), launch_s("off")) for _ in range(LAUNCHES)), strict=True)
    note = f"runs with --warm off took {min(plain):.2f} to {max(plain):.2f} s"
    yield Row(
        "Launch to first DDP step",
        "s",
        median(learning),
        median(plain),
        "--warm off",
        min_ratio=0.95,
        note=note,
    )


def run():
    yield from restarts("one node", 1, 35)
    yield from exceptions()
    with tempfile.TemporaryDirectory() as folder, EtcdCluster(Path(folder)) as etcd:
        yield from restarts("two nodes", 2, 10, etcd)
    yield from memory()
    yield from first_round()
