"""The recent output of the ranks that someone has asked for."""

import asyncio
import contextlib
from collections import deque
from functools import partial
from typing import Literal

from elaunch.agent.control.messages import Output, ReadOutput
from elaunch.agent.output import Std
from elaunch.agent.rounds import LocalRound
from elaunch.net.calls import PeerError
from elaunch.threads import within

KEPT_BYTES = 1024 * 1024
KEPT_CHUNKS = 8192
WAIT_S = 3.0


class _Feed:
    """Keeps one rank's recent output. A reader that falls behind loses some, and never holds up the worker."""

    def __init__(self, round: LocalRound, local_rank: int) -> None:
        self.ended = bool(round.swept_at)
        self.changed = asyncio.Event()
        self._chunks: deque[tuple[Literal[1, 2], bytes]] = deque()
        self._start_bytes = self._end_bytes = 0
        round.context.output.tap(local_rank, Std.OUT, partial(self._add, 1))
        round.context.output.tap(local_rank, Std.ERR, partial(self._add, 2))

    async def read(self, after_bytes: int, wait: bool) -> Output:
        if wait and after_bytes >= self._end_bytes and not self.ended:
            self.changed.clear()
            with contextlib.suppress(TimeoutError):
                await within(self.changed.wait(), WAIT_S)
        chunks, position = [], self._end_bytes
        for chunk in reversed(self._chunks):
            if position <= after_bytes:
                break
            chunks.append(chunk)
            position -= len(chunk[1])
        return Output(chunks[::-1], self._end_bytes, max(0, position - after_bytes), self.ended)

    def _add(self, fd: Literal[1, 2], data: bytes) -> None:
        if data:
            self._chunks.append((fd, data))
            self._end_bytes += len(data)
            while self._end_bytes - self._start_bytes > KEPT_BYTES or len(self._chunks) > KEPT_CHUNKS:
                self._start_bytes += len(self._chunks.popleft()[1])
            self.changed.set()


class Feeds:
    def __init__(self) -> None:
        self._feeds: dict[tuple[int, int], _Feed] = {}  # by round and rank

    async def read(self, round: LocalRound | None, request: ReadOutput) -> Output:
        key = request.round, request.rank
        if key not in self._feeds:
            if not round or round.number < request.round:  # the round has yet to reach this node
                await asyncio.sleep(0.05)
                return Output([], 0, 0, ended=False)
            if round.number > request.round:
                return Output([], 0, 0, ended=True)
            worker = next((worker for worker in round.context.workers if worker.rank == request.rank), None)
            if worker is None:
                raise PeerError(f"rank {request.rank} is not on this node")
            self._feeds[key] = _Feed(round, worker.local_rank)
        return await self._feeds[key].read(request.after_bytes, request.wait)

    def round_over(self) -> None:
        """Ends the round's feeds. They stay for one more round, so that followers get their last lines."""
        self._feeds = {key: feed for key, feed in self._feeds.items() if not feed.ended}
        for feed in self._feeds.values():
            feed.ended = True
            feed.changed.set()
