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
WIDTH, BATCH, CHECKED_STEPS = 256, 32, 20
TRAINING_MODULES = {
    "elaunch.rpc": ("elaunch.rpc.autograd", "elaunch.rpc.optim", "elaunch.rpc.nn"),
    "torch.distributed.rpc": (
        "torch.distributed.autograd",
        "torch.distributed.optim",
        "torch.distributed.nn",
    ),
}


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


def half_of_the_model(seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())


def training_step_s(rpc):
    autograd, optim, nn = map(importlib.import_module, TRAINING_MODULES[rpc.__name__])
    first, second = half_of_the_model(1), nn.RemoteModule("callee", half_of_the_model, (2,))
    parameters = [*map(rpc.RRef, first.parameters()), *second.remote_parameters()]
    optimizer = optim.DistributedOptimizer(torch.optim.SGD, parameters, lr=0.1)
    whole = torch.nn.Sequential(half_of_the_model(1), half_of_the_model(2))
    reference = torch.optim.SGD(whole.parameters(), lr=0.1)
    inputs, targets = torch.randn(2, BATCH, WIDTH)

    def step():
        with autograd.context() as context_id:
            autograd.backward(context_id, [torch.nn.functional.mse_loss(second(first(inputs)), targets)])
            optimizer.step(context_id)

    for _ in range(CHECKED_STEPS):
        step()
        reference.zero_grad()
        torch.nn.functional.mse_loss(whole(inputs), targets).backward()
        reference.step()
    for ours, expected in zip(parameters, whole.parameters(), strict=True):
        assert torch.equal(ours.to_here(), expected), "the weights differ from those of one process"
    return median_s(step, SAMPLE_S)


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
    probes = {"training": training_step_s, "idle": idle_cpu_share, "kill": kill_to_error_s}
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
