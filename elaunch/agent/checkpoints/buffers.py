"""Keeps shares in memory. Each buffer says what it holds, so a new holder can take it over.

A buffer is a file without a name. After its `capacity` come a random stamp and labels, of which the last counts.
"""

import contextlib
import errno
import mmap
import os
import threading
import weakref

import msgspec
from msgspec.structs import replace

from elaunch import codec, linux
from elaunch.agent.checkpoints.memory import spare_bytes
from elaunch.checkpoint import non_finite
from elaunch.checkpoint.commands import carry_out
from elaunch.checkpoint.layout import ShareRecord
from elaunch.checkpoint.records import (
    CheckpointId,
    Damaged,
    NoRoom,
    RankShare,
    Unavailable,
    WritingRun,
    digest_of,
)
from elaunch.checkpoint.repository import BlobContent, Repository
from elaunch.checkpoint.rules.folder import CallStorage, Place

_STEP_BYTES = 64 * 2**20
_HEADROOM_SHARE = 0.01  # so that a state that grows a little still fits its buffer
_STAMP_BYTES = 16


class Label(msgspec.Struct):
    checkpoint: CheckpointId
    share: RankShare


class SharedBuffer:
    """Maps a buffer, and owns its descriptor. Only `stamp_as`, `clear` and `free` may be called on the loop."""

    def __init__(self, fd: int, capacity: int, flags: int = 0) -> None:
        self.fd, self.capacity, self.inode = fd, capacity, os.fstat(fd).st_ino
        self._map = mmap.mmap(fd, capacity, mmap.MAP_SHARED | flags)
        self._reserved = capacity  # how many of its first bytes have their pages
        self._hashing = threading.Lock()
        self._labelling = threading.Lock()
        tail = os.pread(fd, os.fstat(fd).st_size - capacity, capacity)
        self.stamp, self.label = tail[:_STAMP_BYTES], _last_label(tail[_STAMP_BYTES:])

    @classmethod
    def reserve(cls, size: int, to_load: bool = False) -> "SharedBuffer | None":
        """Make a buffer whose pages are all there, or return None if the node cannot spare them.

        One that is made `to_load` gets its pages in `load`, while that waits for storage.
        """
        capacity = -(-int(max(1, size) * (1 + _HEADROOM_SHARE)) // mmap.PAGESIZE) * mmap.PAGESIZE
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, fd := linux.memfd_create("elaunch-checkpoint"))
            if spare_bytes() < capacity:
                return None
            if to_load:
                os.ftruncate(fd, capacity)
                buffer = cls(fd, capacity)
                buffer._reserved = 0
            else:
                for start in range(0, capacity, _STEP_BYTES):
                    _take_pages(fd, start, capacity)
                buffer = cls(fd, capacity, mmap.MAP_POPULATE)
            on_failure.pop_all()
            return buffer
        return None

    def data(self, offset: int, size: int) -> memoryview:
        return memoryview(self._map)[offset : offset + size]

    def holds(self, checkpoint: CheckpointId, rank: int) -> bool:
        return bool((label := self.label) and (label.checkpoint, label.share.rank) == (checkpoint, rank))

    def clear(self) -> None:
        """Remove the label before the buffer is filled again."""
        with self._labelling:
            self.stamp, self.label = b"", None
            os.ftruncate(self.fd, self.capacity)

    def stamp_as(self, checkpoint: CheckpointId, share: RankShare) -> None:
        with self._labelling:
            self.stamp = os.urandom(_STAMP_BYTES)
            os.pwrite(self.fd, self.stamp, self.capacity)
            self._append(Label(checkpoint, share))

    def hashed(self, checkpoint: CheckpointId, rank: int) -> RankShare:
        """Return the share with its digests, which the first call computes."""
        with self._hashing:
            stamp, share = self._current(checkpoint, rank)
            if all(blob.digest for blob in share.blobs):
                return share
            share = replace(self.digests(share), non_finite=non_finite.first_new(share, self._content(share)))
            with self._labelling:
                self.check_stamp(stamp)
                self._append(Label(checkpoint, share))
            return share

    def checked(self, checkpoint: CheckpointId, rank: int) -> tuple[bytes, RankShare]:
        """Return the stamp and the share, or raise `Damaged` if its bytes have changed."""
        (stamp, _), share = self._current(checkpoint, rank), self.hashed(checkpoint, rank)
        is_intact = self.digests(share) == share
        self.check_stamp(stamp)
        if not is_intact:
            raise Damaged(f"the share of rank {rank} is damaged in memory")
        return stamp, share

    def digests(self, share: RankShare) -> RankShare:
        layout = share.layout()
        blobs = (replace(blob, digest=digest_of([self.data(offset, blob.size)])) for blob, offset in layout)
        return replace(share, blobs=tuple(blobs))

    def check_stamp(self, stamp: bytes) -> None:
        if self.stamp != stamp:
            raise Unavailable("the memory of that share has been used again")

    def write(
        self,
        checkpoint: CheckpointId,
        rank: int,
        place: Place,
        run: WritingRun,
        stall_s: float,
        again: bool = False,
        apart: bool = False,
    ) -> None:
        """Store the share. It is checked first, since a write goes over what another node may have stored.

        A first write to a bucket needs no such pass: it hashes what it sends, and a put that raises changes nothing.
        """
        is_atomic = place.is_bucket and not again
        share = self.hashed(checkpoint, rank) if is_atomic else self.checked(checkpoint, rank)[1]
        method = Repository.write_again if again else Repository.write
        carry_out(CallStorage(place, method, (checkpoint, run, share, self._content(share), apart), stall_s))

    def load(self, place: Place, record: ShareRecord) -> None:
        """Fill the buffer from storage. After an error it must be freed, since a read that hangs may still land.

        It raises `NoRoom` if others have taken the memory meanwhile.
        """

        def take(offset: int, part: bytes | memoryview) -> None:
            self._reserve_to(offset + len(part))
            while (
                part
            ):  # Unlike a copy into the mapping, this needs no page faults and lets other threads run.
                count = os.pwrite(self.fd, part, offset)
                part, offset = part[count:], offset + count

        self.clear()
        share = carry_out(CallStorage(place, Repository.read_share, (record, take)))
        self._reserve_to(self.capacity)
        self.stamp_as(record.checkpoint, share)

    def free(self) -> None:
        """Give the pages back once nothing here uses them, on a thread, and even if a worker still maps them."""
        self.stamp, self.label = b"", None
        weakref.finalize(self, _release_soon, self.fd, self._map)

    def _reserve_to(self, end: int) -> None:
        try:
            while self._reserved < min(end, self.capacity):
                self._reserved = _take_pages(self.fd, self._reserved, self.capacity)
        except OSError:
            raise NoRoom("the node can no longer spare the memory for that share") from None

    def _content(self, share: RankShare) -> BlobContent:
        return share.content_in(memoryview(self._map))

    def _current(self, checkpoint: CheckpointId, rank: int) -> tuple[bytes, RankShare]:
        with self._labelling:
            if not self.label or not self.holds(checkpoint, rank):
                raise Unavailable("the memory of that share has been used again")
            return self.stamp, self.label.share

    def _append(self, label: Label) -> None:
        os.pwrite(self.fd, codec.frame(label), os.fstat(self.fd).st_size)
        self.label = label


def _take_pages(fd: int, start: int, capacity: int) -> int:
    """Allocate the next pages, and return where they end. It goes in steps, since others take memory meanwhile."""
    if spare_bytes() < capacity - start:
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
    os.posix_fallocate(fd, start, size := min(_STEP_BYTES, capacity - start))
    return start + size


def _last_label(labels: bytes) -> Label | None:
    found: list[Label] = []
    with contextlib.suppress(codec.Malformed):  # the holder died as it wrote this one
        found.extend(codec.take_frames(bytearray(labels), Label, len(labels)))
    return found[-1] if found else None


def _release_soon(fd: int, mapped: mmap.mmap) -> None:
    def release() -> None:
        with contextlib.suppress(BufferError):  # a write that hangs still has a view of it
            mapped.close()
            os.ftruncate(fd, 0)
        os.close(fd)

    try:
        threading.Thread(target=release, daemon=True).start()
    except RuntimeError:  # the workers have used up `ulimit -u`
        release()
