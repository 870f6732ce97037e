"""Keeps track of one holder's shares, and of which may be overwritten.

Invariants:
- A share stays while its checkpoint is kept, pinned or being copied, and while it is a worker's newest. A save
  that need not count is no longer the newest once the root has given it up.
- Any other share stays good until its buffer is taken again. Whoever reads one checks that it was not overtaken.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from elaunch.agent.checkpoints.rules.commands import Allocate, Buffer, Free, ShareIn
from elaunch.agent.checkpoints.rules.messages import NEVER, Blank
from elaunch.checkpoint.records import CheckpointId, ShareInfo
from elaunch.checkpoint.rules.tasks import Lock, Tasks

FROM_PEER = -1  # in place of the rank whose worker fills a buffer

Order = tuple[int, int, int]

_SPARE_SETS = 3  # how many checkpoints' worth of buffers wait for reuse, at most
_PREPARED = 3  # buffers of one worker: for the save being stored, the safe one and the next
_RECENT_BLANKS = 64  # of how many checkpoints they are remembered without being kept


class Held(Struct, eq=False, array_like=True):
    checkpoint: CheckpointId
    rank: int
    info: ShareInfo
    buffer: Buffer
    writer: int = FROM_PEER
    is_inspected: bool = True  # until then, `info` does not say whether it is finite
    is_loaded: bool = False  # it was read from storage, for this node's workers
    is_damaged: bool = False  # it failed its last check

    @property
    def share(self) -> ShareIn:
        return ShareIn(self.buffer, self.checkpoint, self.rank)


class Holdings:
    def __init__(self, tasks: Tasks, multiples: list[CheckpointId]) -> None:
        self._multiples = multiples
        self.keep: set[CheckpointId] = set()
        self.lasting: set[CheckpointId] = set()  # kept until the next round has chosen
        self.target: Order | None = None  # the save that is being copied
        self.newest: dict[int, Held] = {}  # of each of this round's workers
        self.blanks: dict[CheckpointId, list[Blank]] = {}
        self.most_bytes = NEVER
        self._tasks, self._allocating = tasks, Lock(tasks)
        self._held: dict[CheckpointId, dict[int, Held]] = {}
        self._spares: dict[Buffer, int] = {}  # empty buffers, each with the worker that it is for
        self._filling: dict[Buffer, int] = {}  # those that a worker has taken
        self._pins: Counter[CheckpointId] = Counter()
        self._bytes = 0  # of all buffers, those that are being filled included

    def __bool__(self) -> bool:
        return bool(self._held or self.blanks)

    @property
    def is_over_limit(self) -> bool:
        return self._bytes > self.most_bytes

    def all(self) -> list[Held]:
        """Return every share, oldest first."""
        return [held for checkpoint in sorted(self._held) for held in self._held[checkpoint].values()]

    def get(self, checkpoint: CheckpointId, rank: int) -> Held | None:
        return self._held.get(checkpoint, {}).get(rank)

    def of(self, checkpoint: CheckpointId) -> list[Held]:
        return list(self._held.get(checkpoint, {}).values())

    def checkpoints(self) -> set[CheckpointId]:
        return {*self._held, *self.blanks}

    def inventory(self) -> list[tuple[CheckpointId, list[int]]]:
        return [(each, list(shares)) for each, shares in self._held.items()]

    def restore(self, shares: Iterable[Held], blanks: Iterable[tuple[CheckpointId, list[Blank]]]) -> None:
        for held in shares:
            self._bytes += held.buffer.capacity
            self.add(held)
        self.blanks = dict(blanks)
        self.keep_all()

    def note_filling(self, buffer: Buffer, writer: int) -> None:
        self._filling[buffer] = writer

    def add(self, held: Held) -> None:
        self._filling.pop(held.buffer, None)
        if other := self.get(held.checkpoint, held.rank):
            self.drop(other)
        self._held.setdefault(held.checkpoint, {})[held.rank] = held

    def add_blanks(self, checkpoint: CheckpointId, blanks: Iterable[Blank]) -> None:
        if merged := merge_blanks([*self.blanks.get(checkpoint, ()), *blanks]):
            self.blanks[checkpoint] = merged
        for each in sorted(self.blanks)[:-_RECENT_BLANKS] if len(self.blanks) > _RECENT_BLANKS else ():
            if not self._is_kept(each):
                del self.blanks[each]

    def drop(self, held: Held) -> None:
        if self._forget(held):
            self.give_back(held.buffer)

    def give_back(self, buffer: Buffer) -> None:
        self._filling.pop(buffer, None)
        self._bytes -= buffer.capacity
        self._tasks.tell(Free(buffer))

    def keep_only(self, keep: Iterable[CheckpointId]) -> None:
        """Take the root's word. A copy that is newer than all it names has come before the word about it, and stays."""
        keep = set(keep)
        known = max([*map(order_of, keep), self.target or (0, 0, 0)])
        self.keep = keep | {each for each in self.keep if order_of(each) > known}

    def keep_all(self) -> None:
        """Keep everything for a new round, until it has chosen."""
        self.keep.update(self.checkpoints())
        self.newest.clear()
        self.target = None

    def clear(self) -> None:
        self.drop_spares()
        for held in self.all():
            self.drop(held)
        self.blanks.clear()

    @contextmanager
    def pinned(self, checkpoint: CheckpointId) -> Iterator[None]:
        self._pins[checkpoint] += 1
        try:
            yield
        finally:
            self._pins -= Counter([checkpoint])

    def trim(self) -> None:
        """Give back buffers that are not going to be reused, such as those of an earlier world size."""
        if self.is_over_limit:
            self.drop_spares()
        unneeded = self._unneeded()
        in_use = max(1, len(self.newest), *(len(self._held.get(each, ())) for each in self.keep))
        kept = {held.checkpoint for held in unneeded[-_SPARE_SETS * in_use :]}
        # The one before the newest is what a failing job falls back on.
        older = {held.checkpoint for held in unneeded if all(held.checkpoint < each for each in self.keep)}
        kept.update(sorted(older)[-1:])
        for held in unneeded:
            if held.checkpoint not in kept or self.is_over_limit:
                self.drop(held)

    def buffers_of(self, writer: int) -> list[Buffer]:
        others = (buffer for buffer, owner in (self._filling | self._spares).items() if owner == writer)
        return [*(held.buffer for held in self.all() if held.writer == writer), *others]

    def add_spare(self, buffer: Buffer, writer: int) -> None:
        self._filling.pop(buffer, None)
        self._spares[buffer] = writer

    def drop_spares(self, keep: Callable[[Buffer, int], bool] = lambda *_: False) -> None:
        for buffer in [buffer for buffer, writer in self._spares.items() if not keep(buffer, writer)]:
            del self._spares[buffer]
            self.give_back(buffer)

    async def prepare(self, size: int | None, writer: int, known: Collection[int]) -> Buffer | None:
        """Return one more of the buffers that this worker will fill, and make it if need be."""
        if size is not None:
            self._drop_unsuitable(size, writer)
        own = [each for each in self.buffers_of(writer) if size is None or _suits(each, size)]
        if unknown := [each for each in own if each.id not in known]:
            return unknown[-1] if unknown[-1] in self._spares else unknown[0]
        if size is None or len(own) >= _PREPARED or not (buffer := await self._allocate(size)):
            return None
        self.add_spare(buffer, writer)
        return buffer

    def take_ready(self, size: int, writer: int, among: Collection[int] | None = None) -> Buffer | None:
        """Return a free buffer of this worker's, which the caller must add or give back."""
        for buffer, owner in self._spares.items():
            if owner == writer and _suits(buffer, size) and (among is None or buffer.id in among):
                del self._spares[buffer]
                return buffer
        own = (held for held in self._unneeded() if held.writer == writer)
        return self._reuse([held for held in own if among is None or held.buffer.id in among], size)

    async def take_buffer(self, size: int, writer: int, to_load: bool = False) -> Buffer | None:
        """Return a buffer that the caller must add or give back, or None if there is no memory for it."""
        if buffer := self.take_ready(size, writer):
            return buffer
        self._drop_unsuitable(size, writer)
        if buffer := await self._allocate(size, to_load):
            return buffer
        if self._spares:
            self.drop_spares()
            return await self.take_buffer(size, writer, to_load)
        unneeded = self._unneeded()
        if buffer := self._reuse(unneeded, size) or self._reuse_newest(writer, size):
            return buffer
        for held in unneeded:
            self.drop(held)
        return await self._allocate(size) if unneeded else None

    def will_free(self, size: int, writer: int) -> bool:
        """Return whether that writer has two buffers, of which one comes free once the copying has caught up."""
        return sum(held.writer == writer and _suits(held.buffer, size) for held in self.all()) > 1

    async def _allocate(self, size: int, to_load: bool = False) -> Buffer | None:
        async with self._allocating.held():  # one at a time, or several would count on the same spare memory
            if self._bytes + size > self.most_bytes:
                return None
            buffer: Buffer | None = await self._tasks.do(Allocate(size, to_load))
            self._bytes += buffer.capacity if buffer else 0
            return buffer

    def _drop_unsuitable(self, size: int, writer: int) -> None:
        """Make room for a buffer of a new size."""
        self.drop_spares(keep=lambda buffer, owner: owner != writer or _suits(buffer, size))
        for held in self._unneeded():
            if held.writer == writer and not _suits(held.buffer, size):
                self.drop(held)
                return

    def _forget(self, held: Held) -> bool:
        if self.get(held.checkpoint, held.rank) is not held:
            return False
        del self._held[held.checkpoint][held.rank]
        if not self._held[held.checkpoint]:
            del self._held[held.checkpoint]
        if self.newest.get(held.writer) is held:
            del self.newest[held.writer]
        return True

    def _reuse(self, candidates: list[Held], size: int) -> Buffer | None:
        for held in candidates:
            if _suits(held.buffer, size):
                self._forget(held)
                return held.buffer
        return None

    def _reuse_newest(self, writer: int, size: int) -> Buffer | None:
        """Overwrite a worker's newest only while an earlier one is kept, or a kill now would leave nothing."""
        newest = self.newest.get(writer)
        if newest and self.keep and not self._is_kept(newest.checkpoint):
            return self._reuse([newest], size)
        return None

    def _is_kept(self, each: CheckpointId) -> bool:
        is_named = each in self.keep or each in self.lasting or each in self._multiples
        return is_named or each in self._pins or order_of(each) == self.target

    def _unneeded(self) -> list[Held]:
        free = (self._held[each] for each in sorted(self._held) if not self._is_kept(each))
        return [
            held for shares in free for held in shares.values() if self.newest.get(held.writer) is not held
        ]


def order_of(checkpoint: CheckpointId) -> Order:
    """Return when it was saved, as `(*lineage.order, serial)` gives it for a save that is still to come."""
    return checkpoint.generation, checkpoint.round, checkpoint.serial


def merge_blanks(blanks: Iterable[Blank]) -> list[Blank]:
    merged: list[Blank] = []
    for blank in sorted(blanks):
        if merged and merged[-1].content == blank.content and blank.start <= merged[-1].stop:
            merged[-1] = Blank(merged[-1].start, max(merged[-1].stop, blank.stop), blank.content)
        else:
            merged.append(blank)
    return merged


def blanks_by_rank(blanks: Iterable[Blank], world_size: int) -> dict[int, Blank]:
    return {
        rank: Blank(rank, rank + 1, blank.content)
        for blank in merge_blanks(blanks)
        for rank in range(blank.start, min(blank.stop, world_size))
    }


def _suits(buffer: Buffer, size: int) -> bool:
    return size <= buffer.capacity <= 2 * size + 2**20
