"""Has the lowest rank that saves outside elaunch prune the folder, and check that the saves pair up."""

from collections.abc import Callable, Collection

from elaunch.checkpoint.records import (
    CheckpointError,
    CheckpointId,
    ShareInfo,
    Unavailable,
    WritingRun,
)
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules import catalog
from elaunch.checkpoint.rules.catalog import Listing
from elaunch.checkpoint.rules.direct import Choice
from elaunch.checkpoint.rules.folder import FolderRules
from elaunch.checkpoint.rules.tasks import settled

SAY_SILENT_AFTER_S = 5.0
DO_WITHOUT_AFTER_S = 30.0

_EXIT_WAIT_S = 5.0
_UNFINISHED_KEPT = 3  # slower ranks may still be adding to these


class _NotYet(Unavailable):
    """Ranks that still run have not made the last save."""


class Upkeep:
    def __init__(self, rank: int, say: Callable[[str], None]) -> None:
        self.stored: CheckpointId | None = None  # the newest that this run has seen whole
        self.spared: set[CheckpointId] = set()
        self.in_use: list[CheckpointId] = []
        self._rank, self._say = rank, say
        self._said: set[str] = set()
        self._resumed: list[ShareInfo] = []
        self._newest: CheckpointId | None = None
        self._first_at = 0.0
        self._savers = {rank}

    def note_choice(self, choice: Choice) -> None:
        self.spared.update(choice.damaged)
        self.stored, self.in_use = choice.checkpoint, list(filter(None, [choice.checkpoint]))
        if not self._newest:
            self._resumed = choice.shares

    async def after_save(self, folder: FolderRules, run: WritingRun, checkpoint: CheckpointId) -> None:
        """Raise if another job has taken the folder, or the ranks' steps differ. No other trouble fails the save."""
        if not self._newest:
            self._first_at = folder.tasks.now
        self._newest, waited_s, problem = checkpoint, folder.tasks.now - self._first_at, ""
        try:
            if self._is_lowest:
                listing = await self._scan(folder, run)
                folder.check_not_overtaken(run, listing)
                _check_pairing(listing, run)
                if self._is_lowest and self._silent_ranks and waited_s >= SAY_SILENT_AFTER_S:
                    self._say_once("silent", catalog.describe_silent_rank(self._silent_ranks[0]))
                if self._is_lowest and self._silent_ranks and waited_s >= DO_WITHOUT_AFTER_S:
                    await self._do_without(folder, checkpoint, self._silent_ranks)
                    listing = await self._scan(folder, run)
                    own = sorted(each for each in listing.steps if each.run == run.id)
                    await folder.remove_unfinished(own[:-_UNFINISHED_KEPT])
                if self._is_lowest and (self._rank == 0 or waited_s >= DO_WITHOUT_AFTER_S):
                    problem = await folder.prune(run, listing, self.spared, self.in_use)
        except Unavailable as error:
            problem = f"old steps stay for now: {error}"
        self.in_use = []
        if problem:
            self._say_once("prune", problem)

    async def before_exit(
        self, folder: FolderRules, run: WritingRun, ranks_that_left: Callable[[], dict[int, bool]]
    ) -> str:
        """Complete the last save for ranks that finished without any. Return why it does not count, or nothing.

        A rank that still runs may yet make the save, so it is left to look for itself when it exits.
        `ranks_that_left` tells of each rank that has exited whether it did so without an exception.
        """

        async def find_lacking() -> tuple[CheckpointId, dict[int, bool]] | None:
            listing = await self._scan(folder, run)
            if not (last := max((each for each in listing.steps if each.run == run.id), default=None)):
                return None
            step = listing.steps[last]
            made = step.ranks - step.absent
            lacking = set(range(last.world_size)) - step.ranks
            if self._rank in lacking - step.pending:
                return last, {self._rank: True}
            if not lacking or self._rank != min(made, default=None):
                return None  # the lowest rank that has saved it speaks for the others
            if gone := {
                rank: well for rank, well in ranks_that_left().items() if rank in lacking - step.pending
            }:
                return last, gone
            raise _NotYet

        found = await settled(folder.tasks.retry(find_lacking, _EXIT_WAIT_S))
        is_unknown = isinstance(found, CheckpointError) and not isinstance(found, _NotYet)
        if (
            is_unknown
            and self._is_lowest
            and (own := self._newest)
            and not (self.stored and self.stored >= own)
        ):
            return (
                f"the last save, of step {own.step}, may lack other ranks' parts: {str(found).rstrip('.')}. "
                "Check it with elaunchctl checkpoints once the folder is back."
            )
        if not found or isinstance(found, CheckpointError):
            return ""
        last, gone = found
        savers = self._savers if self._newest else self._savers - {self._rank}
        if all(gone.values()) and savers.isdisjoint(gone):
            self._say_once("silent", catalog.describe_silent_rank(min(gone)))
            if await settled(self._do_without(folder, last, gone)) is True:
                return ""
        return (
            f"the last save, of step {last.step}, does not count, since rank {min(gone)} has not made it. "
            f"Every rank must make the same calls of save(). The part that was saved stays in {folder.root}."
        )

    @property
    def _is_lowest(self) -> bool:
        return self._rank == min(self._savers)

    @property
    def _silent_ranks(self) -> list[int]:
        assert self._newest
        return sorted(set(range(self._newest.world_size)) - self._savers)

    async def _scan(self, folder: FolderRules, run: WritingRun) -> Listing:
        listing = await folder.scan()
        for each, step in listing.steps.items():
            if each.run == run.id:
                self._savers.update(step.pending, step.ranks - step.absent)
        self.stored = next((each for each in listing.whole() if each.run == run.id), self.stored)
        return listing

    async def _do_without(
        self, folder: FolderRules, checkpoint: CheckpointId, ranks: Collection[int]
    ) -> bool:
        """Record these ranks as absent. One that has exited may have failed: exit handlers cannot see the status."""
        if not all(catalog.stand_in(rank, checkpoint.world_size, self._resumed, False) for rank in ranks):
            return False
        for rank in ranks:
            await folder.call(Repository.write_absent, checkpoint, rank)
        return True

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(text)


def _check_pairing(listing: Listing, run: WritingRun) -> None:
    steps: dict[int, int] = {}
    for each in listing.steps:
        if each.run == run.id and steps.setdefault(each.serial, each.step) != each.step:
            raise CheckpointError(catalog.describe_other_steps(steps[each.serial], each.step))
