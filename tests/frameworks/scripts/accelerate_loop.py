import os

import progress
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
done = 0
if os.path.exists("saved"):
    accelerator.load_state("saved")
    done = int(next(iter(optimizer.state.values()))["step"])
for step in range(done, progress.STEPS):
    progress.before_step(step)
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(4, 8)).square().mean())
    optimizer.step()
    if step + 1 == progress.SAVE_AT:
        accelerator.save_state("saved")
progress.finish(model.parameters())
accelerator.end_training()
