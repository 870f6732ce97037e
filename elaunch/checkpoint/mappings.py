"""Keeps the holder's buffers mapped in a worker, and pinned if its state is on a GPU. Both are slow to do anew."""

import ctypes
import mmap
import os
from collections.abc import Collection

from elaunch import linux
from elaunch.checkpoint import cuda

_POPULATE_BYTES = 8 * 2**20  # in one call, during which the process's other threads cannot map memory


class Mapping:
    def __init__(self, fd: int, capacity: int, gradually: bool) -> None:
        self._map = mmap.mmap(fd, capacity, mmap.MAP_SHARED | (0 if gradually else mmap.MAP_POPULATE))
        self.data = memoryview(self._map)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._has_tried_pinning = False
        for start in range(0, capacity if gradually else 0, _POPULATE_BYTES):
            linux.map_pages(self.address + start, min(_POPULATE_BYTES, capacity - start))

    def pin(self, device: str) -> None:
        if not self._has_tried_pinning:
            self._has_tried_pinning = True
            cuda.pin(self, self._map, self.address, device)


class Mappings:
    """Knows each buffer by its inode. One thread may add buffers while another uses them."""

    def __init__(self) -> None:
        self._known: dict[int, Mapping] = {}

    def inodes(self) -> list[int]:
        return list(self._known)

    def get(self, fd: int, capacity: int, gpu: str | None, gradually: bool = False) -> Mapping:
        mapping = self._known.get(inode := os.fstat(fd).st_ino) or Mapping(fd, capacity, gradually)
        if gpu:
            mapping.pin(gpu)
        return self._known.setdefault(inode, mapping)

    def keep_only(self, inodes: Collection[int]) -> None:
        for inode in set(self._known).difference(inodes):
            self._known.pop(inode, None)
