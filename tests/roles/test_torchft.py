"""With the real torchft. Run with bin/test-torchft."""

import os
import re
import signal
import time

import pytest

from tests.support.agents import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.optin


def test_a_killed_group_catches_up_and_the_other_is_not_restarted(lab):
    packages = os.environ["ELAUNCH_TEST_TORCHFT"]
    env = {"PYTHONPATH": packages, "PATH": f"{packages}/bin:{lab.env['PATH']}", "STEPS": "100000"}
    job = lab.start("--job", ROOT / "examples/torchft_ddp.toml", env=env)

    def starts(group):
        return re.findall(rf"\[train:{group}:0\] started as pid (\d+) at ([\d.]+)", job.stdout)

    def steps(group, since=0):
        found = re.findall(
            rf"\[train:{group}:0\] step (\d+): 2 groups, weights sum to (\S+)", job.stdout[since:]
        )
        return {int(step): weights for step, weights in found}

    wait_until(lambda: len(steps(1)) > 20, lambda: job)
    last_step, killed_at = max(steps(1)), time.time()
    os.kill(int(starts(1)[0][0]), signal.SIGKILL)
    wait_until(lambda: len(starts(1)) == 2, lambda: job)
    since = job.stdout.rindex("[train:1:0] started")
    wait_until(lambda: len(steps(1, since)) > 20 and max(steps(1, since)) > last_step + 20, lambda: job)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    print(f"the group was away for {float(starts(1)[1][1]) - killed_at:.2f} s")
    again, other = steps(1, since), steps(0)
    shared = sorted(again.keys() & other.keys())[2:]
    assert len(starts(0)) == 1 and min(again) >= last_step
    assert len(shared) > 10 and all(again[step] == other[step] for step in shared)
