"""The holder's end of the calls of its node's workers."""

import asyncio
import contextlib
import mmap
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from elaunch import codec, linux
from elaunch.agent.checkpoints import transfer
from elaunch.agent.checkpoints.driver import Driver
from elaunch.agent.checkpoints.memory import spare_bytes
from elaunch.agent.checkpoints.peer_calls import as_text
from elaunch.agent.checkpoints.rules.commands import ShareIn
from elaunch.agent.checkpoints.rules.messages import HolderNode
from elaunch.checkpoint import wire
from elaunch.checkpoint.records import CheckpointError, Unavailable
from elaunch.checkpoint.rules.folder import Place
from elaunch.checkpoint.rules.tasks import settled
from elaunch.net.listener import accept_forever
from elaunch.threads import preload

T = TypeVar("T")


class _WorkerConnection:
    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._loop = sock, asyncio.get_running_loop()

    async def receive(self, kind: Any) -> Any:
        try:
            size = codec.body_size(await self._read(codec.HEADER.size), wire.MAX_MESSAGE_BYTES)
        except codec.Malformed:
            raise CheckpointError("the names of the files are too long. Pack them into an archive.") from None
        try:
            return codec.decode(await self._read(size), kind)
        except codec.Malformed as error:
            raise CheckpointError(f"the agent runs another version of elaunch ({error}). Use one.") from None

    async def reply(self, value: object, fd: int | None = None, error: Exception | None = None) -> None:
        data = codec.frame((as_text(error or ""), isinstance(error, Unavailable), value))
        sent = socket.send_fds(self._socket, [data], [] if fd is None else [fd])
        if sent < len(data):
            await self._loop.sock_sendall(self._socket, data[sent:])

    async def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := await self._loop.sock_recv(self._socket, size - len(data))):
                raise ConnectionResetError
            data += more
        return data


class WorkerServer:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._run, self._rules = driver, driver.run, driver.rules.workers

    async def serve(self, listener: socket.socket) -> None:
        await accept_forever(listener, self._take)

    def _take(self, sock: socket.socket) -> None:
        if wire.is_own_user(sock):
            self._driver.scope.start(self._serve_call(sock))
        else:
            sock.close()

    async def _serve_call(self, sock: socket.socket) -> None:
        connection = _WorkerConnection(sock)
        with sock, contextlib.suppress(ConnectionError):
            try:
                await self._answer(connection, await connection.receive(wire.AnyRequest))
            except CheckpointError as error:
                await connection.reply(None, error=error)

    async def _answer(self, connection: _WorkerConnection, request: wire.AnyRequest) -> None:
        match request:
            case wire.Latest():
                await connection.reply(await self._run(self._rules.latest(request)))
            case wire.Save():
                await self._save(connection, request)
            case wire.Prepare():
                self._driver.scope.start(preload("numpy"))  # Its import would hold up a save's answer.
                found = await self._run(self._rules.prepare(request))
                await connection.reply(
                    found and found.capacity, self._driver.buffer(found).fd if found else None
                )
            case wire.SkipSave():
                await self._run(self._rules.skip_save(request))
                await connection.reply(None)
            case wire.Due():
                await connection.reply(await self._run(self._rules.due(request)))
            case wire.Locate():
                await connection.reply(*await self._locate(request))
            case wire.ReadRange():
                await self._read_range(connection, request)
            case wire.Unreadable():
                await self._run(self._rules.note_unreadable(request))
                await connection.reply(None)
            case wire.HasRoom(size=size):
                await connection.reply(spare_bytes() > 2 * size)  # the save will need as much again

    async def _save(self, connection: _WorkerConnection, request: wire.Save) -> None:
        began_at, grant = time.monotonic(), await self._run(self._rules.begin_save(request))
        if not grant:
            return await connection.reply(None)
        buffer = self._driver.buffer(grant.buffer) if grant.buffer else None
        inodes = [each.id for each in self._driver.rules.state.holdings.buffers_of(grant.rank)]
        reply = wire.BufferGrant(
            grant.checkpoint,
            grant.spill,
            buffer.capacity if buffer else 0,
            inodes,
            time.monotonic() - began_at,
        )
        try:
            if buffer:
                buffer.clear()
            await connection.reply(reply, buffer.fd if buffer else None)
            commit: wire.CommitSave = await connection.receive(wire.CommitSave)
        except (ConnectionError, CheckpointError):
            await self._run(self._rules.abandon_save(grant))
            raise
        if not (share := commit.share):
            await self._run(self._rules.withdraw_save(grant))
            return await connection.reply(None)
        if buffer:
            buffer.stamp_as(grant.checkpoint, share)
        grant = grant._replace(info=share.info)
        await self._run(self._rules.commit_save(grant, commit.cost_s, share.non_finite, commit.is_tentative))
        try:
            if not commit.wait_until_whole:
                await connection.reply(None)  # first, since the hashing competes for the CPU
        finally:
            if grant.buffer:
                self._driver.scope.start(
                    settled(self._hash(ShareIn(grant.buffer, grant.checkpoint, grant.rank)))
                )
        if commit.wait_until_whole:
            await self._run(self._rules.wait_until_whole(grant))
            await connection.reply(None)
        return None

    async def _hash(self, share: ShareIn) -> None:
        await self._driver.hashed(share)

    async def _locate(self, request: wire.Locate) -> tuple[wire.Location | None, int | None]:
        while True:
            found = await self._run(self._rules.locate(request))
            if found is None or isinstance(found, Place):
                return wire.Location("storage", place=found) if found else None, None
            try:
                if isinstance(found, ShareIn):
                    buffer = self._driver.buffer(found.buffer)
                    stamp, share = buffer.stamp, await self._driver.hashed(found)
                    buffer.check_stamp(stamp)
                    return wire.Location("memory", share, stamp=(buffer.capacity, stamp)), buffer.fd
                read = transfer.Read(request.checkpoint, request.owner)
                return wire.Location(
                    "peer", await _from_any(found, partial(self._driver.describe, request=read))
                ), None
            except Unavailable:
                request.failed.append("memory" if isinstance(found, ShareIn) else "peer")

    async def _read_range(self, connection: _WorkerConnection, request: wire.ReadRange) -> None:
        if not 0 < request.size <= wire.MAX_RANGE_BYTES:
            raise CheckpointError(f"cannot read {request.size} bytes at once")
        read = transfer.Read(request.checkpoint, request.owner, request.offset, request.size)
        _, sources = await self._run(self._rules.sources(request))
        with open(linux.memfd_create("elaunch-range"), "r+b") as file:
            file.truncate(request.size)
            target = memoryview(mmap.mmap(file.fileno(), request.size))
            await _from_any(sources, lambda peer: self._driver.read(peer, read, target))
            await connection.reply(None, file.fileno())


async def _from_any(sources: list[HolderNode], ask: Callable[[HolderNode], Awaitable[T]]) -> T:
    problem = Unavailable("no other node has it")
    for source in sources:
        try:
            return await ask(source)
        except Unavailable as error:
            problem = error
    raise problem
