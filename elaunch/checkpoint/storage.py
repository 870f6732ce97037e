"""Checkpoints in a folder. Each rank's share is written by itself, and its record last.

    step-000000100-1.0.7-of-2-5f3a9c01/     the step, generation.round.serial, the world size and the run
        rank-0.json                         the share's record, with sizes and digests
        rank-0.safetensors, rank-0.pickle   the object
        files/                              the files of all ranks
        rank-1.files/                       those whose name another rank took, with other content

A checkpoint is whole once every rank's record is there. Every call here may hang with the file system.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from elaunch.checkpoint.records import (
    CHUNK_BYTES,
    FILES,
    FORMAT_VERSION,
    Blob,
    CheckpointError,
    CheckpointId,
    Damaged,
    RankShare,
    WritingRun,
    digest_of,
)

DIR_VARIABLE = "ELAUNCH_CHECKPOINT_DIR"
KEEP = 3

_FOLDER = re.compile(r"step-(\d+)-(\d+)\.(\d+)\.(\d+)-of-([1-9]\d{0,6})-([0-9a-f]{8})", re.ASCII)
_RECORD = re.compile(r"rank-(0|[1-9]\d*)\.(json|pending)", re.ASCII)
_TEMPORARY = re.compile(r"rank-\d+\.[0-9a-f]{12}\.tmp", re.ASCII)
_MAX_RECORD_BYTES = 16 * 2**20

Content = Callable[[Blob], Iterable[bytes | memoryview]]


class _Envelope(msgspec.Struct):
    """The same in every version, so that a damaged record is told from a later version's."""

    version: int
    digest: str
    record: msgspec.Raw


class _ShareRecord(msgspec.Struct):
    checkpoint: CheckpointId
    run: WritingRun
    share: RankShare


class StoredShares(NamedTuple):
    ranks: frozenset[int]  # whose shares are there
    run: WritingRun | None  # None if no record can be read


Listing = dict[CheckpointId, StoredShares]


def is_whole(checkpoint: CheckpointId, ranks: Collection[int]) -> bool:
    return all(rank in ranks for rank in range(checkpoint.world_size))


def begin_run(run_id: str, job: str, listing: Listing) -> WritingRun:
    """A run carries on the series that its job wrote, or else the newest."""
    runs = [(checkpoint, entry.run) for checkpoint, entry in sorted(listing.items()) if entry.run]
    if own := next((run for _, run in runs if run.id == run_id), None):
        return own
    generation = 1 + max((checkpoint.generation for checkpoint in listing), default=0)
    whole = [run for checkpoint, run in runs if is_whole(checkpoint, listing[checkpoint].ranks)]
    preferred = [run for _, run in runs if run.job == job] or whole or [run for _, run in runs]
    if not preferred:
        return WritingRun(run_id, generation, job, run_id)
    series = preferred[-1].series
    return WritingRun(
        run_id, generation, job, series, max(each for each, run in runs if run.series == series)
    )


def usable_by(run: WritingRun, listing: Listing) -> Listing:
    """One with no readable record is included, so that its damage is found and named."""
    return {
        checkpoint: entry
        for checkpoint, entry in listing.items()
        if (
            run.includes(checkpoint, entry.run.series)
            if entry.run
            else checkpoint.generation <= run.generation
        )
    }


