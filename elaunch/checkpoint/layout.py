"""Defines the names and the small records in a folder of checkpoints.

    .elaunch/run-5f3a9c01.json              the claim of a run that writes here, or once did
    step-000000100-1.0.7-of-2-5f3a9c01/     the step, generation.round.serial, the world size and the run
        rank-0.pending                      the names that a share will have; written first, and deleted last
        rank-0.safetensors, rank-0.pickle   the object
        files/                              the files of all ranks
        rank-1.files/                       those whose name another rank took, or in a bucket might take
        rank-0.json                         the share's record, with sizes and digests; it commits the share
        rank-0.non-finite                   says that the share has NaN or infinity where it had none
        pinned                              keeps the step from being pruned; a copy of the first share's record
        rank-1.absent                       stands for the record of a rank that does not save

Version 2 added the claims and the marks, and to a record the kinds of blob, the files set aside, the time, what is
not finite, and the run's command, retention and branch.
"""

import re
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from elaunch.checkpoint.records import (
    FORMAT_VERSION,
    Blob,
    CheckpointError,
    CheckpointId,
    Damaged,
    RankShare,
    WritingRun,
    digest_of,
)

T = TypeVar("T")

CLAIMS = ".elaunch"
CLAIM = re.compile(r"run-([0-9a-f]{8})\.json", re.ASCII)
COPY = ".copy"  # ends the name of a claim's second copy
RECORD = re.compile(r"rank-(0|[1-9]\d{0,6})\.(json|pending|absent)", re.ASCII)
OF_RANK = re.compile(r"rank-(0|[1-9]\d{0,6})\.", re.ASCII)
NON_FINITE, PINNED = "non-finite", "pinned"
MARK = b'{"version":%d}\n' % FORMAT_VERSION  # the text of a non-finite mark
MAX_RECORD_BYTES = 16 * 2**20

_STEP = re.compile(r"step-(\d+)-(\d+)\.(\d+)\.(\d+)-of-([1-9]\d{0,6})-([0-9a-f]{8})", re.ASCII)


class _Envelope(Struct):
    """Wraps a record alike in every version, so that a damaged record is told from a later version's."""

    version: int
    digest: str
    record: msgspec.Raw


class ShareRecord(Struct):
    checkpoint: CheckpointId
    run: WritingRun
    share: RankShare
    aside: frozenset[str] | None = None  # the blobs in rank-N.files; version 1 does not say

    def key_of(self, blob: Blob) -> str:
        return blob_key(self.checkpoint, self.share.rank, blob, blob.name in (self.aside or ()))


class Process(Struct, frozen=True):
    """Names a process so that another on the same machine can tell whether it still runs."""

    machine: str  # the boot and the pid namespace
    pid: int
    started: int


class Claim(Struct, frozen=True):
    """Says that a run writes in this folder. A live run keeps changing `beat`."""

    run: WritingRun
    state: Literal["asking", "writing", "ended"]
    beat: float
    host: str
    folder: str  # as its writer named it; a copy of the folder has the claim too
    process: Process | None = None  # given only if the run ends with that process
    scattered: CheckpointId | None = None  # its nodes wrote their parts of this one to folders of their own
    stopped_at: CheckpointId | None = None  # the state that its workers had, if it ended without a failure
    stored: CheckpointId | None = None  # the newest of its own that it has seen whole


def step_name(checkpoint: CheckpointId) -> str:
    order = f"{checkpoint.generation}.{checkpoint.round}.{checkpoint.serial}"
    return f"step-{checkpoint.step:09}-{order}-of-{checkpoint.world_size}-{checkpoint.run}"


def parse_step_name(name: str) -> CheckpointId | None:
    if not (match := _STEP.fullmatch(name)):
        return None
    step, generation, round, serial, world_size = map(int, match.groups()[:5])
    checkpoint = CheckpointId(generation, round, serial, match[6], step, world_size)
    return checkpoint if step_name(checkpoint) == name else None


def record_key(checkpoint: CheckpointId, rank: int, suffix: str = "json") -> str:
    return f"{step_name(checkpoint)}/rank-{rank}.{suffix}"


def blob_key(checkpoint: CheckpointId, rank: int, blob: Blob, aside: bool) -> str:
    return f"{step_name(checkpoint)}/{f'rank-{rank}.' if aside else ''}{blob.name}"


def claim_key(run_id: str) -> str:
    return f"{CLAIMS}/run-{run_id}.json"


def encode(record: ShareRecord | Claim) -> bytes:
    text = msgspec.json.encode(record, order="deterministic")
    envelope = _Envelope(FORMAT_VERSION, _digest(FORMAT_VERSION, text), msgspec.Raw(text))
    return msgspec.json.encode(envelope) + b"\n"


def decode(key: str, text: bytes, kind: type[T]) -> T:
    """Raise `Damaged` if the text is not what was written, and `CheckpointError` if a later release wrote it."""
    name = key.rpartition("/")[2]
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
        if envelope.digest != _digest(envelope.version, bytes(envelope.record)):
            raise Damaged(f"{name} does not match its digest")
        if envelope.version > FORMAT_VERSION:
            raise CheckpointError(
                f"{key} has format {envelope.version}, and this elaunch reads up to {FORMAT_VERSION}. "
                "Upgrade elaunch, or use another folder."
            )
        return msgspec.json.decode(envelope.record, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Damaged(f"{name} cannot be parsed") from None


def _digest(version: int, record: bytes) -> str:
    return digest_of([str(version).encode(), record])
