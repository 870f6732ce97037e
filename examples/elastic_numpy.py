"""Elastic training in numpy: nodes may come, go and die, and the result stays the same.

    elaunch --nnodes 1:4 --nproc-per-node 2 --max-restarts 3 --checkpoint-dir checkpoints \\
        --rdzv-backend etcd --rdzv-endpoint localhost --rdzv-id demo examples/elastic_numpy.py

Each step's batch depends on the step alone, and is cut into shards by the current world size. All ranks have the
same weights, so only rank 0 saves them, and they load at any size. Give every node the same ELAUNCH_TOKEN, so that
checkpoints are copied between nodes.
"""

import argparse

import numpy as np

from elaunch import checkpoint
from elaunch.collectives import Group
from elaunch.worker import heartbeat, should_stop

SAMPLES, FEATURES, BATCH, LEARNING_RATE = 4096, 32, 128, 0.01

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
options = parser.parse_args()


def shard(step, rank, world_size):
    epoch, position = divmod(step * BATCH, SAMPLES)
    return np.random.default_rng(epoch).permutation(SAMPLES)[position : position + BATCH][rank::world_size]


data = np.random.default_rng(0)
inputs = data.normal(size=(SAMPLES, FEATURES))
targets = inputs @ data.normal(size=FEATURES) + data.normal(size=SAMPLES)

group = Group.from_env()
done, weights = 0, np.zeros(FEATURES)
if saved := checkpoint.latest():
    done, weights = saved.step, saved.load()
if group.rank == 0:
    print(f"{group.world_size} workers start at step {done}")

for step in range(done + 1, options.steps + 1):
    mine = shard(step, group.rank, group.world_size)
    gradient = inputs[mine].T @ (inputs[mine] @ weights - targets[mine])
    weights -= LEARNING_RATE * group.all_reduce(gradient, "sum") / BATCH
    heartbeat(step)
    if checkpoint.due() or step == options.steps:
        checkpoint.save(step, weights if group.rank == 0 else None)
        if group.rank == 0:
            print(f"saved step {step}: loss {np.mean((inputs @ weights - targets) ** 2):.6f}")
    if should_stop():  # true on every rank at the same step, right after a last save
        break
