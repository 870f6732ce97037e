"""One side of the RPC benchmark. The same code drives elaunch's RPC and torch's."""

import importlib
import json
import os
import signal
import statistics
import sys
import time

import torch

BULK_BYTES = 64 << 20
PIPELINED_CALLS = 2000
SAMPLE_S = 2.0


def add(a, b):
    return a + b


def last_element(tensor):
    return tensor[-1].item()


def cpu_share_while_asleep():
    time.sleep(0.1)
    started_s = time.process_time()
    time.sleep(1)
    return time.process_time() - started_s


def idle_cpu_share(rpc):
    return rpc.rpc_sync("callee", cpu_share_while_asleep)


def kill_to_error_s(rpc):
    pid = rpc.rpc_sync("callee", os.getpid)
    call = rpc.rpc_async("callee", time.sleep, (30,))
    started = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    try:
        call.wait()
    except rpc.WorkerLost:
        return time.perf_counter() - started
    raise AssertionError("the call outlived its callee")


def median_s(action, budget_s):
    for _ in range(3):
        action()
    times, deadline = [], time.perf_counter() + budget_s
    while len(times) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure(rpc, works):
    bulk = torch.arange(BULK_BYTES // 8)

    def round_trip():
        assert rpc.rpc_sync("callee", add, (1, 2)) == 3

    def pipelined():
        futures = [rpc.rpc_async("callee", add, (number, 1)) for number in range(PIPELINED_CALLS)]
        assert [future.wait() for future in futures] == list(range(1, PIPELINED_CALLS + 1))

    def remote():
        assert rpc.remote("callee", add, (1, 2)).to_here() == 3

    def array():
        assert rpc.rpc_sync("callee", last_element, (bulk,)) == len(bulk) - 1

    actions = {action.__name__: action for action in (round_trip, pipelined, remote, array)}
    probes = {"idle": idle_cpu_share, "kill": kill_to_error_s}
    return {
        work: probes[work](rpc) if work in probes else median_s(actions[work], SAMPLE_S) for work in works
    }


def main(module, rank, port, options, *works):
    rpc = importlib.import_module(module)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}", **json.loads(options))
    rpc.init_rpc(("caller", "callee")[int(rank)], rank=int(rank), world_size=2, rpc_backend_options=options)
    if rank == "0":
        print(json.dumps(measure(rpc, works)), flush=True)
    rpc.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
