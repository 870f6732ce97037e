"""Elastic training in PyTorch: nodes may come, go and die, and the result stays the same.

    elaunch --nnodes 1:4 --nproc-per-node 2 --max-restarts 3 --checkpoint-dir checkpoints \\
        --rdzv-backend etcd --rdzv-endpoint localhost --rdzv-id demo examples/elastic_ddp.py

`steps()` saves and restores the state, and `ElasticSampler` gives each step the same samples at any world size.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from elaunch.training import ElasticSampler, steps

SAMPLES, FEATURES, BATCH = 4096, 16, 128

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20_000)
options = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)  # In float64, the order of a sum barely shows after a resize.
inputs = torch.randn(SAMPLES, FEATURES)
targets = inputs.sin().sum(1, keepdim=True)
network = torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
model = DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
sampler = ElasticSampler(SAMPLES, batch_size=BATCH, seed=0)

for steps_before, step in enumerate(steps(options.steps, model=model, optimizer=optimizer)):
    if rank == 0 and not steps_before:
        print(f"round {os.environ.get('ELAUNCH_ROUND', 0)}: {world_size} workers start at step {step - 1}")
    mine = sampler.indices(step)
    loss = torch.nn.functional.mse_loss(model(inputs[mine]), targets[mine])
    (loss * sampler.weight).backward()  # DDP averages over ranks, whose shares may differ in size.
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 1000 == 0:
        print(f"step {step}: loss {torch.nn.functional.mse_loss(network(inputs), targets):.6f}")

# Gloo's threads can crash or hang the exit, unless they finish first and DDP is gone before the group.
dist.barrier()
del model
dist.destroy_process_group()
