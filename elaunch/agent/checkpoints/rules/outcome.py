"""Records how a run ended, which decides whether the next run goes on from a step that is marked as not finite."""

from elaunch.agent.checkpoints.rules.holdings import order_of
from elaunch.agent.checkpoints.rules.state import HolderState
from elaunch.agent.checkpoints.rules.survey import Survey
from elaunch.checkpoint.layout import step_name
from elaunch.checkpoint.records import CheckpointId
from elaunch.checkpoint.rules.catalog import Listing
from elaunch.checkpoint.rules.folder import WRITE_PATIENCE_S
from elaunch.checkpoint.rules.tasks import settled


async def record_stop(
    state: HolderState, survey: Survey, last: CheckpointId | None, has_failed: bool, is_stored: bool
) -> str:
    """End the run's claim. Return why the next run will not go on from the last save, or nothing."""
    lineage = state.memory.lineage
    assert lineage
    folder, has_saved = state.folder(lineage.first_run), last and last.run == lineage.run.id
    # The holder that made the claim may have died, so the first member that answers ends it too.
    first = next((peer for peer in state.members if peer in survey.inventories), None)
    if not (folder.claimed or (has_saved and first == state.own)):
        return ""
    is_current = last and (last == lineage.resumed or order_of(last)[:2] == lineage.order)
    stopped_at = last if is_current and not has_failed else None
    is_marked = last in survey.non_finite(Listing()) or last == _marked_start(state)
    matters = stopped_at and has_saved and is_stored and (is_marked or state.memory.has_diverged)
    run, patience_s = folder.claimed or lineage.run, WRITE_PATIENCE_S if matters else 0.0
    error = await settled(state.tasks.retry(lambda: folder.end_claim(run, stopped_at), patience_s))
    if not (error and matters and stopped_at):
        return ""
    return (
        f"step {stopped_at.step} is not finite, and the record that the job stopped on it without a failure is not in "
        f"storage: {str(error).rstrip('.')}. The next run goes back to the last finite step, unless you give it "
        f"--resume-from {folder.root}/{step_name(stopped_at)}."
    )


async def record_failure(state: HolderState, has_failed: bool) -> None:
    """Keep the next run from loading an earlier run's marked step on which this job has failed."""
    lineage, stored = state.memory.lineage, state.memory.status.stored
    assert lineage
    failed_on = (_marked_start(state) if has_failed else None) or lineage.failed_on
    if not failed_on or lineage.has_written(failed_on) or (stored and stored > failed_on):
        return
    folder = state.folder(lineage.first_run)
    if error := await settled(
        state.tasks.retry(lambda: folder.note_failure_from(failed_on), WRITE_PATIENCE_S)
    ):
        state.say(
            f"the failure on step {failed_on.step}, which is not finite, is not in storage: {str(error).rstrip('.')}. "
            "The next run may load that step again, unless you name an earlier one with --resume-from."
        )


def _marked_start(state: HolderState) -> CheckpointId | None:
    """Return the checkpoint that the last round loaded, if it is marked."""
    plan = state.memory.plan
    return plan.chosen if plan and any(share.non_finite for share in plan.shares) else None
