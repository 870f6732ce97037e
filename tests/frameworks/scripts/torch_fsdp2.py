import os

import progress
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
for part in (model[0], model[2], model):
    fully_shard(part)
optimizer = torch.optim.Adam(model.parameters())


def state(done):
    weights, moments = get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments, "done": done}


saved = state(0)
if os.path.exists("saved/.metadata"):
    dcp.load(saved, checkpoint_id="saved")
    set_state_dict(model, optimizer, model_state_dict=saved["weights"], optim_state_dict=saved["moments"])
for step in range(saved["done"], progress.STEPS):
    progress.before_step(step)
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    if step + 1 == progress.SAVE_AT:
        dcp.save(state(step + 1), checkpoint_id="saved")
progress.finish(parameter.full_tensor() for parameter in model.parameters())
dist.barrier()  # lets gloo's threads finish, or they can crash or hang the exit
dist.destroy_process_group()
