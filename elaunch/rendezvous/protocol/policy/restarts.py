"""Why a round ended, who pays for it, and whether the job goes on."""

import itertools
import os
import signal
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from elaunch.net.tree import Gap
from elaunch.rendezvous.protocol.policy.sizes import note_round, refuse_size
from elaunch.rendezvous.protocol.records import (
    Failure,
    Job,
    Member,
    Node,
    Report,
    RestartHistory,
    RoundEnd,
    Strike,
    Verdict,
)

QUICK_FAILURE_S = 10.0
QUICK_FAILURES_BEFORE_BACKOFF = 5
MAX_BACKOFF_S = 60.0
STRIKES_BEFORE_COOL_DOWN = 3
STRIKES_FORGOTTEN_AFTER_S = 600.0
MAX_STRUCK_NODES = 256
MAX_RECORDED_SPANS = 32  # of ranks in the job record, which every node gets
STOPPED_STATUS = 128 + signal.SIGTERM.value


def likeliest_cause(failures: Iterable[Failure]) -> Failure | None:
    """Picks the root cause. Clocks differ between nodes, so what a failure says counts before when it happened."""
    return min(
        failures,
        key=lambda f: (not f.fatal, f.follower, f.uncertain, f.broken_link, f.timestamp, f.rank),
        default=None,
    )


