"""The one-node DDP job of the warm restarts above loses a worker every 10 s.

One job alternates between 10 s that begin with a kill and 10 s without one, so that changes in the machine's
speed fall on both alike. The figure is the ratio of their progress; steps that are repeated after a restart count
once. On shared cores, two calm periods differ by up to a tenth, so elaunch runs 12 pairs. torchrun runs 2.
"""

import time

from benchmarks.launchers import QUICK
from benchmarks.results import Row
from benchmarks.warm_job import running

FAULTS, PEER_FAULTS = (1, 1) if QUICK else (12, 2)
FAULT_PERIOD_S = 10.0


def goodput_percent(job, faults):
    def steps_per_s(with_kill):
        first_step, began_at = job.step(), time.monotonic()
        if with_kill:
            job.kill()
        time.sleep(max(0, began_at + FAULT_PERIOD_S - time.monotonic()))
        return (job.step() - first_step) / (time.monotonic() - began_at)

    pairs = [(steps_per_s(True), steps_per_s(False)) for _ in range(faults)]
    percent = 100 * sum(faulty for faulty, _ in pairs) / sum(calm for _, calm in pairs)
    return percent, [100 * faulty / calm for faulty, calm in pairs]


def run():
    with running("elaunch") as job:
        job.wait_for_templates()
        ours, by_pair = goodput_percent(job, FAULTS)
    with running("torchrun") as job:
        peer, _ = goodput_percent(job, PEER_FAULTS)
    note = f"single pairs: {min(by_pair):.0f}% to {max(by_pair):.0f}%"
    yield Row(
        "A worker lost every 10 s", "%", ours, peer, "torchrun", higher_is_better=True, limit=95, note=note
    )
