"""Copies a share into its buffer: some arrays at once, and the others while the training goes on.

An array that is copied later is watched from the moment of the save. If anything writes to it before it has been read,
`finish` names it, and the copy must not be used.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Collection
from typing import Any

import xxhash

from elaunch import linux
from elaunch.checkpoint import cuda
from elaunch.checkpoint.arrays import Array
from elaunch.checkpoint.mappings import Mapping
from elaunch.checkpoint.page_watch import joined, page_watch, whole_pages
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import digest_of

_HASH_BYTES = 16 * 2**20  # at a time; after each part the thread has to get the GIL back


class _Watched:
    """Is an array on the CPU whose whole pages are read later. Its two ends share pages with other data."""

    def __init__(self, array: Array, offset: int | None) -> None:
        self.array, self.offset = array, offset
        self.span = span = whole_pages(array.address, array.size)
        self._keeps_alive = array.value
        self.head = ctypes.string_at(array.address, span[0] - array.address)
        self.tail = ctypes.string_at(sum(span), array.address + array.size - sum(span))


class Copying:
    """Making one does all that cannot wait. `finish` does the rest, on another thread.

    `later` are the arrays that may wait. `digested` are those whose digest is wanted, in the payload or not.
    Both must pass `can_wait`. Without a buffer, only the digests are made.
    """

    def __init__(
        self,
        payload: Payload,
        buffer: Mapping | None,
        later: Collection[Array] = (),
        digested: Collection[Array] = (),
    ) -> None:
        self.digests: dict[Array, str] = {}
        self.read_at, self._pid = 0.0, os.getpid()
        self._buffer, self._digested, self._is_read = buffer, digested, threading.Event()
        self._watched: list[_Watched] = []
        self._devices: dict[str, cuda.DeviceCopy] = {}
        self._summed: list[tuple[Array, int, memoryview | None]] = []
        pieces: dict[Any, int | None] = dict.fromkeys(digested)
        pieces |= dict(payload.pieces() if buffer else ())
        on_gpus: dict[str, list[tuple[Any, memoryview]]] = {}
        for piece, offset in pieces.items():
            if isinstance(piece, Array) and piece.is_on_gpu:
                self._begin_on_gpu(
                    piece, self._target(piece, offset), piece in later, on_gpus.setdefault(piece.device, [])
                )
            elif piece in later and page_watch():
                self._watched.append(_Watched(piece, offset))
            else:
                self._copy_now(piece, offset)
        self.spans = joined(each.span for each in self._watched)
        if (watch := self.spans and page_watch()) and not all(map(watch.begin, self.spans)):
            self._stop_watching()
            for each in self._watched:
                self._copy_now(each.array, each.offset)
            self.spans, self._watched = [], []
        for name, device in self._devices.items():
            device.begin_later()
            device.later(on_gpus[name])
            device.end()
        if not self._watched:
            self._is_read.set()

    def hold_training(self) -> None:
        """Keep the script from changing its arrays until they have been read."""
        if os.getpid() != self._pid:  # A forked child has its own memory, and no thread that reads it.
            return
        for device in self._devices.values():
            device.hold_training()
        self._is_read.wait()

    def wait_for_gpus(self) -> None:
        for device in self._devices.values():
            device.wait()

    def finish(self) -> list[Array]:
        """Read the rest, and return the arrays that had changed by then."""
        try:
            changed = self._read_watched()
        finally:
            self.read_at = time.monotonic() if self._watched else 0.0
            self._is_read.set()
        for name, device in self._devices.items():
            cuda.enter_thread(name)
            device.wait()
        sums = {name: device.results() for name, device in self._devices.items()}
        for array, number, copy in self._summed:
            self.digests[array] = xxhash.xxh3_128_hexdigest(sums[array.device][number])
            if copy and cuda.sums_of(copy) != sums[array.device][number]:
                changed.append(array)
        return changed

    def gpu_stall_s(self) -> float:
        return max((device.stall_s() for device in self._devices.values()), default=0.0)

    def _target(self, piece: Any, offset: int | None) -> memoryview | None:
        return (
            self._buffer.data[offset : offset + piece.size] if self._buffer and offset is not None else None
        )

    def _copy_now(self, piece: Any, offset: int | None) -> None:
        if target := self._target(piece, offset):
            piece.copy_to(target)
        if piece in self._digested:
            self.digests[piece] = digest_of(piece.chunks())

    def _stop_watching(self) -> None:
        if watch := page_watch():
            for span in self.spans:
                watch.end(span)

    def _begin_on_gpu(
        self, array: Array, target: memoryview | None, may_wait: bool, later: list[tuple[Any, memoryview]]
    ) -> None:
        if not (device := self._devices.get(array.device)):
            device = self._devices[array.device] = cuda.DeviceCopy(array.device)
        if array in self._digested or (target and may_wait):
            self._summed.append((array, device.sum(array.value), target if may_wait else None))
        if target and may_wait:
            later.append((array.value, target))
        elif target:
            device.now(array.value, target)

    def _read_watched(self) -> list[Array]:
        if not self._watched or not (watch := page_watch()):
            return []
        try:
            copied = [each for each in self._watched if each.offset is not None]
            # One call for all is quickest. If it fails, each is tried by itself to find the one that was freed.
            freed = [] if self._copy(copied) else [each for each in copied if not self._copy([each])]
            scratch = bytearray(_HASH_BYTES if self._digested else 0)
            freed += [e for e in self._watched if e.array in self._digested and not self._hash(e, scratch)]
            return [each.array for each in self._watched if each in freed or watch.was_written(each.span)]
        finally:
            self._stop_watching()

    def _copy(self, arrays: list[_Watched]) -> bool:
        moves = []
        for each in arrays:
            assert self._buffer and each.offset is not None
            start, end = each.offset + len(each.head), each.offset + each.array.size
            self._buffer.data[each.offset : start] = each.head
            self._buffer.data[end - len(each.tail) : end] = each.tail
            moves.append((self._buffer.address + start, *each.span))
        return _read(moves)

    def _hash(self, watched: _Watched, scratch: bytearray) -> bool:
        array, (start, size) = watched.array, watched.span
        if self._buffer and watched.offset is not None:
            self.digests[array] = digest_of([self._buffer.data[watched.offset : watched.offset + array.size]])
            return True
        digest, address = xxhash.xxh3_128(watched.head), ctypes.addressof(ctypes.c_char.from_buffer(scratch))
        for done in range(0, size, len(scratch)):
            if not _read([(address, start + done, count := min(len(scratch), size - done))]):
                return False
            digest.update(memoryview(scratch)[:count])
        digest.update(watched.tail)
        self.digests[array] = digest.hexdigest()
        return True


def can_wait(array: Array) -> bool:
    """Return whether a change to this array would be noticed.

    The kernel sees neither another process's writes to shared memory, nor a device's to pinned memory.
    """
    if array.library != "torch" or not array.contiguous:
        return False
    if array.is_on_gpu:
        return cuda.can_sum(array.address)
    if array.device != "cpu" or array.value.untyped_storage().is_shared():
        return False
    return not (sys.modules["torch"].cuda.is_initialized() and array.value.is_pinned())


def _read(moves: list[tuple[int, int, int]]) -> bool:
    try:
        linux.read_own_memory(moves)
    except OSError:  # the script has freed the memory
        return False
    return True
