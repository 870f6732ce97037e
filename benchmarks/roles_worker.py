"""A learner that takes one step for each batch that an actor sends. With "ray", the same actor under Ray instead."""

import json
import os
import queue
import signal
import sys
import time

import torch

MOVE_S = 0.02  # An actor waits this long for its environment.

batches = queue.Queue(maxsize=8)


def say(line):
    os.write(1, f"{line}\n".encode())  # in one piece, since several threads write


def tell(what, **facts):
    say("TOLD " + json.dumps(facts | {"what": what, "round": 0, "at": time.time()}))


def greet(rank, pid):
    tell("up", rank=rank, pid=pid)


def take(batch):
    batches.put(batch)


def learn(rpc):
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    rpc.init_rpc()
    while True:
        optimizer.zero_grad()
        model(batches.get()).square().mean().backward()
        optimizer.step()
        say(f"STEP {time.time()}")


def act(rpc):
    rpc.init_rpc()
    learner = rpc.wait_for_worker("learner:0")
    rpc.rpc_sync(learner, greet, (int(os.environ["RANK"]), os.getpid()))
    while True:
        time.sleep(MOVE_S)
        rpc.rpc_sync(learner, take, (torch.randn(128, 64),))


def kill_under_ray(kills, pause_s):
    import ray

    @ray.remote(max_restarts=-1, max_task_retries=-1, num_cpus=0)
    class Actor:
        def __init__(self):
            import torch

            self.batch = torch.randn(128, 64)

        def pid(self):
            return os.getpid()

    ray.init(include_dashboard=False, num_cpus=2, num_gpus=0)
    actor = Actor.remote()
    for _ in range(kills):
        pid = ray.get(actor.pid.remote())
        time.sleep(pause_s)
        killed_at = time.time()
        os.kill(pid, signal.SIGKILL)
        while ray.get(actor.pid.remote()) == pid:
            pass
        tell("back", rank=0, took_s=time.time() - killed_at)
    ray.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "ray":
        kill_under_ray(int(sys.argv[2]), float(sys.argv[3]))
    else:
        from elaunch import rpc

        (learn if sys.argv[1] == "learn" else act)(rpc)
