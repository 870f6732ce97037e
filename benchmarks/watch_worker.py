"""The worker of bench_watch. Rank 0 prints its figures as JSON. Usage: watch_worker.py calls|training"""

import json
import os
import random
import statistics
import sys
import time
import timeit

from elaunch.worker import heartbeat, section

TRAINING_S = 12


def calls():
    def best_us(statement):
        return min(timeit.repeat(statement, globals=globals(), number=100_000, repeat=5)) * 10

    return {"heartbeat_us": best_us("heartbeat(7)"), "section_us": best_us("with section('step', 60): pass")}


def training():
    import psutil
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(128, 256)

    def plain(_):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def watched(step):
        heartbeat(step)
        with section("step", timeout=60):
            plain(step)

    def time_s(kind, step):
        began_at = time.perf_counter()
        kind(step)
        return time.perf_counter() - began_at

    pairs = [round(TRAINING_S / 2 / statistics.median(time_s(watched, step) for step in range(300)))]
    dist.broadcast_object_list(pairs)
    supervisors = psutil.Process().parents()[:2]  # the keeper and the agent

    def supervisors_cpu_s():
        return sum(
            time.clock_gettime((~process.pid << 3) | 2) for process in supervisors
        )  # clock_getcpuclockid

    times_s, order = {plain: [], watched: []}, random.Random(0)
    cpu_s, began_at = supervisors_cpu_s(), time.monotonic()
    for step in range(300, 300 + pairs[0]):
        for kind in order.sample([plain, watched], 2):
            times_s[kind].append(time_s(kind, step))
    share = (supervisors_cpu_s() - cpu_s) / (time.monotonic() - began_at)
    dist.destroy_process_group()
    return {
        "step_s": statistics.median(times_s[plain]),
        "extra_s": statistics.median(w - p for w, p in zip(times_s[watched], times_s[plain], strict=True)),
        "agent_share": share,
    }


if __name__ == "__main__":
    figures = {"calls": calls, "training": training}[sys.argv[1]]()
    if os.environ["RANK"] == "0":
        print(json.dumps(figures))
