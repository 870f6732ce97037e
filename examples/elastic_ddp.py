"""Elastic training in PyTorch: nodes may come, go and die, and the result stays the same.

    elaunch --nnodes 1:4 --nproc-per-node 2 --max-restarts 3 --checkpoint-dir checkpoints \\
        --rdzv-backend etcd --rdzv-endpoint localhost --rdzv-id demo examples/elastic_ddp.py

Each step's batch depends on the step alone, and is cut into shards by the current world size. All ranks have the
same weights, so only rank 0 saves them, and they load at any size. Give every node the same ELAUNCH_TOKEN, so that
checkpoints are copied between nodes.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from elaunch import checkpoint
from elaunch.worker import heartbeat, should_stop

SAMPLES, FEATURES, BATCH = 4096, 16, 128

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--save-every-step", action="store_true", help="and not only when a save is due")
options = parser.parse_args()


def shard(step, rank, world_size):
    epoch, position = divmod(step * BATCH, SAMPLES)
    order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
    return order[position : position + BATCH][rank::world_size]


dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)  # so that the order of a sum barely shows in the result
inputs = torch.randn(SAMPLES, FEATURES)
targets = inputs.sin().sum(1, keepdim=True)
model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)

done = 0
if saved := checkpoint.latest():
    done, state = saved.step, saved.load()
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
if rank == 0:
    print(f"round {os.environ['ELAUNCH_ROUND']}: {world_size} workers start at step {done}")

parallel = DistributedDataParallel(model)
for step in range(done + 1, options.steps + 1):
    mine = shard(step, rank, world_size)
    optimizer.zero_grad()
    # DDP averages over ranks, and shards may differ in size.
    ((parallel(inputs[mine]) - targets[mine]).square().sum() * world_size / BATCH).backward()
    optimizer.step()
    heartbeat(step)
    if checkpoint.due() or options.save_every_step or step == options.steps:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        checkpoint.save(step, state if rank == 0 else None)
        if rank == 0:
            print(f"saved step {step}: loss {(model(inputs) - targets).square().mean():.6f}")
    if should_stop():  # true on every rank at the same step, right after a last save
        break
dist.barrier()  # lets gloo's threads finish, or they can crash or hang the exit
del parallel  # or torch may end gloo's threads while it holds the GIL, which they need
dist.destroy_process_group()
