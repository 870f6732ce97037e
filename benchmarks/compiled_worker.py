"""Data-parallel training of a compiled two-layer transformer, for ever. It compiles in its set-up."""

import os
import sys
import time

import reports
import torch
import torch.distributed as dist

IMPORTED_AT = time.monotonic()

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
compiled, optimizer = torch.compile(model), torch.optim.SGD(model.parameters(), lr=0.001)
compiled(torch.randn(8, 16, 64)).square().mean().backward()

if "--restart-from-here" in sys.argv:
    from elaunch.worker import restart_from_here

    restart_from_here()

dist.init_process_group("gloo")
step = 0
if os.path.exists("checkpoint"):
    step, weights = torch.load("checkpoint")
    model.load_state_dict(weights)
while True:
    optimizer.zero_grad()
    compiled(torch.randn(8, 16, 64)).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    step += 1
    reports.step_done(step, IMPORTED_AT)
    if dist.get_rank() == 0 and step % 50 == 0:
        torch.save((step, model.state_dict()), "partial")
        os.replace("partial", "checkpoint")
