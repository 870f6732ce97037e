"""Elastic training in numpy: nodes may come, go and die, and the result stays the same.

    elaunch --nnodes 1:4 --nproc-per-node 2 --max-restarts 3 \\
        --rdzv-backend etcd --rdzv-endpoint localhost --rdzv-id demo examples/elastic_numpy.py checkpoints

Three habits make that work. Each step's batch depends on the step alone, and is cut into shards by the current
world size. `should_stop()` saves the last step before a planned change. Checkpoints are named by their step, so a
worker that wakes from a freeze cannot replace a newer one.
"""

import argparse
import os
from pathlib import Path

import numpy as np

from elaunch.collectives import Group
from elaunch.worker import heartbeat, should_stop

SAMPLES, FEATURES, BATCH, LEARNING_RATE = 4096, 32, 128, 0.01

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="for checkpoints; every node must reach it")
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--save-every", type=int, default=1000)
options = parser.parse_args()


def shard(step, rank, world_size):
    epoch, position = divmod(step * BATCH, SAMPLES)
    return np.random.default_rng(epoch).permutation(SAMPLES)[position : position + BATCH][rank::world_size]


def save(step, weights):
    partial = options.folder / f"round-{os.environ['ELAUNCH_ROUND']}.npy"
    np.save(partial, weights)
    partial.replace(options.folder / f"step-{step:09}.npy")
    for old in sorted(options.folder.glob("step-*"))[:-2]:
        old.unlink(missing_ok=True)


data = np.random.default_rng(0)
inputs = data.normal(size=(SAMPLES, FEATURES))
targets = inputs @ data.normal(size=FEATURES) + data.normal(size=SAMPLES)

group = Group.from_env()
done, weights = np.array(0), np.zeros(FEATURES)
if group.rank == 0:  # one reader, so that all ranks start from the same checkpoint
    options.folder.mkdir(exist_ok=True)
    if latest := max(options.folder.glob("step-*"), default=None):
        done, weights = np.array(int(latest.stem[5:])), np.load(latest)
    print(f"{group.world_size} workers start at step {done}")
group.broadcast(done)
group.broadcast(weights)

for step in range(done + 1, options.steps + 1):
    mine = shard(step, group.rank, group.world_size)
    gradient = inputs[mine].T @ (inputs[mine] @ weights - targets[mine])
    weights -= LEARNING_RATE * group.all_reduce(gradient, "sum") / BATCH
    heartbeat(step)
    stopping = should_stop()  # true on every rank at the same step
    if group.rank == 0 and (stopping or step % options.save_every == 0 or step == options.steps):
        save(step, weights)
        print(f"saved step {step}: loss {np.mean((inputs @ weights - targets) ** 2):.6f}")
    if stopping:
        break
