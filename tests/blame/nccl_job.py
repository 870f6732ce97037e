"""A synthetic NCCL job, which needs neither torch nor a GPU. The argument says how rank 1 goes wrong.

It stands in for the parts of torch that elaunch reads, as ProcessGroupNCCL.cpp and FlightRecorder.hpp describe them.
A collective only adds an entry to the record, and a rank then waits in a call that leaves no frame.
"""

import ctypes
import json
import os
import pickle
import sys
import threading
import time
import types

from elaunch.worker import section

FAULT, RANK, WORLD = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WATCHDOG = (
    "terminate called\n  what():  [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)\n"
)
entries = []


def record():
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(WORLD)))}}
    return {"pg_config": config, "entries": entries}


def dump_json():
    if FAULT == "a victim gives no record" and RANK == 0:
        raise RuntimeError
    return json.dumps(record() | ({"entries": []} if FAULT == "no records" else {})).encode()


def all_reduce(state):
    entry = {"pg_id": 0, "process_group": ("0", "default_pg"), "collective_seq_id": len(entries) + 1}
    entry |= {"profiling_name": "nccl:all_reduce", "input_sizes": [[6]], "input_dtypes": ["Float"]}
    entries.append(entry | {"state": state, "frames": [{"filename": "nccl_job.py"}]})


def time_out():
    """torch dumps where the C library's variables say, and then aborts."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    prefix = getenv(b"TORCH_FR_DUMP_TEMP_FILE") or getenv(b"TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    with open(prefix + b"%d" % RANK, "wb") as file:
        pickle.dump(record(), file, protocol=2)
    meet("dumped", (0, 2))
    os.write(2, WATCHDOG.encode())
    if FAULT == "timeout and a wrong result":
        raise ValueError("the loss is NaN")
    os.abort()


def meet(name, ranks):
    open(f"{name}{RANK}", "w").close()
    while not all(os.path.exists(f"{name}{rank}") for rank in ranks):
        time.sleep(0.01)


with section("start", timeout=600):
    os.makedirs("dev", exist_ok=True)
    driver = os.open("dev/nvidia0", os.O_CREAT | os.O_RDONLY)
    import torch.distributed.distributed_c10d  # noqa: F401 - the test's empty package

    sys.modules["torch._C._distributed_c10d"] = types.SimpleNamespace(_dump_nccl_trace_json=dump_json)
    gpu, device = threading.Lock(), True
    gpu.acquire()
    batch = types.SimpleNamespace(to=gpu.acquire)
    loss = type("Tensor", (), {"__bool__": gpu.acquire})()
    for _ in range(3):
        all_reduce("completed")
    if RANK != 1 or FAULT == "all wait":
        all_reduce("scheduled")
    meet("ready", range(WORLD))

if FAULT.startswith("timeout"):
    with section("until the time-out", timeout=600):
        if RANK != 1:
            time_out()
        gpu.acquire()  # before the time-out
elif RANK == 1 and FAULT == "its GPU hangs":
    batch.to(device)  # its own GPU
elif RANK == 1:
    gpu.acquire()  # the fault
elif RANK == 0 and FAULT == "a victim sleeps":
    time.sleep(1000)
elif RANK == 0 or FAULT == "no records":
    bool(loss)
else:
    batch.to(device)
