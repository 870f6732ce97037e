"""Reads, writes and removes checkpoints in a `Storage`. It decides nothing: the rules say what to do.

Invariants:
- A share counts once its record can be parsed, and the record is written after all that it names is durable.
- A record that cannot be parsed is unfinished if its `.pending` is there, and damaged if it is not.
- A share loses its record before any of its files, so a removal that stops half-way leaves nothing that counts.
- Writing a share again, even from two nodes at once, never harms it.
- A pin counts if the step's first record is still there after it was written. A removal goes on if there is no pin
  after it has deleted that record. So one of them gives way, and a removal needs no room. The pin is a copy of that
  record, and stands for it when the removal has given way.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import PurePosixPath

import xxhash
from msgspec.structs import replace

from elaunch.checkpoint import layout
from elaunch.checkpoint.layout import Claim, ShareRecord, blob_key, record_key, step_name
from elaunch.checkpoint.records import (
    CHUNK_BYTES,
    FILES,
    Blob,
    CheckpointError,
    CheckpointId,
    Damaged,
    Names,
    RankShare,
    ShareInfo,
    WritingRun,
    arrays_name,
    digest_of,
    pickle_name,
)
from elaunch.checkpoint.rules.catalog import Listing, StoredStep
from elaunch.checkpoint.storage import Chunks, Storage, map_ahead

BlobContent = Callable[[Blob], Chunks]
Take = Callable[[int, bytes | memoryview], None]

READ_BYTES = 8 * CHUNK_BYTES

_SMALL_RECORD_BYTES = 64 * 2**10


class Repository:
    """Handles whole shares.

    It raises `OSError` when storage fails, and `Damaged` for a checksum that is wrong twice.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def scan(self) -> Listing:
        """List the checkpoints. One that cannot be read has the reason instead, since it may be too old to matter."""
        entries = self._storage.list("")
        if any(map(layout.RECORD.fullmatch, entries)):
            raise CheckpointError(
                "it is one checkpoint's own folder. Give the folder that holds the step-* folders."
            )
        runs: dict[str, WritingRun] = {}

        def read(checkpoint: CheckpointId) -> StoredStep | None:
            try:
                return self._read_step(checkpoint, runs)
            except OSError as error:
                return StoredStep(problem=error.strerror or str(error))

        folders = (name for name, kind in entries.items() if kind != "file")
        found = sorted(
            filter(None, map(layout.parse_step_name, folders)), reverse=True
        )  # a run's last command counts
        steps = {
            each: replace(step, linked=entries[step_name(each)] == "link")
            for each, step in zip(found, map_ahead(read, found, self._storage.concurrency), strict=True)
            if step
        }
        steps = {each: replace(step, run=runs.get(each.run)) for each, step in steps.items()}
        others = [name for name, kind in entries.items() if kind == "folder" and not name.startswith("step-")]
        return Listing(steps, self.claims() if layout.CLAIMS in entries else {}, others)

    def claims(self) -> dict[str, Claim | bytes]:
        """Return each run's claim by its id, or the bare text of one that is half written."""
        claims: dict[str, Claim | bytes] = {}
        for match in filter(None, map(layout.CLAIM.fullmatch, self._storage.list(layout.CLAIMS))):
            key = layout.claim_key(match[1])
            for each in (key, key, key + layout.COPY):  # one bad read proves nothing
                with contextlib.suppress(FileNotFoundError, Damaged):
                    claims.setdefault(match[1], text := self._get_record(each))
                    claims[match[1]] = layout.decode(each, text, Claim)
                    break
        return claims

    def put_claim(self, claim: Claim) -> None:
        for suffix in ("", layout.COPY) if claim.run.began_with_rollback else ("",):
            self._storage.put(layout.claim_key(claim.run.id) + suffix, [layout.encode(claim)])

    def delete_claim(self, run_id: str) -> None:
        self._storage.delete(layout.claim_key(run_id))

    def write(
        self,
        checkpoint: CheckpointId,
        run: WritingRun,
        share: RankShare,
        content: BlobContent,
        apart: bool = False,
    ) -> None:
        """Store one share. Raise `Damaged` if a blob has a digest, and its content another.

        `apart` puts its files under the rank's own name, so that parts from several places can be copied together.
        """
        key, pending = record_key(checkpoint, share.rank), record_key(checkpoint, share.rank, "pending")
        apart = apart and share.info.content == "files"
        text = self._committed(key)
        if moves := bool(
            text and apart and len(self.record(checkpoint, share.rank).aside or ()) < len(share.blobs)
        ):
            text = None
        if not text:
            names = replace(share, blobs=tuple(replace(blob, digest="") for blob in share.blobs))
            self._storage.put(pending, [layout.encode(ShareRecord(checkpoint, run, names))])
            if share.non_finite:
                self._storage.put(record_key(checkpoint, share.rank, layout.NON_FINITE), [layout.MARK])
            text = layout.encode(self._write_blobs(checkpoint, run, share, content, apart))
        try:
            self._storage.put(key, [text], exclusive=not moves)
        except FileExistsError:
            # A record that is there is put again, since the write that left it may not have been durable.
            self._storage.put(key, [self._committed(key) or text])
        with contextlib.suppress(OSError):
            self._storage.delete(pending)

    def write_again(
        self,
        checkpoint: CheckpointId,
        run: WritingRun,
        share: RankShare,
        content: BlobContent,
        apart: bool = False,
    ) -> None:
        """Store a share over a stored copy of it that may be damaged."""
        self.write(checkpoint, run, share, content, apart)
        record = self.record(checkpoint, share.rank)
        for blob in (blob for blob in share.blobs if blob.kind != "folder"):
            self._storage.put(record.key_of(blob), content(blob), size=blob.size)

    def write_absent(self, checkpoint: CheckpointId, rank: int) -> None:
        self._storage.put(record_key(checkpoint, rank, "absent"), [])

    def put_pin(self, checkpoint: CheckpointId) -> None:
        """Pin a step, or raise if a removal has begun to delete it."""
        if self._record_in_pin(checkpoint):
            return
        key = record_key(checkpoint, _first_rank(self._storage.list(step_name(checkpoint))))
        if text := self._committed(key):
            self._storage.put(_pin_key(checkpoint), [text])
            if self._exists(key):
                return
            self._storage.delete(_pin_key(checkpoint))
        raise CheckpointError(f"step {checkpoint.step} is being deleted, or is damaged. Name another step.")

    def delete_pin(self, checkpoint: CheckpointId) -> None:
        record = self._record_in_pin(checkpoint)
        if record and not self._exists(key := record_key(checkpoint, record.share.rank)):
            self._storage.put(key, [layout.encode(record)])
        self._storage.delete(_pin_key(checkpoint))

    def record(self, checkpoint: CheckpointId, rank: int) -> ShareRecord:
        """Read a share's record, which says where each of its blobs is."""
        try:
            record = self._read_record(checkpoint, rank, "json")
        except FileNotFoundError:
            if not (copy := self._record_in_pin(checkpoint)) or copy.share.rank != rank:
                raise
            record = copy
        if record.aside is None:
            any_aside = f"rank-{rank}.files" in self._storage.list(step_name(checkpoint))
            blobs = record.share.blobs if any_aside else ()
            record.aside = frozenset(
                b.name for b in blobs if self._exists(blob_key(checkpoint, rank, b, True))
            )
        return record

    def read(self, key: str, offset: int, size: int) -> bytes | memoryview:
        return self._storage.get(key, offset, size)

    def verify(self, checkpoint: CheckpointId, rank: int) -> ShareInfo:
        """Read all of one share, and compare it with its digests."""
        record = self.record_unless_absent(checkpoint, rank)
        return self.read_share(record).info if record else ShareInfo("absent")

    def record_unless_absent(self, checkpoint: CheckpointId, rank: int) -> ShareRecord | None:
        try:
            return self.record(checkpoint, rank)
        except (FileNotFoundError, Damaged) as error:
            began = isinstance(error, FileNotFoundError) or self._exists(
                record_key(checkpoint, rank, "pending")
            )
            if began and self._exists(record_key(checkpoint, rank, "absent")):
                return None
            raise

    def read_share(self, record: ShareRecord, take: Take | None = None) -> RankShare:
        """Check each blob against its digest, and give `take` each part with its offset in the share's buffer."""

        def parts(blob: Blob, start: int) -> Iterator[bytes | memoryview]:
            # The last range ends one byte late, so that a file which has grown is noticed.
            offsets, key = range(0, blob.size + 1, READ_BYTES), record.key_of(blob)
            get = partial(self._storage.get, key, size=READ_BYTES)
            for offset, part in zip(offsets, map_ahead(get, offsets, self._storage.concurrency), strict=True):
                if take:
                    take(start + offset, part[: blob.size - offset])
                yield part

        for blob, start in record.share.layout():
            if blob.kind != "folder" and blob.digest not in (digest_of(parts(blob, start)) for _ in range(2)):
                raise Damaged(f"{blob.name} does not match its digest")
        return record.share

    def remove(self, checkpoint: CheckpointId, only_ranks: Collection[int] | None = None) -> None:
        """Delete the files that the checkpoint's records name. Others may be removing it too."""
        names = self._storage.list(step_name(checkpoint))
        if layout.PINNED in names:
            return
        found, owners = _records_among(names), filter(None, map(layout.OF_RANK.match, names))
        ranks = sorted({int(each[1]) for each in owners if only_ranks is None or int(each[1]) in only_ranks})
        records = {rank: self._any_record(checkpoint, rank) for rank in ranks}

        def delete_record(rank: int) -> None:
            if (rank, "json") in found and (record := records[rank]):
                with contextlib.suppress(OSError):  # a full disk must not keep us from making room
                    self._storage.put(record_key(checkpoint, rank, "pending"), [layout.encode(record)])
            for suffix in ("json", "absent"):
                if (rank, suffix) in found:
                    self._storage.delete(record_key(checkpoint, rank, suffix))

        if (first := _first_rank(names)) in ranks:
            delete_record(first)
        if layout.PINNED in self._storage.list(step_name(checkpoint)):
            return
        for rank in ranks:
            if rank != first:
                delete_record(rank)
        folders = {step_name(checkpoint)}
        for rank, record in records.items():
            blobs = record.share.blobs if record else (Blob(arrays_name(rank), 0), Blob(pickle_name(rank), 0))
            for blob in blobs:
                for aside in (False, True) if blob.name.startswith(FILES) else (False,):
                    key = blob_key(checkpoint, rank, blob, aside)
                    folders.update(map(str, PurePosixPath(key).parents[:-1]))
                    if blob.kind == "folder":
                        folders.add(key)
                    else:
                        self._storage.delete(key, size=blob.size)
            if f"rank-{rank}.{layout.NON_FINITE}" in names:
                self._storage.delete(record_key(checkpoint, rank, layout.NON_FINITE))
        *inner, outer = sorted(folders, reverse=True)
        pending = [record_key(checkpoint, rank, "pending") for rank in ranks]
        for key in (*(f"{folder}/" for folder in inner), *pending, f"{outer}/"):
            self._storage.delete(key)

    def remove_unfinished(self, checkpoint: CheckpointId) -> None:
        """Delete the checkpoint, unless a writer has finished it since it was listed."""
        if (step := self._read_step(checkpoint, {})) and not step.is_whole(checkpoint):
            self.remove(checkpoint)

    def remove_unfinished_shares(self, checkpoint: CheckpointId, ranks: Collection[int]) -> None:
        """Delete those of these ranks' shares that a writer has begun, and none has finished."""
        begun = (rank for rank, kind in self._record_names(checkpoint) if kind == "pending" and rank in ranks)
        self.remove(checkpoint, [rank for rank in begun if not self._committed(record_key(checkpoint, rank))])

    def _read_step(self, checkpoint: CheckpointId, runs: dict[str, WritingRun]) -> StoredStep | None:
        """Return None for a folder in which only the user's own files are left. It adds the step's run to `runs`."""
        listed = self._storage.list(step_name(checkpoint))
        names = [name for name in listed if not name.endswith(".tmp")]  # version 1 wrote those first
        if listed and not any(name.startswith("rank-") or name == FILES[:-1] for name in names):
            return None
        found = _records_among(names)
        is_in_pin = layout.PINNED in names and (_first_rank(names), "json") not in found
        copy = self._record_in_pin(checkpoint) if is_in_pin else None
        copied = {copy.share.rank} if copy else set()
        # Every write begins with a record and every removal ends with one, so data without any has lost it.
        with_data = {int(each[1]) for each in map(layout.OF_RANK.match, names) if each}
        recorded = copied | {rank for rank, _ in found}
        if lost := with_data - recorded or ({0} if names and not recorded else set()):
            return StoredStep(problem=f"rank-{min(lost)}.json is missing")
        pending = {rank for rank, suffix in found if suffix == "pending"}
        ranks = copied | {
            rank
            for rank, suffix in found
            if suffix == "json" and (rank not in pending or self._committed(record_key(checkpoint, rank)))
        }
        absent = {rank for rank, suffix in found if suffix == "absent"} - ranks
        for rank, suffix in sorted(found):
            if checkpoint.run not in runs and suffix != "absent":
                with contextlib.suppress(FileNotFoundError, Damaged):
                    runs[checkpoint.run] = self._read_record(checkpoint, rank, suffix).run
        if copy:
            runs.setdefault(checkpoint.run, copy.run)
        return StoredStep(
            frozenset(ranks | absent),
            frozenset(pending),
            frozenset(absent),
            pinned=layout.PINNED in names,
            non_finite=any(name.endswith(f".{layout.NON_FINITE}") for name in names),
        )

    def _write_blobs(
        self, checkpoint: CheckpointId, run: WritingRun, share: RankShare, content: BlobContent, apart: bool
    ) -> ShareRecord:
        blobs, aside, others_need = [], set(), self._other_ranks(checkpoint, share.rank)

        def put(blob: Blob, set_aside: bool = False, exclusive: bool = False) -> None:
            digest = xxhash.xxh3_128()

            def hashed() -> Iterator[bytes | memoryview]:
                # Each chunk is copied, since another thread may be changing the state.
                for chunk in map(bytes, content(blob)):
                    digest.update(chunk)
                    yield chunk
                if blob.digest not in ("", digest.hexdigest()):
                    raise Damaged(f"{blob.name} has changed in memory")

            key = blob_key(checkpoint, share.rank, blob, set_aside) + "/" * (blob.kind == "folder")
            self._storage.put(
                key, hashed(), size=blob.size, exclusive=exclusive, executable=blob.kind == "executable"
            )
            blobs.append(replace(blob, digest=digest.hexdigest()))

        if apart or (share.rank and share.info.content == "files" and not self._storage.has_exclusive_put):
            aside = {blob.name for blob in share.blobs}
        for blob in share.blobs:
            try:
                put(blob, blob.name in aside, exclusive=blob.name.startswith(FILES))
            except (FileExistsError, NotADirectoryError):
                # Every rank lists its names before it writes. If no other has this one, the file is our own.
                if others_need(blob):
                    aside.add(blob.name)
                put(blob, blob.name in aside)
        return ShareRecord(checkpoint, run, replace(share, blobs=tuple(blobs)), frozenset(aside))

    def _other_ranks(self, checkpoint: CheckpointId, own: int) -> Callable[[Blob], bool]:
        """Return a test of whether another rank needs a blob's path. It reads only as many records as it must."""
        seen, taken = {own}, Names()

        def need(blob: Blob) -> bool:
            unseen = (
                () if taken.collide(blob) else {rank for rank, _ in self._record_names(checkpoint)} - seen
            )
            for rank in sorted(unseen):
                if not taken.collide(blob) and (record := self._any_record(checkpoint, rank)):
                    seen.add(rank)
                    for each in record.share.blobs:
                        taken.add(each)
            return taken.collide(blob)

        return need

    def _record_names(self, checkpoint: CheckpointId) -> set[tuple[int, str]]:
        return _records_among(self._storage.list(step_name(checkpoint)))

    def _any_record(self, checkpoint: CheckpointId, rank: int) -> ShareRecord | None:
        for suffix in ("pending", "json"):  # in this order, a share that is being finished has one of them
            with contextlib.suppress(FileNotFoundError, Damaged):
                return self._read_record(checkpoint, rank, suffix)
        return None

    def _read_record(self, checkpoint: CheckpointId, rank: int, suffix: str) -> ShareRecord:
        key = record_key(checkpoint, rank, suffix)
        try:
            record = layout.decode(key, self._get_record(key), ShareRecord)
        except Damaged:
            record = layout.decode(key, self._get_record(key), ShareRecord)
        if (record.checkpoint, record.share.rank) != (checkpoint, rank):
            raise Damaged(f"rank-{rank}.{suffix} is the record of another share")
        return record

    def _record_in_pin(self, checkpoint: CheckpointId) -> ShareRecord | None:
        text = self._committed(key := _pin_key(checkpoint))
        record = layout.decode(key, text, ShareRecord) if text else None
        return record if record and record.checkpoint == checkpoint else None

    def _committed(self, key: str) -> bytes | None:
        """Return the record's text if it is there and whole."""
        for _ in range(2):
            try:
                layout.decode(key, text := self._get_record(key), ShareRecord)
            except FileNotFoundError:
                return None
            except Damaged:
                continue
            return text
        return None

    def _get_record(self, key: str) -> bytes:
        """Read a record in one call, since a bucket may replace it between two."""
        text = self._storage.get(key, 0, _SMALL_RECORD_BYTES)
        return bytes(
            text if len(text) < _SMALL_RECORD_BYTES else self._storage.get(key, 0, layout.MAX_RECORD_BYTES)
        )

    def _exists(self, key: str) -> bool:
        try:
            self._storage.get(key, 0, 0)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        return True


def _pin_key(checkpoint: CheckpointId) -> str:
    return f"{step_name(checkpoint)}/{layout.PINNED}"


def _first_rank(names: Collection[str]) -> int:
    """Return the lowest rank that needs a record of its own, whether or not it still has one."""
    return next(rank for rank in itertools.count() if f"rank-{rank}.absent" not in names)


def _records_among(names: Collection[str]) -> set[tuple[int, str]]:
    return {(int(match[1]), match[2]) for match in map(layout.RECORD.fullmatch, names) if match}
