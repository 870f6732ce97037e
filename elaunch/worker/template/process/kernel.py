"""Makes the system calls that the template and its forks need."""

from __future__ import annotations

import ctypes
import os

from .... import linux
from .resources import read

_PR_SET_MM, _PR_SET_MM_MAP = 35, 14
_SIGKILL = 9
_MADV_COLLAPSE = 25
_HUGE_PAGE_KIB = 2048
_MIN_FILL = 0.8  # of a mapping, since a huge page fills its gaps with memory

_libc = linux.libc
_sbrk = _libc.sbrk
_sbrk.argtypes, _sbrk.restype = [ctypes.c_long], ctypes.c_ulong
_libc.madvise.argtypes = [ctypes.c_ulong, ctypes.c_size_t, ctypes.c_int]
_libc.malloc.argtypes, _libc.malloc.restype = [ctypes.c_size_t], ctypes.c_ulong


class _MemoryMap(ctypes.Structure):
    """The kernel's `struct prctl_mm_map`."""

    _fields_ = (
        ("code_and_data", ctypes.c_uint64 * 4),
        ("start_brk", ctypes.c_uint64),
        ("brk", ctypes.c_uint64),
        ("start_stack", ctypes.c_uint64),
        ("arguments_and_environment", ctypes.c_uint64 * 4),
        ("auxv", ctypes.c_void_p),
        ("auxv_size", ctypes.c_uint32),
        ("exe_fd", ctypes.c_int32),
    )


def die_with_parent() -> None:
    parent = os.getppid()
    linux.signal_at_parent_death(_SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def outlive_parent() -> None:
    linux.signal_at_parent_death(0)


def schedule_as(policy: int) -> None:
    try:
        os.sched_setscheduler(0, policy, os.sched_param(0))
    except OSError:
        pass  # a sandbox refuses


def use_huge_pages() -> None:
    """Moves memory into huge pages, which shrinks the page tables that a fork copies and an exit frees 512-fold.

    A write still copies only a small page. Kernels before 6.1 refuse, and then forks are merely slower.
    """
    start = size = 0
    for line in read("/proc/self/smaps").splitlines():
        label, value, *_ = *line.split(), b""
        if not label.endswith(b":"):
            start, end = (int(address, 16) for address in label.split(b"-"))
            size = end - start
        elif label == b"Anonymous:" and int(value) >= max(_HUGE_PAGE_KIB, _MIN_FILL * size / 1024):
            _libc.madvise(start, size, _MADV_COLLAPSE)


def present_as(command: list[str], environment: dict[bytes, bytes]) -> None:
    """Sets what `ps` and /proc/PID/environ show. A kernel that refuses goes on showing the template's."""
    arguments = b"".join(os.fsencode(word) + b"\0" for word in command)
    text = arguments + b"".join(b"%s=%s\0" % variable for variable in environment.items())
    start = _libc.malloc(len(text))
    ctypes.memmove(start, text, len(text))
    fields = [b""] * 3 + read("/proc/self/stat").rpartition(b")")[2].split()  # numbered as in proc(5)
    if len(fields) <= 47:
        return
    layout = _MemoryMap(
        code_and_data=tuple(int(fields[number]) for number in (26, 27, 45, 46)),
        start_brk=int(fields[47]),
        start_stack=int(fields[28]),
        arguments_and_environment=(start, start + len(arguments), start + len(arguments), start + len(text)),
        exe_fd=-1,
    )
    address, size = ctypes.addressof(layout), ctypes.sizeof(layout)
    layout.brk = _sbrk(0)
    linux.prctl(_PR_SET_MM, _PR_SET_MM_MAP, address, size)
