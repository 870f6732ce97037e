"""The fine-tune above loses a worker every 60 s. elaunch saves with its callback, and torchrun with the `Trainer`.

Lost time is the time that passes, less the steps gained at the run's median time for a step. It includes saves,
restarts and steps that are done again. Goodput is the rest.

torchrun saves at its best interval by Young's formula, the root of twice the cost of a save times the time between
faults. That cost is measured first. Its first fault falls midway between two saves. elaunch chooses its own interval,
and writes to storage every 60 s.

For "100 MB/s", each write or read of a checkpoint waits until its bytes would have passed at that rate, under both
launchers. That run has 3 faults, and the one on the local disk has 2.
"""

import itertools
import math
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.finetune import fine_tuning
from benchmarks.launchers import QUICK
from benchmarks.results import Row
from tests.support.waiting import wait_until

PERIOD_S = 30 if QUICK else 60
STORAGE = {"storage at 100 MB/s": (100e6, 3), "local disk": (None, 2)}  # the rate, and the faults
SLOW_STORAGE = """
import sys, time
if "holder.main()" in " ".join(sys.orig_argv):
    from elaunch.checkpoint.repository import Repository
    def write(self, checkpoint, run, share, content, *more, plain=Repository.write):
        def slowly(blob):
            began_at, size = time.monotonic(), 0
            for chunk in content(blob):
                size += len(chunk)
                time.sleep(max(0, began_at + size / %r - time.monotonic()))
                yield chunk
        plain(self, checkpoint, run, share, slowly, *more)
    Repository.write = write
"""


def step_times_s(job):
    """By the step that began each."""
    lines = [line.split() for line in (job.lab.folder / "steps").read_text().splitlines()]
    ends = [(int(step), float(at)) for step, at in lines]
    return [
        (step, later - at) for (step, at), (after, later) in itertools.pairwise(ends) if after == step + 1
    ]


def wait_for_step(job, step):
    wait_until(lambda: job.step() >= step, f"step {step}", 180)


def lost_s(job, faults):
    """For each fault."""
    first_step, began_at = job.step(), time.monotonic()
    for fault in range(1, faults + 1):
        job.kill()
        time.sleep(max(0, began_at + fault * PERIOD_S - time.monotonic()))
    gained, passed_s = job.step() - first_step, time.monotonic() - began_at
    return (passed_s - gained * median(seconds for _, seconds in step_times_s(job))) / faults


def costs():
    """The seconds of a step and of a save on the local disk, and the bytes of a save."""
    with fine_tuning("torchrun", "--save-steps=5") as job:
        wait_for_step(job, 17)
        times_s, files = step_times_s(job), list((job.lab.folder / "latest").iterdir())
        size = sum(path.stat().st_size for path in files)
    step_s = median(seconds for step, seconds in times_s if step % 5)
    return step_s, median(seconds for step, seconds in times_s if not step % 5) - step_s, size


def under_torchrun(rate, faults, save_steps):
    with fine_tuning("torchrun", f"--save-steps={save_steps}", f"--storage-rate={rate or 0}") as job:
        wait_for_step(job, save_steps + save_steps // 2)
        return lost_s(job, faults)


def under_elaunch(rate, faults):
    with tempfile.TemporaryDirectory() as site:
        Path(site, "sitecustomize.py").write_text(SLOW_STORAGE % rate if rate else "")
        flags = ["--checkpoint-dir=stored", f"--checkpoint-every={PERIOD_S}"]
        with fine_tuning("elaunch", "--callback", flags=flags, env={"PYTHONPATH": site}) as job:
            job.wait_for_templates()
            return lost_s(job, faults)


def run():
    step_s, local_save_s, size = costs()
    for name, (rate, faults) in STORAGE.items():
        save_s, faults = max(local_save_s, size / rate if rate else 0), 1 if QUICK else faults
        save_steps = max(1, round(math.sqrt(2 * save_s * PERIOD_S) / step_s))
        ours, peer = under_elaunch(rate, faults), under_torchrun(rate, faults, save_steps)
        note = f"torchrun: a save of {save_s:.2g} s every {save_steps} steps of {step_s:.2g} s"
        yield Row(
            f"Time lost for each fault, {name}",
            "s",
            ours,
            peer,
            "torchrun",
            min_ratio=rate and 6.5,
            note=note,
        )
        goodput, peer_goodput = (100 * (1 - seconds / PERIOD_S) for seconds in (ours, peer))
        yield Row(
            f"Goodput, {name}",
            "%",
            goodput,
            peer_goodput,
            "torchrun",
            higher_is_better=True,
            limit=rate and 94,
        )
