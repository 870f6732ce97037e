"""Buffers for shares. Each is reserved in full before it is lent, and only if the node can spare it."""

import mmap
import os
import weakref

import psutil

from elaunch import linux
from elaunch.agent.hardware import cgroups

RESERVE_SHARE = 0.1  # of the node's or the cgroup's memory is left free for the job

_STEP_BYTES = 64 * 2**20
_HEADROOM_SHARE = 0.01  # so that a state that grows a little still fits its buffer
# The limit, the use, and the prefix of the counters that include the cgroups beneath.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def spare_bytes(root: str = "/") -> int:
    """`root` stands in for "/"."""
    node = psutil.virtual_memory()
    spare = node.available - RESERVE_SHARE * node.total
    for folder in cgroups.cgroup_folders("memory", root):
        for limit_file, use_file, prefix in _CGROUP_FILES:
            limit, used = (cgroups.read(folder, name).strip() for name in (limit_file, use_file))
            if limit.isdecimal() and used.isdecimal() and int(limit) < node.total:
                counters = dict(line.split() for line in cgroups.read(folder, "memory.stat").splitlines())
                cache = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                spare = min(spare, (1 - RESERVE_SHARE) * int(limit) - int(used) + cache)
    return int(spare)


class Buffer:
    """It has no name, so it is freed with the last process that has it, however that ends."""

    def __init__(self, size: int) -> None:
        """Raises `MemoryError` or `OSError`."""
        self.capacity = -(-int(size * (1 + _HEADROOM_SHARE)) // mmap.PAGESIZE) * mmap.PAGESIZE
        self.fd = linux.memfd_create("elaunch-checkpoint")
        close = weakref.finalize(self, os.close, self.fd)
        try:
            self._reserve()
            self.view = memoryview(mmap.mmap(self.fd, self.capacity, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        except (MemoryError, OSError):
            close()  # now, since the traceback keeps this object alive
            raise
        self.inode = os.fstat(self.fd).st_ino

    def suits(self, size: int) -> bool:
        return size <= self.capacity <= 2 * size + 2**20

    def _reserve(self) -> None:
        for start in range(0, self.capacity, _STEP_BYTES):  # in steps, since others take memory meanwhile
            if spare_bytes() < self.capacity - start:
                raise MemoryError
            os.posix_fallocate(self.fd, start, min(_STEP_BYTES, self.capacity - start))
