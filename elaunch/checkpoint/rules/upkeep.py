"""What rank 0 does for the folder outside elaunch: it prunes, and sees to ranks that do not save."""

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


class Upkeep:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.stored: CheckpointId | None = None  # the newest that this run has seen whole
        self.spared: set[CheckpointId] = set()
        self.in_use: list[CheckpointId] = []
        self._say = say
        self._said: set[str] = set()
        self._resumed: list[ShareInfo] = []
        self._newest: CheckpointId | None = None
        self._first_at = 0.0
        self._savers: set[int] = set()

    def note_choice(self, choice: Choice) -> None:
        self.spared.update(choice.damaged)
        self.stored, self.in_use = choice.checkpoint, list(filter(None, [choice.checkpoint]))
        if not self._newest:
            self._resumed = choice.shares

    async def after_save(self, folder: FolderRules, run: WritingRun, checkpoint: CheckpointId) -> None:
        """Raise `Refused` if another job has taken the folder. No other trouble here makes the save fail."""
        if not self._newest:
            self._first_at = folder.tasks.now
        self._newest, waited_s = checkpoint, folder.tasks.now - self._first_at
        try:
            listing = await folder.scan()
            folder.check_not_overtaken(run, listing)
            if (silent := self._silent_ranks(listing)) and waited_s >= SAY_SILENT_AFTER_S:
                self._say_once("silent", catalog.describe_silent_rank(silent[0]))
                if waited_s >= DO_WITHOUT_AFTER_S:
                    await self._do_without(folder, silent)
                    listing = await folder.scan()
                    own = sorted(each for each in listing.steps if each.run == run.id)
                    await folder.remove_unfinished(own[: -catalog.KEEP])
            self.stored = next((each for each in listing.whole() if each.run == run.id), self.stored)
            problem = await folder.prune(run, listing, self.spared, self.in_use)
        except Unavailable as error:
            problem = f"old steps stay for now: {error}"
        self.in_use = []
        if problem:
            self._say_once("prune", problem)

    async def before_exit(self, folder: FolderRules) -> None:
        """Complete the last save if some ranks never made one, so that it is kept."""

        async def all_have_saved() -> None:
            if self._silent_ranks(await folder.scan()):
                raise Unavailable("a rank has not saved")

        if not self._newest or len(self._savers) >= self._newest.world_size:
            return
        with contextlib.suppress(CheckpointError):
            await folder.tasks.retry(all_have_saved, _EXIT_WAIT_S)
        with contextlib.suppress(CheckpointError):
            if silent := self._silent_ranks(await folder.scan()):
                self._say_once("silent", catalog.describe_silent_rank(silent[0]))
                await self._do_without(folder, silent)

    def _silent_ranks(self, listing: Listing) -> list[int]:
        assert self._newest
        for each, step in listing.steps.items():
            if each.run == self._newest.run:
                self._savers.update(step.pending, step.ranks - step.absent)
        return sorted(set(range(self._newest.world_size)) - self._savers)

    async def _do_without(self, folder: FolderRules, ranks: list[int]) -> None:
        assert self._newest
        if all(catalog.stand_in(rank, self._newest.world_size, self._resumed, False) for rank in ranks):
            for rank in ranks:
                await folder.call(Repository.write_absent, self._newest, rank)

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(text)