class Storage:
    def __init__(self, root: str) -> None:
        self.root = Path(root)

    def folder(self, checkpoint: CheckpointId) -> Path:
        order = f"{checkpoint.generation}.{checkpoint.round}.{checkpoint.serial}"
        return self.root / f"step-{checkpoint.step:09}-{order}-of-{checkpoint.world_size}-{checkpoint.run}"

    def path(self, checkpoint: CheckpointId, rank: int, blob: Blob) -> Path:
        aside = self.folder(checkpoint) / f"rank-{rank}.{blob.name}"
        return aside if aside.exists() else self.folder(checkpoint) / blob.name

    def scan(self) -> Listing:
        listing: Listing = {}
        runs: dict[str, WritingRun | None] = {}
        for name in _names_in(self.root):
            if not (match := _FOLDER.fullmatch(name)) or not (self.root / name).is_dir():
                continue
            step, generation, round, serial, world_size = map(int, match.groups()[:5])
            checkpoint = CheckpointId(generation, round, serial, match[6], step, world_size)
            records = self._records(checkpoint)
            runs[checkpoint.run] = runs.get(checkpoint.run) or self._run_of(checkpoint, records)
            ranks = frozenset(int(record[1]) for record in records if record[2] == "json")
            listing[checkpoint] = StoredShares(ranks, None)
        return {checkpoint: entry._replace(run=runs[checkpoint.run]) for checkpoint, entry in listing.items()}

    def write(self, checkpoint: CheckpointId, run: WritingRun, share: RankShare, content: Content) -> None:
        """Raises `Damaged` if a blob has a digest, and its content another."""
        folder = self.folder(checkpoint)
        folder.mkdir(parents=True, exist_ok=True)
        # This says which files are ours to delete, should the rest never be written.
        pending = folder / f"rank-{share.rank}.pending"
        with _written(folder, share.rank, [_encode(_ShareRecord(checkpoint, run, share))]) as (temporary, _):
            temporary.replace(pending)
        blobs = []
        for blob in share.blobs:
            with _written(folder, share.rank, content(blob)) as (temporary, digest):
                if blob.digest not in ("", digest):
                    raise Damaged(f"{blob.name} has changed in memory")
                blobs.append(Blob(blob.name, blob.size, digest))
                _place(temporary, folder, share.rank, blobs[-1])
        for parent in {self.path(checkpoint, share.rank, blob).parent for blob in blobs}:
            _sync_folder(parent)
        record = _encode(_ShareRecord(checkpoint, run, RankShare(share.rank, tuple(blobs))))
        with _written(folder, share.rank, [record]) as (temporary, _):
            temporary.replace(folder / f"rank-{share.rank}.json")
        pending.unlink(missing_ok=True)
        _sync_folder(folder)
        _sync_folder(self.root)

    def verify(
        self, checkpoint: CheckpointId, rank: int, on_progress: Callable[[], None] = lambda: None
    ) -> RankShare:
        """Reads all of one share. Raises `Damaged`."""
        try:
            share = self._read(checkpoint, f"rank-{rank}.json").share
            if share.rank != rank:
                raise Damaged(f"rank-{rank}.json is the record of rank {share.rank}")
            for blob in share.blobs:
                if digest_of(read_chunks(self.path(checkpoint, rank, blob), on_progress)) != blob.digest:
                    raise Damaged(f"{blob.name} does not match its digest")
        except PermissionError:
            raise  # an older checkpoint is no remedy for this
        except OSError as error:
            raise Damaged(f"{os.path.basename(error.filename or 'a file')}: {error.strerror}") from None
        return share

    def prune(
        self, run: WritingRun, spared: Collection[CheckpointId], in_use: Collection[CheckpointId]
    ) -> Listing:
        """Keeps the newest few that are whole, and those still being written. Gives the listing from before.

        The `spared` are of doubtful use, so they stay without counting among the few.
        """
        listing = self.scan()
        ours = sorted(
            (each for each, entry in listing.items() if entry.run and run.includes(each, entry.run.series)),
            reverse=True,
        )
        kept = [each for each in ours if is_whole(each, listing[each].ranks) and each not in spared][:KEEP]
        for checkpoint in ours:
            if kept and checkpoint < kept[0] and checkpoint not in (*kept, *spared, *in_use):
                self.remove(checkpoint)
        return listing

    def remove(self, checkpoint: CheckpointId) -> None:
        """Only the files that its records name. Others may be removing it too."""
        folder = self.folder(checkpoint)
        for record in self._records(checkpoint):
            with contextlib.suppress(FileNotFoundError):
                (folder / record[0]).replace(folder / f"rank-{record[1]}.pending")
        parents = {folder}
        for record in self._records(checkpoint):
            with contextlib.suppress(FileNotFoundError, Damaged):
                for blob in self._read(checkpoint, record[0]).share.blobs:
                    for name in (blob.name, f"rank-{record[1]}.{blob.name}"):
                        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                            (folder / name).unlink()
                        parents.update(folder / parent for parent in Path(name).parents)
            (folder / record[0]).unlink(missing_ok=True)
        for name in filter(_TEMPORARY.fullmatch, _names_in(folder)):
            (folder / name).unlink(missing_ok=True)
        for parent in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):
                parent.rmdir()

    def _records(self, checkpoint: CheckpointId) -> list[re.Match[str]]:
        return list(filter(None, map(_RECORD.fullmatch, _names_in(self.folder(checkpoint)))))

    def _run_of(self, checkpoint: CheckpointId, records: list[re.Match[str]]) -> WritingRun | None:
        for record in records:
            with contextlib.suppress(FileNotFoundError, Damaged):
                return self._read(checkpoint, record[0]).run
        return None

    def _read(self, checkpoint: CheckpointId, name: str) -> _ShareRecord:
        with open(self.folder(checkpoint) / name, "rb") as file:
            text = file.read(_MAX_RECORD_BYTES)
        try:
            envelope = msgspec.json.decode(text, type=_Envelope)
            if envelope.digest != _digest_of_record(envelope.version, bytes(envelope.record)):
                raise Damaged(f"{name} does not match its digest")
            if envelope.version > FORMAT_VERSION:
                raise CheckpointError(
                    f"{self.folder(checkpoint)} has format {envelope.version}, and this elaunch reads up to "
                    f"{FORMAT_VERSION}. Upgrade elaunch, or use another folder."
                )
            record = msgspec.json.decode(envelope.record, type=_ShareRecord)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise Damaged(f"{name} cannot be parsed") from None
        if record.checkpoint != checkpoint:
            raise Damaged(f"{name} belongs to another checkpoint")
        return record


