"""When rounds keep failing right after they load a checkpoint, the one before it is tried.

A failure counts only if the checkpoint could be its cause: not if it could not be read (promise 1), and not while
one node takes all the blame and can still be made to sit out.
"""

from typing import NamedTuple

from elaunch.agent.checkpoints.rules.messages import Lineage, RoundBegan, Work
from elaunch.checkpoint.records import CheckpointId
from elaunch.rendezvous.protocol.policy.restarts import STRIKES_BEFORE_COOL_DOWN

FAILURES = 2
RIGHT_AFTER_S = 60.0


class Fallback(NamedTuple):
    failures: tuple[str, ...] = ()
    passed_over: tuple[CheckpointId, ...] = ()


def count_failures(lineage: Lineage, works: list[Work], began: RoundBegan) -> tuple[str, ...]:
    """Return where the rounds failed that loaded `lineage.resumed`, with the round that has just ended."""
    ran_s = [work.ran_s for work in works if work.ran_s is not None]
    if began.failed_on is None or lineage.key != (began.key[0], began.key[1] - 1):
        return lineage.failures
    if not ran_s or any(work.had_trouble for work in works):
        return lineage.failures
    return (*lineage.failures, began.failed_on) if max(ran_s) < RIGHT_AFTER_S else ()


def blames_checkpoint(failures: tuple[str, ...], can_lose_one: bool) -> bool:
    may_be_the_node = can_lose_one and len(set(failures)) == 1 and failures[0] != ""
    return len(failures) >= (STRIKES_BEFORE_COOL_DOWN + 1 if may_be_the_node else FAILURES)


def fallback_after(
    lineage: Lineage, works: list[Work], began: RoundBegan, can_lose_one: bool, whole: list[CheckpointId]
) -> Fallback:
    if began.after_hold or not (resumed := lineage.resumed):
        return Fallback()
    if any(
        each > resumed and each not in lineage.passed_over and each not in lineage.spared for each in whole
    ):
        return Fallback()  # the job has saved since
    failures = count_failures(lineage, works, began)
    if not blames_checkpoint(failures, can_lose_one):
        return Fallback(failures, lineage.passed_over)
    if any(each < resumed for each in whole):
        return Fallback((), (*lineage.passed_over, resumed))
    return Fallback()  # none does better, so the fault lies elsewhere
