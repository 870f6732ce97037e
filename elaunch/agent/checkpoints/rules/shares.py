"""Lists, verifies, fetches and writes this holder's shares when another holder asks."""

from collections.abc import Awaitable, Callable

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.commands import Check, Download, Inspect, Load, Write
from elaunch.agent.checkpoints.rules.holdings import FROM_PEER, Held, blanks_by_rank
from elaunch.agent.checkpoints.rules.state import HolderState
from elaunch.agent.checkpoints.rules.survey import newest
from elaunch.checkpoint.layout import ShareRecord
from elaunch.checkpoint.records import (
    CheckpointError,
    CheckpointId,
    Damaged,
    NoRoom,
    RankShare,
    ShareInfo,
    Unavailable,
    WritingRun,
    describe_size,
)
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules.folder import CallStorage, Place
from elaunch.checkpoint.rules.tasks import Outcome

SURVEY_WAIT_S = 30.0


class Shares:
    def __init__(self, state: HolderState) -> None:
        self._state, self._tasks, self._holdings = state, state.tasks, state.holdings
        self._fetching: dict[tuple[CheckpointId, int], Outcome[None]] = {}
        self._writing: dict[tuple[CheckpointId, int, Place, float], Outcome[None]] = {}

    async def take_inventory(self, request: m.TakeInventory) -> m.Inventory:
        state, memory = self._state, self._state.memory

        def has_settled() -> bool:
            round = state.round
            if not round or round.key != request.key or round.over or round.succeeded:
                return True
            if request.saves is None:
                return False
            return not request.saves or bool(
                round.plans and memory.work and memory.work.reached() >= request.saves
            )

        await self._tasks.until(
            has_settled, SURVEY_WAIT_S + (state.settings.grace_s if request.saves is None else 0)
        )
        await self.inspect(self._holdings.all())
        round, plan = state.round, memory.plan
        took_part = plan and plan.lineage == memory.lineage
        return m.Inventory(
            state.settings.host,
            self._holdings.inventory(),
            list(self._holdings.blanks.items()),
            memory.lineage,
            memory.work.summary(len(state.members)) if memory.work and took_part else None,
            memory.status,
            self._tasks.now - memory.stored_at,
            memory.cost_s,
            (round.key[0], round.began.since) if round else None,
            state.is_running,
            bool(round and state.is_running and round.plans and not round.began.group_rank),
            state.leaving,
            self._holdings.is_over_limit,
            state.members if request.with_members else [],
            [
                (held.checkpoint, held.info.non_finite)
                for held in self._holdings.all()
                if held.info.non_finite
            ],
            list(memory.multiples),
        )

    async def inspect(self, shares: list[Held]) -> None:
        """Find out whether these shares are finite. One whose buffer has been used again no longer matters."""
        if unknown := [held for held in shares if not held.is_inspected]:
            infos = await self._tasks.each(self._tasks.do(Inspect(held.share)) for held in unknown)
            for held, info in zip(unknown, infos, strict=True):
                if isinstance(info, ShareInfo):
                    held.info, held.is_inspected = info, True

    async def verify_memory(self, checkpoint: CheckpointId) -> list[tuple[int, ShareInfo | None]]:
        """Return each share that is here, with None for a damaged one.

        A damaged one stays until a plan does without it, so that the next round does not start from nothing instead.
        """
        self._holdings.keep.add(checkpoint)
        await self.inspect(held := self._holdings.of(checkpoint))
        results = await self._tasks.each(self._tasks.do(Check(each.share)) for each in held)
        for result in results:
            if isinstance(result, Unavailable):
                raise result
        for each, error in zip(held, results, strict=True):
            each.is_damaged = bool(error)
        return [(each.rank, None if each.is_damaged else each.info) for each in held]

    async def verify_stored(self, request: m.VerifyStored) -> list[ShareInfo]:
        checkpoint, infos = request.checkpoint, []
        place = self._state.place_of(checkpoint, request.lineage)
        for rank in request.ranks:
            info = await self.load(checkpoint, rank, place) if place.is_bucket else None
            infos.append(
                info or await self._tasks.do(CallStorage(place, Repository.verify, (checkpoint, rank)))
            )
        return infos

    async def load(self, checkpoint: CheckpointId, rank: int, place: Place) -> ShareInfo | None:
        """Verify a stored object by reading it into memory, so that this node's workers need not download it again.

        Return None if it is no object, or does not fit.
        """
        read_record = CallStorage(place, Repository.record_unless_absent, (checkpoint, rank))
        record: ShareRecord | None = await self._tasks.do(read_record)
        if not record or (info := record.share.info).content != "object":
            return None
        if not (buffer := await self._holdings.take_buffer(info.size, FROM_PEER, to_load=True)):
            return None
        held = Held(checkpoint, rank, info, buffer, is_loaded=True)
        try:
            await self._fill(held, Load(held.share, place, record))
        except NoRoom:
            return None
        self._holdings.keep.add(checkpoint)
        return info

    async def load_once(self, checkpoint: CheckpointId, rank: int, place: Place) -> None:
        await self._once(checkpoint, rank, lambda: self.load(checkpoint, rank, place))

    async def drop_if_damaged(self, held: Held) -> None:
        try:
            await self._tasks.do(Check(held.share))
        except Damaged:
            self._drop_damaged(held)

    async def copy_to(
        self, peer: m.HolderNode, checkpoint: CheckpointId, held: list[Held], lasting: bool = False
    ) -> None:
        """Have that holder fetch these shares, and learn of the checkpoint's blank ones."""
        state, blanks = self._state, self._holdings.blanks.get(checkpoint, [])
        assert state.memory.lineage
        with self._holdings.pinned(checkpoint):
            await self.inspect(held)
            shares = [(each.rank, each.info) for each in held]
            await state.call(
                peer, m.Fetch(checkpoint, shares, blanks, state.own, state.memory.lineage, lasting)
            )

    async def fetch_all(self, request: m.Fetch) -> None:
        state, memory = self._state, self._state.memory
        if not state.settings.has_secret:
            raise CheckpointError("this job has no secret, so it takes no checkpoint from another node")
        if not memory.lineage or memory.lineage.order < request.lineage.order:
            memory.lineage = request.lineage  # it may become the only node that knows
            state.set_status(m.SafeStatus())
        elif request.lineage.order < memory.lineage.order and request.checkpoint != memory.lineage.resumed:
            raise Unavailable("the job has gone on since")
        (self._holdings.lasting if request.lasting else self._holdings.keep).add(request.checkpoint)
        self._holdings.add_blanks(request.checkpoint, request.blanks)
        for rank, info in request.shares:
            await self.fetch(request.checkpoint, rank, info, request.source)

    async def fetch(self, checkpoint: CheckpointId, rank: int, info: ShareInfo, source: m.HolderNode) -> None:
        async def download() -> None:
            if not (buffer := await self._holdings.take_buffer(info.size, FROM_PEER)):
                name, size = self._state.settings.writer.host, describe_size(info.size)
                raise CheckpointError(f"node {name} has no memory to spare for {size}")
            held = Held(checkpoint, rank, info, buffer)
            await self._fill(held, Download(held.share, source))

        await self._once(checkpoint, rank, download)

    async def _once(
        self, checkpoint: CheckpointId, rank: int, fetch: Callable[[], Awaitable[object]]
    ) -> None:
        """Fetch a share that is not here, or wait for the fetch that is under way."""

        async def fetch_and_forget() -> None:
            try:
                await fetch()
            finally:
                del self._fetching[key]

        if not self._holdings.get(*(key := (checkpoint, rank))):
            if key not in self._fetching:
                self._fetching[key] = self._tasks.attempt(fetch_and_forget())
            await self._tasks.join(self._fetching[key])

    async def _fill(self, held: Held, command: Load | Download) -> None:
        try:
            await self._tasks.do(command)
        except CheckpointError:
            self._holdings.give_back(held.buffer)
            raise
        self._holdings.add(held)

    async def store(self, request: m.Store) -> list[int]:
        place = self._state.folder(request.lineage.first_run).place
        arguments = (request.ranks, request.blanks, request.lineage.run, request.stall_s, request.again)
        return await self.write(place, request.checkpoint, *arguments)

    async def write(
        self,
        place: Place,
        checkpoint: CheckpointId,
        ranks: list[int],
        blanks: list[m.Blank],
        run: WritingRun,
        stall_s: float,
        again: bool = False,
        apart: bool = False,
    ) -> list[int]:
        """Write these shares, and return the ranks of those that are not here. Several nodes may ask at once."""
        blank, lacking = blanks_by_rank(blanks, checkpoint.world_size), []

        async def write_one(rank: int, held: Held | None) -> None:
            command: Write | CallStorage
            if held:
                command = Write(held.share, place, run, stall_s, again, apart)
            elif blank[rank].content == "absent":
                command = CallStorage(place, Repository.write_absent, (checkpoint, rank), stall_s)
            else:
                command = CallStorage(
                    place, Repository.write, (checkpoint, run, RankShare(rank), None), stall_s
                )
            try:
                await self._tasks.do(command)
            except Damaged:
                assert held
                self._drop_damaged(held)
                raise
            finally:
                del self._writing[checkpoint, rank, place, stall_s]

        with self._holdings.pinned(checkpoint):
            for rank in ranks:
                if not (held := self._holdings.get(checkpoint, rank)) and rank not in blank:
                    lacking.append(rank)
                    continue
                # A caller in a hurry must not wait for a write that may hang for longer.
                if (key := (checkpoint, rank, place, stall_s)) not in self._writing:
                    self._writing[key] = self._tasks.attempt(write_one(rank, held))
                await self._tasks.join(self._writing[key])
        return lacking

    async def note_scattered(self, request: m.NoteScattered) -> None:
        lineage = self._state.memory.lineage
        if lineage and lineage.run == request.lineage.run:
            folder = self._state.folder(lineage.first_run)
            await folder.note_scattered(lineage.run, request.checkpoint)
            listing = await folder.scan()
            with_files = {
                each.rank for each in self._holdings.of(request.checkpoint) if each.info.content == "files"
            }
            ranks = sorted(with_files & listing.ranks_of(request.checkpoint))
            await self.write(
                folder.place, request.checkpoint, ranks, [], lineage.run, folder.stall_s, apart=True
            )
            own = (each for each in listing.steps if each.run == lineage.run.id)
            await folder.remove_unfinished([each for each in own if each < request.oldest_kept])

    def take_status(self, request: m.TakeStatus) -> None:
        state, lineage = self._state, self._state.memory.lineage
        if lineage and lineage.key == request.lineage.key and request.is_unshared:
            state.stored_elsewhere = request.status.stored
        if lineage and lineage.key == request.lineage.key and not state.is_running:
            stored = newest(request.status.stored, state.memory.status.stored)
            state.set_status(m.SafeStatus(request.status.safe, request.status.copies, stored))

    def _drop_damaged(self, held: Held) -> None:
        self._holdings.drop(held)
        self._state.say(
            f"of step {held.checkpoint.step}, the share of rank {held.rank} is damaged in memory here"
        )
