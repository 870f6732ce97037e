"""Shows a blob as a file that fetches only the ranges that are read."""

import errno
import io
from collections.abc import Callable
from typing import Any

from elaunch.checkpoint.records import CHUNK_BYTES


def open_ranges(size: int, read_into: Callable[[memoryview, int], None]) -> io.BufferedReader:
    return io.BufferedReader(_RangeReader(size, read_into), CHUNK_BYTES // 4)


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, read_into: Callable[[memoryview, int], None]) -> None:
        self._size, self._read_into, self._position = size, read_into, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        if len(target):
            self._read_into(target, self._position)
        self._position += len(target)
        return len(target)

    def readall(self) -> bytes:
        self.readinto(data := bytearray(max(0, self._size - self._position)))
        return bytes(data)
