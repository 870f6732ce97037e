"""Decides which of a folder's checkpoints a run may resume from, and which it may delete."""

import difflib
import shlex
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from elaunch.checkpoint.layout import Claim, step_name
from elaunch.checkpoint.records import Branch, CheckpointId, Content, ShareInfo, Unavailable, WritingRun

DEFAULT_PREFIX = "run-"  # begins the name of each folder that elaunch makes under ./checkpoints

_MAX_SPENT = 16
_MAX_SHOWN_CHARACTERS = 200


class StoredStep(Struct, frozen=True):
    ranks: frozenset[int] = frozenset()  # whose shares count
    pending: frozenset[int] = frozenset()  # whose writes have begun, and are not known to have ended
    absent: frozenset[int] = frozenset()  # those of `ranks` that have only a stand-in
    run: WritingRun | None = None  # None if no record of its run is whole
    linked: bool = False
    pinned: bool = False
    non_finite: bool = False
    problem: str = ""  # why it cannot be read; nothing else is then known of it

    def is_whole(self, checkpoint: CheckpointId) -> bool:
        return is_whole(checkpoint, self.ranks)

    @property
    def is_empty(self) -> bool:
        return not (self.ranks or self.pending or self.problem)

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

    def is_avoided(self, checkpoint: CheckpointId) -> bool:
        """Return whether a new run should go back from this step: it is marked, and the last run did not end on it."""
        claim = self.claims.get(checkpoint.run)
        if not self.steps[checkpoint].non_finite:
            return False
        if not isinstance(claim, Claim) or claim.stopped_at != checkpoint:
            return True
        return any(each > checkpoint and step.non_finite for each, step in self.steps.items())

    def branching_runs(self) -> list[WritingRun]:
        """Return the claims' runs whose branch counts: a rollback does at once, and --resume-from after a save."""
        have_saved = {each.run for each, step in self.steps.items() if step.problem or step.is_whole(each)}
        return [
            claim.run
            for claim in self.claims.values()
            if isinstance(claim, Claim) and (branch := claim.run.branch)
            if branch.folder is None or claim.stored or claim.run.id in have_saved
        ]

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
        for claim in (claim for claim in self.claims.values() if isinstance(claim, Claim)):
            if (each := claim.stored) and (step := self.steps.get(each)) and not step.problem:
                for rank in sorted(set(range(each.world_size)) - step.ranks - step.pending)[:1]:
                    doubts[each] = f"cannot read {root}/{step_name(each)} (rank-{rank}.json is missing)"
            each = claim.scattered
            if each and each in self.steps and not self.steps[each].is_whole(each):
                doubts[each] = (
                    f"only a part of step {each.step} is in {root}, since the nodes that saved it did not share "
                    f"that folder. Copy {step_name(each)} together from all of them"
                )
        return doubts


def is_whole(checkpoint: CheckpointId, ranks: Collection[int]) -> bool:
    return all(rank in ranks for rank in range(checkpoint.world_size))


class Request(Struct, frozen=True):
    """Holds what the user has asked of a run. What is None is as the run before had it."""

    keep: int | None = None
    keep_every: int | None = None
    resume_from: tuple[bytes, CheckpointId] | None = None  # a folder, and a checkpoint in it
    roll_back_to: CheckpointId | None = None
    link: str = ""  # that led to `resume_from`; it is spent too, since it may lead elsewhere after a requeue


def begin_run(
    run_id: str,
    job: str,
    command: Sequence[str],
    listing: Listing,
    root: str,
    request: Request,
    after: int = 0,
) -> WritingRun:
    """Carry on the series that this job wrote, or else the newest, in a generation above `after`.

    A step that was copied in decides only if none was written here. Raise `Unavailable` if that series is not known.
    """
    steps = sorted(listing.steps.items())
    whole = [(each, step.run) for each, step in steps if step.run and step.is_whole(each)]
    runs = [run for _, run in whole] or [step.run for _, step in steps if step.run]
    named_alike = [run for run in runs if run.job == job and job not in ("", "none")] or runs
    preferred = [run for run in named_alike if run.id in listing.claims] or named_alike
    series = preferred[-1].series if preferred else run_id
    runs += listing.branching_runs()
    last = max((run for run in runs if run.series == series), key=lambda run: run.generation, default=None)
    known = [*listing.steps, *filter(None, [last, request.resume_from and request.resume_from[1]])]
    generation = 1 + max([after, *(each.generation for each in known)])
    follows = max((each for each, step in steps if not step.run or step.run.series == series), default=None)
    found = max((each for each, step in steps if step.problem or step.is_whole(each)), default=None)
    run = WritingRun(run_id, generation, job, series, follows, tuple(command), found=found)
    run = replace(run, keep=last.keep, keep_every=last.keep_every) if last else run
    keep_every = run.keep_every if request.keep_every is None else request.keep_every
    branch = _branch_for(request, last.branch if last else None, generation)
    run = replace(run, keep=request.keep or run.keep, keep_every=keep_every, branch=branch)
    run = next((own for own in (*(step.run for _, step in steps), last) if own and own.id == run_id), run)
    for each, reason in listing.doubts(root).items():
        if (not whole or each > whole[-1][0]) and (
            not run.passes_over(each) or _may_branch(run, each, listing)
        ):
            raise Unavailable(reason)
    return run


