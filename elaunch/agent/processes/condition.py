"""Reads the state of a worker's process from the kernel."""

from typing import NamedTuple

from elaunch.agent.processes import tree
from elaunch.agent.processes.context import WorkerProcess
from elaunch.worker import folder

_SIGNAL_BIT = 1 << (folder.STACK_SIGNAL - 1)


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


def condition_of_pid(pid: int) -> Condition:
    fields = tree.status_of(pid)
    state = fields.get(b"State", b"X")[:1].decode()
    masks = (
        bool(int(fields.get(name, b"0"), 16) & _SIGNAL_BIT) for name in (b"SigCgt", b"ShdPnd", b"SigBlk")
    )
    return Condition() if state in "ZX" else Condition(state, *masks)
