"""Lets the next round begin while a failed worker's interpreter is torn down, if that has no work left for the user.

The teardown always runs in full. With torch it takes over a second, nearly all of it to free the libraries. So the
script's own objects are finalised first. If no finaliser, open file, port, thread or child process is left then,
the agent is told that it need not wait for the rest.

The bootstrap loads this file by path, under Python 3.7 or later. It imports only what is built in.
"""

from __future__ import annotations

import _io
import _signal  # type: ignore[import-not-found]
import _weakref
import gc
import os
import sys
from itertools import compress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_SOCKET = "teardown"  # as in elaunch.worker.folder
_ANSWER_TIMEOUT_S = 1.0
_MAX_MEMORY_BYTES = 4 * 2**30  # more than this might not fit beside the next round's worker
_NICEST, _AUTOGROUP = 19, "/proc/self/autogroup"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
# The `__del__` methods in these modules only free memory, pipes and sockets.
_QUIET_FINALISERS = (
    *("_socket", "socket", "multiprocessing.connection", "subprocess", "bootstrap"),
    *("torch.multiprocessing.reductions", "datasets.arrow_dataset"),
)
_QUIET_PACKAGES = ("torch",)  # so do its generators and the callbacks of its weak references
_QUIET_THREADS = ("tqdm._monitor", "flight_recorder")
# The native code of these packages reads no settings file at import, and writes no file as the process exits.
_QUIET_LIBRARIES = (
    *("torch", "functorch", "torchvision", "torchaudio", "triton", "nvidia", "numpy", "scipy", "pandas"),
    *(
        "pyarrow",
        "sklearn",
        "scikit_learn",
        "PIL",
        "pillow",
        "tokenizers",
        "safetensors",
        "sentencepiece",
        "hf_xet",
    ),
    *(
        "regex",
        "yaml",
        "markupsafe",
        "charset_normalizer",
        "psutil",
        "xxhash",
        "pydantic_core",
        "msgspec",
        "rpds",
    ),
    *("aiohttp", "multidict", "yarl", "propcache", "frozenlist", "zmq", "pyzmq", "httptools", "google"),
    *("cryptography", "_cffi_backend", "ml_dtypes", "kernels"),
)
_SYSTEM_LIBRARIES = (
    "/lib/",
    "/lib64/",
    "/usr/lib/",
    "/usr/lib64/",
    os.path.realpath(sys.base_prefix) + "/lib",
)
_QUIET_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/pts/")


def flush_files() -> list[Any]:
    """Flushes and returns every file object that `gc.freeze()` has not hidden."""
    kinds, pending = set(), [_io._IOBase]
    while pending:
        kind = pending.pop()
        kinds.add(kind)
        pending += type.__subclasses__(kind)
    files = [thing for thing in gc.get_objects() if type(thing) in kinds]
    for file in files:
        try:  # noqa: SIM105 - the script's folder may shadow contextlib
            file.flush()
        except Exception:
            pass  # it is closed already, or its disk is full
    return files


def finalise_script() -> None:
    """Takes the first steps of Python's own teardown, for the script and the user's other modules alone."""
    gc.collect()  # it sorts each object before those that it holds, so a buffer is finalised before its file
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        if hasattr(sys, name):
            setattr(sys, name, None)
    main = sys.modules.get("__main__")
    for name in [name for name, module in list(sys.modules.items()) if module is main or _is_own(module)]:
        sys.modules[name] = None  # type: ignore[assignment]
    del main
    gc.collect()


def _is_own(module: object) -> bool:
    path = type(module) is type(sys) and vars(module).get("__file__")
    if type(path) is not str or "-packages/" in path or path.startswith(_STANDARD_LIBRARY):
        return False
    return path.endswith(".py") and not vars(module).get("__name__", "").startswith("elaunch")


def has_finalisers(objects: Iterable[Any]) -> bool:
    """Returns whether freeing any of these might run code that writes."""
    things = list(objects)
    # There may be a million, so C does the loops. Hashing a class could run a library's code, unlike its id.
    kinds = list(map(id, map(type, things)))
    samples = dict(zip(kinds, things))  # noqa: B905 - `strict` needs Python 3.10
    suspects = {kind for kind, sample in samples.items() if _may_act(type(sample))}
    return any(map(_acts_when_freed, compress(things, map(suspects.__contains__, kinds))))


def _may_act(kind: type) -> bool:
    owners = [base for base in type.__dict__["__mro__"].__get__(kind) if "__del__" in vars(base)]
    if owners:
        return owners[0].__module__ not in _QUIET_FINALISERS
    return issubclass(kind, _weakref.ref)


def _acts_when_freed(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, _weakref.ref):
        callback = vars(_weakref.ref)["__callback__"].__get__(thing)
        code = getattr(callback, "__code__", None)
        if code is None:
            # A `partial` may do anything. A `weakref.finalize` never runs after the exit handlers.
            return type(callback).__module__ not in ("builtins", "weakref")
        is_quiet = code.co_filename.startswith((_STANDARD_LIBRARY, "<frozen "))
        if "-packages/" in code.co_filename:
            is_quiet = str(callback.__module__).partition(".")[0] in _QUIET_PACKAGES
        return not is_quiet
    if kind is _io.FileIO:
        return not thing.closed and thing.writable() and thing.fileno() > 2
    if kind.__name__ == "generator":
        frame = thing.gi_frame
        if not frame or not getattr(thing, "gi_suspended", frame.f_lasti >= 0):
            return False
        return str(frame.f_globals.get("__name__")).partition(".")[0] not in _QUIET_PACKAGES
    # The other layers of a file only pass their data on to a `FileIO`, or to an object that is judged by itself.
    return kind.__module__ != "_io"


