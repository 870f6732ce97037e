"""Sees to it, as a job ends, that the next run learns of a rollback after which this one has stored nothing."""

from msgspec.structs import replace

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.state import HolderState
from elaunch.checkpoint.layout import Claim, step_name
from elaunch.checkpoint.records import WritingRun
from elaunch.checkpoint.rules import catalog
from elaunch.checkpoint.rules.folder import WRITE_PATIENCE_S
from elaunch.checkpoint.rules.tasks import settled


async def record_rollback(state: HolderState, request: m.Leave) -> str:
    """Return why the job's last rollback is not in storage and what to do about it, or nothing."""
    rollback, lineage, stored = request.rollback, state.memory.lineage, state.memory.status.stored
    if not rollback or not (lineage or state.settings.folder):
        return ""
    has_begun = lineage and rollback.run in (lineage.run.id, *lineage.run.replaces)
    if lineage and has_begun and stored and not lineage.run.passes_over(stored):
        return ""
    folder = state.folder(lineage.first_run if lineage else "")

    def new_run(listing: catalog.Listing) -> WritingRun:
        asked = replace(state.settings.request, roll_back_to=rollback.checkpoint)
        after = lineage.run.generation if lineage else 0
        run = catalog.begin_run(rollback.run, state.settings.job, (), listing, folder.root, asked, after)
        return replace(run, series=lineage.run.series, replaces=(lineage.run.id,)) if lineage else run

    async def record() -> None:
        listing = await folder.scan()
        has_gone_on = lineage and any(each.generation > lineage.run.generation for each in listing.whole())
        if not has_gone_on and not isinstance(listing.claims.get(rollback.run), Claim):
            await folder.leave_claim(lineage.run if lineage and has_begun else new_run(listing), listing)

    if not (error := await settled(state.tasks.retry(record, WRITE_PATIENCE_S))):
        return ""
    return describe_unrecorded(rollback, folder.root, str(error))


def describe_unrecorded(rollback: m.Rollback, root: str, cause: str) -> str:
    return (
        f"the rollback to step {rollback.checkpoint.step} may not be in storage: {cause.rstrip('.')}. Give the next "
        f"run a new --checkpoint-dir, and --resume-from {root}/{step_name(rollback.checkpoint)}."
    )


def join_problems(first: str, second: str) -> str:
    return f"{first} {second[0].upper()}{second[1:]}" if first and second else first or second
