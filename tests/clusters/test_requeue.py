"""When the batch example queues its job again. Slurm's commands are stand-ins here; test_slurm.py has the real ones."""

import os

import pytest

from tests.support.agents import ELAUNCH, ROOT, UNTIL_DONE
from tests.support.waiting import free_port


@pytest.fixture
def batch(lab):
    """Runs the example, and gives its status and whether it asked to be queued again."""
    for name, body in {"srun": 'shift; exec "$@"', "scontrol": 'echo "scontrol $*"'}.items():
        (lab.folder / lab.script(body, name, prelude="#!/bin/sh\n")).chmod(0o755)
    path = f"{lab.folder}:{os.path.dirname(ELAUNCH)}:{os.environ['PATH']}"

    def run(*arguments, **variables):
        env = {"PATH": path, "SLURM_JOB_ID": "7", "SLURM_JOB_CPUS_PER_NODE": "2"} | variables
        job = lab.spawn("bash", ROOT / "deploy/train.sbatch", *arguments, env=env)
        return job.wait(), "scontrol requeue 7" in job.stdout

    return run


@pytest.mark.slow
def test_the_time_limit_is_no_retry_and_other_causes_of_75_are(lab, batch):
    cannot_form = [
        "--nnodes=2",
        f"--master-port={free_port()}",
        "--rdzv-conf=join_timeout=0.1",
        lab.script(UNTIL_DONE),
    ]
    retries = lab.folder / ".elaunch-retries-7"
    retries.write_text("\n" * 19)
    assert batch(*cannot_form) == (75, True)
    assert batch(*cannot_form) == (75, False)
    retries.write_text("\n" * 20)
    assert batch("script.py", LIMIT_S="121") == (75, True) and not retries.exists()
    assert batch("--no-python", "false") == (1, False)
