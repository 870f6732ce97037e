"""Elastic training in PyTorch: nodes may come, go and die, and the result stays the same.

    elaunch --nnodes 1:4 --nproc-per-node 2 --max-restarts 3 \\
        --rdzv-backend etcd --rdzv-endpoint localhost --rdzv-id demo examples/elastic_ddp.py checkpoints

Three habits make that work. Each step's batch depends on the step alone, and is cut into shards by the current
world size. `should_stop()` saves the last step before a planned change. Checkpoints are named by their step, so a
worker that wakes from a freeze cannot replace a newer one.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from elaunch.worker import heartbeat, should_stop

SAMPLES, FEATURES, BATCH = 4096, 16, 128

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="for checkpoints; every node must reach it")
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--save-every", type=int, default=200)
options = parser.parse_args()


def shard(step, rank, world_size):
    epoch, position = divmod(step * BATCH, SAMPLES)
    order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
    return order[position : position + BATCH][rank::world_size]


def save(state):
    partial = options.folder / f"round-{os.environ['ELAUNCH_ROUND']}.pt"
    torch.save(state, partial)
    partial.replace(options.folder / f"step-{state['step']:09}.pt")
    for old in sorted(options.folder.glob("step-*"))[:-2]:
        old.unlink(missing_ok=True)


dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)  # so that the order of a sum barely shows in the result
inputs = torch.randn(SAMPLES, FEATURES)
targets = inputs.sin().sum(1, keepdim=True)
model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)

saved = [None]
if rank == 0:  # one reader, so that all ranks start from the same checkpoint
    options.folder.mkdir(exist_ok=True)
    if latest := max(options.folder.glob("step-*"), default=None):
        saved = [torch.load(latest)]
dist.broadcast_object_list(saved)
done = 0
if state := saved[0]:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]
if rank == 0:
    print(f"{world_size} workers start at step {done}")

parallel = DistributedDataParallel(model)
for step in range(done + 1, options.steps + 1):
    mine = shard(step, rank, world_size)
    optimizer.zero_grad()
    # DDP averages over ranks, and shards may differ in size.
    ((parallel(inputs[mine]) - targets[mine]).square().sum() * world_size / BATCH).backward()
    optimizer.step()
    heartbeat(step)
    stopping = should_stop()  # true on every rank at the same step
    if rank == 0 and (stopping or step % options.save_every == 0 or step == options.steps):
        save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()})
        print(f"saved step {step}: loss {(model(inputs) - targets).square().mean():.6f}")
    if stopping:
        break
dist.barrier()  # lets gloo's threads finish, or they can crash or hang the exit
dist.destroy_process_group()
