"""Elastic training in numpy: nodes may come, go and die, and the result stays the same.

    elaunch --nnodes 1:4 --nproc-per-node 2 --max-restarts 3 --checkpoint-dir checkpoints \\
        --rdzv-backend etcd --rdzv-endpoint localhost --rdzv-id demo examples/elastic_numpy.py

`steps()` saves and restores the weights, and `ElasticSampler` gives each step the same samples at any world size.
"""

import argparse

import numpy as np

from elaunch.collectives import Group
from elaunch.training import ElasticSampler, steps

SAMPLES, FEATURES, BATCH, LEARNING_RATE = 4096, 32, 128, 0.01

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
options = parser.parse_args()

data = np.random.default_rng(0)
inputs = data.normal(size=(SAMPLES, FEATURES))
targets = inputs @ data.normal(size=FEATURES) + data.normal(size=SAMPLES)

group = Group.from_env()
weights = np.zeros(FEATURES)
sampler = ElasticSampler(SAMPLES, batch_size=BATCH, seed=0)

for step in steps(options.steps, weights=weights):
    mine = sampler.indices(step)
    gradient = inputs[mine].T @ (inputs[mine] @ weights - targets[mine]) / len(mine)
    weights -= LEARNING_RATE * group.all_reduce(gradient * sampler.weight, "mean")
    if group.rank == 0 and step % 1000 == 0:
        loss = np.mean((inputs @ weights - targets) ** 2)
        print(f"step {step}: loss {loss:.6f}, world size {group.world_size}", flush=True)
