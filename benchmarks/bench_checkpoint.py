"""`elaunch.checkpoint` with 256 MiB a rank, in 64 tensors, and no storage.

The stall is the time inside `save()`, beside a copy of the same tensors into memory that is reused. They take turns 15
times after a warm-up, and each figure is the median.

For lost steps, two nodes with one worker each save after every step of 1 s. A third is a spare. Faults are spread
evenly over a step: 6 killed workers, and 4 killed nodes. A step that was under way counts as lost. "To the next step"
ends when every rank has loaded its state and begins to work again.
"""

import os
import signal
import time
from statistics import median

from benchmarks.launchers import QUICK, scratch_lab
from benchmarks.results import Row
from tests.checkpoints.rig import SECRET
from tests.support.agents import etcd_flags
from tests.support.etcd import EtcdCluster
from tests.support.waiting import wait_until

WORKER_KILLS, NODE_KILLS = (2, 2) if QUICK else (6, 4)
STATE = """
import torch
from elaunch import checkpoint
def new_state():
    return {f"layer{number}": torch.ones(2**20) for number in range(64)}
"""
STALL = """
state, copies = new_state(), new_state()
for step in range(20):
    time.sleep(0.2)
    began_at = time.perf_counter()
    for name, tensor in state.items():
        copies[name].copy_(tensor)
    copied_at = time.perf_counter()
    checkpoint.save(step, state)
    if step >= 5:
        tell("timed", copy_ms=1e3 * (copied_at - began_at), save_ms=1e3 * (time.perf_counter() - copied_at))
"""
TRAINING = """
torch.distributed.init_process_group("gloo")
saved = checkpoint.latest()
step, state = (saved.step, saved.load()) if saved else (0, new_state())
assert all(tensor[0] == step + 1 for tensor in state.values())
while True:
    tell("step", step=(step := step + 1))
    time.sleep(1)
    for tensor in state.values():
        tensor[0] += 1
    torch.distributed.barrier()
    checkpoint.save(step, state)
"""


def stall():
    with scratch_lab() as lab:
        timed = lab.run(lab.script(STATE + STALL), env={"OMP_NUM_THREADS": "1"}).told("timed")
    ours, plain = (median(line[key] for line in timed) for key in ("save_ms", "copy_ms"))
    return Row("Stall of a save", "ms", ours, plain, "a plain copy", min_ratio=1 / 1.5)


class Job:
    def __init__(self, lab, etcd):
        self._lab = lab
        self._command = ["--nnodes=2", "--max-restarts=100", *etcd_flags(etcd), lab.script(STATE + TRAINING)]
        self.nodes = [self.add_node() for _ in range(2)]

    def add_node(self):
        name = f"--node-name=n{len(self._lab.agents)}"
        return self._lab.start(name, *self._command, env=SECRET | {"OMP_NUM_THREADS": "1"})

    def steps(self, round):
        return [(line, node) for node in self._lab.agents for line in node.told("step", round=round)]

    def fault(self, round, rank, phase_s, strike):
        """The steps lost, and the seconds to the next step."""
        known = max(8, len(self.steps(round)))  # the first saves of a round reserve its memory
        wait_until(lambda: len(self.steps(round)) >= known + 2, lambda: self._lab.agents)
        time.sleep(phase_s)
        line, node = next((line, node) for line, node in self.steps(round) if line["rank"] == rank)
        struck_at = time.time()
        strike(line["pid"], node)
        wait_until(lambda: len(self.steps(round + 1)) >= 2, lambda: self._lab.agents)
        begun = max(line["step"] for line, _ in self.steps(round))
        first = min(line["step"] for line, _ in self.steps(round + 1))
        resumed_at = max(line["at"] for line, _ in self.steps(round + 1) if line["step"] == first)
        return begun - first + 1, resumed_at - struck_at


def faults():
    with scratch_lab() as lab, EtcdCluster(lab.folder) as etcd:
        job, workers, nodes = Job(lab, etcd), [], []
        for node in job.nodes:
            node.wait_said("warm starts are ready")
        for n in range(WORKER_KILLS):
            workers.append(job.fault(n, n % 2, n / WORKER_KILLS, lambda pid, _: os.kill(pid, signal.SIGKILL)))
        for n in range(NODE_KILLS):
            job.add_node().wait_said("warm starts are ready")
            nodes.append(
                job.fault(
                    WORKER_KILLS + n, n % 2, n / NODE_KILLS, lambda _, node: node.signal_node(signal.SIGKILL)
                )
            )
    for what, results, limit in (("worker", workers, 1), ("node", nodes, 2)):
        lost, times_s = zip(*results, strict=True)
        yield Row(f"Steps lost to a killed {what}, at most", "steps", max(lost), limit=limit)
        yield Row(
            f"Killed {what} to the next step, slowest",
            "s",
            max(times_s),
            limit=0.5 if what == "worker" else None,
            note=f"median {median(times_s):.2g} s",
        )


def run():
    yield stall()
    yield from faults()
