"""Decides which of a folder's checkpoints a run may resume from, and which it may delete."""

import difflib
import shlex
from collections.abc import Collection, Sequence

from msgspec import Struct

from elaunch.checkpoint.layout import Claim, step_name
from elaunch.checkpoint.records import CheckpointId, Content, ShareInfo, Unavailable, WritingRun

KEEP = 3
DEFAULT_PREFIX = "run-"  # begins the name of each folder that elaunch makes under ./checkpoints

_MAX_SHOWN_CHARACTERS = 200


class StoredStep(Struct, frozen=True):
    ranks: frozenset[int] = frozenset()  # whose shares count
    pending: frozenset[int] = frozenset()  # whose writes have begun, and are not known to have ended
    absent: frozenset[int] = frozenset()  # those of `ranks` that have only a stand-in
    run: WritingRun | None = None  # None if no record of its run is whole
    linked: bool = False
    problem: str = ""  # why it cannot be read; nothing else is then known of it

    def is_whole(self, checkpoint: CheckpointId) -> bool:
        return is_whole(checkpoint, self.ranks)

    def unsettled(self, held: Collection[int]) -> frozenset[int]:
        """Return which of these ranks should be written again: they may not be durable, or have only a stand-in."""
        return (self.pending | self.absent).intersection(held)


class Listing(Struct, frozen=True):
    steps: dict[CheckpointId, StoredStep] = {}
    claims: dict[str, Claim | bytes] = {}
    folders: list[str] = []  # the names of the other folders beside them

    def ranks_of(self, checkpoint: CheckpointId) -> frozenset[int]:
        return self.steps[checkpoint].ranks if checkpoint in self.steps else frozenset()

    def whole(self) -> list[CheckpointId]:
        """Return the checkpoints that have every share, newest first."""
        return sorted((each for each, step in self.steps.items() if step.is_whole(each)), reverse=True)

    def usable_by(self, run: WritingRun) -> "Listing":
        """Leave out other series. A step of an unknown run stays, so that what is wrong with it is found."""
        steps = {
            each: step
            for each, step in self.steps.items()
            if run.includes(each, step.run.series if step.run else run.series)
        }
        return Listing(steps, self.claims, self.folders)

    def doubts(self, root: str) -> dict[CheckpointId, str]:
        """Return the checkpoints that may be whole though they do not look so, each with the reason."""
        doubts = {
            each: f"cannot read {root}/{step_name(each)} ({step.problem})"
            for each, step in self.steps.items()
            if step.problem
        }
        for claim in self.claims.values():
            each = claim.scattered if isinstance(claim, Claim) else None
            if each and each in self.steps and not self.steps[each].is_whole(each):
                doubts[each] = (
                    f"only a part of step {each.step} is in {root}, since the nodes that saved it did not share "
                    f"that folder. Copy {step_name(each)} together from all of them"
                )
        return doubts


def is_whole(checkpoint: CheckpointId, ranks: Collection[int]) -> bool:
    return all(rank in ranks for rank in range(checkpoint.world_size))


def begin_run(run_id: str, job: str, command: Sequence[str], listing: Listing, root: str) -> WritingRun:
    """Carry on the series that this job wrote, or else the newest. Raise `Unavailable` if that is not known."""
    steps = sorted(listing.steps.items())
    whole = [(each, step.run) for each, step in steps if step.run and step.is_whole(each)]
    for each, reason in listing.doubts(root).items():
        if not whole or each > whole[-1][0]:
            raise Unavailable(reason)
    if own := next((step.run for _, step in steps if step.run and step.run.id == run_id), None):
        return own
    generation = 1 + max((each.generation for each in listing.steps), default=0)
    runs = [run for _, run in whole] or [step.run for _, step in steps if step.run]
    preferred = [run for run in runs if run.job == job] or runs
    series = preferred[-1].series if preferred else run_id
    follows = max((each for each, step in steps if not step.run or step.run.series == series), default=None)
    return WritingRun(run_id, generation, job, series, follows, tuple(command))


def written_here(run: WritingRun, listing: Listing) -> Listing:
    """Keep only what this run may delete (promise 4).

    A run's claim is the proof that it wrote in this folder, so a step that was copied in from another has none.
    """
    steps = {
        each: step
        for each, step in listing.usable_by(run).steps.items()
        if (each.run == run.id or each.run in listing.claims) and not step.linked and not step.problem
    }
    return Listing(steps)


def outdated(
    run: WritingRun, listing: Listing, kept: Sequence[CheckpointId], spared: Collection[CheckpointId]
) -> list[CheckpointId]:
    """Return what may go if `kept` stays, oldest first. `kept` begins with a checkpoint that is known to be good.

    An earlier run's higher step stays until this run has passed it, since this run may have started from nothing.
    """
    return sorted(
        each
        for each, step in written_here(run, listing).steps.items()
        if each < kept[0]
        and each not in kept
        and each not in spared
        and (each.run == run.id or each.step <= kept[0].step or not step.ranks)
    )


def stand_in(rank: int, world_size: int, resumed: Sequence[ShareInfo], has_finished: bool) -> Content | None:
    """Return what to record for a rank that does not save, or None if that would lose a state that it resumed."""
    own = resumed[rank : rank + 1] if len(resumed) == world_size else resumed[min(rank, 1) :]
    if any(share.has_data for share in own):
        return None
    saves_none = bool(own) and all(share.content == "nothing" for share in own)
    return "nothing" if has_finished or saves_none else "absent"


def describe_silent_rank(rank: int) -> str:
    return (
        f"rank {rank} has not saved, while other ranks have. Every rank must call save(), with None if it has "
        "nothing to add, as in save(step, state if rank == 0 else None)."
    )


def describe_other_steps(one: int, another: int) -> str:
    return (
        f"one rank saved step {one} where another saved step {another}. "
        "Every rank must make the same calls of save(), with None if it has nothing to add."
    )


def describe_other_command(saved_by: WritingRun | None, command: Sequence[str]) -> str:
    """Say how this command differs from the one that saved, or nothing if that is the same or unknown."""
    if not saved_by or not saved_by.command or tuple(command) == saved_by.command:
        return ""
    sides: tuple[list[str], list[str]] = [], []
    words = (saved_by.command[:1000], command[:1000])
    for tag, *bounds in difflib.SequenceMatcher(None, *words, autojunk=False).get_opcodes():
        for side, each, start, stop in zip(sides, words, bounds[::2], bounds[1::2], strict=True):
            if tag != "equal" and start < stop:
                is_value = start and each[start - 1].startswith("-") and not each[start].startswith("--")
                side.append(shlex.join(each[start - bool(is_value) : stop]))
    then, now = (" ".join(side)[:_MAX_SHOWN_CHARACTERS] for side in sides)
    parts = [f"that had `{then}`" if then else "", f"this has `{now}`" if now else ""]
    return f"another command saved it: {', and '.join(filter(None, parts)) or 'a late argument differs'}"


def describe_other_folders(listing: Listing, root: str) -> str:
    """Point out the runs inside a folder that has no checkpoint of its own, since one of them may have been meant."""
    runs = sorted(name for name in listing.folders if name.startswith(DEFAULT_PREFIX))
    if listing.steps or not runs:
        return ""
    return f"{root} has no checkpoint of its own. To resume a run inside it, name its folder, such as {root}/{runs[-1]}"
