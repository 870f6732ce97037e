"""Reads faulthandler's text, says where a rank is, and shows the stacks of many ranks with equal ones grouped."""

import contextlib
import linecache
import os
import re
from collections.abc import Hashable, Iterable, Sequence

from elaunch.agent.inspection.views import Frame, RankView
from elaunch.rendezvous.protocol.policy import restarts

MAX_SOURCE_LENGTH = 120

_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_TRACEBACK_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)', re.MULTILINE)
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U000[0-9a-f]{5}")  # faulthandler writes only ASCII
_SURROGATE = re.compile("[\ud800-\udfff]")
_BOOTSTRAP = "/elaunch/worker/bootstrap.py"
_RECORDER = "/elaunch/worker/flight_recorder.py"
_STANDARD = re.compile(r"/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)|^<frozen ")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
# A rank inside one of these waits for other ranks. A backward pass does so for DDP's gradients.
_COMMUNICATION = re.compile(
    r"/torch/(distributed/|nn/parallel/|autograd/(graph|__init__)\.py|futures/|cuda/(__init__|streams)\.py)"
    r"|/elaunch/(collectives|store|rpc|transport)/|/(horovod|mpi4py|deepspeed/comm)/"
)
_SOCKETS = re.compile(r"/zmq/")
# These calls are C code, so they leave no frame of their own.
_WAITING_CALL = re.compile(r"\.(wait|synchronize|item)\(")
# These calls block until the GPU has done all that was queued before them, collectives included.
_DEVICE_CALL = re.compile(
    r"\.(synchronize|item|to|cpu|cuda|tolist|numpy|nonzero|copy_|empty_cache)\(|\btorch\.(as_)?tensor\(.*device"
)
_DEVICE_FILE = re.compile(r"/torch/((cuda|xpu|accelerator)/|_tensor_str\.py)")
# In these parts of the standard library a thread blocks on a lock, a process, a socket or a file.
_HOST_FILE = re.compile(
    r"/(threading|queue|selectors|socket|ssl|subprocess|shutil|pathlib|gzip|tarfile|zipfile)\.py$"
    r"|/(multiprocessing|concurrent|asyncio|pathlib|zipfile)/"
)
_SLEEP = re.compile(r"(time\.)?sleep\(")


def parse(dump: str) -> list[list[Frame]]:
    """Returns the threads, oldest first, without the frames by which elaunch started the script."""
    threads = []
    for block in reversed(dump.split("\n\n")):
        frames = []
        for match in _FRAME.finditer(block):
            if match[1].endswith(_BOOTSTRAP):
                break
            frames.append(Frame(_unescape(match[1]), int(match[2].replace("?", "0")), _unescape(match[3])))
        if frames and not frames[-1].file.endswith(_RECORDER):
            threads.append(frames)
    return threads


def parse_traceback(text: str) -> list[Frame]:
    """Returns the frames of the last exception in a chain, with the innermost first."""
    last = text.rpartition("Traceback (most recent call last):")[2]
    frames = [Frame(file, int(line), function) for file, line, function in _TRACEBACK_FRAME.findall(last)]
    return frames[::-1]


def _unescape(text: str) -> str:
    return _SURROGATE.sub("?", _ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), text))


def changed(stack: Sequence[Frame], later: Sequence[Frame]) -> int:
    """Returns how many of the innermost frames of `stack` are not the same in `later`."""
    same = 0
    for ours, theirs in zip(reversed(stack), reversed(later), strict=False):
        if ours != theirs:
            break
        same += 1
    return len(stack) - same


def read_sources(frames: Iterable[Frame]) -> dict[Frame, str]:
    """Returns the source line of each frame that is in the user's own files."""
    sources = {}
    for frame in filter(_is_users, frames):
        with contextlib.suppress(ValueError):
            linecache.checkcache(frame.file)
            sources[frame] = linecache.getline(frame.file, frame.line).strip()[:MAX_SOURCE_LENGTH]
    return sources


def is_standard(frame: Frame) -> bool:
    return bool(_STANDARD.search(frame.file))


def _is_users(frame: Frame) -> bool:
    return not any(pattern.search(frame.file) for pattern in (_STANDARD, _INSTALLED, _COMMUNICATION))


def _communication_depth(stack: Sequence[Frame]) -> int | None:
    """Returns where in the stack the thread called into a communication library, if it is inside one."""
    depth = None
    for index, frame in enumerate(stack):
        if _COMMUNICATION.search(frame.file):
            depth = index
        elif not _STANDARD.search(frame.file) and not _SOCKETS.search(frame.file):
            break
    return depth


def is_waiting(view: RankView) -> bool:
    """Returns whether the rank seems to wait for other ranks."""
    if not view.threads or view.stopped:
        return False
    stack = view.threads[0]
    if _communication_depth(stack) is not None:
        return True
    return not view.moving_frames and bool(_WAITING_CALL.search(stack[0].source))


def is_at_device_call(stack: Sequence[Frame]) -> bool:
    """Returns whether the thread is at a call that is known to wait for a GPU, such as `.item()` or `.to(device)`.

    Most such calls leave no frame, so they are only found if the innermost frame has its source.
    """
    return bool(stack and (_DEVICE_FILE.search(stack[0].file) or _DEVICE_CALL.search(stack[0].source)))


