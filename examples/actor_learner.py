"""An actor plays a bandit, and a learner improves its policy. The pair survives a restart.

    elaunch --nproc-per-node 2 --max-restarts 1 examples/actor_learner.py policy.npz --crash-at 30

Rank 0 learns, and every other rank acts. When a worker dies, elaunch restarts them all, and the learner goes
on from its checkpoint.
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np

from elaunch import rpc

STEPS = 60
LEARNING_RATE = 2.0
PAYOUTS = np.array([0.2, 0.5, 0.9, 0.4])


def policy(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class Actor:
    def __init__(self, crash_at):
        self._crash_at = crash_at if os.environ["ELAUNCH_ROUND"] == "0" else None

    def play(self, step, logits):
        if step == self._crash_at:
            os.kill(os.getpid(), signal.SIGKILL)
        random = np.random.default_rng([rpc.get_worker_info().id, step])
        arms = random.choice(len(PAYOUTS), size=128, p=policy(logits))
        return arms, random.random(len(arms)) < PAYOUTS[arms]


def load(checkpoint):
    if not checkpoint.exists():
        return 0, np.zeros(len(PAYOUTS))
    with np.load(checkpoint) as saved:
        return int(saved["step"]), saved["logits"]


def save(checkpoint, step, logits):
    unfinished = checkpoint.with_name(f"{checkpoint.name}.partial")
    with unfinished.open("wb") as file:
        np.savez(file, step=step, logits=logits)
    unfinished.replace(checkpoint)  # a crash leaves the old checkpoint or the new, never half of one


def learn(checkpoint, crash_at):
    first_step, logits = load(checkpoint)
    print(f"learning from step {first_step}", flush=True)
    actors = [rpc.remote(worker, Actor, (crash_at,)) for worker in rpc.get_worker_infos()[1:]]
    for step in range(first_step, STEPS):
        episodes = rpc.wait_all([actor.rpc_async().play(step, logits) for actor in actors])
        arms, rewards = map(np.concatenate, zip(*episodes, strict=True))
        advantages = rewards - rewards.mean()
        logits = logits + LEARNING_RATE * np.bincount(arms, advantages, len(logits)) / len(arms)
        save(checkpoint, step + 1, logits)
    print(f"arm {logits.argmax()} is best, and gets {policy(logits).max():.1%} of the pulls")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="kill the actors there, once")
    arguments = parser.parse_args()
    rank = int(os.environ["RANK"])
    if int(os.environ["WORLD_SIZE"]) < 2:
        raise SystemExit("This example needs a learner and an actor. Give --nproc-per-node 2 or more.")
    rpc.init_rpc(f"actor{rank}" if rank else "learner")
    if rank == 0:
        learn(arguments.checkpoint, arguments.crash_at)
    rpc.shutdown()


if __name__ == "__main__":
    main()
