"""Runs the same plain workers under elaunch and under torchrun."""

import contextlib
import os
import sys
import tempfile
import time

from tests.support.agents import ELAUNCH, Lab

QUICK = bool(os.environ.get("ELAUNCH_BENCH_QUICK"))
OURS = [ELAUNCH]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
TORCHRUN_ENV = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # without it, most of its restarts fail

# Prints when it is up, and uses only built-in modules, so that its own start costs next to nothing.
ANNOUNCE = """\
import os, time
facts = [os.environ["RANK"], os.environ["WORLD_SIZE"], os.getpid(), time.time()]
line = 'TOLD {"what": "up", "round": 0, "rank": %s, "world": %s, "pid": %s, "at": %s}\\n' % tuple(facts)
os.write(1, line.encode())
"""


@contextlib.contextmanager
def scratch_lab():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(folder)) as lab:
        lab.env |= TORCHRUN_ENV
        yield lab


def workers_up(agents, world, since, timeout_s):
    """The workers of the first full world to start after `since`, or None."""
    while time.time() < since + timeout_s:
        told = [line for agent in agents for line in agent.told("up", world=world) if line["at"] > since]
        latest = {line["rank"]: line for line in sorted(told, key=lambda line: line["at"])}
        if len(latest) == world:
            return list(latest.values())
        time.sleep(0.05)  # the workers' own timestamps are what counts
    return None


def seconds_until_up(agents, world, since, timeout_s=60):
    workers = workers_up(agents, world, since, timeout_s)
    return workers and max(worker["at"] for worker in workers) - since
