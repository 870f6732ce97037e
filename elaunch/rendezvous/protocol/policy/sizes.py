"""Which numbers of nodes the script has run on or refused, and so how many the next round gets.

A script cannot say that it refuses a size. It is taken to do so when it fails early at a size that is new to the run.
"""

import math
import signal
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from elaunch.rendezvous.protocol.records import Job, Report, RoundEnd, SizeHistory, Strike
from elaunch.text import count

TRIAL_S = 300.0  # A script that shows no steps has accepted a size once it has run for this long.
# The first failure may have had another cause, so a size is tried once more after so many cool-downs.
COOL_DOWNS_BEFORE_RETRY = 20
TRIES = 2
# This bounds the job record, and the rounds that a script which fails at every size gets for free.
MAX_REMEMBERED = 16
_REFUSALS_BEFORE_DIVISORS = 3


def refused_until_s(job: Job, nodes: int) -> float:
    """Returns the time on the job's clock until which no round is to have this size."""
    strike = job.sizes.refused.get(nodes)
    if strike is None:
        return -math.inf
    return math.inf if strike.count >= TRIES else strike.out_until_s


def open_sizes(job: Job, nodes: int) -> Iterator[int]:
    """Yields the allowed sizes that so many nodes can form and that are not refused now, largest first."""
    while size := job.size.fit(nodes):
        if refused_until_s(job, size) <= job.clock_s:
            yield size
        nodes = size - 1


def size_to_grow_to(job: Job, nodes: int) -> int:
    """Returns the largest size that so many nodes can form or, if that is refused, the largest that has run.

    A running job is not stopped for the untried sizes in between. The result is 0 if there is no such size.
    """
    largest = job.size.fit(nodes)
    if refused_until_s(job, largest) <= job.clock_s:
        return largest
    known = (*job.sizes.worked, *job.sizes.ran)
    return max((n for n in known if n <= nodes and refused_until_s(job, n) <= job.clock_s), default=0)


def size_to_form(job: Job, nodes: int) -> int:
    """Returns the size of the next round, or 0 if every size that so many nodes can form is refused."""
    history, size = job.sizes, size_to_grow_to(job, nodes)
    if size == job.size.fit(nodes) or (size and history.ran[-1] <= nodes):
        return size
    # The job has lost nodes and cannot go back, so it searches downwards. Scripts mostly refuse a size that
    # does not divide their batch, and a divisor of a size that ran does.
    sizes = list(open_sizes(job, nodes))
    if len(history.refused) >= _REFUSALS_BEFORE_DIVISORS:
        sizes = [n for n in sizes if any(known % n == 0 for known in history.ran)] or sizes
    return sizes[0] if sizes else 0


def note_round(job: Job, end: RoundEnd, reports: Sequence[Report]) -> SizeHistory:
    """Returns the history after a round that did not refuse its size."""
    history, nodes = job.sizes, job.node_count
    history = replace(history, ran=_with_latest(history.ran, nodes))
    if end.reason == "restart":  # The operator may have changed the script.
        history = replace(history, refused={})
    if not _has_worked(job, reports):
        return history
    return replace(
        history,
        worked=_with_latest(history.worked, nodes),
        refused={size: strike for size, strike in history.refused.items() if size != nodes},
        shows_steps=history.shows_steps or any(report.stepped for report in reports),
    )


def refuse_size(
    job: Job, end: RoundEnd, reports: Sequence[Report], ready: int, cool_down_s: float
) -> Job | None:
    """Returns the job after a failed round that is put down to its size, or None for an ordinary failure.

    `ready` nodes could enter the next round, and must be able to form another size.
    """
    history, nodes, failure = job.sizes, job.node_count, end.failure
    known = history.worked or history.ran
    if not failure or not known or nodes in known or _has_worked(job, reports):
        return None
    if refused_until_s(job, nodes) > job.clock_s:  # It was taken for lack of another size.
        return None
    # SIGKILL comes from outside, and the user has asked that a fatal status end the job.
    if failure.exitcode == -signal.SIGKILL or failure.fatal or failure.status in job.budget.fatal_exit_codes:
        return None
    tries = history.refused.get(nodes, Strike(0, 0)).count + 1
    refused = history.refused | {nodes: Strike(tries, job.clock_s + COOL_DOWNS_BEFORE_RETRY * cool_down_s)}
    job = replace(job, sizes=replace(history, refused=refused))
    if len(refused) > MAX_REMEMBERED or not size_to_form(job, ready):
        return None
    size = f"{count(nodes, 'node')} (world size {job.world_size})"
    detail = f"{end.detail}; the script seems to refuse {size}, so the job takes another size"
    return replace(job, last_end=replace(end, charged=False, refused=True, detail=detail))


def _has_worked(job: Job, reports: Sequence[Report]) -> bool:
    assert job.ending
    if any(report.stepped for report in reports):
        return True
    return not job.sizes.shows_steps and job.ending.at_s - job.started_at_s >= TRIAL_S


def _with_latest(sizes: tuple[int, ...], latest: int) -> tuple[int, ...]:
    return (*(size for size in sizes if size != latest), latest)[-MAX_REMEMBERED:]
