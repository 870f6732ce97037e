"""The shares that one holder has, and which of them may be overwritten.

A share that is no longer needed stays good until its buffer is taken again. Whoever reads a whole share checks its
digest, so a reader that is overtaken finds out.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from elaunch.agent.checkpoints.memory import Buffer
from elaunch.checkpoint.records import Blob, CheckpointId, RankShare, digest_of
from elaunch.threads import in_thread

FROM_PEER = -1  # in place of the rank whose worker fills a buffer

_SPARE_SETS = 3  # how many checkpoints' worth of buffers wait for reuse, at most


@dataclass(eq=False)
class Held:
    checkpoint: CheckpointId
    share: RankShare  # without digests until `hashed`
    buffer: Buffer | None  # None: it is empty, or went straight to storage
    writer: int = FROM_PEER
    spilled: bool = False
    hashing: "asyncio.Future[RankShare] | None" = None

    async def hashed(self) -> RankShare:
        if self.hashing:
            self.share = await asyncio.shield(self.hashing)
        return self.share

    def data(self, offset: int, size: int) -> memoryview:
        return self.buffer.view[offset : offset + size] if self.buffer else memoryview(b"")

    def compute_digests(self) -> RankShare:
        layout = self.share.layout()
        blobs = (
            Blob(blob.name, blob.size, digest_of([self.data(offset, blob.size)])) for blob, offset in layout
        )
        return RankShare(self.share.rank, tuple(blobs))


class Holdings:
    def __init__(self) -> None:
        self.keep: set[CheckpointId] = set()
        self.target: tuple[int, int, int] | None = None  # the generation, round and serial being copied
        self.newest: dict[int, Held] = {}  # of each of this round's workers
        self._held: dict[CheckpointId, dict[int, Held]] = {}
        self._pins: Counter[CheckpointId] = Counter()

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, held: Held) -> None:
        self._held.setdefault(held.checkpoint, {})[held.share.rank] = held

    def get(self, checkpoint: CheckpointId, rank: int) -> Held | None:
        """If it is in memory."""
        held = self._held.get(checkpoint, {}).get(rank)
        return held if held and not held.spilled else None

    def of(self, checkpoint: CheckpointId) -> list[Held]:
        return [held for held in self._held.get(checkpoint, {}).values() if not held.spilled]

    def saved_at_target(self) -> list[Held]:
        found = (shares for checkpoint, shares in self._held.items() if order_of(checkpoint) == self.target)
        return [held for shares in found for held in shares.values() if held.writer != FROM_PEER]

    def inventory(self) -> list[tuple[CheckpointId, list[int]]]:
        return [(each, [held.share.rank for held in self.of(each)]) for each in self._held]

    def inodes(self, writer: int) -> list[int]:
        return [held.buffer.inode for held in self._all() if held.buffer and held.writer == writer]

    def drop(self, held: Held) -> None:
        shares = self._held.get(held.checkpoint, {})
        if shares.get(held.share.rank) is held:
            del shares[held.share.rank]
            if not shares:
                del self._held[held.checkpoint]
        if self.newest.get(held.writer) is held:
            del self.newest[held.writer]

    def keep_all(self) -> None:
        """For a new round, which has saved nothing yet."""
        self.keep.update(self._held)
        self.newest.clear()
        self.target = None

    def clear(self) -> None:
        self._held.clear()
        self.newest.clear()

    @contextmanager
    def pinned(self, checkpoint: CheckpointId) -> Iterator[None]:
        self._pins[checkpoint] += 1
        try:
            yield
        finally:
            self._pins -= Counter([checkpoint])

    def note_empty_shares(self, checkpoint: CheckpointId) -> None:
        """Whoever has rank 0's share then has it all, and the loss of other nodes costs nothing."""
        if self.get(checkpoint, 0):
            for rank in set(range(checkpoint.world_size)) - self._held[checkpoint].keys():
                self.add(Held(checkpoint, RankShare(rank), None))

    def trim(self) -> None:
        """Gives back buffers that are not going to be reused, such as those of an earlier world size."""
        unneeded = self._unneeded()
        with_buffer = [held for held in unneeded if held.buffer]
        in_use = max((sum(1 for held in self.of(each) if held.buffer) for each in self.keep), default=0)
        in_use = max(1, in_use, len(self.newest))
        kept = {held.checkpoint for held in with_buffer[-_SPARE_SETS * in_use :]}
        # The one before the newest is what a failing job falls back on, so its empty shares stay too.
        older = {held.checkpoint for held in unneeded if all(held.checkpoint < each for each in self.keep)}
        kept.update(sorted(older)[-1:])
        for held in unneeded:
            if held.checkpoint not in kept:
                self.drop(held)

    async def take_buffer(self, size: int, writer: int) -> Buffer | None:
        """None if there is no memory for it."""
        own = [held for held in self._unneeded() if held.buffer and held.writer == writer]
        if buffer := self._reuse(own, size):
            return buffer
        if own:
            self.drop(own.pop(0))
        del own  # so that a buffer is freed when it is dropped
        if buffer := await _allocate(size):
            return buffer
        if buffer := self._reuse(self._unneeded(), size) or self._reuse_newest(writer, size):
            return buffer
        return await _allocate(size) if self._drop_unneeded_buffers() else None

    def will_free(self, size: int, writer: int) -> bool:
        """Whether that writer has two buffers, of which one comes free once the copying has caught up."""
        return (
            sum(
                1 for held in self._all() if held.writer == writer and held.buffer and held.buffer.suits(size)
            )
            > 1
        )

    def _reuse(self, candidates: list[Held], size: int) -> Buffer | None:
        for held in candidates:
            if held.buffer and held.buffer.suits(size):
                self.drop(held)
                return held.buffer
        return None

    def _reuse_newest(self, writer: int, size: int) -> Buffer | None:
        """Only while an earlier one is kept, or a kill during the save would leave nothing."""
        newest = self.newest.get(writer)
        if newest and self.keep and not self._is_kept(newest.checkpoint):
            return self._reuse([newest], size)
        return None

    def _drop_unneeded_buffers(self) -> bool:
        unneeded = [held for held in self._unneeded() if held.buffer]
        for held in unneeded:
            self.drop(held)
        return bool(unneeded)

    def _all(self) -> list[Held]:
        """Oldest first."""
        return [held for checkpoint in sorted(self._held) for held in self._held[checkpoint].values()]

    def _is_kept(self, checkpoint: CheckpointId) -> bool:
        return checkpoint in self.keep or checkpoint in self._pins or order_of(checkpoint) == self.target

    def _unneeded(self) -> list[Held]:
        free = (shares for checkpoint, shares in sorted(self._held.items()) if not self._is_kept(checkpoint))
        return [
            held for shares in free for held in shares.values() if self.newest.get(held.writer) is not held
        ]


def order_of(checkpoint: CheckpointId) -> tuple[int, int, int]:
    """When it was saved, as `(*lineage.order, serial)` gives it for a save that is still to come."""
    return checkpoint.generation, checkpoint.round, checkpoint.serial


async def _allocate(size: int) -> Buffer | None:
    try:
        return await in_thread(lambda: Buffer(size))
    except (MemoryError, OSError):
        return None
