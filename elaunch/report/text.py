"""The report for a terminal, and for programs."""

import textwrap

import msgspec

from elaunch.report import wording
from elaunch.report.history import History, Round, seconds_by_use
from elaunch.report.wording import percent
from elaunch.text import count, duration, printable

JSON_VERSION = 1


def text_of(history: History) -> str:
    wall_s = history.end - history.start
    bound = "at most " if history.goodput and not history.has_heartbeats else ""
    lines = [
        f"Job {history.job_id} (run {history.run}) {wording.outcome(history)}",
        f"Began {wording.moment(history.start)}; {duration(wall_s)}, {count(len(history.rounds), 'round')}, "
        f"{count(len(history.node_rows), 'node')}",
        "",
        f"Goodput {bound}{percent(history.goodput)}",
    ]
    for use, time_s in seconds_by_use(history.periods).items():
        if time_s:
            lines.append(f"  {use:<11}{duration(time_s):>12}{time_s / wall_s:>8.1%}  {wording.MEANINGS[use]}")
    for line in wording.statuses(history):
        lines += ["", line]
    restarts = history.restarts
    lines += ["", f"Restarts: {len(restarts)}"]
    for round in restarts:
        lines += _restart(history, round)
    if history.incidents:
        lines += ["", "Notices:"]
        lines += [
            f"  {each.kind} at {duration(max(0, each.time - history.start))}: {each.summary}"
            for each in history.incidents
        ]
    if history.notes:
        lines += ["", *(f"Note: {note}" for note in history.notes)]
    if cause := history.root_cause:
        lines += ["", f"Root cause: {wording.blame(cause)}", textwrap.indent(cause.detail, "    ")]
    return printable("\n".join(lines)).rstrip()


def _restart(history: History, round: Round) -> list[str]:
    cost = f"cost {wording.cost([round])} ({wording.cost_parts(round.cost or {})})"
    return [
        f"  round {round.number} ended at {duration(round.interrupted_at - history.start)}: {wording.cause(round)}",
        f"    {cost}; {wording.charge(round)}".rstrip("; "),
    ]


def json_of(history: History) -> str:
    summary = {
        "version": JSON_VERSION,
        "job_id": history.job_id,
        "run": history.run,
        "state": history.state,
        "status": history.status,
        "why": history.why,
        "started_at": history.start,
        "ended_at": history.end,
        "goodput": history.goodput,
        "heartbeats": history.has_heartbeats,
        "seconds": seconds_by_use(history.periods),
        "nodes": [row.name for row in history.node_rows],
        "rounds": [
            {
                "round": round.number,
                "nodes": round.nodes,
                "world_size": round.world_size,
                "started_at": round.start,
                "ended_at": round.end,
                "reason": round.ending and round.ending.reason,
                "detail": round.ending and round.ending.detail,
                "charged": bool(round.ending and round.ending.charged),
                "failure": round.failure,
                "cost_seconds": round.cost,
                "cost_is_lower_bound": round.cost is not None and not round.cost_is_complete,
            }
            for round in history.rounds
        ],
        **history.statuses,
        "root_cause": history.root_cause,
        "notices": [incident._asdict() for incident in history.incidents],
        "notes": list(map(printable, history.notes)),
    }
    return msgspec.json.format(msgspec.json.encode(summary)).decode()