def _branch_for(request: Request, inherited: Branch | None, generation: int) -> Branch | None:
    folder, start = request.resume_from or (b"", None)
    spent = inherited.resumed_from if inherited else ()
    names = [step_name(start), *filter(None, [request.link])] if start else []
    start = None if any(name in spent for name in names) else start
    spent = (*spent, *names)[-_MAX_SPENT:] if start else spent
    if request.roll_back_to:
        return Branch(request.roll_back_to, None, generation, spent)
    return Branch(start, folder, generation, spent) if start else inherited


def _may_branch(run: WritingRun, unreadable: CheckpointId, listing: Listing) -> bool:
    """Return whether a step that cannot be read may be one that has already spent this run's --resume-from."""
    claim = listing.claims.get(unreadable.run)
    if not run.branch or run.branch.folder is None or not isinstance(claim, Claim):
        return isinstance(claim, bytes)
    return bool(claim.run.branch and run.branch.resumed_from[-1] in claim.run.branch.resumed_from)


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


def retained(run: WritingRun, listing: Listing, bad: Collection[CheckpointId]) -> set[CheckpointId]:
    """Return what stays even on a full disk: pinned steps, every Nth step, and the last that is finite."""
    usable = listing.usable_by(run)
    whole = [each for each in usable.whole() if each not in bad]
    finite = [each for each in whole if not usable.steps[each].non_finite]
    by_multiple: dict[int, CheckpointId] = {}
    for each in (
        sorted(whole, key=lambda each: (usable.steps[each].non_finite, each.step)) if run.keep_every else ()
    ):
        by_multiple.setdefault(each.step // run.keep_every, each)
    pinned = (each for each, step in usable.steps.items() if step.pinned)
    return {*pinned, *finite[:1], *(each for multiple, each in by_multiple.items() if multiple)}


def outdated(
    run: WritingRun, listing: Listing, kept: Sequence[CheckpointId], spared: Collection[CheckpointId]
) -> list[CheckpointId]:
    """Return what may go if `kept` stays, oldest first. `kept` begins with a checkpoint that is known to be good.

    An earlier run's higher step stays until this run has passed it, since this run may have started from nothing.
    """
    kept_or_spared = {*kept, *spared}
    return sorted(
        each
        for each, step in written_here(run, listing).steps.items()
        if each < kept[0]
        and each not in kept_or_spared
        and (each.run == run.id or each.step <= kept[0].step or not step.ranks)
    )


def stand_in(rank: int, world_size: int, resumed: Sequence[ShareInfo], has_finished: bool) -> Content | None:
    """Return what to record for a rank that does not save, or None if that would lose a state that it resumed."""
    own = resumed[rank : rank + 1] if len(resumed) == world_size else resumed[min(rank, 1) :]
    if any(share.has_data for share in own):
        return None
    saves_none = bool(own) and all(share.content == "nothing" for share in own)
    return "nothing" if has_finished or saves_none else "absent"


def describe_non_finite(step: int, what: str, accepting: str = "name the step in --resume-from") -> str:
    return (
        f"step {step} has {what}, where there was none before. It is marked, the last finite checkpoint stays, "
        f"and a restart after a failure goes back to that one. If the value is meant, {accepting}."
    )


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


def describe_skipped(listing: Listing, run: WritingRun, chosen: CheckpointId | None) -> str:
    """Point out the highest stored step above the chosen one that is unfinished, or of another series."""
    usable = listing.usable_by(run)
    for each in sorted(listing.steps, key=lambda each: each.step, reverse=True):
        step = listing.steps[each]
        if (chosen and each.step <= chosen.step) or run.passes_over(each) or not step.ranks:
            continue
        if each not in usable.steps and step.is_whole(each):
            return (
                f"step {each.step} is another run's; to start from it, give --resume-from {step_name(each)}"
            )
        if each in usable.steps and not step.is_whole(each) and (not chosen or each > chosen):
            return f"step {each.step} was not saved by every rank"
    return ""


def describe_other_folders(listing: Listing, root: str) -> str:
    """Point out the runs inside a folder that has no checkpoint of its own, since one of them may have been meant."""
    runs = sorted(name for name in listing.folders if name.startswith(DEFAULT_PREFIX))
    if listing.steps or not runs:
        return ""
    return f"{root} has no checkpoint of its own. To resume a run inside it, name its folder, such as {root}/{runs[-1]}"