def is_on_host(stack: Sequence[Frame]) -> bool:
    """Returns whether the thread is surely not waiting for a GPU.

    Few lines qualify, since `if loss > best` waits for it too, and so does any operation once its queue is full.
    """
    if not stack or _communication_depth(stack) is not None:
        return False
    top = stack[0]
    return bool(_SLEEP.match(top.source) or (is_standard(top) and _HOST_FILE.search(top.file)))


def may_wait_for_device(view: RankView) -> bool:
    """Returns whether the rank may be held up by its GPU, and so by a collective that it queued there earlier.

    Every thread counts, since the main one may be waiting for another that copies batches to the GPU.
    """
    if not view.uses_gpu or view.stopped:
        return False
    return not all(map(is_on_host, view.threads[1:] if view.moving_frames else view.threads))


def waits_for_device(view: RankView) -> bool:
    """Returns whether the rank's main thread rests at a call that waits for its GPU."""
    is_resting = view.threads and not (view.stopped or view.moving_frames)
    return bool(view.uses_gpu and is_resting and is_at_device_call(view.threads[0]))


def place(view: RankView) -> Hashable:
    """Returns a key that is equal for ranks at the same place. It omits folders, which may differ between nodes."""
    if not view.threads:
        return view.no_stack
    stack = view.threads[0]
    # Within a loop or a collective, the exact line is chance.
    vague = max(view.moving_frames - 1, _communication_depth(stack) or 0)
    exact = not view.moving_frames and _communication_depth(stack) is None
    return view.stopped, tuple(
        (os.path.basename(frame.file), frame.function, frame.line if exact or index else None)
        for index, frame in enumerate(stack[vague:])
    )


def group(views: Iterable[RankView]) -> list[list[RankView]]:
    """Groups the ranks by their place, with the smallest group first."""
    groups: dict[Hashable, list[RankView]] = {}
    for view in sorted(views, key=lambda view: view.rank):
        groups.setdefault(place(view), []).append(view)
    return sorted(groups.values(), key=len)


def name_ranks(views: Sequence[RankView]) -> str:
    return restarts.name_ranks(view.rank for view in views)


def where(view: RankView) -> str:
    """Returns the innermost line of the user's own code, as "train.py:12 in load"."""
    if not view.threads:
        return f"an unknown line ({view.no_stack})"
    return _describe(_users_frame(view.threads[0])) + _describe_child(view)


def line_of(view: RankView) -> str:
    """Returns the innermost line of the user's own code, as "train.py:12". The view must have a stack."""
    frame = _users_frame(view.threads[0])
    return f"{os.path.basename(frame.file)}:{frame.line}{_describe_child(view)}"


def _users_frame(stack: Sequence[Frame]) -> Frame:
    return next(filter(_is_users, stack), stack[0])


def _describe(frame: Frame) -> str:
    source = f" ({frame.source})" if frame.source else ""
    return f"{os.path.basename(frame.file)}:{frame.line} in {frame.function}{source}"


def _describe_child(view: RankView) -> str:
    if not view.children:
        return ""
    pid, stack = next(iter(view.children.items()))
    doing = f"at {_describe(_users_frame(stack))}" if stack else "stopped or stuck in the kernel"
    return f", with its child process {pid} {doing}"


def show(groups: Iterable[Sequence[RankView]], all_threads: bool = True) -> str:
    """Shows each group by the stack of its first rank, with the innermost call first."""
    return "\n\n".join(_show_group(views, all_threads) for views in groups)


def _show_group(views: Sequence[RankView], all_threads: bool) -> str:
    first, hosts = views[0], list(dict.fromkeys(view.host for view in views))
    states = {
        "stopped": first.stopped,
        "in a loop": first.moving_frames,
        "waiting for the GPU": waits_for_device(first),
        "waiting for others": is_waiting(first) and not waits_for_device(first),
    }
    notes = [state for state, holds in states.items() if holds]
    if steps := sorted({view.step for view in views if view.step is not None}):
        notes.append(f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}")
    if first.section:
        notes.append(f"in section {first.section!r}")
    on = ", ".join(hosts) if len(hosts) <= 3 else f"{len(hosts)} nodes"
    lines = [f"{name_ranks(views)} on {on}" + (f" ({', '.join(notes)}):" if notes else ":")]
    if not first.threads:
        lines.append(f"  no stack: {first.no_stack}")
    for number, stack in enumerate(first.threads[: None if all_threads else 1]):
        indent = "    " if number else "  "
        if number:
            lines.append(f"  another thread of rank {first.rank}:")
        for frame in stack:
            lines.append(f'{indent}File "{frame.file}", line {frame.line} in {frame.function}')
            if frame.source:
                lines.append(f"{indent}  {frame.source}")
    for pid, stack in first.children.items():
        lines.append(f"  child process {pid} of rank {first.rank}:")
        lines += [f'    File "{frame.file}", line {frame.line} in {frame.function}' for frame in stack]
        if not stack:
            lines.append("    no stack: it is stopped, or stuck in the kernel")
    return "\n".join(lines)
