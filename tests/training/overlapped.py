"""A training whose tensors are large enough to be copied in the background, on a GPU if it sees one.

It saves at every step. In each step it loads the newest checkpoint, and compares it with what the state was when that
step ended. Its arguments name habits that change tensors outside the optimizer's step.
"""

import copy
import json
import os
import signal
import sys

import torch
import torch.distributed as dist

from elaunch import checkpoint
from elaunch.training import steps, trees

HABITS = set(sys.argv[1:])
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROUND = int(os.environ.get("ELAUNCH_ROUND", -1))
STEPS, KILLED_IN = 12, 8
DEVICE = (
    torch.device("cuda", RANK % torch.cuda.device_count())
    if torch.cuda.is_available()
    else torch.device("cpu")
)
WIDTH = 2049 if DEVICE.type == "cuda" else 601  # odd, so that no tensor ends with a whole page


def tell(what, **facts):
    os.write(1, f"TOLD {json.dumps(facts | {'what': what, 'rank': RANK, 'round': ROUND})}\n".encode())


def digests(state):
    return {
        trees.name_of(path): trees.digest(each) for path, each in trees.walk(state) if torch.is_tensor(each)
    }


def now():
    return digests({name: each.state_dict() for name, each in parts.items()})


def before_forward(step):
    weight = network[0].weight
    if "clip" in HABITS:
        weight.data.clamp_(-1 / (40 + step), 1 / (40 + step))
    if "one-item" in HABITS and step % 3 == 0:
        weight.data[WIDTH // 2, step] += 1e-3
    if "numpy" in HABITS:
        as_numpy[5] *= 0.99
    if "swap" in HABITS:  # as an evaluation with averaged weights does, which leaves no trace
        kept = weight.data.clone()
        weight.data.copy_(average[0].weight)
        network(torch.ones(2, WIDTH, device=DEVICE)).sum().item()
        weight.data.copy_(kept)
    if "offload" in HABITS:
        kept, storage = weight.data.clone(), weight.untyped_storage()
        storage.resize_(0)
        checkpoint.latest()  # The copy meets the freed memory.
        storage.resize_(kept.nbytes)
        weight.data.copy_(kept)
    if "average" in HABITS:
        for mean, each in zip(average.parameters(), network.parameters(), strict=True):
            mean.data.lerp_(each.data, 0.1)


def passes():
    optimizer.zero_grad(set_to_none="zero-in-place" not in HABITS)
    inputs = torch.randn(8, WIDTH, device=DEVICE)
    (model(inputs) - inputs.sin()).square().mean().backward()


def check_newest():
    if ROUND >= 0 and (saved := checkpoint.latest()) and saved.step in history:
        loaded = saved.load()
        found = digests({name: loaded[name] for name in parts})
        wrong = [name for name, digest in history[saved.step].items() if found[name] != digest]
        assert not wrong, f"step {saved.step} was saved with another {wrong}"
        tell("checked", step=saved.step, sizes=[share.size for share in saved._found.shares])


if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
    if (
        torch.cuda.device_count() < WORLD
    ):  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.set_num_threads(1)
torch.manual_seed(0)
layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH), torch.nn.Linear(WIDTH, WIDTH)]
model = network = torch.nn.Sequential(*layers).to(DEVICE)
average = copy.deepcopy(network)
as_numpy = network[0].weight.detach().numpy() if "numpy" in HABITS else None
if WORLD > 1 and "apart" not in HABITS:
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.Adam(network.parameters(), capturable="graph" in HABITS)
parts, history, graph = {"model": network, "average": average, "optimizer": optimizer}, {}, None
torch.manual_seed(1 + RANK)
checkpoint.due = lambda: True

for step in steps(STEPS, **parts):
    if not history:
        tell("began", step=step)
    before_forward(step)
    if "closure" in HABITS:
        optimizer.step(passes)
    elif "graph" in HABITS and step > 1:  # A replayed step calls no hook.
        if not graph:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        graph.replay()
    else:
        passes()
        optimizer.step()
    check_newest()
    if "drift" in HABITS and RANK == 1 and step == 5:
        network[2].weight.data[3, 3] += 1e-3
    if "kill" in HABITS and (ROUND, RANK, step) == (0, WORLD - 1, KILLED_IN):
        os.kill(os.getpid(), signal.SIGKILL)
    if "break" in HABITS and step == 6:
        break
    history[step] = now()
tell("done", state=now())
if dist.is_initialized():
    dist.barrier()
    del model
    dist.destroy_process_group()
