"""Data-parallel training in plain numpy, through a crash.

    elaunch --nproc_per_node 4 --max_restarts 1 examples/train_numpy.py

Each worker fits a small network to its own batches, and all of them average their gradients. In the first
round one worker kills itself, as the OOM killer might. The launcher restarts them all, and they go
on from the checkpoint.
"""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from elaunch.collectives import Group, Unavailable

STEPS, CHECKPOINT_EVERY, CRASH_AT = 600, 100, 250
BATCH, HIDDEN, LEARNING_RATE = 64, 32, 0.5
# A real job keeps this on storage that every node can reach.
CHECKPOINT = Path(
    tempfile.gettempdir(), f"train-numpy-{os.getuid()}-{os.environ.get('TORCHELASTIC_RUN_ID')}.npz"
)


def make_batch(seed):
    """Points in the plane, labelled by whether they lie on a ring."""
    points = np.random.default_rng(seed).uniform(-2, 2, (BATCH, 2))
    return np.c_[points, np.ones(BATCH)], abs(np.hypot(*points.T) - 1.2) < 0.5


def loss_and_gradient(weights, points, labels):
    first, second = weights[:3], weights[3]
    hidden = np.tanh(points @ first)
    logits = hidden @ second
    loss = np.mean(np.logaddexp(0, logits) - labels * logits)
    errors = (1 / (1 + np.exp(-logits)) - labels) / BATCH
    return loss, np.vstack([points.T @ (np.outer(errors, second) * (1 - hidden**2)), errors @ hidden])


def save(step, weights):
    # Renaming is atomic, so a crash never leaves half a checkpoint.
    with tempfile.NamedTemporaryFile(dir=CHECKPOINT.parent, delete=False) as file:
        np.savez(file, step=step, weights=weights)
    os.replace(file.name, CHECKPOINT)


def train(group, restarted):
    leader = group.rank == 0
    done, weights = np.array(0), np.random.default_rng(0).normal(0, 1, (4, HIDDEN))
    if leader and restarted and CHECKPOINT.exists():
        with np.load(CHECKPOINT) as saved:
            done, weights = saved["step"], saved["weights"]
        print(f"resuming from step {done}", flush=True)
    group.broadcast(done)
    group.broadcast(weights)

    for step in range(done + 1, STEPS + 1):
        if step == CRASH_AT and not restarted and group.rank == group.world_size - 1:
            print(f"rank {group.rank} crashes on purpose at step {step}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)  # stands for a larger model
        loss, gradient = loss_and_gradient(weights, *make_batch([step, group.rank]))
        weights -= LEARNING_RATE * group.all_reduce(gradient, "mean")
        if step % CHECKPOINT_EVERY == 0:
            loss = group.all_reduce(np.array(loss), "mean")
            if leader:
                save(step, weights)
                print(f"step {step}  loss {loss:.3f}", flush=True)

    identical = (group.all_gather(weights) == weights).all()
    if leader:
        CHECKPOINT.unlink()
        print(f"done: the weights on {group.world_size} workers {'are identical' if identical else 'differ'}")


if __name__ == "__main__":
    try:
        train(Group.from_env(), restarted=int(os.environ["TORCHELASTIC_RESTART_COUNT"]) > 0)
    except Unavailable:
        sys.exit(1)  # a peer is gone; the launcher says which, and why
