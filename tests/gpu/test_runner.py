"""bin/test-gpu still runs. `bin/test-gpu --cpu` runs all its checks, which takes too long for bin/test."""

import sys

from tests.support.agents import ROOT


def test_a_check_runs_on_cpu(lab):
    runner = lab.spawn(ROOT / "bin/test-gpu", "--cpu", "timeout", env={"PYTHON": sys.executable})
    assert runner.wait(170) == 0
    assert runner.stdout.endswith("1 of 1 checks passed on CPU only\n")
