"""Tells the agent of a worker's multiprocessing children, such as a data loader's: their stacks, and who was killed.

It is loaded by path, perhaps under Python 3.7, so it imports only what is built in.
"""

from __future__ import annotations

import os
import sys
import time

_DYING_S = 0.5  # a child's sockets close before its end can be seen
_SIGTERM = 15  # pools and loaders end their own children with it
_STACK_SIGNAL = 41
_CHILD_COMMANDS = (
    b"from multiprocessing.spawn import spawn_main",
    b"from multiprocessing.forkserver import main",
)


def offer_stacks() -> None:
    """Give a child that `spawn` started, or a fork server, the handler that a forked child inherits from the worker."""
    try:
        with open("/proc/self/cmdline", "rb") as file:
            command = file.read()
        if any(start in command for start in _CHILD_COMMANDS):
            path = os.path.join(os.environ["ELAUNCH_WORKER_DIR"], "stacks")
            __import__("faulthandler").register(_STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_APPEND))
    except (OSError, KeyError):
        pass  # The child's work matters more than its stack.


def record_killed(error: BaseException, folder: str) -> None:
    try:
        killed = _killed(error)
        if killed:
            with open(os.path.join(folder, "killed-children"), "w") as file:
                file.writelines(f"{pid} {signum}\n" for pid, signum in killed)
    except Exception:
        pass  # the crash record matters more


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
