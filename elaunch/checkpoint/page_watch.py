"""Has the kernel note every write to some of this process's memory, whichever code makes it.

torch's version counters miss writes through `.data`, numpy or C. This uses userfaultfd's asynchronous write protection
(Linux 6.7), under which a write goes through at once and only leaves a mark on its page.
"""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import struct
from collections.abc import Iterable

from elaunch import linux

Span = tuple[int, int]  # an address and a size

_MAX_GAP_BYTES = 2 * mmap.PAGESIZE  # the last page of one array, and the first of the next

_UFFD_API, _FEATURE_WP_UNPOPULATED, _FEATURE_WP_ASYNC = 0xAA, 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA06, 0xC0606610
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_SCAN_CHECK_WPASYNC = 2
_PAGE_IS_WPALLOWED, _PAGE_IS_WRITTEN, _PAGE_IS_PRESENT, _PAGE_IS_SWAPPED = 1, 2, 8, 16


class PageWatch:
    def __init__(self) -> None:
        self._fd = linux.userfaultfd()
        try:
            features = _FEATURE_WP_UNPOPULATED | _FEATURE_WP_ASYNC
            _ioctl(self._fd, _UFFDIO_API, _UFFD_API, features, 0)
            self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        except OSError:
            os.close(self._fd)
            raise

    def begin(self, span: Span) -> bool:
        """Watch these pages, and return whether the kernel has agreed."""
        try:
            _ioctl(self._fd, _UFFDIO_REGISTER, *span, _REGISTER_MODE_WP, 0)
            _ioctl(self._fd, _UFFDIO_WRITEPROTECT, *span, _WRITEPROTECT_MODE_WP)
        except OSError:
            self.end(span)
            return False
        return True

    def was_written(self, span: Span) -> bool:
        """Return whether a page has been written to, replaced or unmapped since `begin`. Read all pages first.

        A scan passes over memory that is not mapped. So this asks for the unchanged pages, which must be all.
        """
        found, (start, size) = (ctypes.c_uint64 * 3)(), span
        where = (start, start + size, 0, ctypes.addressof(found), 1, 0)
        which = (_PAGE_IS_WRITTEN, _PAGE_IS_WRITTEN, _PAGE_IS_PRESENT | _PAGE_IS_SWAPPED, _PAGE_IS_WPALLOWED)
        try:
            _ioctl(self._pagemap, _PAGEMAP_SCAN, 96, _SCAN_CHECK_WPASYNC, *where, *which)
        except OSError:  # other memory is mapped there now
            return True
        return (found[0], found[1]) != (start, start + size)

    def end(self, span: Span) -> None:
        with contextlib.suppress(OSError):  # the memory has been freed
            _ioctl(self._fd, _UFFDIO_UNREGISTER, *span)


def whole_pages(address: int, size: int, page_bytes: int = mmap.PAGESIZE) -> Span:
    start = address + -address % page_bytes
    return start, max(0, address + size - start) // page_bytes * page_bytes


def joined(spans: Iterable[Span]) -> list[Span]:
    """Join the spans that nearly touch. Watching costs time for each span, and for each page that is not a huge one."""
    found: list[Span] = []
    for start, size in sorted(spans):
        if found and start <= sum(found[-1]) + _MAX_GAP_BYTES:
            found[-1] = found[-1][0], max(sum(found[-1]), start + size) - found[-1][0]
        else:
            found.append((start, size))
    return found


@functools.cache
def page_watch() -> PageWatch | None:
    """Return this process's watch, or None under an older kernel or a sandbox that forbids the calls."""
    try:
        watch = PageWatch()
        with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
            linux.read_own_memory([(ctypes.addressof(ctypes.c_char.from_buffer(page)),) * 2 + (1,)])
    except OSError:
        return None
    return watch


os.register_at_fork(after_in_child=page_watch.cache_clear)  # the descriptors stand for the parent's memory


def _ioctl(fd: int, request: int, *fields: int) -> int:
    return int(fcntl.ioctl(fd, request, bytearray(struct.pack(f"{len(fields)}Q", *fields))))
