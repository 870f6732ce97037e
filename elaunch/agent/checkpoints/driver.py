"""Runs the holder's rules on asyncio, and carries out their commands."""

import asyncio
import math
import os
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from elaunch.agent.checkpoints import link, transfer
from elaunch.agent.checkpoints.buffers import SharedBuffer
from elaunch.agent.checkpoints.journal import Journal
from elaunch.agent.checkpoints.peer_calls import PeerCalls, as_text
from elaunch.agent.checkpoints.rules import commands as c
from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holder import HolderRules
from elaunch.agent.scope import Scope
from elaunch.checkpoint.commands import carry_out
from elaunch.checkpoint.records import CheckpointError, Damaged, RankShare, Unavailable
from elaunch.checkpoint.rules.folder import CallStorage, IsRunning
from elaunch.checkpoint.rules.tasks import Order, settled
from elaunch.endpoints import describe_network_error
from elaunch.net.calls import PeerError, Peers
from elaunch.net.channel import Channel
from elaunch.threads import in_thread, preload

T = TypeVar("T")

_DESCRIBE = "describe"
_DESCRIBE_TIMEOUT_S = 300.0  # the source may still be hashing a large share
_OTHERS_TIMEOUT_S = 3.0
_TAKE_TIMEOUT_S = 30.0
_LARGE_BYTES = 256 * 2**20


