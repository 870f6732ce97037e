"""The holder's end of the calls of its node's workers."""

import asyncio
import contextlib
import mmap
import os
import socket
import time
from typing import Any

import msgspec

from elaunch import linux
from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.holdings import Held
from elaunch.agent.checkpoints.member import RoundMember
from elaunch.agent.checkpoints.memory import Buffer, spare_bytes
from elaunch.agent.checkpoints.share_server import ShareServer
from elaunch.agent.checkpoints.state import WORK_TIMEOUT_S, HolderRound, HolderState
from elaunch.checkpoint import wire
from elaunch.checkpoint.records import CheckpointError, CheckpointId, RankShare, describe_size
from elaunch.endpoints import describe_network_error
from elaunch.net.calls import PeerError
from elaunch.threads import in_thread

_ROUND_WAIT_S = 60.0
_BUFFER_WAIT_S = 30.0
_WHOLE_WAIT_S = 30.0
_RETRY_S = 0.05


class _WorkerConnection:
    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._loop = sock, asyncio.get_running_loop()

    async def receive(self, kind: Any) -> Any:
        size = int.from_bytes(await self._read(4))
        if size > wire.MAX_MESSAGE_BYTES:
            raise CheckpointError("the names of the files are too long. Pack them into an archive.")
        return msgspec.msgpack.decode(await self._read(size), type=kind)

    async def reply(self, value: object, fd: int | None = None, error: str = "") -> None:
        body = msgspec.msgpack.encode((error.encode(errors="replace").decode(), value))
        data = len(body).to_bytes(4) + body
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
    def __init__(self, state: HolderState, member: RoundMember, shares: ShareServer) -> None:
        self._state, self._member, self._shares, self._holdings = state, member, shares, state.holdings
        self._due_called_in: HolderRound | None = None

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(_RETRY_S)
                continue
            if wire.is_own_user(sock):
                self._state.scope.start(self._serve_call(sock))
            else:
                sock.close()

    async def _serve_call(self, sock: socket.socket) -> None:
        connection = _WorkerConnection(sock)
        with sock, contextlib.suppress(ConnectionError):
            try:
                await self._answer(connection, await connection.receive(wire.AnyRequest))
            except (CheckpointError, PeerError) as error:
                await connection.reply(None, error=str(error))
            except msgspec.DecodeError as error:
                await connection.reply(
                    None, error=f"the agent runs another version of elaunch ({error}). Use one."
                )

    async def _answer(self, connection: _WorkerConnection, request: wire.AnyRequest) -> None:
        state = self._state
        await state.until(lambda: state.round and state.round.key[1] == request.round, _ROUND_WAIT_S)
        if not (round := state.round) or round.key[1] != request.round or round.ended_at:
            raise CheckpointError(f"round {request.round} has ended")
        match request:
            case wire.Latest(saves=saves):
                await connection.reply(await self._latest(round, saves))
            case wire.Save():
                await self._save(connection, round, request)
            case wire.Due(call=call, saves=saves):
                if self._due_called_in is not round:
                    self._due_called_in = round
                    state.tell_agent(m.DueCalled())
                await connection.reply(await self._member.decide(round, call, saves))
            case wire.Locate():
                await connection.reply(*await self._locate(round, request))
            case wire.ReadRange():
                await self._read_range(connection, round, request)
            case wire.HasRoom(size=size):
                await connection.reply(spare_bytes() > 2 * size)  # the save will need as much again

    async def _latest(self, round: HolderRound, saves: int) -> wire.Chosen | None:
        plan = await self._member.plan(round, saves)
        round.loaded_at = round.loaded_at or time.monotonic()
        if not plan.chosen:
            return None
        disk = self._state.disk
        folder = os.fsencode(disk.storage.folder(plan.chosen)) if disk and not any(plan.holders) else None
        return wire.Chosen(plan.chosen, plan.shares, folder)

    async def _save(self, connection: _WorkerConnection, round: HolderRound, request: wire.Save) -> None:
        state, share, began_at = self._state, request.share, time.monotonic()
        if share.rank not in round.ranks:
            raise CheckpointError(
                f"RANK is {share.rank}, which is no rank of this node. Leave it as elaunch set it."
            )
        lineage = (await self._member.plan(round, 0)).lineage
        checkpoint = CheckpointId(
            *lineage.order, request.serial, lineage.run.id, request.step, round.began.world_size
        )
        buffer = await self._take_buffer(share) if share.size else None
        held = Held(checkpoint, share, buffer, share.rank, spilled=bool(share.size) and not buffer)
        inodes = self._holdings.inodes(share.rank) + ([buffer.inode] if buffer else [])
        storage = state.setup.folder if held.spilled else None
        grant = wire.BufferGrant(checkpoint, lineage.run, inodes, storage, time.monotonic() - began_at)
        await connection.reply(grant, buffer.fd if buffer else None)
        commit: wire.CommitSave = await connection.receive(wire.CommitSave)
        if state.round is round:
            if not round.reached:
                state.tell_agent(m.SaveMade())
            self._holdings.add(held)
            self._holdings.newest[share.rank] = held
            round.reached[share.rank], round.costs_s[share.rank] = request.serial, commit.cost_s
        try:
            if not commit.wait_until_whole:
                await connection.reply(None)  # first, since the hashing competes for the CPU
        finally:
            if share.blobs and not held.spilled:
                held.hashing = in_thread(held.compute_digests)
            state.changed()
        if commit.wait_until_whole:
            await state.until(lambda: round.whole_serial >= request.serial, _WHOLE_WAIT_S)
            await connection.reply(None)

    async def _take_buffer(self, share: RankShare) -> Buffer | None:
        """None if the share must go straight to storage."""
        state, deadline = self._state, time.monotonic() + _BUFFER_WAIT_S
        while not (buffer := await self._holdings.take_buffer(share.size, share.rank)):
            if self._holdings.will_free(share.size, share.rank) and time.monotonic() < deadline:
                await asyncio.sleep(_RETRY_S)
                continue
            problem = (
                f"the state of rank {share.rank} takes {describe_size(share.size)}, and this node can spare "
                f"{describe_size(max(0, spare_bytes()))}"
            )
            if not state.disk:
                raise CheckpointError(f"{problem}. Give --checkpoint-dir, and it goes straight to storage.")
            state.say_once(
                "spill", f"{problem}: such saves go straight to {state.disk.root}, and wait for it"
            )
            break
        return buffer

    async def _locate(
        self, round: HolderRound, request: wire.Locate
    ) -> tuple[wire.Location | None, int | None]:
        state, checkpoint, rank = self._state, request.checkpoint, request.rank
        plan, sources = self._sources(round, checkpoint, rank)
        if "memory" not in request.failed:
            for source in sources if request.whole and state.setup.secret else ():
                with contextlib.suppress(CheckpointError):
                    await self._shares.fetch(checkpoint, plan.shares[rank], source)
            if (held := self._holdings.get(checkpoint, rank)) and held.buffer:
                return wire.Location("memory"), held.buffer.fd
        elif held := self._holdings.get(checkpoint, rank):
            self._holdings.drop(held)
            state.say(
                f"of step {checkpoint.step}, the share of rank {rank} is damaged here; trying another copy"
            )
        if sources and state.setup.secret and "peer" not in request.failed:
            return wire.Location("peer"), None
        if not state.setup.folder or "storage" in request.failed:
            if sources and not state.setup.secret:
                raise CheckpointError(
                    f"the share of rank {rank} is on node {sources[0].name}. To read another node's, start the job "
                    "with the same ELAUNCH_TOKEN on every node, or with --checkpoint-dir."
                )
            return None, None
        if sources and not state.setup.secret:
            try:
                store = m.Persist(checkpoint, [rank], plan.lineage.run)
                await state.call(sources[0], "store", store, None, WORK_TIMEOUT_S)
            except OSError as error:
                raise CheckpointError(
                    f"node {sources[0].name} does not answer ({describe_network_error(error)})"
                ) from None
        return wire.Location("storage", state.setup.folder), None

    async def _read_range(
        self, connection: _WorkerConnection, round: HolderRound, request: wire.ReadRange
    ) -> None:
        if not 0 < request.size <= wire.MAX_RANGE_BYTES:
            raise CheckpointError(f"cannot read {request.size} bytes at once")
        read = m.Read(request.checkpoint, request.rank, request.offset, request.size)
        problem = CheckpointError("no other node has it")
        with open(linux.memfd_create("elaunch-range"), "r+b") as file:
            file.truncate(request.size)
            target = memoryview(mmap.mmap(file.fileno(), request.size))
            for source in self._sources(round, request.checkpoint, request.rank)[1]:
                try:
                    await self._shares.read(source, read, target)
                except CheckpointError as error:
                    problem = error
                else:
                    return await connection.reply(None, file.fileno())
        raise problem

    def _sources(
        self, round: HolderRound, checkpoint: CheckpointId, rank: int
    ) -> tuple[m.ResumePlan, list[m.HolderNode]]:
        """The other nodes that have a share. Nodes begin with different ones, to spread the load."""
        plan = next((plan for plan in reversed(round.plans.values()) if plan.chosen == checkpoint), None)
        if not plan:
            raise CheckpointError(
                f"step {checkpoint.step} was found in an earlier round. Call latest() again."
            )
        own = round.began.group_rank
        others = [plan.members[each] for each in plan.holders[rank] if each != own]
        first = own % len(others) if others else 0
        return plan, others[first:] + others[:first]
