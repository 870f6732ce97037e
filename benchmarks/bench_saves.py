"""`steps()` saving a model and its optimizer's state in the background, in 192 tensors, with steps of 1 s.

The passes of a step sleep, as if they waited for a GPU, so a core is to spare. The optimizer writes to every page.
A step's stall is its time in `steps()` and in the wait before the optimizer's step. It is counted in copies: the
median time, in the same run, to copy the state into memory that is reused. The run has 20 steps, and the last, whose
save cannot overlap with a next step, is left out.

A finished step is redone if it had ended before the fault. The faults are spread evenly over a step: 6 killed workers
on one node, and 4 killed nodes of two. On two nodes each has one worker with the same state, and a spare is started
before each fault. Their memory is the most that one node's holder has had, in copies of the state.
"""

import contextlib
import os
import signal
import time
from statistics import median

import psutil

from benchmarks.launchers import QUICK, scratch_lab
from benchmarks.results import Row
from tests.checkpoints.rig import SECRET
from tests.support.agents import etcd_flags
from tests.support.etcd import EtcdCluster
from tests.support.waiting import wait_until

WORKER_KILLS, NODE_KILLS = (2, 1) if QUICK else (6, 4)
MIB, SIZES_MIB = 768, (256, 2048)
STEPS = 20
ENV = SECRET | {"OMP_NUM_THREADS": "1"}
TRAINING = """
import torch
from elaunch.training import steps

class Optimizer(torch.optim.Optimizer):
    def step(self):
        tell("held", seconds=time.perf_counter() - self.called_at)
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                self.state[weight] = {"first": torch.zeros_like(weight), "second": torch.zeros_like(weight)}
            for tensor in (weight.data, *self.state[weight].values()):
                tensor[::1024] += 1

mib, total = map(int, sys.argv[1:])
model = torch.nn.ParameterList(torch.zeros(mib * 2**18 // 192) for _ in range(64))
optimizer = Optimizer(model.parameters(), {})
if WORLD > 1:
    torch.distributed.init_process_group("gloo")
ended_at = None
for step in steps(total, model=model, optimizer=optimizer):
    began_at = time.perf_counter()
    tell("step", step=step, seconds=began_at - (ended_at or began_at))
    assert all(each[0] == step - 1 for weight in model for each in (weight, *optimizer.state[weight].values()))
    time.sleep(0.97)
    if WORLD > 1:
        torch.distributed.barrier()
    optimizer.called_at = time.perf_counter()
    optimizer.step()
    time.sleep(max(0, began_at + 1 - time.perf_counter()))
    tell("ended", step=step)
    ended_at = time.perf_counter()
tensors = [each.data for weight in model for each in (weight, *optimizer.state[weight].values())]
copies = [each.clone() for each in tensors]
for _ in range(9):
    began_at = time.perf_counter()
    for copy, each in zip(copies, tensors):
        copy.copy_(each)
    tell("copied", seconds=time.perf_counter() - began_at)
    time.sleep(0.5)
"""


def stalls():
    with scratch_lab() as lab:
        agent = lab.run(lab.script(TRAINING), MIB, STEPS, env=ENV)
        copy_s = median(line["seconds"] for line in agent.told("copied"))
        parts = zip(agent.told("step")[1:], agent.told("held")[1:], strict=True)
        copies = [(saving["seconds"] + held["seconds"]) / copy_s for saving, held in parts]
    note = f"a copy takes {copy_s * 1e3:.0f} ms"
    yield Row(f"Stall of a step with {MIB} MiB, median", "copies", median(copies), limit=0.1, note=note)
    yield Row("The longest, the first included", "copies", max(copies), limit=0.5)


class Job:
    def __init__(self, lab, flags, nodes, mib):
        self._lab, self.round, self.most_bytes = lab, 0, 0
        self._command = [f"--nnodes={nodes}", "--max-restarts=100", *flags, lab.script(TRAINING), mib, 10**6]
        for node in [self.add_node() for _ in range(nodes)]:
            node.wait_said("warm starts are ready")

    def add_node(self):
        return self._lab.start(f"--node-name=n{len(self._lab.agents)}", *self._command, env=ENV)

    def told(self, what):
        return [(line, node) for node in self._lab.agents for line in node.told(what, round=self.round)]

    def wait_steps(self, count):
        def steps():
            self.most_bytes = max(self.most_bytes, *map(_held_bytes, self._lab.agents))
            return len({line["step"] for line, _ in self.told("step")})

        wanted = steps() + count
        wait_until(lambda: steps() >= wanted, lambda: self._lab.agents, 120)

    def fault(self, rank, phase_s, strike):
        """Return the finished steps that are redone, and the seconds to the next step."""
        self.wait_steps(7)
        time.sleep(phase_s)
        line, node = next((line, node) for line, node in self.told("step") if line["rank"] == rank)
        struck_at = time.time()
        strike(line["pid"], node)
        finished = max(line["step"] for line, _ in self.told("ended") if line["at"] < struck_at)
        self.round += 1
        wait_until(lambda: len(self.told("step")) >= line["world"], lambda: self._lab.agents, 120)
        first = min(line["step"] for line, _ in self.told("step"))
        return finished + 1 - first, max(line["at"] for line, _ in self.told("step")) - struck_at

    def kill_workers(self, count, nodes=1):
        return [
            self.fault(n % nodes, n / count, lambda pid, _: os.kill(pid, signal.SIGKILL))
            for n in range(count)
        ]

    def kill_nodes(self, count):
        for n in range(count):
            self.add_node().wait_said("warm starts are ready")
            yield self.fault(n % 2, n / count, lambda _, node: node.signal_node(signal.SIGKILL))


def _held_bytes(node):
    """The agent keeps a descriptor of each of its holder's buffers."""
    total = 0
    with contextlib.suppress(OSError, psutil.Error):
        for entry in os.scandir(f"/proc/{node.pid}/fd"):
            total += entry.stat().st_size * ("elaunch-checkpoint" in os.readlink(entry))
    return total


def faults():
    with scratch_lab() as lab:
        redone, _ = zip(*Job(lab, [], 1, MIB).kill_workers(WORKER_KILLS), strict=True)
    yield Row("Finished steps redone after a killed worker, at most", "steps", max(redone), limit=1)
    with scratch_lab() as lab, EtcdCluster(lab.folder) as etcd:
        redone, _ = zip(*Job(lab, etcd_flags(etcd), 2, MIB).kill_nodes(NODE_KILLS), strict=True)
    yield Row("Finished steps redone after a killed node, at most", "steps", max(redone), limit=2)


def sizes():
    for mib in SIZES_MIB:
        with scratch_lab() as lab, EtcdCluster(lab.folder) as etcd:
            job = Job(lab, etcd_flags(etcd), 2, mib)
            job.wait_steps(8)
            redone, times_s = zip(*job.kill_workers(2, nodes=2), strict=True)
        note = f"{max(times_s) * 1024 / mib:.2g} s a GiB; finished steps redone: {max(redone)}"
        yield Row(
            f"{mib} MiB on two nodes, killed worker to the next step, slower of 2",
            "s",
            max(times_s),
            note=note,
        )
        yield Row(f"{mib} MiB on two nodes, a holder's memory", "copies", job.most_bytes / 2**20 / mib)


def run():
    yield from stalls()
    yield from faults()
    yield from sizes()