def rank_spans(ranks: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Returns the first and the last rank of each unbroken run."""
    runs = (list(run) for _, run in itertools.groupby(enumerate(sorted(ranks)), lambda p: p[1] - p[0]))
    return tuple((run[0][1], run[-1][1]) for run in runs)


def rank_ranges(ranks: Iterable[int], most_spans: int | None = None) -> str:
    """Writes ranks such as [0, 1, 2, 5] as "0-2, 5"."""
    spans = rank_spans(ranks)
    text = ", ".join(f"{first}-{last}" if first < last else str(first) for first, last in spans[:most_spans])
    rest = 0 if most_spans is None else sum(last - first + 1 for first, last in spans[most_spans:])
    return f"{text} and {rest} more" if rest else text


def name_ranks(ranks: Iterable[int] | str) -> str:
    """Returns "rank 3" or "ranks 0-2", from the ranks or from their `rank_ranges`."""
    text = ranks if isinstance(ranks, str) else rank_ranges(ranks)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def name_culprit(rank: int, role: str) -> str:
    """Returns "rank 3", or in a job of roles "rank 3 of role actor"."""
    return f"rank {rank} of role {role}" if role else f"rank {rank}"


def name_nodes(nodes: Sequence[Member | Node | Gap]) -> str:
    if len(nodes) == 1:
        return f"node {nodes[0].name}"
    names = ", ".join(node.name for node in nodes[:3])
    return f"nodes {names} and {len(nodes) - 3} more" if len(nodes) > 3 else f"nodes {names}"


def growing_cool_down_s(first_s: float, repeats: int) -> float:
    return first_s * (1 << min(repeats, 6))


def judge(job: Job, reporters: Sequence[Node], lost: Sequence[Member], ready: int, cool_down_s: float) -> Job:
    """Returns the job after a round in which every member has reported or been lost.

    `job.clock_s` is now, and `ready` nodes could enter the next round.
    """
    reports = [node.report for node in reporters if node.report]
    end = _round_end(job, reporters, reports, lost)
    if resized := refuse_size(job, end, reports, ready, cool_down_s):
        return replace(resized, phase="forming", ending=None)
    job = replace(job, sizes=note_round(job, end, reports))
    verdict = _verdict(job, end)
    ledger = replace(
        job.ledger, flapping=_strike(job.ledger.flapping, [m.name for m in lost], job, cool_down_s)
    )
    if verdict:
        return replace(job, phase="done", ending=None, last_end=replace(end, charged=False), verdict=verdict)
    if end.charged and end.failure:
        ledger = _charge(job, ledger, end.failure, cool_down_s)
    elif job.ending and job.ending.at_s - job.started_at_s >= QUICK_FAILURE_S:
        ledger = replace(ledger, quick_failures=0)
    return replace(job, phase="forming", ending=None, last_end=end, ledger=ledger)


def _round_end(
    job: Job, nodes: Sequence[Node], reports: Sequence[Report], lost: Sequence[Member]
) -> RoundEnd:
    assert job.ending
    end = RoundEnd(job.round, job.ending.reason, job.ending.detail)
    cause = likeliest_cause(report.failure for report in reports if report.failure)
    if stop := next((node.alarm for node in nodes if node.alarm and node.alarm.reason == "stop"), None):
        return RoundEnd(job.round, "stop", stop.detail)
    if end.reason in ("stop", "time_limit"):
        return end
    if not (cause and cause.fatal):
        # Workers crash when a peer goes, and that is nobody's failure.
        if lost:
            return RoundEnd(job.round, "lost", f"{name_nodes(lost)} stopped answering")
        if fenced := [node for node in nodes if node.report and node.report.outcome == "fenced"]:
            return RoundEnd(job.round, "lost", f"{name_nodes(fenced)} lost touch with the job")
        if left := [n for n in nodes if n.leaving and n.report and n.report.outcome != "succeeded"]:
            return RoundEnd(job.round, "leave", f"{name_nodes(left)} left")
        if late := [n for n in nodes if n.out_of_time and n.report and n.report.outcome == "stopped"]:
            return RoundEnd(job.round, "time_limit", f"{name_nodes(late)} reached its --time-limit")
        if end.reason != "failure" or cause is None:
            return end
    followed = (rank for report in reports for rank in report.failed_ranks if rank != cause.rank)
    stopped = (rank for report in reports for rank in report.stopped_ranks if rank != cause.rank)
    return RoundEnd(
        job.round,
        "failure",
        f"{name_culprit(cause.rank, cause.role)} on {cause.host} {cause.summary}",
        charged=True,
        failure=cause,
        followed=rank_ranges(followed, MAX_RECORDED_SPANS),
        stopped=rank_ranges(stopped, MAX_RECORDED_SPANS),
    )


def _verdict(job: Job, end: RoundEnd) -> Verdict | None:
    if end.reason == "stop":
        return Verdict("stopped", STOPPED_STATUS, end.detail)
    if end.reason == "time_limit":
        return Verdict("stopped", os.EX_TEMPFAIL, end.detail)
    if not end.charged or not end.failure:
        return None
    budget, status = job.budget, end.failure.status
    if end.failure.fatal:
        return Verdict("failed", status, end.failure.why or "a restart cannot mend this")
    if status in budget.fatal_exit_codes:
        return Verdict("failed", status, f"{status} is in --fatal-exit-codes")
    if job.restarts_left(job.clock_s):
        return None
    if not budget.max_restarts:
        return Verdict("failed", status, "--max-restarts is 0")
    within = "" if budget.window_s is None else f" within {budget.window_s:g} s"
    return Verdict(
        "failed", status, f"{budget.max_restarts} of {budget.max_restarts} restarts are spent{within}"
    )


def _charge(job: Job, ledger: RestartHistory, cause: Failure, cool_down_s: float) -> RestartHistory:
    assert job.ending
    now_s, window_s = job.clock_s, job.budget.window_s
    quick, pause_s = ledger.quick_failures, 0.0
    if job.ending.at_s - job.started_at_s >= QUICK_FAILURE_S:
        quick = 0
    elif cause.exitcode != -signal.SIGKILL:  # that comes from outside, and is no crash loop
        quick += 1
        if quick >= QUICK_FAILURES_BEFORE_BACKOFF:
            pause_s = min(growing_cool_down_s(1, quick - QUICK_FAILURES_BEFORE_BACKOFF), MAX_BACKOFF_S)
    # Blame counts only in a row: a failure that moves between nodes is the script's.
    blamed = {
        n: strike
        for n, strike in ledger.blamed.items()
        if n == cause.node or strike.count >= STRIKES_BEFORE_COOL_DOWN
    }
    return replace(
        ledger,
        restarts=ledger.restarts + 1,
        charged_at_s=()
        if window_s is None
        else (*(s for s in ledger.charged_at_s if s > now_s - window_s), now_s),
        quick_failures=quick,
        not_before_s=now_s + pause_s,
        blamed=ledger.blamed if cause.uncertain else _strike(blamed, [cause.node], job, cool_down_s),
    )


def _strike(
    strikes: dict[str, Strike], keys: Iterable[str], job: Job, cool_down_s: float
) -> dict[str, Strike]:
    now_s = job.clock_s
    strikes = {key: s for key, s in strikes.items() if s.out_until_s > now_s - STRIKES_FORGOTTEN_AFTER_S}
    for key in dict.fromkeys(keys):
        count = strikes.pop(key, Strike(0, 0)).count + 1
        repeats = count - STRIKES_BEFORE_COOL_DOWN
        strikes[key] = Strike(
            count, now_s + (growing_cool_down_s(cool_down_s, repeats) if repeats >= 0 else 0)
        )
    return dict(list(strikes.items())[-MAX_STRUCK_NODES:])
