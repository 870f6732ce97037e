"""bin/test-gpu still runs. `bin/test-gpu --cpu` runs all its checks."""

import sys

import pytest

from tests.support.agents import ROOT

pytestmark = pytest.mark.optin  # even one check imports torch many times


def test_a_check_runs_on_cpu(lab):
    runner = lab.spawn(ROOT / "bin/test-gpu", "--cpu", "timeout", env={"PYTHON": sys.executable})
    assert runner.wait(170) == 0
    assert runner.stdout.endswith(" 1 of 1 checks passed on CPU only\n")
