"""A plain PyTorch DDP script that knows nothing of elaunch. It resumes from its checkpoint after a restart.

elaunch --nproc-per-node 2 --max-restarts 3 examples/train_ddp.py --checkpoint model.pt
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", default="checkpoint.pt")
parser.add_argument("--steps", type=int, default=2000)
options = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
first_step = 0
if os.path.exists(options.checkpoint):
    saved = torch.load(options.checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]
print(f"rank {rank} (pid {os.getpid()}) starts at step {first_step}")

parallel = DistributedDataParallel(model)
for step in range(first_step + 1, options.steps + 1):
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(step * 1000 + rank))
    loss = torch.nn.functional.mse_loss(parallel(inputs), inputs.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0 and rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, options.checkpoint + ".partial")
        os.replace(options.checkpoint + ".partial", options.checkpoint)
        print(f"step {step}: loss {loss.item():.4f}, saved")
dist.barrier()  # lets gloo's threads finish, or they can crash or hang the exit
del parallel  # or torch may end gloo's threads while it holds the GIL, which they need
dist.destroy_process_group()
