"""Finds the stored step that a user names, and says what state a step is in."""

from elaunch.checkpoint.layout import parse_step_name, step_name
from elaunch.checkpoint.records import CheckpointError, CheckpointId, WritingRun
from elaunch.checkpoint.rules.catalog import Listing

_MAX_SUGGESTIONS = 3


def find_step(name: str, listing: Listing, root: str) -> CheckpointId:
    """Return the whole checkpoint with that step number or folder name. Of several, the job's own history wins."""
    name, passed = name.strip().rstrip("/").rpartition("/")[2], passed_over(listing)
    digits = name.replace("_", "").replace(",", "")
    if named := parse_step_name(name):
        step, found = named.step, [named] if named in listing.steps else []
    elif digits.isascii() and digits.isdecimal() and len(digits) < 20:
        step, found = int(digits), [each for each in listing.steps if each.step == int(digits)]
    else:
        raise CheckpointError(f"{name[:80]!r} is no step. Give its number, or the name of its folder.")
    if not found:
        near = sorted({each.step for each in listing.whole()}, key=lambda each: abs(each - step))
        others = ", ".join(map(str, sorted(near[:_MAX_SUGGESTIONS])))
        remedy = f"The nearest are {others}." if others else "It has no checkpoint."
        raise CheckpointError(f"{step_name(named) if named else f'step {step}'} is not in {root}. {remedy}")
    usable = [each for each in found if listing.steps[each].problem or listing.steps[each].is_whole(each)]
    if not usable:
        raise CheckpointError(f"step {step} in {root} was not saved by every rank. Name another step.")
    best = max(usable, key=lambda each: (each not in passed, each))
    if problem := listing.steps[best].problem:
        raise CheckpointError(
            f"cannot read {root}/{step_name(best)} ({problem}). Mend it, or name another step."
        )
    return best


def passed_over(listing: Listing) -> set[CheckpointId]:
    """Return the steps that a rollback or --resume-from has left out of the newest run's history."""
    runs: dict[int, WritingRun] = {
        each.generation: step.run for each, step in listing.steps.items() if step.run
    }
    series = {run.series for run in runs.values()}
    runs = {run.generation: run for run in listing.branching_runs() if run.series in series} | runs
    passed, run = set[CheckpointId](), runs[max(runs)] if runs else None
    while run and (branch := run.branch):
        is_here = branch.start in listing.steps or branch.folder is None
        passed |= {
            each for each in listing.steps if run.passes_over(each) and (each > branch.start or not is_here)
        }
        earlier = runs.get(branch.start.generation) if is_here else None
        run = earlier if earlier and earlier.generation < run.generation else None
    return passed
