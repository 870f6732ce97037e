"""In the first round, rank 1 misses a call in which the others wait. It uses NCCL if it sees a GPU, and gloo if not."""

import contextlib

from elaunch.worker import section

# --hang-timeout is short, so it must not apply before the fault.
untimed = contextlib.ExitStack()
untimed.enter_context(section("all but the fault", timeout=600))

import datetime
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FAULT = sys.argv[1] if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else None
GPUS = torch.cuda.device_count()
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=3)

device = torch.device("cuda", RANK % GPUS) if GPUS else torch.device("cpu")
if GPUS:
    torch.cuda.set_device(device)
if 0 < GPUS < WORLD:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
    os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl" if GPUS else "gloo")
first, second, batch = torch.zeros(6, device=device), torch.zeros(6, device=device), torch.ones(1024)


def reduce():
    dist.all_reduce(first)


def coalesce():
    # Only with a device does each call get an entry of its own in the record. gloo cannot do that.
    with dist._coalescing_manager(device=device) if GPUS else contextlib.nullcontext():
        dist.broadcast(first, 1)
        dist.broadcast(second, 1)


def pass_around():
    send, receive = (dist.isend, first, (RANK + 1) % WORLD), (dist.irecv, second, (RANK - 1) % WORLD)
    for work in dist.batch_isend_irecv([dist.P2POp(*send), dist.P2POp(*receive)]):
        work.wait()


def sharded_step():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh()).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (WORLD,)))
    return lambda: model(first).sum().backward()


def use_the_result():
    """Under NCCL, this is where the ranks wait."""
    if RANK == 0:
        batch.to(device)
    else:
        bool(first[0] > 0)


def get_stuck():
    """The stack alone cannot tell this line from one that waits for the GPU."""
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()  # the line to blame


communicate = (
    sharded_step() if FAULT == "fsdp" else {"coalesced": coalesce, "p2p": pass_around}.get(FAULT, reduce)
)
for _ in range(3):
    communicate()
    use_the_result()
if FAULT:
    if FAULT == "timeout":
        dist.distributed_c10d._set_pg_timeout(COLLECTIVE_TIMEOUT)
    else:
        untimed.close()
    print(f"FAULT at {time.time()}", flush=True)
    if RANK == 1:
        get_stuck()
    while True:  # In a ring, a rank's neighbours stop first, and it stops some steps later.
        communicate()
        use_the_result()
dist.barrier()
dist.destroy_process_group()
