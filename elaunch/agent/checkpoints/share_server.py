"""What any holder does with its shares when another asks: list, verify, send, fetch and store them."""

import asyncio
import time

from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints import transfer
from elaunch.agent.checkpoints.holdings import FROM_PEER, Held
from elaunch.agent.checkpoints.state import WORK_TIMEOUT_S, HolderState
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Damaged, RankShare, describe_size
from elaunch.endpoints import describe_network_error
from elaunch.net.calls import PeerError
from elaunch.net.channel import Channel
from elaunch.threads import in_thread

SURVEY_WAIT_S = 30.0


class ShareServer:
    def __init__(self, state: HolderState) -> None:
        self._state, self._holdings = state, state.holdings
        self._fetching: set[tuple[CheckpointId, int]] = set()
        self._writing = asyncio.Lock()
        self._written: set[tuple[CheckpointId, int]] = set()  # of the last checkpoint that was
        state.offer("survey", m.TakeInventory, self._survey)
        state.offer("verify", m.Verify, self._verify)
        state.offer("fetch", m.Fetch, self._fetch_all)
        state.offer("store", m.Persist, self.store)
        if state.setup.secret:
            state.peers.offer_channel(transfer.VERB, m.Read, self._send)

    async def copy_to(self, peer: m.HolderNode, source: m.HolderNode, held: list[Held]) -> None:
        """Has that holder fetch these shares of one checkpoint. Raises `OSError` or `PeerError`."""
        assert self._state.lineage
        with self._holdings.pinned(held[0].checkpoint):
            shares = [await each.hashed() for each in held]
            request = m.Fetch(held[0].checkpoint, shares, source, self._state.lineage)
            await self._state.call(peer, "fetch", request, None, WORK_TIMEOUT_S)

    async def fetch(self, checkpoint: CheckpointId, share: RankShare, source: m.HolderNode) -> None:
        """Raises `CheckpointError`."""
        key = checkpoint, share.rank
        await self._state.until(lambda: key not in self._fetching, None)
        if self._holdings.get(*key):
            return
        self._fetching.add(key)
        try:
            self._holdings.add(await self._download(checkpoint, share, source))
        finally:
            self._fetching.remove(key)
            self._state.changed()

    async def read(self, source: m.HolderNode, request: m.Read, target: memoryview) -> None:
        if not (secret := self._state.setup.secret):
            raise CheckpointError("this job has no secret, so it takes no checkpoint from another node")
        try:
            await transfer.receive(source.endpoint, secret, request, target)
        except OSError as error:
            raise CheckpointError(
                f"cannot read from node {source.name} ({describe_network_error(error)})"
            ) from None

    async def store(self, request: m.Persist, again: bool = False) -> None:
        """Several nodes may ask for one share, so what has just been written is skipped, unless `again`."""
        if not (disk := self._state.disk):
            raise CheckpointError("it has no --checkpoint-dir. Give every node the same")
        with self._holdings.pinned(request.checkpoint):
            async with self._writing:
                self._written = {each for each in self._written if each[0] == request.checkpoint}
                for rank in request.ranks:
                    held = self._holdings.get(request.checkpoint, rank)
                    if held and (again or (request.checkpoint, rank) not in self._written):
                        try:
                            await disk.write(held, request.run)
                        except Damaged:
                            self._holdings.drop(held)
                            raise
                        self._written.add((request.checkpoint, rank))

    async def _survey(self, request: m.TakeInventory) -> m.Inventory:
        state = self._state

        def settled() -> bool:
            round = state.round
            if not round or round.key != request.key or round.ended_at:
                return True
            return request.saves is not None and round.all_reached() >= request.saves

        await state.until(settled, SURVEY_WAIT_S)
        return m.Inventory(
            state.host,
            self._holdings.inventory(),
            state.lineage,
            state.status,
            time.monotonic() - state.stored_at,
            state.cost_s,
            state.ran_s,
            bool(state.round and not state.round.ended_at),
            state.leaving,
            state.storing,
        )

    async def _verify(self, request: m.Verify) -> m.Verified:
        verified, checkpoint = m.Verified([], []), request.checkpoint
        self._holdings.keep.add(checkpoint)

        async def verify_memory(held: Held) -> None:
            share = await held.hashed()
            intact = not held.buffer or await in_thread(held.compute_digests) == share
            if self._holdings.get(checkpoint, share.rank) is not held:
                return
            if intact:
                verified.shares.append(share)
            else:
                self._holdings.drop(held)
                verified.problems.append(f"the share of rank {share.rank} is damaged in memory")

        if request.stored_ranks is None:
            await asyncio.gather(*map(verify_memory, self._holdings.of(checkpoint)))
        elif disk := self._state.disk:
            for rank in request.stored_ranks:
                try:
                    verified.shares.append(await disk.verify(checkpoint, rank))
                except Damaged as error:
                    verified.problems.append(f"it is damaged in storage ({error})")
                    break
        else:
            raise CheckpointError("it has no --checkpoint-dir. Give every node the same")
        return verified

    async def _fetch_all(self, request: m.Fetch) -> None:
        state = self._state
        if not state.setup.secret:
            raise CheckpointError("this job has no secret")
        if not state.lineage or state.lineage.order < request.lineage.order:
            state.lineage = request.lineage  # it may become the only node that knows
        elif request.lineage.order < state.lineage.order and request.checkpoint != state.lineage.resumed:
            raise PeerError("the job has gone on since")
        self._holdings.keep.add(request.checkpoint)
        for share in request.shares:
            await self.fetch(request.checkpoint, share, request.source)

    async def _download(self, checkpoint: CheckpointId, share: RankShare, source: m.HolderNode) -> Held:
        held = Held(checkpoint, share, None)
        if share.size:
            held.buffer = await self._holdings.take_buffer(share.size, FROM_PEER)
            if not held.buffer:
                raise CheckpointError(f"it has no memory to spare for {describe_size(share.size)}")
            await self.read(source, m.Read(checkpoint, share.rank, 0, share.size), held.data(0, share.size))
            if await in_thread(held.compute_digests) != share:
                raise Damaged(f"the share of rank {share.rank} is damaged on node {source.name}")
        return held

    async def _send(self, request: m.Read, channel: Channel) -> None:
        held = self._holdings.get(request.checkpoint, request.rank)
        if held and request.offset + request.size <= held.share.size:
            with self._holdings.pinned(request.checkpoint):
                await transfer.send(channel, held.data(request.offset, request.size))
