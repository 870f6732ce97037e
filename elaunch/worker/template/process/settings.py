"""Settings of the process that C code keeps, so that only a call can read or change them."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import gc
import marshal
import os
import sys

from ..hints import Any, Callable
from .resources import read

_LC_ALL = 6


def _umask(_: object) -> int:
    """Reads the umask from /proc. `os.umask` would change it for a moment, and other threads could see that."""
    return int(read("/proc/self/status").partition(b"Umask:")[2].split()[0], 8)


def _default_device(torch: Any) -> str | None:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and str(context.device)


# Each has the module that must be loaded, and how to read and write it, given that module.
_SETTINGS: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "the recursion limit": ("sys", lambda m: m.getrecursionlimit(), lambda m, v: m.setrecursionlimit(v)),
    "the garbage collector": (
        "sys",
        lambda _: gc.isenabled(),
        lambda _, v: gc.enable() if v else gc.disable(),
    ),
    "the collector's thresholds": ("sys", lambda _: gc.get_threshold(), lambda _, v: gc.set_threshold(*v)),
    "the umask": ("sys", _umask, lambda _, v: os.umask(v)),
    "the locale": ("_locale", lambda m: m.setlocale(_LC_ALL), lambda m, v: m.setlocale(_LC_ALL, v)),
    "the sockets' time-out": (
        "_socket",
        lambda m: m.getdefaulttimeout(),
        lambda m, v: m.setdefaulttimeout(v),
    ),
    "the limit on open files": (
        "resource",
        lambda m: m.getrlimit(m.RLIMIT_NOFILE),
        lambda m, v: m.setrlimit(m.RLIMIT_NOFILE, v),
    ),
    "numpy's error handling": ("numpy", lambda m: m.geterr(), lambda m, v: m.seterr(**v)),
    "numpy's print options": ("numpy", lambda m: m.get_printoptions(), lambda m, v: m.set_printoptions(**v)),
    "torch's default dtype": (
        "torch",
        lambda m: str(m.get_default_dtype()).partition(".")[2],
        lambda m, v: m.set_default_dtype(getattr(m, v)),
    ),
    "torch's gradient mode": ("torch", lambda m: m.is_grad_enabled(), lambda m, v: m._C._set_grad_enabled(v)),
    "torch's cuDNN benchmark mode": (
        "torch",
        lambda m: m._C._get_cudnn_benchmark(),
        lambda m, v: m._C._set_cudnn_benchmark(v),
    ),
    "torch's matmul precision": (
        "torch",
        lambda m: m.get_float32_matmul_precision(),
        lambda m, v: m.set_float32_matmul_precision(v),
    ),
    "torch's default device": ("torch", _default_device, lambda m, v: m.set_default_device(v)),
}

MODULES = frozenset(module for module, _, _ in _SETTINGS.values())
# A GPU as the default device would have a template ask for one.
NOT_REPLAYED = ("torch's default device",)


def current() -> dict[str, bytes]:
    """Returns the settings whose module is loaded, marshalled in the version that depends on the value alone."""
    values = {}
    for name, (module, get, _) in _SETTINGS.items():
        if module in sys.modules:
            try:
                values[name] = marshal.dumps(get(sys.modules[module]), 0)
            except Exception:
                pass  # another version of the library, a module of the user's with that name, or no plain value
    return values


def restore(wanted: dict[str, bytes]) -> None:
    for name, value in current().items() if wanted else ():
        if wanted.get(name, value) != value:
            module, _, put = _SETTINGS[name]
            put(sys.modules[module], marshal.loads(wanted[name]))


def signal_handlers() -> dict[int, Any]:
    return {number: signal.getsignal(number) for number in range(1, 32)}


def set_signal_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        try:
            signal.signal(number, handler)
        except (ValueError, TypeError):
            pass  # only the main thread may, or C code had set it
