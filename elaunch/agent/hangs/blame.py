"""Which ranks of a hung round stand out. It does no I/O."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.views import RankView


def odd_ranks(views: Sequence[RankView], section: str | None = None) -> list[RankView]:
    """Returns the ranks that stand out, if any. `section` names the one that ran over its limit."""
    running = [view for view in views if view.exitcode is None]
    if len(views) == 1:
        return running
    if 0 < len(stopped := [view for view in running if view.stopped]) < len(running):
        return stopped
    # A rank that waits for others is a victim, however few do so. Under NCCL it does so by waiting for its GPU.
    suspects = [view for view in running if not (stacks.is_waiting(view) or stacks.waits_for_device(view))]
    exited = [view for view in views if view.exitcode is not None]
    if not suspects and 0 < len(exited) <= len(running):
        return exited
    if not suspects and any(view.uses_gpu for view in running):
        return []  # Each has run ahead of its GPU, so it is chance where it stopped.
    suspects = [view for view in suspects if _is_late_in(view, section)] or suspects or running
    suspects = [view for view in suspects if not _may_be_victim(view)] or suspects
    groups = stacks.group(suspects)
    if len(groups) > 1 and len(groups[0]) < len(groups[1]):
        return groups[0]
    return _odd_by_step(suspects) or (suspects if len(suspects) < len(views) else [])


def is_certain(views: Sequence[RankView], odd: Sequence[RankView]) -> bool:
    """Returns whether the odd ranks are surely to blame.

    They are not if one may be waiting for its GPU, or if they span nodes and are most of the job.
    """
    if len(views) > 1 and any(map(stacks.may_wait_for_device, odd)):
        return False
    return bool(odd) and (len({view.node for view in odd}) == 1 or len(odd) <= len(views) / 2)


def _may_be_victim(view: RankView) -> bool:
    """Returns whether the rank's main thread may be waiting for its GPU."""
    return stacks.may_wait_for_device(replace(view, threads=view.threads[:1]))


def _is_late_in(view: RankView, section: str | None) -> bool:
    """Returns whether the rank has used half of the section's limit, since ranks enter it moments apart."""
    return view.section == section and (view.section_left_s or 0) < view.section_timeout_s / 2


def _odd_by_step(views: Sequence[RankView]) -> list[RankView]:
    """Returns the one rank whose step differs from all others, or else the one that is furthest behind."""
    counts = Counter(view.step for view in views if view.step is not None)
    if len(counts) < 2 or counts.total() < len(views):
        return []
    step = min(counts, key=lambda step: (counts[step] if len(counts) == 2 else 0, step))
    return [view for view in views if view.step == step] if counts[step] == 1 else []


def explain(views: Sequence[RankView], odd: Sequence[RankView], symptom: str) -> tuple[RankView, str]:
    """Returns the rank to name, and the words that complete "rank 3 on host …"."""
    if not odd:
        running = [view for view in views if view.exitcode is None]
        groups = stacks.group(running)
        places = (
            f"all are at {stacks.where(running[0])}"
            if len(groups) == 1
            else f"they are at {len(groups)} places"
        )
        return running[0], f"hung with all the others, and no rank stands out: {symptom}; {places}"
    first, rest = odd[0], odd[1:]
    company = f", as {'do' if len(rest) > 1 else 'does'} {stacks.name_ranks(rest)}," if rest else ""
    if first.exitcode is not None:
        also = f" (so did {stacks.name_ranks(rest)})" if rest else ""
        return first, f"exited early{also} and left the others waiting: {symptom}"
    if first.stopped:
        also = f" (so {'are' if len(rest) > 1 else 'is'} {stacks.name_ranks(rest)})" if rest else ""
        return first, f"is stopped{also} at {stacks.where(first)}: {symptom}"
    return first, f"hangs{company} at {stacks.where(first)}: {symptom}"


def show_odd_first(views: Sequence[RankView], odd: Sequence[RankView], all_threads: bool) -> str:
    ranks = {view.rank for view in odd}
    others = [view for view in views if view.rank not in ranks]
    return stacks.show([*stacks.group(odd), *stacks.group(others)], all_threads)
