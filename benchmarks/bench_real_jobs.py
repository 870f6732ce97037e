"""Two workers on one node, timed from a fault until every rank has finished its next step. torchrun is set up as above.

**The fine-tune** is a transformers `Trainer` on all-MiniLM-L6-v2, with `datasets`, a loader worker and a checkpoint
every 10 steps. The faults begin once it has saved. "Imports" is the time from the fault until both ranks have passed
their last `import` line; the rest of a restart is the script's own work.

**The compiled model** is a two-layer transformer under `torch.compile`. Both launchers share one compile cache, which
is full before the first fault.

Each figure is the median of 3 faults.
"""

import tempfile
from statistics import median

from benchmarks.finetune import fine_tuning
from benchmarks.launchers import QUICK
from benchmarks.results import Row
from benchmarks.warm_job import running
from tests.support.waiting import wait_until

FAULTS = 1 if QUICK else 3


def median_s(fault):
    return median(fault() for _ in range(FAULTS))


def wait_for_save(job):
    wait_until((job.lab.folder / "latest").exists, "a checkpoint")


def fine_tune():
    with fine_tuning("torchrun") as job:
        wait_for_save(job)
        peer_kill_s, peer_exception_s = median_s(job.kill), median_s(job.raise_exception)
    with fine_tuning("elaunch") as job:
        template_s = job.wait_for_templates()
        wait_for_save(job)
        kill_s, exception_s = median_s(job.kill), median_s(job.raise_exception)
        imports_s = job.imports_s
    yield Row("Fine-tune, killed worker", "s", kill_s, peer_kill_s, "torchrun", min_ratio=2.3)
    yield Row("Fine-tune, exception", "s", exception_s, peer_exception_s, "torchrun", min_ratio=4)
    yield Row("Fine-tune, imports after a kill", "s", median(imports_s[:FAULTS]), limit=0.5)
    yield Row("Fine-tune, imports after an exception", "s", median(imports_s[FAULTS:]), limit=0.5)
    yield Row("Fine-tune, first step to a complete template", "s", template_s, limit=20)
    with fine_tuning("elaunch", "--restart-from-here") as job:
        job.wait_for_templates()
        wait_for_save(job)
        kill_s = median_s(job.kill)
    yield Row(
        "Fine-tune with restart_from_here(), killed worker",
        "s",
        kill_s,
        peer_kill_s,
        "torchrun",
        min_ratio=3.5,
    )


def compiled_model():
    with tempfile.TemporaryDirectory() as cache:
        env = {"TORCHINDUCTOR_CACHE_DIR": cache}
        with running("torchrun", command=("compiled_worker.py",), env=env) as job:
            peer_s = median_s(job.kill)
        with running("elaunch", command=("compiled_worker.py", "--restart-from-here"), env=env) as job:
            job.wait_for_templates()
            ours_s = median_s(job.kill)
    yield Row(
        "Compiled model with restart_from_here(), killed worker",
        "s",
        ours_s,
        peer_s,
        "torchrun",
        min_ratio=15,
    )


def run():
    yield from fine_tune()
    yield from compiled_model()
