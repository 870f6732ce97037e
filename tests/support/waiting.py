"""Waiting on conditions, and finding ports."""

import contextlib
import os
import signal
import time
from pathlib import Path

from elaunch.rendezvous.ports import PortClaim

_claims = []


def wait_until(condition, what="the condition", timeout_s=60.0):
    """Returns the condition's first true value. `what` may be a function, to describe the state at the end."""
    deadline, cpu_s = time.monotonic() + timeout_s, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what() if callable(what) else what}"
        # A costly condition, such as a look at all processes, must leave the cores to what it waits for.
        time.sleep(min(max(0.01, 30 * (time.thread_time() - cpu_s)), 0.05))
        cpu_s = time.thread_time()
    return value


def freeze(pid):
    """SIGSTOP takes effect later, thread by thread, and until then the process still answers."""
    os.kill(pid, signal.SIGSTOP)

    def stopped():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread was just ending
            return all(
                "\nState:\tT" in (t / "status").read_text() for t in Path(f"/proc/{pid}/task").iterdir()
            )

    wait_until(stopped, "the stop")


def free_port():
    """A port that neither the kernel, another test runner nor an agent will hand out while this process lives."""
    _claims.append(PortClaim.take())
    return _claims[-1].port
