"""The Linux calls that a Python may have been built without, or a kernel may refuse.

conda's and uv's Pythons are built against a very old C library, so `os` lacks calls that the machine has. Here they
go straight to the machine's own C library. The keeper and the template load this file by path, under Python 3.8 or
later, so it imports nothing of elaunch and nothing slow.
"""

from __future__ import annotations

import ctypes
import errno
import os

__all__: list[str] = []

_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # calls from 424 up have one number on every architecture but Alpha and MIPS
_MADV_HUGEPAGE = 14
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 22, 23, 25
_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFD_USER_MODE_ONLY = 1  # needs no privilege
_MAX_MOVES, _MAX_MOVE_BYTES = 1024, 2**30  # in one call of process_vm_readv
_F_SETFL, _F_SETOWN, _F_SETSIG = 4, 8, 10
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

libc = ctypes.CDLL(None, use_errno=True)
_prctl, _syscall = libc.prctl, libc.syscall  # looked up now, since that is unsafe after a fork
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_syscall.argtypes, _syscall.restype = [ctypes.c_long] * 3, ctypes.c_long


def memfd_create(name: str) -> int:
    """Makes a file in memory that has no path, and that `exec` closes."""
    return _checked(libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Opens a descriptor that turns readable when the process ends. Kernels before 5.3 and sandboxes refuse."""
    return _checked(_syscall(_SYS_PIDFD_OPEN, pid, 0))


def userfaultfd() -> int:
    """Opens a descriptor for watching this process's pages. Sandboxes often refuse."""
    return _checked(
        _syscall(_SYS_USERFAULTFD.get(os.uname().machine, -1), os.O_CLOEXEC | _UFFD_USER_MODE_ONLY, 0)
    )


def read_own_memory(moves: list[tuple[int, int, int]]) -> None:
    """Copies each (target, source, size) without the GIL. Memory that has been freed raises, and crashes nothing."""
    batches: list[list[tuple[int, int, int]]] = []
    room = 0
    for target, source, size in moves:
        for done in range(0, size, _MAX_MOVE_BYTES):
            count = min(_MAX_MOVE_BYTES, size - done)
            if count > room or len(batches[-1]) == _MAX_MOVES:
                batches.append([])
                room = _MAX_MOVE_BYTES
            batches[-1].append((target + done, source + done, count))
            room -= count
    for batch in batches:
        vector, length = ctypes.c_size_t * (2 * len(batch)), ctypes.c_ulong(len(batch))
        targets, sources = (vector(*(n for move in batch for n in (move[side], move[2]))) for side in (0, 1))
        moved = _checked(
            libc.process_vm_readv(os.getpid(), targets, length, sources, length, ctypes.c_ulong(0))
        )
        if moved < sum(move[2] for move in batch):
            raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def exit_with(status: int) -> None:
    """Makes this the process's exit status from an exit handler, without cutting Python's teardown short.

    The C library then calls `exit` again once Python has finished, and glibc goes on with its remaining handlers.
    """
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(status), None)


def prctl(option: int, second: int = 0, third: int = 0, fourth: int = 0) -> bool:
    """Makes the call, and returns whether the kernel agreed."""
    return bool(_prctl(option, second, third, fourth, 0) == 0)


def signal_at_parent_death(signum: int) -> None:
    """Asks for that signal when the parent dies, or for none with 0. It may be dead already: check `os.getppid()`."""
    prctl(_PR_SET_PDEATHSIG, signum)


class GroupGuard:
    """Has the kernel signal a process group when this process ends, even by SIGKILL, unless `close` is called first.

    It holds both ends of a pipe. Whichever end the kernel closes first raises the other's signal for ready input.
    """

    def __init__(self, group: int, signum: int) -> None:
        self._fds = os.pipe()
        for fd in self._fds:
            for command, value in ((_F_SETOWN, -group), (_F_SETSIG, signum), (_F_SETFL, os.O_ASYNC)):
                libc.fcntl(fd, command, value)

    def close(self) -> None:
        for fd in self._fds:
            libc.fcntl(fd, _F_SETFL, 0)
        for fd in self._fds:
            os.close(fd)


def become_subreaper() -> None:
    """Orphans among this process's descendants become its children."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks for huge pages under memory that is about to be filled. A kernel that refuses is merely slower."""
    _advise(address, size, _MADV_HUGEPAGE)


def populate(address: int, size: int) -> None:
    """Gives memory its pages now, and changes no byte. Kernels before 5.14 refuse, and are merely slower."""
    _advise(address, size, _MADV_POPULATE_WRITE)


def map_pages(address: int, size: int) -> None:
    """Maps a shared file's pages now, so that their first use is no slower than later ones."""
    _advise(address, size, _MADV_POPULATE_READ)


def make_huge_pages(address: int, size: int) -> None:
    """Moves memory that is in use into huge pages, and changes no byte. Kernels before 6.1 refuse."""
    _advise(address, size, _MADV_COLLAPSE)


def file_system_type(fd: int) -> int:
    """Return the magic number of the file system that the descriptor is on, as `statfs` has it."""
    fields = (ctypes.c_long * 32)()
    _checked(libc.fstatfs(fd, fields))
    return int(fields[0])


def close_from(first_fd: int) -> None:
    """Closes all descriptors from this one up. `os.closerange` may try each number, which takes 0.2 s for 2**20."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd >= first_fd:
            os.closerange(fd, fd + 1)  # unlike os.close, it passes over the listing's own descriptor


def _advise(address: int, size: int, advice: int) -> None:
    slack = address % os.sysconf("SC_PAGESIZE")
    libc.madvise(ctypes.c_ulong(address - slack), ctypes.c_size_t(size + slack), advice)


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
