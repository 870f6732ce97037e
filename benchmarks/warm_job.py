"""A two-worker DDP job under either launcher, whose workers are killed or made to raise."""

import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from elaunch.agent.warm.policy import QUICK_FAILURE_S
from tests.support.agents import Lab, etcd_flags
from tests.support.waiting import free_port, wait_until

WORKERS = 2

_SETTLED_S = 1.5
_DIES_WITH_US = ("setpriv", "--pdeathsig=TERM")  # the script trains for ever
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


@contextlib.contextmanager
def running(launcher, nodes=1, etcd=None, flags=(), command=("warm_worker.py",), env=None):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(folder)) as lab:
        lab.env |= _ENVIRONMENT | (env or {})
        yield Job(lab, launcher, nodes, etcd, [*flags, Path(__file__).with_name(command[0]), *command[1:]])


class Job:
    def __init__(self, lab, launcher, nodes, etcd, arguments):
        self.lab, self.launcher, self.kills = lab, launcher, 0
        flags = [f"--nnodes={nodes}", f"--nproc-per-node={WORKERS // nodes}", "--max-restarts=1000"]
        flags.append("--local-addr=127.0.0.1")
        if launcher == "torchrun":
            flags += ["--monitor-interval=0.01", "--rdzv-backend=c10d", "--rdzv-id=job"]
            flags.append(f"--rdzv-endpoint=127.0.0.1:{free_port()}")
        elif nodes > 1:
            flags += etcd_flags(etcd)
        (lab.folder / "first-steps").touch()
        os.utime(lab.folder / "first-steps", (0, time.time()))
        began_at, program = time.monotonic(), Path(sys.executable).with_name(launcher)
        self.agents = [lab.spawn(*_DIES_WITH_US, program, *flags, *arguments) for _ in range(nodes)]
        self.launch_s = self._wait_for_steps(0) - began_at
        self._templates, self._templates_changed_at = [], time.monotonic()
        self.imports_s = []  # from each fault until every rank had done its imports

    def wait_for_templates(self):
        """Returns the seconds from the first step until the last of them was complete."""
        for agent in self.agents:
            agent.wait_said("warm starts are ready")
        wait_until(self._templates_rest, "the templates' last imports", 180)
        return self._templates_changed_at - self._stepped_at

    def templates(self):
        found = []
        for process in (process for agent in self.agents for process in agent.tree()):
            with contextlib.suppress(psutil.Error):
                if "--template" in process.cmdline():
                    found.append(process)
        return found

    def _templates_rest(self):
        """A template that is still growing has a successor beside it."""
        time.sleep(0.2)
        if (found := self.templates()) != self._templates or len(found) != len(self.agents):
            self._templates, self._templates_changed_at = found, time.monotonic()
        return time.monotonic() - self._templates_changed_at > _SETTLED_S

    def pids(self):
        return [pid for _, pid, *_ in sorted(self._first_steps()[-WORKERS:])]

    def step(self):
        return int.from_bytes((self.lab.folder / "progress").read_bytes())

    def kill(self):
        """Each rank in turn. Returns the seconds until every rank has taken a step again."""

        def strike(pid):
            killed_at = time.monotonic()
            os.kill(pid, signal.SIGKILL)
            return killed_at

        return self._restart_after(strike)

    def raise_exception(self):
        """Like `kill`. After a warm round that fails at once, elaunch starts cold, so this lets the round run first."""
        if self.launcher == "elaunch":
            time.sleep(max(0, self._stepped_at + QUICK_FAILURE_S - time.monotonic()))

        def strike(pid):
            self.lab.touch(f"raise-in-{pid}")
            path = self.lab.folder / f"raised-in-{pid}"
            return float(wait_until(lambda: path.exists() and path.read_text(), "the exception"))

        return self._restart_after(strike)

    def _restart_after(self, strike):
        victim, known = self.pids()[self.kills % WORKERS], len(self._first_steps())
        self.kills += 1
        failed_at = strike(victim)
        stepped_at = self._wait_for_steps(known)
        self.imports_s.append(max(imported_at for *_, imported_at in self._first_steps()[known:]) - failed_at)
        return stepped_at - failed_at

    def clean_restarts(self):
        """Those that elaunch blamed on the kill, and that took one round."""
        log = self.agents[0].stderr
        ends = re.findall(r"round \d+ ended: (.*)", log)
        blamed = sum("was killed by SIGKILL" in end for end in ends)
        return max(0, min(blamed, self.kills) - max(0, len(ends) - self.kills))

    def _wait_for_steps(self, known):
        wait_until(
            lambda: len(self._first_steps()) >= known + WORKERS, lambda: f"a step from {self.agents}", 240
        )
        self._stepped_at = max(at for _, _, at, _ in self._first_steps()[known:])
        return self._stepped_at

    def _first_steps(self):
        # A file that a script names counts as an input of its set-up once anything has read it.
        with open(os.open(self.lab.folder / "first-steps", os.O_RDONLY | os.O_NOATIME)) as file:
            lines = map(str.split, file.read().splitlines())
        return [(int(rank), int(pid), float(at), float(imported_at)) for rank, pid, at, imported_at in lines]
