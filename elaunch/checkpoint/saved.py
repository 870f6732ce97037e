"""Reads a checkpoint: any rank's object, and the files of all ranks."""

import errno
import fcntl
import io
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from elaunch.checkpoint import objects
from elaunch.checkpoint.backend import CheckpointBackend, Copy, Found
from elaunch.checkpoint.records import (
    CHUNK_BYTES,
    FILES,
    Blob,
    CheckpointError,
    Damaged,
    RankShare,
    arrays_name,
    digest_of,
    in_chunks,
    pickle_name,
)


class Saved:
    """A whole checkpoint, from `latest()`. Read it before this rank's next save, which may reuse its memory.

    `step` is the number that was given to `save` or `writing`, and `world_size` how many ranks saved it.
    """

    def __init__(self, backend: CheckpointBackend, found: Found) -> None:
        self.step, self.world_size = found.checkpoint.step, found.checkpoint.world_size
        self._backend, self._found = backend, found
        self._superseded = False

    def __repr__(self) -> str:
        return f"Saved(step={self.step}, world_size={self.world_size})"

    def load(self, rank: int | None = None) -> Any:
        """The object that this rank saved, or that `rank` did. If only rank 0 saved one, every rank gets that.

        Arrays and tensors are new copies, on the CPU.
        """
        if rank is None:
            rank = self._own_rank()
        elif not (isinstance(rank, int) and 0 <= rank < self.world_size):
            raise CheckpointError(
                f"rank is {rank!r}, and step {self.step} has ranks 0 to {self.world_size - 1}."
            )
        share = self._found.shares[rank]
        pickled, arrays = share.find(pickle_name(rank)), share.find(arrays_name(rank))
        if not pickled or not arrays:
            return None
        self._fill(share, pickled, [memoryview(data := bytearray(pickled.size))])
        return objects.decode(data, lambda buffers: self._fill(share, arrays, buffers))

    @cached_property
    def path(self) -> Path:
        """A folder with the files of all ranks, not to be changed. It fetches them all, where `url` need not."""
        own_view = len({(blob.name, blob.digest) for _, blob in self._all_files()}) > len(self._files)
        stored = self._found.folder
        if stored and self._files and not any(stored.glob("rank-*.files")):
            return stored / FILES
        checkpoint = self._found.checkpoint
        name = f"saved-{checkpoint.run}-{checkpoint.round}-{checkpoint.serial}"
        folder = self._backend.scratch() / (f"{name}-{self._backend.rank}" if own_view else name)
        with open(f"{folder}.lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank fetches for the node
            if not folder.exists():
                self._fetch_files(folder)
        return folder

    @cached_property
    def url(self) -> str:
        """The same files through fsspec, in this process. Only the ranges that are read are fetched."""
        from elaunch.checkpoint import filesystem

        sizes = {name: blob.size for name, (_, blob) in self._files.items()}
        return filesystem.mount(filesystem.ReadOnlyFiles(sizes, self._open))

    @cached_property
    def _files(self) -> dict[str, tuple[RankShare, Blob]]:
        """Where ranks wrote the same name, a rank sees its own file, or else that of the lowest rank."""
        ranked = sorted(
            self._all_files(), key=lambda each: (each[0].rank == self._backend.rank, -each[0].rank)
        )
        return {blob.name.removeprefix(FILES): (share, blob) for share, blob in ranked}

    def _all_files(self) -> list[tuple[RankShare, Blob]]:
        return [
            (share, blob)
            for share in self._found.shares
            for blob in share.blobs
            if blob.name.startswith(FILES)
        ]

    def _own_rank(self) -> int:
        if not any(share.find(pickle_name(share.rank)) for share in self._found.shares[1:]):
            return 0
        if self.world_size != self._backend.world_size:
            raise CheckpointError(
                f"step {self.step} was saved by {self.world_size} ranks, each with its own state, and now there are "
                f"{self._backend.world_size}. Read the shares with load(rank=r), for r in range(saved.world_size)."
            )
        return self._backend.rank

    def _fill(self, share: RankShare, blob: Blob, buffers: list[memoryview]) -> None:
        def read(copy: Copy) -> Iterator[memoryview]:
            offset = 0
            for chunk in (chunk for buffer in buffers for chunk in in_chunks(buffer)):
                self._read_into(copy, chunk, offset)
                offset += len(chunk)
                yield chunk

        self._use_a_copy(share, blob, True, lambda copy: _check(blob, read(copy)))

    def _fetch_files(self, folder: Path) -> None:
        partial = folder.with_name(f"{folder.name}.partial")
        try:
            partial.mkdir(exist_ok=True)
            for name, (share, blob) in self._files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                self._fetch_file(share, blob, partial / name)
            partial.rename(folder)
        except OSError as error:
            raise CheckpointError(
                f"cannot put the files of step {self.step} in {folder.parent} ({error.strerror}). "
                "Make room there, set TMPDIR, or read them through saved.url."
            ) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _fetch_file(self, share: RankShare, blob: Blob, path: Path) -> None:
        def read(copy: Copy) -> Iterator[memoryview]:
            buffer = memoryview(bytearray(min(blob.size, 8 * CHUNK_BYTES)))
            with open(path, "wb") as file:
                for offset in range(0, blob.size, len(buffer) or 1):
                    self._read_into(copy, chunk := buffer[: blob.size - offset], offset)
                    file.write(chunk)
                    yield chunk

        self._use_a_copy(share, blob, False, lambda copy: _check(blob, read(copy)))

    def _open(self, name: str) -> io.BufferedReader:
        share, blob = self._files[name]

        def read_into(target: memoryview, offset: int) -> None:
            self._use_a_copy(share, blob, False, lambda copy: self._read_into(copy, target, offset))

        return io.BufferedReader(_RangeReader(blob.size, read_into), CHUNK_BYTES // 4)

    def _use_a_copy(self, share: RankShare, blob: Blob, whole: bool, use: Callable[[Copy], None]) -> None:
        if self._superseded:
            raise CheckpointError(
                f"step {self.step} can no longer be read, since this rank has saved again. "
                "Read it before the next save, or call latest() again."
            )
        problem: Exception | None = None
        try:
            for opened in self._copies(share, blob, whole):
                try:
                    with opened as copy:
                        return use(copy)
                except Damaged as error:
                    problem = error
        except FileNotFoundError as error:
            problem = error
        raise CheckpointError(
            f"no good copy is left of {blob.name} of step {self.step} ({problem or 'its node is gone'}). "
            "A restart will use an earlier checkpoint."
        )

    def _copies(self, share: RankShare, blob: Blob, whole: bool) -> Iterator[AbstractContextManager[Copy]]:
        with self._reading():
            yield from self._backend.copies(self._found.checkpoint, share, blob, whole)

    def _read_into(self, copy: Copy, target: memoryview, offset: int) -> None:
        with self._reading():
            copy.read_into(target, offset)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Keeps errors of the source apart from those of the folder that files are fetched to."""
        try:
            yield
        except FileNotFoundError:
            raise  # the copy is gone
        except OSError as error:
            raise CheckpointError(
                f"cannot read step {self.step} ({error}). Check the storage that holds the checkpoints."
            ) from None


def _check(blob: Blob, chunks: Iterable[memoryview]) -> None:
    if digest_of(chunks) != blob.digest:
        raise Damaged("it does not match its digest")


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
