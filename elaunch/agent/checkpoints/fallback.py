"""When rounds keep failing right after they load a checkpoint, the one before it is tried."""

from typing import NamedTuple

from elaunch.agent.checkpoints.messages import Lineage, RoundBegan
from elaunch.checkpoint.records import CheckpointId

FAILURES = 2
RIGHT_AFTER_S = 60.0


class Fallback(NamedTuple):
    failures: int = 0
    passed_over: tuple[CheckpointId, ...] = ()


def fallback_after(
    lineage: Lineage | None, ran_s: float | None, began: RoundBegan, whole: list[CheckpointId]
) -> Fallback:
    """`ran_s` is how long the round of `lineage` ran after latest(), if it called that."""
    if began.after_hold or not lineage or not (resumed := lineage.resumed):
        return Fallback()
    if any(
        each > resumed and each not in lineage.passed_over and each not in lineage.spared for each in whole
    ):
        return Fallback()  # the job has saved since
    failures = lineage.failures
    if began.after_failure and lineage.key == (began.key[0], began.key[1] - 1) and ran_s is not None:
        failures = failures + 1 if ran_s < RIGHT_AFTER_S else 0
    if failures < FAILURES:
        return Fallback(failures, lineage.passed_over)
    if any(each < resumed for each in whole):
        return Fallback(0, (*lineage.passed_over, resumed))
    return Fallback()  # none does better, so the fault lies elsewhere
