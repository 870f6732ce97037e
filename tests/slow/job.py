"""A job in which some ranks are slow, or only look odd. Usage: job.py KIND RANK,RANK [TRAIT...]

Most work is sleep, so that many of these jobs can share a small machine. A slow disk is a pipe with a slow other end.
"""

import gc
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import types

from elaunch.worker import heartbeat

kind, traits = sys.argv[1], sys.argv[3:]
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_odd = str(rank) in sys.argv[2].split(",")
fault = kind if is_odd else None
scale = 25 if "long steps" in traits else 1
LOAD_S, WORK_S = 0.01 * scale, 0.03 * scale
begins_at = float("inf")
chance = random.Random(rank)


def sample_time_s(index):
    if time.time() < begins_at:
        return LOAD_S
    if fault == "stalls":
        return 0.6 if index % 8 == 7 else LOAD_S
    if fault == "blip":
        return LOAD_S * (8 if time.time() < begins_at + 15 else 1)
    return LOAD_S * {"loader": 12, "mild loader": 4}.get(fault, 1)


class Samples:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if fault == "reading":
            os.read(disk, 1)  # reading
        time.sleep(sample_time_s(index))  # the loader
        return [1.0] * 4


class Cycle:
    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(0.4)  # a finalizer


def slow_pipe(is_read):
    reader, writer = os.pipe()

    def serve():
        while True:
            time.sleep(0.12)
            os.write(writer, b".") if is_read else os.read(reader, 65536)

    threading.Thread(target=serve, daemon=True).start()
    return reader if is_read else writer


def beside(code):
    """Runs a process beside this rank, which ends with the round."""
    subprocess.Popen([sys.executable, "-c", f"import os, random, time\n{code}"])


def compute(cpu_s):
    until = time.thread_time() + cpu_s
    while time.thread_time() < until:  # computing
        pass  # computing


def work(step):
    if kind in ("throttled", "shared core", "noise"):
        compute(0.006)
    share = {"uneven": chance.uniform(0.2, 3), "larger": 1.15}.get(fault, 1)
    time.sleep(WORK_S * share)
    if fault == "writing":
        os.write(disk, bytes(65536))  # writing
    elif fault == "collector" and step % 8 == 0:
        gc.collect()  # the collector
    elif fault == "finalizers" and step % 8 == 0:
        Cycle()
        gc.collect(0)
    elif fault == "compiling" and step in (1, 60, 120, 180):
        time.sleep(20 if step == 1 else 4)


def evaluate():
    for _ in range(30):
        time.sleep(0.1)


def after(step):
    if fault == "evaluation" and step % 40 == 0:
        evaluate()
    elif fault == "checks" and step % 10 == 0:
        time.sleep(0.5)
    elif fault == "long checks" and step % 100 == 0:
        time.sleep(5)
    elif fault == "saving" and step % 15 == 0:
        with open("model.pickle", "wb") as file:
            pickle.dump(list(range(1000)), file)
            time.sleep(1)


class State:
    def state_dict(self):
        time.sleep(0.5 if fault == "large state" else 0)
        return {}

    def load_state_dict(self, state):
        pass


batches = map(Samples().__getitem__, range(10**6))
if {"ddp", "device", "gloo"} & set(traits):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    barrier = dist.barrier
else:
    from elaunch.collectives import StoreCollectives

    ranks = StoreCollectives.from_env()

    def barrier():
        ranks.barrier("start")


if "ddp" in traits:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))

    def exchange(step):
        model(torch.ones(4)).sum().backward()

elif "device" in traits:
    # As under NCCL, the collective returns at once, and the rank stops in C code at a later line.
    def exchange(step):
        global pending
        done = dist.all_reduce(torch.ones(4), async_op=True)
        pending = types.SimpleNamespace(item=done.wait, to=done.wait)
        if rank == 0:
            pending.item()

elif "gloo" in traits:

    def exchange(step):
        dist.all_reduce(torch.ones(100_000))

elif "arrays" in traits:
    import numpy as np

    from elaunch.collectives import Group

    group = Group.from_env()

    def exchange(step):
        group.all_reduce(np.ones(50_000))

else:

    def exchange(step):
        if "apart" not in traits:
            ranks.barrier(f"step{step}")


if "steps()" in traits:
    from elaunch.training import steps

    numbers = steps(10**6, state=State())
else:
    numbers = range(1, 10**6)

disk = slow_pipe(fault == "reading") if fault in ("reading", "writing") else None
heap = [[] for _ in range(3_000_000)] if fault == "collector" else None
pending = None
barrier()
begins_at = time.time() + (20 if "late" in traits else 0)
if rank == 0:
    print(f"BEGINS {begins_at}", flush=True)
if "ddp" in traits:
    children = {"num_workers": 1, "multiprocessing_context": "fork"} if "children" in traits else {}
    batches = iter(torch.utils.data.DataLoader(Samples(), **children))
if fault == "throttled":  # as cpulimit does it
    stop, go = (f"os.kill({os.getpid()}, {number})" for number in (int(signal.SIGSTOP), int(signal.SIGCONT)))
    beside(f"while True: {stop}; time.sleep(0.045); {go}; time.sleep(0.005)")
elif fault == "shared core":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    beside("while True: pass")
    os.nice(12)
elif fault == "noise":
    burst = "until = time.time() + random.uniform(0, 1)\n while time.time() < until: pass"
    beside(f"while True:\n time.sleep(random.uniform(0, 4)); {burst}")
elif fault == "preparing":
    time.sleep(35)

for step in numbers:
    if fault != "server":
        next(batches)
        if pending:
            pending.to()
        work(step)
    exchange(step)
    if "silent" not in traits and "steps()" not in traits and fault != "server":
        heartbeat(step)
    after(step)
