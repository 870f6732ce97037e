"""Has the lowest rank that saves outside elaunch prune the folder, and check that the saves pair up."""

import contextlib
from collections.abc import Callable

from elaunch.checkpoint.records import CheckpointError, CheckpointId, ShareInfo, Unavailable, WritingRun
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules import catalog
from elaunch.checkpoint.rules.catalog import Listing
from elaunch.checkpoint.rules.direct import Choice
from elaunch.checkpoint.rules.folder import FolderRules

SAY_SILENT_AFTER_S = 5.0
DO_WITHOUT_AFTER_S = 30.0

_EXIT_WAIT_S = 5.0
_UNFINISHED_KEPT = 3  # slower ranks may still be adding to these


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
                listing = await self._scan(folder)
                folder.check_not_overtaken(run, listing)
                _check_pairing(listing, run)
                if self._is_lowest and self._silent_ranks and waited_s >= SAY_SILENT_AFTER_S:
                    self._say_once("silent", catalog.describe_silent_rank(self._silent_ranks[0]))
                if self._is_lowest and self._silent_ranks and waited_s >= DO_WITHOUT_AFTER_S:
                    await self._do_without(folder)
                    listing = await self._scan(folder)
                    own = sorted(each for each in listing.steps if each.run == run.id)
                    await folder.remove_unfinished(own[:-_UNFINISHED_KEPT])
                if self._is_lowest and (self._rank == 0 or waited_s >= DO_WITHOUT_AFTER_S):
                    problem = await folder.prune(run, listing, self.spared, self.in_use)
        except Unavailable as error:
            problem = f"old steps stay for now: {error}"
        self.in_use = []
        if problem:
            self._say_once("prune", problem)

    async def before_exit(self, folder: FolderRules, has_finished: Callable[[int], bool]) -> None:
        """Complete the last save if some ranks finished without any, and say so if it still lacks a share."""
        if not (newest := self._newest) or newest == self.stored:
            return

        async def lacking() -> None:
            step = (await self._scan(folder)).steps.get(newest)
            if step and (ranks := set(range(newest.world_size)) - step.ranks - step.pending):
                raise _Lacking(min(ranks), min(step.ranks, default=self._rank))

        try:
            await folder.tasks.retry(lacking, _EXIT_WAIT_S)
        except _Lacking as error:
            if error.args[1] != self._rank:  # the lowest rank that has saved it speaks for all
                return
            if error.args[0] in self._silent_ranks and all(map(has_finished, self._silent_ranks)):
                self._say_once("silent", catalog.describe_silent_rank(error.args[0]))
                with contextlib.suppress(CheckpointError):
                    if await self._do_without(folder):
                        return
            self._say(
                f"the last save, of step {newest.step}, does not count, since rank {error.args[0]} has not made it. "
                f"Every rank must make the same calls of save(). The part that was saved stays in {folder.root}."
            )
        except CheckpointError:
            return

    @property
    def _is_lowest(self) -> bool:
        return self._rank == min(self._savers)

    @property
    def _silent_ranks(self) -> list[int]:
        assert self._newest
        return sorted(set(range(self._newest.world_size)) - self._savers)

    async def _scan(self, folder: FolderRules) -> Listing:
        assert self._newest
        listing = await folder.scan()
        for each, step in listing.steps.items():
            if each.run == self._newest.run:
                self._savers.update(step.pending, step.ranks - step.absent)
        self.stored = next((each for each in listing.whole() if each.run == self._newest.run), self.stored)
        return listing

    async def _do_without(self, folder: FolderRules) -> bool:
        assert self._newest
        if not all(
            catalog.stand_in(r, self._newest.world_size, self._resumed, False) for r in self._silent_ranks
        ):
            return False
        for rank in self._silent_ranks:
            await folder.call(Repository.write_absent, self._newest, rank)
        return True

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(text)


class _Lacking(Unavailable):
    """Names the lowest rank that has not begun the last save, and the lowest that has made it."""


def _check_pairing(listing: Listing, run: WritingRun) -> None:
    steps: dict[int, int] = {}
    for each in listing.steps:
        if each.run == run.id and steps.setdefault(each.serial, each.step) != each.step:
            raise CheckpointError(catalog.describe_other_steps(steps[each.serial], each.step))
