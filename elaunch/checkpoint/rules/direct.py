"""Decides how a script itself uses the folder: outside elaunch, and when a state does not fit in memory."""

from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from msgspec import Struct

from elaunch.checkpoint.records import (
    Branch,
    CheckpointError,
    CheckpointId,
    Damaged,
    RankShare,
    Refused,
    ShareInfo,
    Unavailable,
    WritingRun,
)
from elaunch.checkpoint.repository import BlobContent, Repository
from elaunch.checkpoint.rules import catalog
from elaunch.checkpoint.rules.catalog import Listing
from elaunch.checkpoint.rules.folder import (
    READ_PATIENCE_S,
    WRITE_PATIENCE_S,
    CallStorage,
    FolderRules,
    Place,
)
from elaunch.checkpoint.rules.tasks import FIRST_PAUSE_S, LONGEST_PAUSE_S, settled
from elaunch.folders import is_url
from elaunch.timing import backoff

_MAX_NOTES = 3


class Choice(Struct):
    run: WritingRun
    checkpoint: CheckpointId | None = None
    place: bytes | None = None  # where it is, if not in the run's folder
    was_chosen: bool = False  # the user has named it, or has removed its mark
    shares: list[ShareInfo] = []
    damaged: list[CheckpointId] = []
    notes: list[str] = []


def give_up(error: Unavailable, root: str) -> CheckpointError:
    """Word the failure of promise 1, for a folder that has stayed unreadable."""
    remedy = "Check the URL, the endpoint and the credentials" if is_url(root) else "Mend that"
    return CheckpointError(
        f"{error}. After {READ_PATIENCE_S:g} s that is still so, and elaunch does not go back to an older step for "
        f"it. {remedy}, or move the step out of {root} to do without it."
    )


def all_damaged(notes: Sequence[str], root: str) -> CheckpointError:
    return CheckpointError(
        f"every checkpoint is damaged ({'; '.join(notes[:_MAX_NOTES])}). Restore one in {root}, "
        "or give a new folder to start from the beginning."
    )


async def verify_start(folder: FolderRules, branch: Branch) -> list[ShareInfo]:
    """Verify the checkpoint that a branch starts from."""
    commands = (
        CallStorage(folder.start_of(branch), Repository.verify, (branch.start, rank))
        for rank in range(branch.start.world_size)
    )
    try:
        return [await folder.tasks.do(command) for command in commands]
    except Damaged as error:
        raise start_is_damaged(folder, branch, f"it is damaged ({error})") from None


def start_is_damaged(folder: FolderRules, branch: Branch, cause: str) -> CheckpointError:
    return CheckpointError(
        f"the run was told to start from step {branch.start.step} in {folder.start_of(branch)}, but {cause}. "
        "Name another step."
    )


async def choose(
    folder: FolderRules, everything: Listing, run: WritingRun, saves: int, stored: CheckpointId | None
) -> Choice:
    """Find the newest good checkpoint, up to this run's save of that number. `stored` is one that must be there."""
    listing, choice = everything.usable_by(run), Choice(run)
    doubts = listing.doubts(folder.root)
    if stored and stored not in listing.steps:
        doubts[stored] = f"step {stored.step} was saved in {folder.root}, and is not there now"
    # What this very run has saved is given back as it is, even if it is not finite.
    marked = {each for each in listing.steps if listing.is_avoided(each) and each.run != run.id}
    for each in sorted(sorted({*listing.steps, *doubts}, reverse=True), key=marked.__contains__):
        if each in marked and run.branch and not choice.damaged:
            break
        if each.run == run.id and each.serial > saves:
            continue
        if each in doubts:
            raise Unavailable(doubts[each])
        if not listing.steps[each].is_whole(each):
            continue
        try:
            choice.shares = [await folder.call(Repository.verify, each, r) for r in range(each.world_size)]
        except Damaged as error:
            choice.damaged.append(each)
            choice.notes.append(f"step {each.step} is damaged ({error})")
            continue
        choice.checkpoint, choice.was_chosen = each, not listing.steps[each].non_finite
        choice.notes.append(catalog.describe_other_command(listing.steps[each].run, run.command))
        break
    if choice.damaged and not choice.checkpoint:
        raise all_damaged(choice.notes, folder.root)
    if run.branch and not choice.checkpoint:
        choice.checkpoint, choice.place = run.branch.start, folder.start_of(run.branch).path
        choice.shares, choice.was_chosen = await verify_start(folder, run.branch), True
    if choice.checkpoint and (poisoned := [each for each in marked if each > choice.checkpoint]):
        choice.notes.append(f"step {max(poisoned).step} is not finite")
    choice.notes.append(catalog.describe_skipped(everything, run, choice.checkpoint))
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
    say: Callable[[str], object] = bool,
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
        await rescue(folder, checkpoint, run, share, content, outcome, say)


async def rescue(
    folder: FolderRules,
    checkpoint: CheckpointId,
    run: WritingRun,
    share: RankShare,
    content: BlobContent,
    cause: CheckpointError,
    say: Callable[[str], object],
    belongs: bool = True,
) -> NoReturn:
    """Write a share that the folder will not take somewhere else, and raise the error that says where.

    `belongs` is false if the run never saw the folder, so that the step has no place in the order of those there.
    """
    tasks, has_others = folder.tasks, checkpoint.world_size > 1

    async def write_elsewhere(place: Place) -> None:
        await tasks.do(CallStorage(place, Repository.write, (checkpoint, run, share, content, has_others)))

    async def written_in(*places: Place) -> set[int]:
        listings = await tasks.each(map(folder.glance_at, places))
        return {rank for each in listings if isinstance(each, Listing) for rank in each.ranks_of(checkpoint)}

    place = await folder.rescue(checkpoint, [share.rank], write_elsewhere, is_alone=True)
    if place and has_others:
        # A launcher kills the other ranks as soon as one has raised, so they are given time to write their shares.
        say(
            f"wrote rank {share.rank}'s part of step {checkpoint.step} to {place}, since it is not in {folder.root}"
        )
        deadline, pauses = tasks.now + 2 * WRITE_PATIENCE_S, backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        while tasks.now < deadline and not catalog.is_whole(
            checkpoint, await written_in(place, folder.place)
        ):
            await tasks.sleep(next(pauses))
    ranks = {share.rank, *(await written_in(place) if place and has_others else ())}
    where = folder.describe_rescue(
        checkpoint, ranks, place, can_move=belongs and not isinstance(cause, Refused)
    )
    if place and not belongs:
        where += " To go on from it, copy all of it into a new folder for the next run, or name it with --resume-from."
    raise CheckpointError(f"step {checkpoint.step} is not in storage: {str(cause).rstrip('.')}. {where}")
