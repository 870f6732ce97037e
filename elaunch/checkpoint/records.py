"""Describes checkpoints, in memory and in storage. A new field needs a default, and any other change a new version."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Literal

import xxhash
from msgspec import Meta, Struct

FORMAT_VERSION = 2
FILES = "files/"  # begins the name of each blob that the script wrote as a file
MAX_FILES = 10_000  # of one rank
MAX_NAMES_BYTES = 4 * 2**20  # of one rank's file names together, so that their list fits in one message
CHUNK_BYTES = 2**20

_ALIGNMENT = 64

Count = Annotated[int, Meta(ge=0)]
RunId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}\Z")]


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved or read. The message names the cause and the remedy."""


class Damaged(CheckpointError):
    """One copy was read, and its checksum is wrong."""


class Unavailable(CheckpointError):
    """A call failed or got no answer. That proves nothing about the data, so the call is made again."""


class NoRoom(Unavailable):
    """The storage is full, or a quota is spent."""


class Refused(CheckpointError):
    """The folder belongs to another job, so this one must not write there."""


class CheckpointId(Struct, frozen=True, order=True, array_like=True):
    """Names one checkpoint, and sorts by when it was saved. A step does neither, since steps can be done again."""

    generation: Count  # of its run
    round: Count
    serial: Count  # 1 for a round's first save
    run: RunId
    step: Count
    world_size: Annotated[int, Meta(ge=1, le=2**20)]


class Branch(Struct, frozen=True):
    """Says that a run began from a chosen checkpoint. It and later runs neither load nor delete what came before."""

    start: CheckpointId
    folder: bytes | None  # of that checkpoint; None for the run's own, after a rollback
    generation: Count  # of the first run on the branch
    resumed_from: tuple[
        str, ...
    ] = ()  # the last steps or links that --resume-from has named, which are spent


class WritingRun(Struct, frozen=True):
    """Names the run that writes. Runs that resume one another form a series, and each leaves other series alone."""

    id: RunId
    generation: Count  # above that of every run that it found
    job: str
    series: RunId
    follows: CheckpointId | None = None  # the newest of its series when it began
    command: tuple[str, ...] = ()  # the script and its arguments
    replaces: tuple[
        RunId, ...
    ] = ()  # earlier runs of the same agents, before a rollback or a lost coordinator
    keep: Annotated[int, Meta(ge=1)] = 3  # how many of the last checkpoints stay
    keep_every: Count = 0  # the first checkpoint from each multiple of this step stays too
    branch: Branch | None = None
    found: CheckpointId | None = None  # the folder's newest when it began, leaving aside unfinished ones

    @property
    def began_with_rollback(self) -> bool:
        """Return whether the run's claim is the record of a rollback. Such a claim is written twice, and stays."""
        return bool(self.branch and self.branch.folder is None and self.branch.generation == self.generation)

    def passes_over(self, checkpoint: CheckpointId) -> bool:
        return self.branch is not None and checkpoint.generation < self.branch.generation

    def includes(self, checkpoint: CheckpointId, series: str) -> bool:
        """Return whether this run may load that checkpoint, and delete it when it is old."""
        inherited = series == self.series and self.follows is not None and checkpoint <= self.follows
        return (inherited or checkpoint.run == self.id) and not self.passes_over(checkpoint)

    def goes_on_from(self, earlier: "WritingRun", checkpoint: CheckpointId) -> bool:
        """Return whether this run's saves come after that checkpoint of that run. A shared job id does not show it."""
        resumed_it = self.found is not None and self.found.run == earlier.id and self.found >= checkpoint
        return earlier.id in (self.id, *self.replaces) or resumed_it


BlobKind = Literal["file", "executable", "folder"]
# A share is absent if its rank had made no save at all, while the others had made many.
Content = Literal["nothing", "object", "files", "absent"]


class ShareInfo(Struct, frozen=True, array_like=True, gc=False):
    """Holds what every node needs to know of a share. Its list of files may be long, and stays with it."""

    content: Content
    size: Count = 0
    non_finite: str = ""  # these three are as in `RankShare`
    baseline: tuple[str, ...] | None = None
    seen: tuple[int, ...] = ()

    @property
    def has_data(self) -> bool:
        return self.content in ("object", "files")


class Blob(Struct, frozen=True, omit_defaults=True):
    name: str
    size: Count
    digest: str = ""  # XXH3-128
    kind: BlobKind = "file"

    def __post_init__(self) -> None:
        if "\0" in self.name or any(part in ("", ".", "..") for part in self.name.split("/")):
            raise ValueError(f"{self.name!r} is not a path inside a checkpoint")


class RankShare(Struct, frozen=True, omit_defaults=True):
    """Lists what one rank saved."""

    rank: Count
    blobs: tuple[Blob, ...] = ()
    saved_at: float = 0.0  # in seconds since 1970
    baseline: tuple[str, ...] | None = None  # the kinds of non-finite value that were always there
    seen: tuple[int, ...] = ()  # stands for the arrays that the baseline covers
    non_finite: str = (
        ""  # the first value beyond those, such as "NaN in model.weight"; found with the digests
    )

    def layout(self) -> Iterator[tuple[Blob, int]]:
        """Yield each blob, and where it begins in a buffer."""
        offset = 0
        for blob in self.blobs:
            yield blob, offset
            offset += -(-blob.size // _ALIGNMENT) * _ALIGNMENT

    @property
    def size(self) -> int:
        return max((offset + blob.size for blob, offset in self.layout()), default=0)

    @property
    def info(self) -> ShareInfo:
        if not self.blobs:
            return ShareInfo("nothing")
        content: Content = "files" if self.blobs[0].name.startswith(FILES) else "object"
        return ShareInfo(content, self.size, self.non_finite, self.baseline, self.seen)

    def content_in(self, buffer: memoryview) -> Callable[[Blob], Iterator[memoryview]]:
        """Return the function that reads each blob from a buffer that holds this share."""
        offsets = {blob.name: offset for blob, offset in self.layout()}
        return lambda blob: in_chunks(buffer[offsets[blob.name] : offsets[blob.name] + blob.size])

    def find(self, name: str) -> Blob | None:
        return next((blob for blob in self.blobs if blob.name == name), None)


class Names:
    """Collects the paths that some blobs take up in one folder."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()

    def add(self, blob: Blob) -> None:
        (self._folders if blob.kind == "folder" else self._files).add(blob.name)
        self._folders.update(_parents(blob.name))

    def collide(self, blob: Blob) -> bool:
        """Return whether a file is where the blob or a folder above it would be, or a folder where its file would."""
        is_folder_there = blob.kind != "folder" and blob.name in self._folders
        return is_folder_there or not self._files.isdisjoint((blob.name, *_parents(blob.name)))


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def arrays_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def pickle_name(rank: int) -> str:
    return f"rank-{rank}.pickle"


def digest_of(chunks: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def in_chunks(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def describe_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
