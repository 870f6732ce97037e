"""Has the nodes write one checkpoint to storage. Any holder may do this, and several may at once.

Invariants:
- A checkpoint is called stored only when a listing made after its writes shows every share (promise 2).
- One that is marked as not finite is stored only after the last finite one, and never serves in its place.
"""

import contextlib

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holdings import merge_blanks
from elaunch.agent.checkpoints.rules.state import BRIEF_SILENCE_S, MAX_LISTERS, HolderState, raise_first
from elaunch.agent.checkpoints.rules.survey import Survey, Whereabouts, newest
from elaunch.checkpoint.layout import step_name
from elaunch.checkpoint.records import CheckpointError, CheckpointId, NoRoom, Unavailable
from elaunch.checkpoint.rules.catalog import Listing, written_here
from elaunch.checkpoint.rules.folder import FolderRules

_LISTING_LAG_S = 1.0  # a network file system may take a moment to show another node's files


class Scattered(CheckpointError):
    """Every share was written, but to folders that the nodes do not share."""

    @classmethod
    def of(cls, checkpoint: CheckpointId, folder: FolderRules) -> "Scattered":
        return cls(
            f"{_describe_unshared(folder)}, so each has only its own ranks' files of {step_name(checkpoint)}. "
            "Copy them together to resume from there, and give --checkpoint-dir a folder that all nodes share"
        )


class ShareGone(Unavailable):
    """A share is no longer in the memory of the node that had it."""


