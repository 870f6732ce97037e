"""A DDP job in which one rank goes wrong. The arguments are KIND:RANK, one for each round."""

import datetime
import multiprocessing
import os
import signal
import sys
import time

from elaunch.worker import heartbeat, section

FAULTY_STEP = 4
CRASHES = (
    *("timeout", "timeout with the GIL", "timeout when stopped", "watchdog", "early exit", "killed child"),
    *("stuck finally", "loader segfaults"),
)
WATCHDOG = (
    "[rank0]:[E] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)\n"
    "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    "  what():  [PG ID 0 Rank 0] Process group watchdog thread terminated with exception: [Rank 0] Watchdog caught "
    "collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE) ran for 600010 milliseconds\n"
) + 2 * "".join(f"frame #{n}: c10d::ProcessGroupNCCL::{'x' * 150} (in libtorch_cuda.so)\n" for n in range(12))

kind, culprit = sys.argv[1 + int(os.environ["ELAUNCH_ROUND"])].split(":")
rank, culprit = int(os.environ["RANK"]), int(culprit)
fault = kind if rank == culprit else None
if kind in ("until warm", "pause"):
    with section(kind, timeout=600):
        time.sleep(10.1 if kind == "pause" else 0)  # after a round this long, no back-off is due
        while not os.path.exists("warm"):
            time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)


class Samples:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == FAULTY_STEP and fault == "loader hangs":
            time.sleep(1000)  # in the dataset
        if index == FAULTY_STEP and fault == "loader segfaults":
            os.kill(os.getpid(), signal.SIGSEGV)
        return torch.ones(4)


def lose_the_loaders_child():
    """As when the child dies while it hands over a tensor's descriptor."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
    child.start()
    ours.send("unread")
    theirs.close()
    os.kill(child.pid, signal.SIGKILL)
    ours.recv()


def go_wrong():
    if fault in ("sleep", "timeout", "watchdog"):
        time.sleep(1000)  # the fault
    elif fault == "timeout with the GIL":
        sum(range(10**15))  # the fault. A sleep in C would end at the signal that asks for stacks.
    elif fault == "timeout when stopped":
        while True:
            os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "extra barrier":
        dist.barrier()  # the fault
    elif fault == "extra broadcast":
        dist.broadcast(torch.ones(1), (rank + 1) % dist.get_world_size())  # the fault
    elif fault == "early exit":
        sys.exit(0)
    elif fault == "killed child":
        lose_the_loaders_child()
    elif fault == "stuck finally":
        try:
            raise ValueError("bad batch")
        finally:
            open(f"stuck{os.environ['ELAUNCH_ROUND']}", "w").close()
            time.sleep(1000)
    elif fault == "finally with a barrier":
        try:
            raise ValueError("bad batch")
        finally:
            dist.barrier()
    elif kind in ("stuck finally", "watchdog") and rank == (culprit + 1) % dist.get_world_size():
        while kind == "stuck finally" and not os.path.exists(f"stuck{os.environ['ELAUNCH_ROUND']}"):
            time.sleep(0.01)
        if kind == "watchdog":
            dist.all_reduce(torch.ones(20), async_op=True)
            time.sleep(1)
        os.write(2, WATCHDOG.encode())
        os.abort()


def reduce_loss(odd):
    if odd == "skip":
        return
    size = {"larger": 700, "smaller": 1, "larger in a group": 700}.get(odd, 50)
    loss = torch.ones(size, dtype=torch.float64 if odd == "other type" else torch.float32)
    dist.all_reduce(loss, group=None if odd == "other group" else group)  # the loss


with section("start", timeout=600):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    group = dist.new_group(group_desc="losses") if "group" in kind else None
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    children = {"num_workers": 2, "multiprocessing_context": "fork"} if "loader" in kind else {}
    batches = iter(torch.utils.data.DataLoader(Samples(), **children))
    dist.barrier()
# However slow the machine, --hang-timeout applies only from the fault on, and not to what ends in a crash.
for step in range(100):
    heartbeat(step)
    with section("step", timeout=60 if step < FAULTY_STEP or kind in CRASHES else None):
        if step == FAULTY_STEP:
            if kind.startswith("timeout"):
                dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
            go_wrong()
        model(next(batches)).sum().backward()
        reduce_loss(fault if step == FAULTY_STEP else None)