def holds_anything(worker_folder: str, raw_files: set[tuple[int, int]]) -> bool:
    """Returns whether the process might still write, or keeps something from the next round's worker.

    `raw_files` has the descriptor and inode of each file from `os.open`, which no buffer stands behind.
    """
    pages = int(_read("/proc/self/statm").split()[1])
    if pages * os.sysconf("SC_PAGESIZE") > _MAX_MEMORY_BYTES or has_threads() or has_unknown_libraries():
        return True
    if any(_read(f"/proc/self/task/{thread}/children") for thread in os.listdir("/proc/self/task")):
        return True
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            target = os.readlink(f"/proc/self/fd/{fd}")
        except FileNotFoundError:  # the listing's own
            continue
        if target.startswith("socket:") and _keeps_an_address(fd):
            return True
        is_quiet = not target.startswith("/") or target.startswith((*_QUIET_DEVICES, worker_folder + "/"))
        if not is_quiet and _may_write_or_lock(fd, target, raw_files):
            return True
    return False


def has_unknown_libraries() -> bool:
    """Returns whether the process holds native code that may use files of its own choosing."""
    # C's exit handlers cannot be listed. Those of a profiler, or of the user's own library, may write files.
    if os.environ.get("LD_PRELOAD") or os.environ.get("LD_AUDIT"):
        return True
    for line in _read("/proc/self/maps").splitlines():
        if b" r-xp " in line and b".so" in line:
            path = os.fsdecode(line[line.find(b"/") :])
            package = path.partition("-packages/")[2].partition("/")[0].partition(".")[0]
            is_quiet = package in _QUIET_LIBRARIES or package.endswith("__mypyc")  # that is compiled Python
            if not (is_quiet if package else path.startswith(_SYSTEM_LIBRARIES)):
                return True
    return False


def has_threads() -> bool:
    """Returns whether a daemon thread of the script is still running."""
    for frame in sys._current_frames().values():
        names: list[object] = []
        while frame:
            names += frame.f_globals.get("__name__"), frame.f_code.co_name
            frame = frame.f_back  # type: ignore[assignment]
        if not {*_QUIET_THREADS, "_exit_anyway", "has_threads"}.intersection(names):
            return True
    return False


def _may_write_or_lock(fd: int, target: str, raw_files: set[tuple[int, int]]) -> bool:
    info, status = _read(f"/proc/self/fdinfo/{fd}"), os.fstat(fd)
    if b"lock:" in info or status.st_mode & 0o170000 != 0o100000:  # a GPU is such a device
        return True
    is_read_only = int(info.partition(b"flags:")[2].split()[0], 8) & os.O_ACCMODE == os.O_RDONLY
    is_raw = (fd, status.st_ino) in raw_files and not os.get_inheritable(fd)
    return not (is_read_only or is_raw or target.startswith("/memfd:"))


def _keeps_an_address(fd: int) -> bool:
    """Returns whether the next round's worker might need this socket's address."""
    # The next round has another MASTER_PORT, and gloo listens on whichever port is free.
    sockets = __import__("_socket")
    sock = sockets.socket(fileno=fd)
    try:
        address = sock.getsockname()
        is_listening = sock.getsockopt(sockets.SOL_SOCKET, sockets.SO_ACCEPTCONN)
        if sock.type == sockets.SOCK_STREAM and not is_listening:
            return False
        if not isinstance(address, tuple):
            return bool(address)
    finally:
        sock.detach()
    first_ephemeral = int(_read("/proc/sys/net/ipv4/ip_local_port_range").split()[0])
    # gloo is known by leaving its socket inheritable, which Python and most other libraries do not.
    is_gloos = os.get_inheritable(fd) and address[1] >= first_ephemeral
    return not is_gloos and str(address[1]) not in ("0", os.environ.get("MASTER_PORT"))


def step_aside(worker_folder: str, status: int, timeout_s: float) -> None:
    """Tells the agent. If it agrees, what the process still prints goes to it through the same socket."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.flush()
    sockets, directory = __import__("_socket"), os.open(worker_folder, os.O_PATH)
    channel = sockets.socket(sockets.AF_UNIX)
    try:
        channel.settimeout(_ANSWER_TIMEOUT_S)
        channel.connect(f"/proc/self/fd/{directory}/{_SOCKET}")  # the folder's path may be too long
        channel.send(bytes([status]))
        if channel.recv(1):
            channel.setblocking(True)
            os.dup2(channel.fileno(), 1)
            os.dup2(channel.fileno(), 2)
            # The agent ends a teardown that hangs, and this timer one that spins.
            _signal.signal(_signal.SIGPROF, _signal.SIG_DFL)
            _signal.setitimer(_signal.ITIMER_PROF, timeout_s)
            _lower_priority()
    finally:
        channel.close()
        os.close(directory)


def _lower_priority() -> None:
    os.nice(_NICEST)
    # With autogroups, the kernel shares the CPUs between sessions, whatever their processes' nice values.
    if os.path.exists(_AUTOGROUP):
        with open(_AUTOGROUP, "wb", buffering=0) as file:
            file.write(b"%d" % _NICEST)


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
