"""Calls to storage, on threads. One that makes no progress is given up, and holds up nothing but storage."""

import asyncio
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from elaunch.agent.checkpoints.holdings import Held
from elaunch.checkpoint.records import Blob, CheckpointError, CheckpointId, RankShare, WritingRun, in_chunks
from elaunch.checkpoint.storage import Listing, Storage
from elaunch.threads import in_thread

T = TypeVar("T")

STALL_S = 60.0

_MAX_HUNG_CALLS = 4


class Disk:
    """Its calls raise `CheckpointError`."""

    def __init__(self, root: str) -> None:
        self.root, self.storage = root, Storage(root)
        self._hung: set[asyncio.Future[Any]] = set()

    @property
    def hangs(self) -> bool:
        return bool(self._hung)

    async def scan(self, timeout_s: float | None = None) -> Listing:
        return await self._run("read", lambda _: self.storage.scan(), timeout_s)

    async def verify(self, checkpoint: CheckpointId, rank: int) -> RankShare:
        return await self._run("read", partial(self.storage.verify, checkpoint, rank))

    async def write(self, held: Held, run: WritingRun) -> None:
        share = await held.hashed()
        offsets = {blob.name: offset for blob, offset in share.layout()}

        def write(on_progress: Callable[[], None]) -> None:
            def content(blob: Blob) -> Iterator[memoryview]:
                on_progress()
                for chunk in in_chunks(held.data(offsets[blob.name], blob.size)):
                    yield chunk
                    on_progress()

            self.storage.write(held.checkpoint, run, share, content)

        await self._run("write to", write)

    async def prune(self, run: WritingRun, spared: set[CheckpointId], in_use: list[CheckpointId]) -> Listing:
        return await self._run("delete old checkpoints in", lambda _: self.storage.prune(run, spared, in_use))

    async def _run(
        self, action: str, call: Callable[[Callable[[], None]], T], stall_s: float | None = None
    ) -> T:
        if len(self._hung) >= _MAX_HUNG_CALLS:
            raise CheckpointError(f"cannot {action} {self.root} (it still does not answer)")
        progressed_at, stall_s = time.monotonic(), stall_s or STALL_S

        def on_progress() -> None:
            nonlocal progressed_at
            progressed_at = time.monotonic()

        work = in_thread(lambda: call(on_progress))
        work.add_done_callback(self._ended)
        while not work.done():
            if (left_s := progressed_at + stall_s - time.monotonic()) <= 0:
                self._hung.add(work)
                raise CheckpointError(f"cannot {action} {self.root} (no answer in {stall_s:g} s)")
            await asyncio.wait([work], timeout=left_s)
        try:
            return work.result()
        except OSError as error:
            raise CheckpointError(f"cannot {action} {self.root} ({error.strerror or error})") from None

    def _ended(self, work: "asyncio.Future[T]") -> None:
        self._hung.discard(work)
        work.exception()  # nobody may be waiting for it any more
