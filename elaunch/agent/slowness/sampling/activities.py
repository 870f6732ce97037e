"""Says what a rank was doing, from one sample of its stack. It does no I/O."""

import os
import re
from functools import lru_cache
from itertools import dropwhile

import elaunch
from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.views import Frame, RankView
from elaunch.agent.slowness.records import Activity
from elaunch.agent.slowness.sampling.reader import Sample, Stack

_OUR_FOLDER = os.path.dirname(elaunch.__file__) + "/"
# What a frame shows, by patterns for its file and for its function.
_SIGNS = {
    "saving": (r"/torch/distributed/checkpoint/", r"(^|_)save(_|$)|^(saving|state_dict|dump_checkpoint)$"),
    "compiling": (
        r"/torch/(_dynamo/convert_frame|_inductor/compile_fx|utils/cpp_extension)\.py$"
        r"|/triton/(compiler/|runtime/autotuner)|/jax/_src/compiler\.py$",
        r"^benchmark_all_configs$",
    ),
    "evaluating": (
        None,
        r"(^|_)(evaluate|evaluation|validation)(_|$)|^(validate|(run|do)_eval)$|^eval_(?!frame)",
    ),
    "loading": (
        r"/torch/utils/data/|-packages/(torchdata|datasets|webdataset|streaming)/",
        r"(^|_)(load|loader|fetch|collate|batches|(get|next|read|make)_(batch|data))(_|$)",
    ),
    "torch": (r"/torch/", None),
}
_COLLECTIVES = ("all_", "reduce", "broadcast", "gather", "scatter", "barrier")
# Such a function holds the training loop, whatever else its name says.
_TRAINS_TOO = r"^_*(train|training|fit)_(and|eval[a-z]*|validat[a-z]*)(_|$)|_and_(train|fit)|cross_validat"


def activity_of(sample: Sample, uses_gpu: bool) -> Activity:
    """The innermost frame must have its source."""
    stack, is_running = sample.stack, sample.state == "R"
    signs = frozenset[str]().union(*(_signs_of(frame.file, frame.function) for frame in stack))
    if sample.state in ("T", "t"):
        return "stopped"
    if "saving" in signs:  # This and the next may wait for other ranks, and so come first.
        return "saving"
    if "compiling" in signs:
        return "compiling"
    waiting = _waiting(stack, "due" in signs, is_running, uses_gpu)
    if sample.is_collecting and (is_running or not waiting):  # Another thread may be the one that collects.
        return "collecting"
    if waiting:
        return waiting
    if "evaluating" in signs:
        return "evaluating"
    if "loading" in signs:
        return "loading"
    return "launching" if uses_gpu and is_running and "torch" in signs else "computing"


@lru_cache(maxsize=4096)
def _signs_of(file: str, function: str) -> frozenset[str]:
    if stacks.is_standard(Frame(file, 0, function)):
        return frozenset()
    name = "" if re.search(_TRAINS_TOO, function) else function
    signs = {
        sign
        for sign, (files, functions) in _SIGNS.items()
        if (files and re.search(files, file)) or (functions and re.search(functions, name))
    }
    if function == "__getitem__" and "-packages/" not in file:
        signs.add("loading")
    if function == "due" and file.endswith(
        "/elaunch/checkpoint/api.py"
    ):  # The ranks wait for a common answer.
        signs.add("due")
    return frozenset(signs)


def _waiting(stack: Stack, is_in_due: bool, is_running: bool, uses_gpu: bool) -> Activity | None:
    if not stack:
        return None
    if stacks.is_at_device_call(stack):
        return "device" if uses_gpu else None if is_running else "waiting"
    if not (is_in_due or stacks.is_waiting(RankView(0, threads=[list(stack)]))):
        return None
    if uses_gpu:  # CUDA spins while it waits, so a thread that runs may be waiting too.
        return "device" if "/torch/autograd/" in stack[0].file else "waiting"
    return None if is_running else "waiting"


def sleeps_until_done(stack: Stack, uses_gpu: bool) -> bool:
    """Returns whether the thread is in a wait for other ranks that does not poll, as those for a store or a GPU may."""
    if not stack:
        return False
    file, function = stack[0].file, stack[0].function
    in_gloo = file.endswith("/distributed_c10d.py") and function.startswith(_COLLECTIVES)
    return "/torch/autograd/" in file or (in_gloo and not uses_gpu)


def without_plumbing(stack: Stack) -> Stack:
    """Returns the stack without its innermost frames in elaunch, ZeroMQ and the standard library."""
    return tuple(dropwhile(_is_plumbing, stack))


def _is_plumbing(frame: Frame) -> bool:
    return frame.file.startswith(_OUR_FOLDER) or "/zmq/" in frame.file or stacks.is_standard(frame)


def line_of(stack: Stack) -> str:
    """Returns the innermost line of the user's own code, with its source."""
    theirs = [frame for frame in stack if not frame.file.startswith(_OUR_FOLDER)] or list(stack)
    return stacks.where(RankView(0, threads=[theirs]))


def library_function(stack: Stack) -> str:
    """Returns the installed package's function that the stack is in, which says more than `trainer.train()` does."""
    for frame in without_plumbing(stack)[:1]:
        if "-packages/" in frame.file:
            return f"{frame.function} of {frame.file.rpartition('-packages/')[2]}"
    return ""
