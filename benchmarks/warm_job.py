"""A two-worker DDP job under either launcher, whose workers bench_warm kills."""

import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.agents import Lab, etcd_flags
from tests.support.waiting import free_port, wait_until

WORKERS = 2

_SETTLED_S = 1.5
_DIES_WITH_US = ("setpriv", "--pdeathsig=TERM")  # the script trains for ever
_SCRIPT = Path(__file__).with_name("warm_worker.py")
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


@contextlib.contextmanager
def running(launcher, nodes=1, etcd=None, flags=()):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(folder)) as lab:
        yield Job(lab, launcher, nodes, etcd, flags)


class Job:
    def __init__(self, lab, launcher, nodes, etcd, flags):
        self.lab, self.kills = lab, 0
        flags = [*flags, f"--nnodes={nodes}", f"--nproc-per-node={WORKERS // nodes}", "--max-restarts=1000"]
        flags.append("--local-addr=127.0.0.1")
        if launcher == "torchrun":
            flags += ["--monitor-interval=0.01", "--rdzv-backend=c10d", "--rdzv-id=job"]
            flags.append(f"--rdzv-endpoint=127.0.0.1:{free_port()}")
        elif nodes > 1:
            flags += etcd_flags(etcd)
        lab.touch("first-steps")
        began_at, program = time.monotonic(), Path(sys.executable).with_name(launcher)
        self.agents = [
            lab.spawn(*_DIES_WITH_US, program, *flags, _SCRIPT, env=_ENVIRONMENT) for _ in range(nodes)
        ]
        self.launch_s = self._wait_for_steps(0) - began_at

    def wait_for_templates(self):
        for agent in self.agents:
            agent.wait_said("warm starts are ready")
        wait_until(self._templates_rest, "the templates' last imports")

    def templates(self):
        found = []
        for process in (process for agent in self.agents for process in agent.tree()):
            with contextlib.suppress(psutil.Error):
                found += [process] * ("--template" in process.cmdline())
        return found

    def _templates_rest(self):
        """A template that is still growing has a successor beside it."""
        before = self.templates()
        time.sleep(_SETTLED_S)
        return len(before) == len(self.agents) and self.templates() == before

    def pids(self):
        return [pid for _, pid, _ in sorted(self._first_steps()[-WORKERS:])]

    def step(self):
        return int.from_bytes((self.lab.folder / "progress").read_bytes())

    def kill(self):
        """Each rank in turn. Returns the seconds until every rank has taken a step again."""
        victim, known = self.pids()[self.kills % WORKERS], len(self._first_steps())
        self.kills += 1
        killed_at = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        return self._wait_for_steps(known) - killed_at

    def clean_restarts(self):
        """Those that elaunch blamed on the kill, and that took one round."""
        log = self.agents[0].stderr
        ends = re.findall(r"round \d+ ended: (.*)", log)
        blamed = sum("was killed by SIGKILL" in end for end in ends)
        return max(0, min(blamed, self.kills) - max(0, len(ends) - self.kills))

    def _wait_for_steps(self, known):
        wait_until(
            lambda: len(self._first_steps()) >= known + WORKERS, lambda: f"a step from {self.agents}", 120
        )
        return max(at for _, _, at in self._first_steps()[known:])

    def _first_steps(self):
        lines = map(str.split, (self.lab.folder / "first-steps").read_text().splitlines())
        return [(int(rank), int(pid), float(at)) for rank, pid, at in lines]
