"""Holds the bytes of a share before they are saved, to be copied into a buffer or streamed to a file."""

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from elaunch.checkpoint.records import CHUNK_BYTES, Blob, BlobKind, CheckpointError, RankShare, in_chunks


class Piece(Protocol):
    size: int

    def copy_to(self, target: memoryview) -> None: ...

    def chunks(self) -> Iterator[bytes | memoryview]: ...


class BytesPiece:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self.size = memoryview(data), len(data)

    def copy_to(self, target: memoryview) -> None:
        target[:] = self._data

    def chunks(self) -> Iterator[memoryview]:
        return in_chunks(self._data)


class FilePiece:
    def __init__(self, path: Path) -> None:
        self._path, self._seen = path, path.stat()
        self.size = self._seen.st_size

    def copy_to(self, target: memoryview) -> None:
        with open(self._path, "rb") as file:
            file.readinto(target)
            self._check_unchanged(file.fileno())

    def chunks(self) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
            self._check_unchanged(file.fileno())

    def _check_unchanged(self, fd: int) -> None:
        now = os.fstat(fd)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._seen.st_mtime_ns):
            raise CheckpointError(
                f"{self._path} is still being written. Wait for that inside the `with checkpoint.writing()` block."
            )


class Payload:
    """Holds one rank's blobs, each made of pieces."""

    def __init__(
        self,
        rank: int,
        blobs: dict[str, list[Piece]],
        kinds: Mapping[str, BlobKind] | None = None,
        header: bytes = b"",
        gpu: str | None = None,
    ) -> None:
        self.gpu = gpu  # one that has some of the pieces
        self.header = header  # of an object's arrays
        self._blobs, kinds = blobs, kinds or {}
        sizes = ((name, sum(piece.size for piece in pieces)) for name, pieces in blobs.items())
        self.share = RankShare(
            rank, tuple(Blob(name, size, "", kinds.get(name, "file")) for name, size in sizes), time.time()
        )

    def pieces(self) -> Iterator[tuple[Piece, int]]:
        """Yield each piece that is not empty, and where it begins in a buffer."""
        for blob, offset in self.share.layout():
            for piece in self._blobs[blob.name]:
                if piece.size:
                    yield piece, offset
                offset += piece.size

    def chunks(self, blob: Blob) -> Iterator[bytes | memoryview]:
        for piece in self._blobs[blob.name]:
            if piece.size:
                yield from piece.chunks()
