"""A short training with dropout, batch norm, shuffling, accumulation, evaluation and a schedule.

Each rank writes all that it ends with to `--out`. The logs and the samples are part of the state.
"""

import argparse
import contextlib
import os
import pickle
import random
import signal
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from elaunch import checkpoint
from elaunch.training import ElasticSampler, steps

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--wrap", default="ddp", choices=["ddp", "inner", "static", "compiled", "fsdp", "none"])
parser.add_argument("--plain", action="store_true", help="leave out all that depends on the world size")
parser.add_argument("--kill", action="store_true", help="save every step, and die in each round's second")
parser.add_argument("--hold", type=int, default=0, help="wait in this step for the file 'go'")
parser.add_argument("--leave-after", type=int, help="save every step, and leave the loop after this one")
options = parser.parse_args()
if options.kill or options.leave_after:
    checkpoint.due = lambda: True

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.set_default_dtype(torch.float64 if options.plain else torch.float32)
torch.manual_seed(0)
inputs = torch.randn(50, 12)
targets = inputs.sin().sum(1, keepdim=True)


class Drift(nn.Module):
    """None of its state is in its state_dict. Under FSDP2, one of its buffers is split over the ranks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(37), persistent=False)
        self.register_buffer("shift", torch.zeros(37), persistent=False)
        self.own, self.count = random.Random(rank), 0

    def advance(self):
        self.count += 1
        self.shift += self.count / 100

    @torch.compiler.disable
    def forward(self, x):
        if not options.plain:
            self.mean.lerp_(x.detach().mean(0), self.own.random())
        return x - self.mean + (self.shift.full_tensor() if options.wrap == "fsdp" else self.shift)


drift = Drift()
noisy = [] if options.plain else [nn.BatchNorm1d(37), nn.Dropout(0.3)]
model = bare = nn.Sequential(
    nn.Linear(12, 37), *noisy, drift, nn.Tanh(), nn.Linear(37, 41), nn.Tanh(), nn.Linear(41, 1)
)
if options.wrap == "fsdp":
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    for layer in (bare[0], bare[-1], bare):
        fully_shard(layer)
    drift.shift = distribute_tensor(drift.shift, bare[0].weight.device_mesh, [Shard(0)])
elif options.wrap != "none":
    bucket_mb = None if options.wrap == "compiled" else 0.002  # The compiler refuses small buckets.
    model = DistributedDataParallel(bare, bucket_cap_mb=bucket_mb, static_graph=options.wrap == "static")
    if options.wrap == "compiled":
        model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3, enabled=options.wrap != "fsdp")
sampler = ElasticSampler(len(inputs), batch_size=20, seed=1, micro_batch_size=4)
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(rank + 1)
own, shared = np.random.default_rng(rank), torch.Generator().manual_seed(5)
stats = {"best": float("inf"), "since_log": torch.zeros(()), "log": [], "samples": {}, "draws": {}}


def train(step):
    pieces = sampler.micro_batches(step)
    draws = [random.random(), np.random.rand(), torch.rand(()).item(), own.random()]
    noise = 0 if options.plain else sum(draws) / 100
    stats["draws"][step] = [*draws, torch.rand((), generator=shared).item()]
    stats["samples"][step] = [index for indices, weight in pieces if weight for index in indices.tolist()]
    optimizer.zero_grad()
    for number, (indices, weight) in enumerate(pieces, 1):
        skips_sync = number < len(pieces) and options.wrap in ("ddp", "inner", "compiled")
        with model.no_sync() if skips_sync else contextlib.nullcontext():
            loss = weight * nn.functional.mse_loss(model(inputs[indices] + noise), targets[indices])
            scaler.scale(loss).backward()
        stats["since_log"] += loss.detach()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    drift.advance()


def evaluate(step):
    model.eval()
    with torch.no_grad():
        loss = nn.functional.mse_loss(model(inputs), targets).item()
    model.train()
    stats["best"] = min(stats["best"], loss)
    stats["log"].append((step, loss, stats["since_log"].item(), scheduler.get_last_lr()[0]))
    stats["since_log"] = torch.zeros(())


def whole(value):
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).numpy()
    return value


given = bare if options.wrap == "inner" else model
state = {"model": given, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "stats": stats}
for count, step in enumerate(steps(options.steps, **state, own=own, shared=shared), 1):
    if options.leave_after and step > options.leave_after:
        break
    if count == 1 and rank == 0:
        print(f"begins with step {step}", flush=True)
    train(step)
    if options.kill and count == 2:
        dist.barrier()  # Every rank has saved the step before.
        if rank == step % world_size:
            os.kill(os.getpid(), signal.SIGKILL)
    if step % 3 == 0:
        evaluate(step)
    if step <= options.hold:
        time.sleep(0.3)  # With faster steps, due() would ask the agent only at some.
    if step == options.hold:
        print("holding", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.01)

result = {name: each if name == "stats" else each.state_dict() for name, each in state.items()}
result |= {"model": bare.state_dict(), "last_draw": torch.rand(())}
with open(f"{options.out}-{rank}.pickle", "wb") as file:
    pickle.dump(whole(result), file)
dist.barrier()
os._exit(0)  # Gloo's threads can crash an orderly exit.
