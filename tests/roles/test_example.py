import contextlib
import os
import re
import signal
import time

import pytest

from tests.support.agents import ROOT
from tests.support.waiting import wait_until

KILL_EVERY_S = 2


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_cartpole_is_learned_while_actors_and_the_learner_are_killed(lab):
    job = lab.start("--job", ROOT / "examples/cartpole.toml")

    def pids(pattern):
        return [int(pid) for pid in re.findall(rf"{pattern}, as pid (\d+)", job.stdout)]

    def steps():
        return [int(step) for step in re.findall(r"step (\d+):", job.stdout)]

    wait_until(lambda: steps() and len(pids("plays")) == 2, lambda: job, 120)
    killed, learner_was_killed, kill_at = set(), False, 0

    def kill_in_turn():
        nonlocal learner_was_killed, kill_at
        if not learner_was_killed and steps()[-1] >= 8:
            os.kill(pids("learning")[0], signal.SIGKILL)
            learner_was_killed = True
        alive = [pid for pid in pids("plays") if pid not in killed]
        if time.monotonic() >= kill_at and len(alive) == 2:
            with contextlib.suppress(ProcessLookupError):  # The job may be ending.
                os.kill(alive[0], signal.SIGKILL)
            killed.add(alive[0])
            kill_at = time.monotonic() + KILL_EVERY_S
        return "reached 400" in job.stdout or job.process.poll() is not None

    wait_until(kill_in_turn, lambda: job, 300)
    assert job.wait() == 0 and "reached 400" in job.stdout
    assert len(killed) >= 2 and len(pids("plays")) <= 2 + len(killed)
    assert len(pids("learning")) == 2 and steps().count(1) == 1