class Storing:
    def __init__(self, state: HolderState) -> None:
        self._state, self._tasks = state, state.tasks
        self.under_way = 0
        self.is_unshared = self._has_checked = False
        self._parts: list[CheckpointId] = []  # the last few that other nodes wrote to folders of their own

    async def store(
        self, where: Whereabouts, lineage: m.Lineage, prunes: bool = True, exactly: bool = False
    ) -> None:
        """Return once this checkpoint is in storage, or unless `exactly` is true, a later one."""
        self.under_way += 1
        try:
            await self._store(where, lineage, prunes, exactly)
        finally:
            self.under_way -= 1

    async def store_in_order(
        self, survey: Survey, listing: Listing, where: Whereabouts, lineage: m.Lineage, prunes: bool = True
    ) -> None:
        """Store a checkpoint, and if it is marked, first the last finite one that the survey shows."""
        if finite := survey.finite_before(where.checkpoint, listing, lineage):
            with contextlib.suppress(Scattered):
                await self.store(finite, lineage, prunes=False)
        await self.store(where, lineage, prunes)

    async def write_part(self, where: Whereabouts, lineage: m.Lineage, again: bool = False) -> None:
        """Write only these shares, for a node that has no other way to read them."""
        folder = self._state.folder(lineage.first_run)
        if not again and await self._is_found_there(where, lineage):
            return

        async def write() -> None:
            await folder.claim(lineage.run)
            await self._write(folder, where, sorted(where.ranks), lineage, again)

        await folder.with_room(write, lineage.run, where.checkpoint, lineage.spared, self._in_use(lineage))

    def say_unshared(self, folder: FolderRules, owner: str) -> None:
        self._state.say_once(
            "unshared",
            f"{_describe_unshared(folder)}, so only {owner} has what is stored there. "
            "Give --checkpoint-dir a folder that all nodes share.",
        )

    async def _is_found_there(self, where: Whereabouts, lineage: m.Lineage) -> bool:
        """Return whether this is another job's checkpoint, and still stored. A job that only reads must not claim."""
        if lineage.has_written(where.checkpoint):
            return False
        return where.checkpoint in (await self._state.folder(lineage.first_run).scan()).whole()

    async def _store(self, where: Whereabouts, lineage: m.Lineage, prunes: bool, exactly: bool) -> None:
        state, checkpoint, run = self._state, where.checkpoint, lineage.run
        folder = state.folder(lineage.first_run)
        if await self._is_found_there(where, lineage):
            self._note_stored(checkpoint, folder)
            return

        def outdoes(each: CheckpointId, listing: Listing) -> bool:
            return (
                not exactly
                and each > checkpoint
                and each not in lineage.spared
                and not listing.steps[each].non_finite
            )

        async def write() -> Listing:
            await folder.claim(run)
            listing = await folder.scan()
            folder.check_not_overtaken(run, listing)
            if any(outdoes(each, listing) for each in listing.usable_by(run).whole()):
                return listing
            await folder.remove_unfinished(self._abandoned(listing, checkpoint, lineage))
            step = listing.steps.get(checkpoint)
            done = step.ranks - step.unsettled(where.holders) if step else frozenset()
            missing = [rank for rank in range(checkpoint.world_size) if rank not in done]
            if not missing:
                return listing
            await self._write(folder, where, missing, lineage)
            return await folder.scan()

        for is_second_try in (False, True):
            listing = await folder.with_room(write, run, checkpoint, lineage.spared, self._in_use(lineage))
            if problem := listing.steps[checkpoint].problem if checkpoint in listing.steps else "":
                raise Unavailable(f"cannot read {folder.root}/{step_name(checkpoint)} ({problem})")
            whole = listing.usable_by(run).whole()
            if whole := [each for each in whole if each == checkpoint or outdoes(each, listing)]:
                break
            if is_second_try or self.is_unshared:
                self.is_unshared = True
                await self._note_scattered(folder, where, lineage)
            await self._tasks.sleep(_LISTING_LAG_S)
            self.is_unshared = not (await folder.scan()).ranks_of(checkpoint) >= where.ranks
        self._note_stored(whole[0], folder)
        await self._check_sharing(folder, whole[0], lineage)
        spared = (lineage.spared, self._in_use(lineage))
        if prunes and whole[0] == checkpoint and (problem := await folder.prune(run, listing, *spared)):
            state.say_once("prune", problem)

    async def _write(
        self,
        folder: FolderRules,
        where: Whereabouts,
        ranks: list[int],
        lineage: m.Lineage,
        again: bool = False,
    ) -> None:
        state, checkpoint = self._state, where.checkpoint
        helpers = list(dict.fromkeys(peer for peers in where.holders.values() for peer in peers)) or [
            state.own
        ]
        writers: dict[m.HolderNode, list[int]] = {}
        for rank in ranks:
            if rank not in where.ranks:
                raise ShareGone(f"no node that answers has the share of rank {rank}")
            able = sorted(where.holders.get(rank, helpers), key=lambda peer: peer.node)
            writes_itself = self.is_unshared and (
                rank in where.blanks or state.holdings.get(checkpoint, rank)
            )
            writers.setdefault(state.own if writes_itself else able[rank % len(able)], []).append(rank)

        async def ask(peer: m.HolderNode) -> None:
            blanks = merge_blanks(where.blanks[rank] for rank in writers[peer] if rank in where.blanks)
            request = m.Store(checkpoint, writers[peer], blanks, lineage, folder.stall_s, again)
            lacking = await state.call(peer, request, list[int])
            if lacking and not (await folder.scan()).ranks_of(checkpoint).issuperset(lacking):
                raise ShareGone(f"node {peer.name} no longer has the share of rank {lacking[0]}")

        errors = await self._tasks.each(map(ask, writers))
        raise_first(sorted(errors, key=lambda error: not isinstance(error, NoRoom)))

    def _in_use(self, lineage: m.Lineage) -> list[CheckpointId]:
        """Return what workers may still be reading."""
        return (
            [lineage.resumed]
            if lineage.resumed and (self._state.running_root or self._state.is_running)
            else []
        )

    def _abandoned(self, listing: Listing, target: CheckpointId, lineage: m.Lineage) -> list[CheckpointId]:
        """Return the earlier writes of this round that failed. While the round runs, only its root makes any."""
        round = self._state.round
        if not round or round.over or round.key != lineage.key or self.is_unshared:
            return []
        steps = written_here(lineage.run, listing).steps
        of_round = (each for each in steps if (each.generation, each.round) == lineage.order)
        return [each for each in of_round if each < target and not steps[each].is_whole(each)]

    def _note_stored(self, checkpoint: CheckpointId, folder: FolderRules) -> None:
        state, status = self._state, self._state.memory.status
        state.may_say_again("storage")
        if checkpoint != status.stored:
            where = f"{folder.root}/{step_name(checkpoint)}"
            self._tasks.tell(m.LogEvent({"action": "stored", "step": checkpoint.step, "where": where}))
        state.set_status(m.SafeStatus(status.safe, status.copies, newest(status.stored, checkpoint)))
        state.memory.stored_at = self._tasks.now

    async def _check_sharing(self, folder: FolderRules, stored: CheckpointId, lineage: m.Lineage) -> None:
        """Find out once whether the other members see what is stored, and tell those that do not of each store."""
        state = self._state
        others = [peer for peer in state.members if peer.node != state.settings.node]
        unsure = [] if self._has_checked or self.is_unshared else others[:MAX_LISTERS]
        all_answered = True
        for pause_s in (0.0, _LISTING_LAG_S, _LISTING_LAG_S) if unsure else ():
            await self._tasks.sleep(pause_s if unsure else 0.0)
            request = m.ListStored(lineage.first_run)
            seen = await self._tasks.each(
                state.call(p, request, list[CheckpointId], BRIEF_SILENCE_S) for p in unsure
            )
            all_answered &= all(isinstance(each, list) for each in seen)
            unsure = [
                peer
                for peer, each in zip(unsure, seen, strict=True)
                if isinstance(each, list) and each < [stored]
            ]
        self._has_checked, self.is_unshared = all_answered or state.leaving, self.is_unshared or bool(unsure)
        if self.is_unshared:
            self.say_unshared(folder, f"node {state.settings.writer.host}")
            news = m.TakeStatus(m.SafeStatus(stored, 0, stored), lineage, is_unshared=True)
            await self._tasks.each(state.call(peer, news, None, BRIEF_SILENCE_S) for peer in others)

    async def _note_scattered(self, folder: FolderRules, where: Whereabouts, lineage: m.Lineage) -> None:
        """Leave word in each folder, so that no later run takes this checkpoint for an unfinished one. It raises."""
        self._parts = [*self._parts[-1:], where.checkpoint]
        writers = dict.fromkeys(
            [self._state.own, *(peer for peers in where.holders.values() for peer in peers)]
        )
        request = m.NoteScattered(where.checkpoint, self._parts[0], lineage)
        errors = await self._tasks.each(self._state.call(peer, request) for peer in writers)
        # A write that has failed is tried again with the whole store. A node that is lost takes no word.
        raise_first(e for e in errors if isinstance(e, Unavailable) and not isinstance(e, m.Unanswered))
        raise Scattered.of(where.checkpoint, folder)


def _describe_unshared(folder: FolderRules) -> str:
    return f"the nodes do not share {folder.root}"