class Driver:
    def __init__(self, setup: link.Setup, tell_agent: Callable[[link.FromHolder], None]) -> None:
        self._secret, self._tell_agent = setup.secret, tell_agent
        self.scope = Scope(crash)
        self.peers = Peers(setup.secret, lambda text: tell_agent(m.Notify(text)))
        self._journal, self._buffers = Journal(link.JOURNAL_FD), dict[int, SharedBuffer]()
        snapshot = self._journal.read()
        for buffer, path in setup.buffers:
            self._buffers[buffer.id] = SharedBuffer(os.open(path, os.O_RDWR), buffer.capacity)
        if snapshot:
            shares = ((held, self._buffers.get(held.buffer.id)) for held in snapshot.shares)
            snapshot.shares = [
                held for held, found in shares if found and found.holds(held.checkpoint, held.rank)
            ]
        for buffer in {each for each, _ in setup.buffers} - {
            held.buffer for held in (snapshot.shares if snapshot else ())
        }:
            self._free(buffer)
        self.rules = HolderRules(setup.settings, time.monotonic(), snapshot)
        self._calls = PeerCalls(
            self.peers, setup.settings.node, lambda request: self.run(self.rules.serve(request))
        )
        self._timer: asyncio.TimerHandle | None = None
        self._others: list[m.HolderNode] = []
        self._others_came = asyncio.Event()
        self._untaken: dict[c.Buffer, asyncio.Future[bool]] = {}
        if setup.secret:
            self.peers.offer(_DESCRIBE, transfer.Read, self._describe)
            self.peers.offer_channel(transfer.VERB, transfer.Read, self._send)

    def run(self, work: Awaitable[T]) -> "asyncio.Future[T]":
        """Start a task of the rules at once. Its result comes after the journal has what it changed."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def resolve() -> None:
            outcome = await settled(work)
            if future.cancelled():
                return
            if isinstance(outcome, CheckpointError):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

        self.rules.tasks.start(resolve())
        self._advance()
        return future

    def take_others(self, agents: list[m.HolderNode]) -> None:
        self._others = agents
        self._others_came.set()

    def note_taken(self, buffer: c.Buffer, is_held: bool) -> None:
        if (taken := self._untaken.pop(buffer, None)) and not taken.done():
            taken.set_result(is_held)

    def buffer(self, buffer: c.Buffer) -> SharedBuffer:
        if buffer.id not in self._buffers:
            raise Unavailable("the memory of that share has been freed")
        return self._buffers[buffer.id]

    def hashed(self, share: c.ShareIn) -> "asyncio.Future[RankShare]":
        return in_thread(partial(self.buffer(share.buffer).hashed, share.checkpoint, share.rank))

    async def describe(self, source: m.HolderNode, request: transfer.Read) -> RankShare:
        share: RankShare = await self._calls.ask(source, _DESCRIBE, request, RankShare, _DESCRIBE_TIMEOUT_S)
        return share

    async def read(self, source: m.HolderNode, request: transfer.Read, target: memoryview) -> None:
        assert self._secret
        try:
            await transfer.receive(source.endpoint, self._secret, request, target)
        except OSError as error:
            raise m.Unanswered(
                f"cannot read from node {source.name} ({describe_network_error(error)})"
            ) from None

    def _advance(self) -> None:
        try:
            orders = self.rules.tasks.advance(time.monotonic())
            self._journal.write(self.rules.snapshot())
            for order in orders:
                match command := order.command:
                    case c.Free(buffer):
                        self._free(buffer)
                    case m.Notify(text):
                        self._tell_agent(m.Notify(as_text(text)))
                    case _ if isinstance(command, m.Notice):
                        self._tell_agent(command)
                    case _:
                        self.scope.start(self._finish(order))
        except Exception as error:
            crash(error)
        if self._timer:
            self._timer.cancel()
        wake_at = self.rules.tasks.wake_at
        self._timer = (
            asyncio.get_running_loop().call_at(wake_at, self._advance) if wake_at < math.inf else None
        )

    async def _finish(self, order: Order) -> None:
        order.finish(await settled(self._carry_out(order.command)))
        self._advance()

    async def _carry_out(self, command: object) -> Any:
        match command:
            case c.Call():
                return await self._calls.call(command)
            case c.FindHolder():
                return await self._calls.find(command)
            case c.ReadOthers():
                self._others_came.clear()
                self._tell_agent(link.WantOthers())
                await asyncio.wait([self.scope.start(self._others_came.wait())], timeout=_OTHERS_TIMEOUT_S)
                return self._others
            case c.Allocate(size, to_load):
                return await self._allocate(size, to_load)
            case c.Check(share):
                await in_thread(partial(self.buffer(share.buffer).checked, share.checkpoint, share.rank))
            case c.Inspect(share):
                return (await self.hashed(share)).info
            case c.Load(share, place, record):
                await in_thread(partial(self.buffer(share.buffer).load, place, record))
            case c.Download(share, source):
                await self._download(share, source)
            case c.Write(share, place, run, stall_s, again, apart):
                buffer = self.buffer(share.buffer)
                await in_thread(
                    partial(buffer.write, share.checkpoint, share.rank, place, run, stall_s, again, apart)
                )
            case CallStorage() | IsRunning():
                return await in_thread(partial(carry_out, command))
            case _:
                raise TypeError(f"the holder does not know the command {command!r}")
        return None

    async def _allocate(self, size: int, to_load: bool) -> c.Buffer | None:
        if size >= _LARGE_BYTES and not to_load:
            self.scope.start(preload("numpy"))  # or the check for NaN would hold up the first write for it
        if not (made := await in_thread(partial(SharedBuffer.reserve, size, to_load))):
            return None
        self._buffers[made.inode] = made
        self._tell_agent(link.BufferMade(buffer := c.Buffer(made.inode, made.capacity), made.fd))
        taken = self._untaken[buffer] = asyncio.get_running_loop().create_future()
        await asyncio.wait([taken], timeout=_TAKE_TIMEOUT_S)
        if taken.done() and taken.result():
            return buffer
        self._free(buffer)  # a save in it would die with this process, so it goes straight to storage
        return None

    def _free(self, buffer: c.Buffer) -> None:
        self._buffers.pop(buffer.id).free()
        self._tell_agent(link.BufferFreed(buffer))

    async def _download(self, wanted: c.ShareIn, source: m.HolderNode) -> None:
        buffer = self.buffer(wanted.buffer)
        buffer.clear()
        share = await self.describe(source, transfer.Read(wanted.checkpoint, wanted.rank))
        if share.size > buffer.capacity or share.rank != wanted.rank:
            raise CheckpointError(f"node {source.name} has another share than it said")
        if share.size:
            await self.read(
                source,
                transfer.Read(wanted.checkpoint, wanted.rank, 0, share.size),
                buffer.data(0, share.size),
            )
        if await in_thread(partial(buffer.digests, share)) != share:
            raise Damaged(f"the share of rank {share.rank} is damaged on node {source.name}")
        buffer.stamp_as(wanted.checkpoint, share)

    def _holding(self, request: transfer.Read) -> c.ShareIn | None:
        held = self.rules.state.holdings.get(request.checkpoint, request.rank)
        return held.share if held else None

    async def _describe(self, request: transfer.Read) -> RankShare:
        try:
            if share := self._holding(request):
                return await self.hashed(share)
        except CheckpointError:
            pass
        raise PeerError(f"the share of rank {request.rank} is no longer in memory")

    async def _send(self, request: transfer.Read, channel: Channel) -> None:
        if (share := self._holding(request)) and request.offset + request.size <= share.buffer.capacity:
            buffer = self.buffer(share.buffer)
            await transfer.send(
                channel, buffer.data(request.offset, request.size), partial(_is_current, buffer, buffer.stamp)
            )


def _is_current(buffer: SharedBuffer, stamp: bytes) -> bool:
    return buffer.stamp == stamp


def crash(error: BaseException) -> NoReturn:
    """End the holder at once. The agent starts another, which takes the buffers over."""
    traceback.print_exception(error)
    os._exit(1)
