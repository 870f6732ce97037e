"""Says which of a crashed worker's multiprocessing children had been killed, as a data loader's may be.

The bootstrap loads it, perhaps under Python 3.7, so it imports only what is built in.
"""

from __future__ import annotations

import os
import sys
import time

_DYING_S = 0.5  # a child's sockets close before its end can be seen
_SIGTERM = 15  # pools and loaders end their own children with it


def record_killed(error: BaseException, folder: str) -> None:
    killed = _killed(error)
    if killed:
        with open(os.path.join(folder, "killed-children"), "w") as file:
            file.writelines(f"{pid} {signum}\n" for pid, signum in killed)


def _killed(error: BaseException) -> list[tuple[int, int]]:
    # `active_children()` and `is_alive()` both drop an ended child from `_children`. A loader calls the
    # second before it raises, so its child is found by the pid in the error.
    process = sys.modules["multiprocessing.process"]
    named = "".join(c if c.isdigit() else " " for c in str(error)[:1000]).split()
    children = {*process._children, *(p for p in process._dangling if not p._closed and str(p.pid) in named)}
    deadline = time.monotonic() + (_DYING_S if children and _is_broken_link(error) else 0)
    while True:
        ended = [(child.pid, -child.exitcode) for child in children if child.exitcode is not None]
        killed = sorted((pid, signum) for pid, signum in ended if signum > 0 and signum != _SIGTERM)
        if killed or time.monotonic() >= deadline:
            return killed
        time.sleep(0.005)


def _is_broken_link(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or not isinstance(error, (OSError, EOFError)):
        return False
    return str(trace.tb_frame.f_globals.get("__name__")).startswith("multiprocessing.")
