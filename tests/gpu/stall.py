"""Times a training's steps with no saves, and with one at every step in each of three ways."""

import json
import os
import tempfile
import time

import torch
import torch.distributed.checkpoint as dcp

from elaunch import checkpoint
from elaunch.training import steps

IS_GPU = torch.cuda.is_available()
DEVICE, WIDTH, LAYERS, BATCH = ("cuda", 4096, 8, 65536) if IS_GPU else ("cpu", 512, 8, 512)
STEPS, PEER_STEPS = 24, 4

model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
inputs = torch.randn(BATCH // 2, WIDTH, device=DEVICE)


def state():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def timed(numbers, save=lambda _: None, leave_out=lambda: None):
    """Each time runs from one step's end to the next one's, and so includes the save between them."""
    times, began_at = [], None
    for step in numbers:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        model[0].bias[0].item()
        if began_at:
            times.append(time.perf_counter() - began_at)
        leave_out()
        began_at = time.perf_counter()
        save(step)
    return times


def start_writing(step):
    writes.append(dcp.async_save(state(), checkpoint_id=f"{folder}/{step % 2}", no_dist=True))


timed(range(2))
times = {"no saves": timed(range(STEPS // 2))}
checkpoint.due = lambda: True
loop = steps(STEPS + 1, model=model, optimizer=optimizer)
times["steps()"] = timed(next(loop) for _ in range(STEPS))
saved = checkpoint.latest().step
loop.close()
times["save()"] = timed(range(STEPS, STEPS + PEER_STEPS + 2), lambda step: checkpoint.save(step, state()))
with tempfile.TemporaryDirectory() as folder:
    writes = []  # The wait for the last write is left out of the times.
    times["dcp.async_save"] = timed(
        range(PEER_STEPS), start_writing, lambda: [each.result() for each in writes]
    )
    writes[-1].result()
mib = 4 * sum(each.nbytes for each in model.parameters()) >> 20
facts = {"what": "times", "rank": 0, "round": 0, "times": times, "mib": mib, "saved": saved, "steps": STEPS}
os.write(1, f"TOLD {json.dumps(facts)}\n".encode())
