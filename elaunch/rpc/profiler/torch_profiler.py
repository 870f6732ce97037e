"""Shows calls in torch's profilers, under torch's names. It never imports torch for a program that has not."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from elaunch.rpc import profiler

_OFF = nullcontext()


def is_on() -> bool:
    """Returns whether one of torch's profilers is recording this thread."""
    if "torch" not in sys.modules:
        return False
    try:
        enabled: bool = sys.modules["torch"].autograd._profiler_enabled()
    except AttributeError:  # another thread is halfway through importing torch
        return False
    return enabled


def is_legacy() -> bool:
    """Returns whether the profiler that is recording is `torch.autograd.profiler_legacy`."""
    native = sys.modules["torch"]._C
    return bool(native._autograd._profiler_type() == native._profiler.ActiveProfilerType.LEGACY)


def scope(name: str) -> AbstractContextManager[Any]:
    """Records an event that begins and ends on this thread, if one of torch's profilers is on.

    One that outlasted the profiler would write to memory that torch has freed, so none waits for a reply.
    """
    recorded: AbstractContextManager[Any] = (
        sys.modules["torch"].autograd.profiler.record_function(name) if is_on() else _OFF
    )
    return recorded


def name_of(func: Any, args: Any) -> str:
    """Returns torch's name for the function, such as `aten::add` for `torch.add`."""
    return sys.modules["torch"].jit._builtins._find_builtin(func) or profiler.name_of(func, args)
