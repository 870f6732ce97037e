"""The words and figures that the text and the page share."""

import time
from collections.abc import Sequence

from elaunch.agent.reporting.records import Failure
from elaunch.rendezvous.protocol.policy.restarts import name_culprit
from elaunch.report import speed
from elaunch.report.history import History, Round, Use
from elaunch.text import duration

MEANINGS = {
    Use.PRODUCTIVE: "workers making new progress",
    Use.STALLED: "from the last progress until the workers were told to stop",
    Use.STOPPING: "workers saving and exiting",
    Use.WAITING: "for nodes, their checks or a back-off",
    Use.STARTING: "workers starting, up to their first heartbeat",
    Use.REPEATING: "steps that an earlier round had already made",
    Use.UNSEEN: "not covered by these logs, and left out of goodput",
}
UNIT_HEADINGS = ("Unit", "State", "Time", "Goodput", "Restarts", "Lost to restarts")
RUN_HEADINGS = ("Run", "Began", "Time", "State", "Steps", "Step time", "Goodput")
SECTION_HEADINGS = ("Section", "Time", "Share", "Calls", "Mean", "Longest")
_STATES = {
    "running": "is running",
    "killed": "was killed",
    "stopped": "was stopped",
    "unfinished": "is unfinished",
}


def percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.2%}" if 0.99 < share < 1 else f"{share:.1%}"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def outcome(history: History) -> str:
    """Returns the words that follow "the job"."""
    words = _STATES.get(history.state, history.state)
    if history.state in ("running", "killed"):
        missing = ", and left no verdict" if history.state == "killed" else ""
        return f"{words}{missing}; its last sign of life was at {moment(history.end)}"
    if history.state == "unfinished":
        return f"{words}: its last node left with status {history.status} ({history.why})"
    if history.status:
        words += f" with status {history.status}"
    return f"{words}: {history.why}" if history.why else words


def goodput(history: History) -> str:
    return ("at most " if history.goodput and not history.has_heartbeats else "") + percent(history.goodput)


def unit_row(unit: History) -> tuple[str, ...]:
    """Returns the cells under `UNIT_HEADINGS`. A unit without a verdict was stopped by its job."""
    state = "stopped" if unit.state == "unfinished" else unit.state
    lost = cost(unit.restarts) if unit.restarts else "-"
    return unit.unit, state, duration(unit.end - unit.start), goodput(unit), str(len(unit.restarts)), lost


def brief(time_s: float) -> str:
    """Returns a duration that may be far below a second."""
    return f"{time_s * 1000:.2g} ms" if 0.0001 <= time_s < 0.00995 else duration(time_s)


def training(history: History) -> str:
    return f"This training has had {len(history.runs):,} runs in one folder of checkpoints"


def run_rows(history: History) -> list[tuple[str, ...]]:
    """Returns the cells under `RUN_HEADINGS`."""
    rows: list[tuple[str, ...]] = []
    for run in history.runs:
        spans = speed.spans_of([run])
        steps = f"up to {spans[-1].step:,}" if spans else "-"
        step_time = brief(speed.quantile(spans, 0.5)) if spans else "-"
        rows.append(
            (
                run.run,
                moment(run.start),
                duration(run.end - run.start),
                run.state,
                steps,
                step_time,
                goodput(run),
            )
        )
    return rows


def pace(history: History) -> str:
    if not (spans := speed.spans_of(history.runs)):
        return ""
    usual_s, slow_s = speed.quantile(spans, 0.5), speed.quantile(spans, 0.9)
    return f"{brief(usual_s)} at the median, and {brief(slow_s)} or more for a tenth of the steps"


def section_rows(history: History) -> list[tuple[str, ...]]:
    """Returns the cells under `SECTION_HEADINGS`, for all runs of the training."""
    wall_s = sum(run.end - run.start for run in history.runs)
    return [
        (
            " ".join(name.split()),
            brief(each.total_s),
            percent(each.total_s / wall_s if wall_s else None),
            f"{each.calls:,}",
            brief(each.total_s / each.calls),
            brief(each.longest_s),
        )
        for name, each in speed.section_totals(history.runs).items()
    ]


def statuses(history: History) -> list[str]:
    is_over = history.state != "running"
    return [
        f"{name.capitalize()}: {each.describe(is_over)}" for name, each in history.statuses.items() if each
    ]


def cause(round: Round) -> str:
    if round.ending:
        return round.ending.detail
    return blame(round.failure) if round.failure else "these logs do not say why it ended"


def blame(failure: Failure) -> str:
    return f"{name_culprit(failure.rank, failure.role)} on {failure.node} {failure.summary}"


def cost(rounds: Sequence[Round]) -> str:
    """Describes the total cost of the restarts after these rounds."""
    total = duration(sum(time_s for round in rounds for time_s in (round.cost or {}).values()))
    return total if all(round.cost_is_complete for round in rounds) else f"at least {total}"


def cost_parts(cost: dict[Use, float]) -> str:
    return ", ".join(f"{use} {duration(time_s)}" for use, time_s in cost.items() if time_s >= 0.0005)


def charge(round: Round) -> str:
    return "" if not round.ending else "spent a restart" if round.ending.charged else "no restart spent"
