"""Finds out whether a process that has run a script's set-up can be forked safely."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from types import FrameType
from typing import Any

from elaunch.worker.template.process import resources, surroundings

_WEB_PORTS = (80, 443)  # clients keep such connections in a pool, and replace one that has been closed
# These libraries start their thread pools again in a fork, or go on without them.
_FORK_SAFE_LIBRARIES = ("libarrow", "tokenizers", "openblas", "libtorch_cpu")
_OPENMP_LIBRARIES = ("libgomp", "libiomp", "libomp")
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_STACK_BYTES = 8192
_SETTLE_S = 0.5  # OpenMP's threads spin for a while before they sleep


def find() -> str:
    """Returns the end of the sentence "it cannot be forked, since …", or nothing."""
    targets = {fd: target for fd, target in resources.descriptors() if fd > 2}
    if any(map(resources.is_gpu, targets.values())):
        return "a GPU was in use"
    if (c10d := sys.modules.get("torch.distributed.distributed_c10d")) and c10d.is_initialized():
        return "a process group was open"
    if problem := _python_threads() or _native_threads():
        return problem
    if resources.children():
        return "it had a child process"
    for fd in targets.keys() - web_connections():
        if resources.is_socket(targets[fd]):
            return "a socket was open"
        if not targets[fd].startswith("/"):
            return f"a {targets[fd].removeprefix('anon_inode:').partition(':')[0].strip('[]')} was open"
    # A fork lacks a `lockf` lock. It shares a `flock` one, which no round could then release for itself alone.
    if path := resources.locked_file():
        return f"it held a lock on {path}"
    if any(signal.getitimer(timer)[0] for timer in _TIMERS):
        return "it had set an alarm"
    return _shared_memory()


def _shared_memory() -> str:
    """Describes a mapping that all rounds would write to. Such a write need not change the file's time."""
    for line in resources.shared_memory():
        path = os.fsdecode(line.split(maxsplit=5)[-1])
        if is_semaphore(line):
            continue
        if path.endswith(" (deleted)"):
            return "it held shared memory"
        if not surroundings.is_in_worker_folder(path):
            return f"it had mapped {path} for writing"
    return ""


def is_semaphore(mapping: bytes) -> bool:
    return b" /dev/shm/sem." in mapping


def web_connections() -> set[int]:
    found = set()
    for fd, target in resources.descriptors():
        if fd > 2 and resources.is_socket(target):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as copy:
                if copy.family != socket.AF_UNIX and copy.getpeername()[1] in _WEB_PORTS:
                    found.add(fd)
    return found


def idle_executors() -> list[Any]:
    """Returns each `ThreadPoolExecutor` that has a thread waiting for work."""
    frames = [frame for frame in sys._current_frames().values() if _waits_for_work(frame)]
    return [executor for frame in frames if (executor := frame.f_locals["executor_reference"]())]


def _waits_for_work(frame: FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") == "concurrent.futures.thread" and frame.f_code.co_name == "_worker"
    )


def _python_threads() -> str:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        only_redraws_progress_bars = type(thread).__module__ == "tqdm._monitor"
        if frame and thread is not threading.main_thread() and not only_redraws_progress_bars:
            if _waits_for_work(frame):
                continue
            return f"the thread {thread.name} was running"
    return ""


def _native_threads() -> str:
    """Describes a native thread that a fork would miss. Few have names, so the libraries on its stack identify it."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()} | {str(os.getpid())}
    deadline = time.monotonic() + _SETTLE_S
    for thread in sorted(resources.threads() - pythons):
        while (libraries := _libraries_of(thread)) is None and time.monotonic() < deadline:
            time.sleep(0.005)
        names = " ".join(libraries or ())
        if any(library in names for library in _OPENMP_LIBRARIES):
            return "OpenMP had run on several threads (set OMP_NUM_THREADS=1 to avoid that)"
        name = resources.read(f"/proc/self/task/{thread}/comm").decode(errors="replace").strip()
        is_ours = "python" in names  # the bootstrap's, which `threading` does not list
        is_safe = any(library in names for library in _FORK_SAFE_LIBRARIES) and not name.startswith("pt_")
        if name and not is_safe and not is_ours:
            return f"a thread of {libraries[0] if libraries else name} was running"
    return ""


def _libraries_of(thread: str) -> list[str] | None:
    """Returns the libraries on a stack, innermost first, without the C and C++ run-time, or None while it runs."""
    fields = resources.read(f"/proc/self/task/{thread}/syscall").split()
    if len(fields) < 3:
        return None
    stack_pointer, counter = (int(field, 16) for field in fields[-2:])
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            stack = os.pread(memory.fileno(), _STACK_BYTES, stack_pointer & ~7)
    except OSError:
        return None
    code = []
    for line in resources.read("/proc/self/maps").decode(errors="replace").splitlines():
        span, permissions, *_, path = line.split(maxsplit=5)
        name = os.path.basename(path)
        if "x" in permissions and not name.startswith(("libc.", "libc-", "libpthread", "libstdc++", "ld-")):
            code.append((range(*(int(address, 16) for address in span.split("-"))), name))
    addresses = [counter, *memoryview(stack).cast("Q")]
    return list(dict.fromkeys(name for address in addresses for span, name in code if address in span))
