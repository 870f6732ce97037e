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
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what() if callable(what) else what}"
        time.sleep(0.01)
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
