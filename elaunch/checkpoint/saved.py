"""Reads a checkpoint: any rank's object, and the files of all ranks."""

import fcntl
import io
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from elaunch.checkpoint import loading
from elaunch.checkpoint.backend import CheckpointBackend, Copy, Found, StoredCopy, WaitNotice
from elaunch.checkpoint.clashes import clashing_names
from elaunch.checkpoint.ranges import open_ranges
from elaunch.checkpoint.records import (
    CHUNK_BYTES,
    FILES,
    Blob,
    CheckpointError,
    Damaged,
    Unavailable,
    arrays_name,
    digest_of,
    in_chunks,
    pickle_name,
)
from elaunch.checkpoint.rules.folder import READ_PATIENCE_S
from elaunch.checkpoint.rules.tasks import FIRST_PAUSE_S, LONGEST_PAUSE_S
from elaunch.timing import backoff
from elaunch.worker import section

T = TypeVar("T")


class Saved:
    """Reads the checkpoint that `latest()` found. Use it before this rank's next save, which may reuse its memory.

    `step` is the number that was given to `save` or `writing`, and `world_size` how many ranks saved it.
    """

    def __init__(self, backend: CheckpointBackend, found: Found, viewer: int | None = None) -> None:
        self.step, self.world_size = found.checkpoint.step, found.checkpoint.world_size
        self._backend, self._found = backend, found
        self._copies: dict[int, Copy] = {}  # by rank, the one that served last
        self._superseded = False
        self._viewer, self._views = viewer, dict[int, Saved]()  # these two are for `for_rank`

    def __repr__(self) -> str:
        return f"Saved(step={self.step}, world_size={self.world_size})"

    def load(self, rank: int | None = None) -> Any:
        """Return the object that this rank saved, or that `rank` did.

        If only rank 0 saved one, every rank gets that.
        Arrays and tensors are new copies, on the CPU.
        """
        return self._load(self._own_rank() if rank is None else self._checked(rank))

    def _load(
        self, rank: int, choose: loading.Choose | None = None, common: dict[str, Any] | None = None
    ) -> Any:
        if self._found.shares[rank].content == "absent":
            raise CheckpointError(
                f"rank {rank} had not called save() when the others saved step {self.step}. Read what is there with "
                "load(rank=0), or move that step out of the folder to do without it. Have every rank call save(), "
                "with None if it has nothing to add."
            )
        if self._found.shares[rank].content != "object":
            return None
        return loading.load(rank, self._read_pickle, self._read_arrays, choose, common)

    def for_rank(self, rank: int) -> "Saved":
        """Return this checkpoint as that rank of the job which saved it would read it, whatever the size is now."""
        if self._checked(rank) not in self._views:
            self._views[rank] = Saved(self._backend, self._found, rank)
            self._views[rank]._superseded = self._superseded
        return self._views[rank]

    @cached_property
    def path(self) -> Path:
        """Return a folder with the files of all ranks, not to be changed. It fetches them all, where `url` need not."""
        own_view = bool(self._clashes)
        if self._found.folder and self._files and not own_view and self._are_all_in(self._found.folder):
            return self._found.folder / FILES
        checkpoint = self._found.checkpoint
        name = f"saved-{checkpoint.run}-{checkpoint.round}-{checkpoint.serial}"
        folder = self._backend.scratch() / (f"{name}-{self._rank}" if own_view else name)
        with open(f"{folder}.lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank fetches for the node
            if not folder.exists():
                self._fetch_files(folder)
        return folder

    @cached_property
    def url(self) -> str:
        """Return an fsspec URL of the same files, valid in this process. Only the ranges that are read are fetched."""
        from elaunch.checkpoint import filesystem

        sizes = {name: blob.size for name, (_, blob) in self._files.items() if blob.kind != "folder"}
        return filesystem.mount(filesystem.ReadOnlyFiles(sizes, self._files.keys() - sizes, self._open))

    @cached_property
    def _files(self) -> dict[str, tuple[int, Blob]]:
        """Return each file's rank and blob. Where the ranks' files clash, a rank sees only its own."""
        if self._clashes and self._is_resized:
            raise CheckpointError(
                f"the {self.world_size} ranks that saved step {self.step} wrote different files named "
                f"{min(self._clashes).removeprefix(FILES)!r}, and now there are {self._backend.world_size}. Read them "
                "with saved.for_rank(r).path or .url, for r in range(saved.world_size), or put the rank in the name."
            )
        files = dict[str, tuple[int, Blob]]()
        for rank, blob in sorted(self._all_files, key=lambda each: (each[0] != self._rank, each[0])):
            if rank == self._rank or blob.name not in self._clashes:
                files.setdefault(blob.name.removeprefix(FILES), (rank, blob))
        return files

    @cached_property
    def _clashes(self) -> set[str]:
        return clashing_names([blob for _, blob in self._all_files])

    @property
    def _rank(self) -> int:
        return self._backend.rank if self._viewer is None else self._viewer

    @property
    def _is_resized(self) -> bool:
        return self._viewer is None and self.world_size != self._backend.world_size

    def _checked(self, rank: int) -> int:
        if not (isinstance(rank, int) and 0 <= rank < self.world_size):
            raise CheckpointError(
                f"rank is {rank!r}, and step {self.step} has ranks 0 to {self.world_size - 1}."
            )
        return rank

    @cached_property
    def _all_files(self) -> list[tuple[int, Blob]]:
        ranks = (rank for rank, share in enumerate(self._found.shares) if share.content == "files")
        return [(rank, blob) for rank in ranks for blob in self._blobs(rank)]

    def _blobs(self, rank: int) -> tuple[Blob, ...]:
        return self._use_a_copy(rank, lambda copy: copy.share.blobs)

    def _supersede(self) -> None:
        self._superseded, self._copies = True, {}
        for view in self._views.values():
            view._supersede()

    def _are_all_in(self, stored: Path) -> bool:
        """Return whether the stored folder shows every file as it was saved, so that none need be fetched."""
        placed = set()
        for rank, blob in self._all_files:
            if not isinstance(copy := self._copies.get(rank), StoredCopy):
                return False
            in_place = blob.name not in (copy.record.aside or ())
            if in_place and (blob.kind == "file" or os.access(stored / blob.name, os.X_OK)):
                placed.add(blob.name)
        return len(placed) == len(self._files)

    def _own_rank(self) -> int:
        shares, own, is_resized = self._found.shares, self._rank, self._is_resized
        if not any(share.content == "object" for share in shares[1:]):
            # An absent rank may have had a state of its own, so it must not take rank 0's for that.
            peers = range(1, self.world_size if own else 0) if is_resized else [own]
            return next((rank for rank in peers if shares[rank].content == "absent"), 0)
        if is_resized:
            raise CheckpointError(
                f"step {self.step} was saved by {self.world_size} ranks, each with its own state, and now there are "
                f"{self._backend.world_size}. Read the shares with load(rank=r), for r in range(saved.world_size)."
            )
        return own

    def _read_pickle(self, rank: int) -> bytearray:
        blob = self._blob(rank, pickle_name(rank))
        self._fill(rank, blob, partial(in_chunks, memoryview(data := bytearray(blob.size))))
        return data

    def _read_arrays(self, rank: int, targets: loading.Targets) -> None:
        self._fill(rank, self._blob(rank, arrays_name(rank)), targets)

    def _blob(self, rank: int, name: str) -> Blob:
        if self._found.shares[rank].content != "object":
            raise CheckpointError(
                f"step {self.step} lacks the part that rank {rank} was to store. Move that step out of the folder."
            )
        return next(blob for blob in self._blobs(rank) if blob.name == name)

    def _fill(self, rank: int, blob: Blob, targets: loading.Targets) -> None:
        self._use_a_copy(rank, lambda copy: _check(blob, copy.fill(blob, targets())))

    def _fetch_files(self, folder: Path) -> None:
        unfinished = folder.with_name(f"{folder.name}.partial")
        try:
            unfinished.mkdir(exist_ok=True)
            for name, (rank, blob) in self._files.items():
                path = unfinished / name
                (path if blob.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
                if blob.kind != "folder":
                    self._fetch_file(rank, blob, path)
            unfinished.rename(folder)
        except OSError as error:
            self._backend.note_unreadable()
            raise CheckpointError(
                f"cannot put the files of step {self.step} in {folder.parent} ({error.strerror}). "
                "Make room there, set TMPDIR, or read them through saved.url."
            ) from None
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def _fetch_file(self, rank: int, blob: Blob, path: Path) -> None:
        def read(copy: Copy) -> Iterator[memoryview]:
            buffer = memoryview(bytearray(min(blob.size, 8 * CHUNK_BYTES)))
            mode = 0o777 if blob.kind == "executable" else 0o666
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                targets = (buffer[: blob.size - offset] for offset in range(0, blob.size, len(buffer) or 1))
                for chunk in copy.fill(blob, targets):
                    file.write(chunk)
                    yield chunk

        self._use_a_copy(rank, lambda copy: _check(blob, read(copy)))

    def _open(self, name: str) -> io.BufferedReader:
        rank, blob = self._files[name]

        def read_into(target: memoryview, offset: int) -> None:
            self._use_a_copy(rank, lambda copy: copy.read_into(blob, target, offset))

        return open_ranges(blob.size, read_into)

    def _use_a_copy(self, rank: int, use: Callable[[Copy], T]) -> T:
        """Try each copy of a share. Wait for those that cannot be read, and give up if all are damaged twice."""
        if self._superseded:
            raise CheckpointError(
                f"step {self.step} can no longer be read, since this rank has saved again. "
                "Read it before the next save, or call latest() again."
            )
        deadline, notice = time.monotonic() + READ_PATIENCE_S, WaitNotice()
        pauses, is_retry = backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S), False
        while True:
            problems: list[CheckpointError] = []
            try:
                for copy in self._each_copy(rank):
                    try:
                        result, self._copies[rank] = use(copy), copy
                    except (Damaged, Unavailable) as error:
                        problems.append(error)
                    else:
                        return result
            except (Damaged, Unavailable) as error:
                problems.append(error)
            unknown = [each for each in problems if isinstance(each, Unavailable)]
            if problems and not unknown and is_retry:
                raise CheckpointError(
                    f"no good copy is left of what rank {rank} saved at step {self.step} ({problems[0]}). "
                    "A restart will use an earlier checkpoint."
                )
            if unknown or not problems:
                problem = unknown[-1] if unknown else Unavailable("the node that had it is gone")
                self._backend.note_unreadable()
                if time.monotonic() >= deadline:
                    raise CheckpointError(
                        f"cannot read step {self.step}: {problem}. Check that folder, and that all nodes share it."
                    )
                notice(problem)
            with section("waiting for storage"):
                time.sleep(next(pauses))
            is_retry = True

    def _each_copy(self, rank: int) -> Iterator[Copy]:
        if copy := self._copies.get(rank):
            yield copy
        yield from self._backend.copies(self._found.checkpoint, rank)


def _check(blob: Blob, chunks: Iterable[memoryview]) -> None:
    if digest_of(chunks) != blob.digest:
        raise Damaged(f"{blob.name} does not match its digest")
