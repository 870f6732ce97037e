"""The worker of bench_watch. Rank 0 prints its figures as JSON. Usage: watch_worker.py calls|training"""

import json
import os
import statistics
import sys
import time
import timeit

from elaunch.worker import heartbeat, section

TRAINING_S = 10 if os.environ.get("ELAUNCH_BENCH_QUICK") else 60


def calls():
    def best_us(statement):
        return min(timeit.repeat(statement, globals=globals(), number=1000, repeat=300)) * 1000

    return {"heartbeat_us": best_us("heartbeat(7)"), "section_us": best_us("with section('step', 60): pass")}


def training():
    import psutil
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(128, 256)

    def run_step(step):
        """The seconds spent on the work, on the heartbeat and on the section."""
        began_at = time.perf_counter()
        heartbeat(step)
        beaten_at = time.perf_counter()
        with section("step", timeout=60):
            work_began_at = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            work_s = time.perf_counter() - work_began_at
        return work_s, beaten_at - began_at, time.perf_counter() - beaten_at - work_s

    steps = [round(TRAINING_S / statistics.fmean(run_step(step)[0] for step in range(100)))]
    dist.broadcast_object_list(steps)
    supervisors = psutil.Process().parents()[:2]  # the keeper and the agent

    def supervisors_cpu_s():
        # The clock ids are those of clock_getcpuclockid.
        return sum(time.clock_gettime((~process.pid << 3) | 2) for process in supervisors)

    cpu_s, began_at = supervisors_cpu_s(), time.monotonic()
    times_s = list(map(run_step, range(100, 100 + steps[0])))
    share = (supervisors_cpu_s() - cpu_s) / (time.monotonic() - began_at)
    dist.barrier()  # lets gloo's threads finish, or they can crash or hang the exit
    model = None  # or torch may end gloo's threads while it holds the GIL, which they need
    dist.destroy_process_group()
    medians_s = map(statistics.median, zip(*times_s, strict=True))
    return dict(zip(("step_s", "heartbeat_s", "section_s"), medians_s, strict=True), agent_share=share)


if __name__ == "__main__":
    figures = {"calls": calls, "training": training}[sys.argv[1]]()
    if os.environ["RANK"] == "0":
        print(json.dumps(figures))