def read_chunks(path: Path, on_progress: Callable[[], None] = lambda: None) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            on_progress()
            yield chunk


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _digest_of_record(version: int, record: bytes) -> str:
    return digest_of([str(version).encode(), record])


def _encode(record: _ShareRecord) -> bytes:
    text = msgspec.json.encode(record)
    envelope = _Envelope(FORMAT_VERSION, _digest_of_record(FORMAT_VERSION, text), msgspec.Raw(text))
    return msgspec.json.encode(envelope) + b"\n"


@contextlib.contextmanager
def _written(folder: Path, rank: int, chunks: Iterable[bytes | memoryview]) -> Iterator[tuple[Path, str]]:
    """A temporary file that has reached the disk, and its digest."""
    path, digest, unsynced = folder / f"rank-{rank}.{os.urandom(6).hex()}.tmp", xxhash.xxh3_128(), 0
    try:
        with open(path, "xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                unsynced += file.write(chunk)
                if unsynced >= 256 * CHUNK_BYTES:  # or one long fsync would look like a hung disk
                    os.fdatasync(file.fileno())
                    unsynced = 0
            file.flush()
            os.fsync(file.fileno())
        yield path, digest.hexdigest()
    finally:
        path.unlink(missing_ok=True)


def _place(temporary: Path, folder: Path, rank: int, blob: Blob) -> None:
    """Ranks do not know each other's file names, so none may replace a file that is there."""
    target = folder / blob.name
    if blob.name.startswith(FILES):
        if _link_or_match(temporary, target, blob):
            return
        target = folder / f"rank-{rank}.{blob.name}"
        target.parent.mkdir(parents=True, exist_ok=True)
    temporary.replace(target)


def _link_or_match(temporary: Path, target: Path, blob: Blob) -> bool:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        os.link(temporary, target)
    except (FileExistsError, NotADirectoryError):
        return target.is_file() and digest_of(read_chunks(target)) == blob.digest
    except OSError:  # mounted object stores have no hard links
        if target.exists():
            return False
        temporary.replace(target)
    return True


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(fd)
    finally:
        os.close(fd)
