"""Reads the state of a worker's process from the kernel."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from elaunch.agent.processes import tree
from elaunch.agent.processes.context import WorkerProcess
from elaunch.worker import folder

_SIGNAL_BIT = 1 << (folder.STACK_SIGNAL - 1)
_GPU_DRIVER = r"/dev/(nvidia[\w-]*|kfd|dxg|dri/renderD\d+)$"  # NVIDIA's, AMD's, WSL's and Intel's


class Condition(NamedTuple):
    """A process's state, and what it does with the signal that asks for stacks. One that is gone has no state."""

    state: str = ""  # the letter that ps shows
    has_handler: bool = False
    signal_pending: bool = False
    signal_blocked: bool = False  # as it is while the handler runs

    @property
    def stopped(self) -> bool:
        return self.state in ("T", "t")


def condition_of(worker: WorkerProcess) -> Condition:
    return condition_of_pid(worker.pid) if worker.pid and worker.exitcode is None else Condition()


def uses_gpu(worker: WorkerProcess) -> bool:
    """Returns whether the worker has a GPU's driver open."""
    return bool(worker.pid and worker.exitcode is None and has_gpu_open(worker.pid))


def has_gpu_open(pid: int) -> bool:
    return any(re.search(_GPU_DRIVER, target) for target in open_files(pid))


def open_files(pid: int) -> Iterator[str]:
    """Yields what the process's descriptors point to."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{fd}")


def condition_of_pid(pid: int) -> Condition:
    fields = tree.status_of(pid)
    state = fields.get(b"State", b"X")[:1].decode()
    masks = (
        bool(int(fields.get(name, b"0"), 16) & _SIGNAL_BIT) for name in (b"SigCgt", b"ShdPnd", b"SigBlk")
    )
    return Condition() if state in "ZX" else Condition(state, *masks)
