"""The words and figures that the text and the page share."""

import re
import time
from collections.abc import Sequence

from elaunch.agent.reporting.records import Failure
from elaunch.report.history import History, Round, Use

MEANINGS = {
    Use.PRODUCTIVE: "workers making new progress",
    Use.STALLED: "from the last progress until the workers were told to stop",
    Use.STOPPING: "workers saving and exiting",
    Use.WAITING: "for nodes, health checks, preflight or a back-off",
    Use.STARTING: "workers starting, up to their first heartbeat",
    Use.REPEATING: "steps that an earlier round had already made",
    Use.UNSEEN: "not covered by these logs, and left out of goodput",
}
_STATES = {
    "running": "is running",
    "killed": "was killed",
    "stopped": "was stopped",
    "unfinished": "is unfinished",
}


def duration(time_s: float) -> str:
    if time_s < 0.9995:
        return f"{time_s * 1000:.0f} ms"
    if time_s < 59.95:
        return f"{time_s:.1f} s"
    if round(time_s) < 3600:
        text = "{} min {} s".format(*divmod(round(time_s), 60))
    else:
        hours, minutes = divmod(round(time_s / 60), 60)
        text = f"{hours} h {minutes} min" if hours < 24 else "{} d {} h".format(*divmod(hours, 24))
    return re.sub(r" 0 \w+$", "", text)


def percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.2%}" if 0.99 < share < 1 else f"{share:.1%}"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def outcome(history: History) -> str:
    """Completes "the job …"."""
    words = _STATES.get(history.state, history.state)
    if history.state in ("running", "killed"):
        missing = ", and left no verdict" if history.state == "killed" else ""
        return f"{words}{missing}; its last sign of life was at {moment(history.end)}"
    if history.state == "unfinished":
        return f"{words}: its last node left with status {history.status} ({history.why})"
    if history.status:
        words += f" with status {history.status}"
    return f"{words}: {history.why}" if history.why else words


def checkpoint(history: History) -> str:
    assert history.checkpoint
    return f"Checkpoint: {history.checkpoint.describe(memory_is_gone=history.state != 'running')}"


def cause(round: Round) -> str:
    if round.ending:
        return round.ending.detail
    return blame(round.failure) if round.failure else "these logs do not say why it ended"


def blame(failure: Failure) -> str:
    return f"rank {failure.rank} on {failure.node} {failure.summary}"


def cost(rounds: Sequence[Round]) -> str:
    """Of the restarts after these rounds."""
    total = duration(sum(time_s for round in rounds for time_s in (round.cost or {}).values()))
    return total if all(round.cost_is_complete for round in rounds) else f"at least {total}"


def cost_parts(cost: dict[Use, float]) -> str:
    return ", ".join(f"{use} {duration(time_s)}" for use, time_s in cost.items() if time_s >= 0.0005)


def charge(round: Round) -> str:
    return "" if not round.ending else "spent a restart" if round.ending.charged else "no restart spent"
