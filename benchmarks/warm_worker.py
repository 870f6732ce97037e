"""The DDP script of bench_warm. It knows nothing of either launcher."""

import os
import time

import reports
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

IMPORTED_AT = time.monotonic()
CHECKPOINT_STEPS = 50

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
step = 0
if os.path.exists("checkpoint"):
    saved = torch.load("checkpoint")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
parallel = DistributedDataParallel(model)
while True:
    inputs = torch.randn(256, 64)
    loss = torch.nn.functional.mse_loss(parallel(inputs), inputs.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    reports.step_done(step, IMPORTED_AT)
    if rank == 0 and step % CHECKPOINT_STEPS == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "partial"
        )
        os.replace("partial", "checkpoint")
