"""Takes the stacks of a worker's children, such as a data loader's. They write them into the worker's own file."""

import contextlib
import os
import re
import time
from collections.abc import Sequence

from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.capture import read_dump
from elaunch.agent.inspection.views import Frame, RankView
from elaunch.agent.processes import tree
from elaunch.agent.processes.condition import condition_of_pid, open_files
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.worker import folder

MAX_CHILDREN = 32  # of one worker
MAX_SHOWN = 4
TIMEOUT_S = 0.5  # for all of one worker's

_POLL_S = 0.001
_WAITS_FOR_CHILD = re.compile(r"/(multiprocessing|concurrent/futures|torch/utils/data)/")
_PROCESS_START = re.compile(r"/multiprocessing/process\.py$")
_BETWEEN_TASKS = ("_worker_loop",)  # torch's; the standard library's own pools have no frame outside it


async def add_children(context: ProcessContext, worker: WorkerProcess, view: RankView) -> None:
    """Adds the children's stacks if the rank seems to wait for them. The caller holds `context.taking_stacks`."""
    if view.threads and waits_for_child(view.threads[0]):
        with contextlib.suppress(TimeoutError):
            view.children = await context.files.run(lambda: _busy_children(worker))


def waits_for_child(stack: Sequence[Frame]) -> bool:
    return any(_WAITS_FOR_CHILD.search(frame.file) for frame in stack)


def _busy_children(worker: WorkerProcess) -> dict[int, list[Frame]]:
    """Returns the stacks of the children at work. It asks one at a time, since they all write to one file."""
    path, deadline = os.path.join(worker.folder, folder.STACKS), time.monotonic() + TIMEOUT_S
    found: dict[int, list[Frame]] = {}
    with contextlib.suppress(OSError):
        for pid in children_and_theirs(worker.pid or 0):
            condition = condition_of_pid(pid)
            # Without that file it is another program, or would write into whatever now has that descriptor.
            if not (condition.has_handler and os.path.realpath(path) in open_files(pid)):
                continue
            if condition.stopped or condition.state == "D":
                found[pid] = []
            elif stack := at_work(stacks.parse(_ask(worker, pid, path, deadline))):
                found[pid] = stack
            if len(found) == MAX_SHOWN or time.monotonic() >= deadline:
                break
    return found


def children_and_theirs(pid: int) -> list[int]:
    """Returns children and grandchildren, since under `forkserver` a loader's processes are the latter."""
    children = tree.children(pid)[:MAX_CHILDREN]
    return children + [grandchild for child in children for grandchild in tree.children(child)][:MAX_CHILDREN]


def _ask(worker: WorkerProcess, pid: int, path: str, deadline: float) -> str:
    os.truncate(path, 0)
    tree.send_signal(pid, folder.STACK_SIGNAL)
    while time.monotonic() < deadline:
        time.sleep(_POLL_S)
        if os.path.getsize(path) and not condition_of_pid(pid).signal_blocked:
            break
    return read_dump(worker)


def at_work(threads: list[list[Frame]]) -> list[Frame]:
    """Returns a child's stack without the frames that it inherited, or nothing if it waits for its next task."""
    stack = threads[0] if threads else []
    if stack and stack[-1].file == "<string>":  # It is the command of `python -c`.
        stack = stack[:-1]
    end = next((depth for depth, frame in enumerate(stack) if _PROCESS_START.search(frame.file)), len(stack))
    is_idle = all(stacks.is_standard(frame) or frame.function in _BETWEEN_TASKS for frame in stack[:end])
    return [] if is_idle else stack[:end]
