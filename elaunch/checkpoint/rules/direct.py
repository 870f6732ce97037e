"""Decides how a script itself uses the folder: outside elaunch, and when a state does not fit in memory."""

from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from msgspec import Struct

from elaunch.checkpoint.records import (
    CheckpointError,
    CheckpointId,
    Damaged,
    RankShare,
    ShareInfo,
    Unavailable,
    WritingRun,
)
from elaunch.checkpoint.repository import BlobContent, Repository
from elaunch.checkpoint.rules import catalog
from elaunch.checkpoint.rules.folder import (
    READ_PATIENCE_S,
    WRITE_PATIENCE_S,
    CallStorage,
    FolderRules,
    Place,
)
from elaunch.checkpoint.rules.tasks import settled

_MAX_NOTES = 3


class Choice(Struct):
    run: WritingRun
    checkpoint: CheckpointId | None = None
    shares: list[ShareInfo] = []
    damaged: list[CheckpointId] = []
    notes: list[str] = []


def give_up(error: Unavailable, root: str) -> CheckpointError:
    """Word the failure of promise 1, for a folder that has stayed unreadable."""
    return CheckpointError(
        f"{error}. After {READ_PATIENCE_S:g} s that is still so, and elaunch does not go back to an older step for "
        f"it. Mend that, or move the step out of {root} to do without it."
    )


def all_damaged(notes: Sequence[str], root: str) -> CheckpointError:
    return CheckpointError(
        f"every checkpoint is damaged ({'; '.join(notes[:_MAX_NOTES])}). Restore one in {root}, "
        "or give a new folder to start from the beginning."
    )


async def begin(folder: FolderRules, run_id: str, job: str, command: Sequence[str]) -> WritingRun:
    return catalog.begin_run(run_id, job, command, await folder.scan(), folder.root)


async def choose(folder: FolderRules, run: WritingRun, saves: int, stored: CheckpointId | None) -> Choice:
    """Find the newest good checkpoint, up to this run's save of that number. `stored` is one that must be there."""
    listing, choice = (await folder.scan()).usable_by(run), Choice(run)
    doubts = listing.doubts(folder.root)
    if stored and stored not in listing.steps:
        doubts[stored] = f"step {stored.step} was saved in {folder.root}, and is not there now"
    for each in sorted({*listing.steps, *doubts}, reverse=True):
        if each.run == run.id and each.serial > saves:
            continue
        if each in doubts:
            raise Unavailable(doubts[each])
        if not listing.steps[each].is_whole(each):
            choice.notes.append(f"step {each.step} was not saved by every rank")
            continue
        try:
            choice.shares = [await folder.call(Repository.verify, each, r) for r in range(each.world_size)]
        except Damaged as error:
            choice.damaged.append(each)
            choice.notes.append(f"step {each.step} is damaged ({error})")
            continue
        choice.checkpoint = each
        choice.notes.append(catalog.describe_other_command(listing.steps[each].run, run.command))
        break
    if choice.damaged and not choice.checkpoint:
        raise all_damaged(choice.notes, folder.root)
    choice.notes.append(catalog.describe_other_folders(listing, folder.root))
    choice.notes = [note for note in choice.notes if note][-_MAX_NOTES:]
    return choice


async def write(
    folder: FolderRules,
    checkpoint: CheckpointId,
    run: WritingRun,
    share: RankShare,
    content: BlobContent,
    spared: Collection[CheckpointId],
    in_use: Collection[CheckpointId],
    on_failure: Callable[[Unavailable], object] = bool,
) -> None:
    """Store a share while the script waits. If the folder will not take it, put it elsewhere and raise."""
    arguments = (checkpoint, run, share, content)

    async def claim_and_write() -> None:
        await folder.claim(run, only_look=share.rank > 0)
        await folder.call(Repository.write, *arguments)

    outcome = await settled(
        folder.tasks.retry(
            lambda: folder.with_room(claim_and_write, run, checkpoint, spared, in_use),
            WRITE_PATIENCE_S,
            on_failure,
        )
    )
    if outcome:
        await rescue(folder, checkpoint, run, share, content, outcome)


async def rescue(
    folder: FolderRules,
    checkpoint: CheckpointId,
    run: WritingRun,
    share: RankShare,
    content: BlobContent,
    cause: CheckpointError,
) -> NoReturn:
    """Write a share that the folder will not take somewhere else, and raise the error that says where."""

    async def write_elsewhere(place: Place) -> None:
        await folder.tasks.do(CallStorage(place, Repository.write, (checkpoint, run, share, content)))

    place = await folder.rescue(checkpoint, [share.rank], write_elsewhere)
    where = folder.describe_rescue(checkpoint, [share.rank], place, can_move=isinstance(cause, Unavailable))
    raise CheckpointError(f"step {checkpoint.step} is not in storage: {str(cause).rstrip('.')}. {where}")
