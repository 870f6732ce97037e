"""The report for a terminal, and for programs."""

import textwrap
from collections.abc import Iterable, Sequence

import msgspec

from elaunch.report import wording
from elaunch.report.history import History, Round, seconds_by_use
from elaunch.text import count, duration, printable

JSON_VERSION = 1


def text_of(history: History) -> str:
    parts = (
        count(len({unit.role for unit in history.units}), "role")
        if history.units
        else count(len(history.rounds), "round")
    )
    lines = [
        f"Job {history.job_id} (run {history.run}) {wording.outcome(history)}",
        f"Began {wording.moment(history.start)}; {duration(history.end - history.start)}, {parts}, "
        f"{count(len(history.node_rows), 'node')}",
        "",
        *(_roles(history) if history.units else _rounds(history)),
    ]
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


def _rounds(history: History) -> list[str]:
    lines, wall_s = [f"Goodput {wording.goodput(history)}"], history.end - history.start
    for use, time_s in seconds_by_use(history.periods).items():
        if time_s:
            lines.append(f"  {use:<11}{duration(time_s):>12}{time_s / wall_s:>8.1%}  {wording.MEANINGS[use]}")
    for line in wording.statuses(history):
        lines += ["", line]
    lines += _speed(history)
    lines += ["", f"Restarts: {len(history.restarts)}"]
    for round in history.restarts:
        lines += _restart(history, round)
    return lines


def _speed(history: History) -> list[str]:
    lines = []
    if history.earlier_runs:
        lines += [
            "",
            wording.training(history) + ":",
            *_table(wording.RUN_HEADINGS, wording.run_rows(history), "  "),
        ]
    if pace := wording.pace(history):
        lines += ["", f"Step time: {pace}"]
    if rows := wording.section_rows(history):
        lines += ["", *_table(wording.SECTION_HEADINGS, rows)]
    return lines


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], indent: str = "") -> list[str]:
    table = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def _roles(history: History) -> list[str]:
    lines = _table(wording.UNIT_HEADINGS, map(wording.unit_row, history.units))
    for unit in history.units:
        details = [f"  {line}" for line in wording.statuses(unit)]
        details += [line for round in unit.restarts for line in _restart(history, round)]
        details += [f"  {each.kind}: {each.summary}" for each in unit.incidents]
        if unit.root_cause:
            details.append(f"  failed: {wording.blame(unit.root_cause)}")
        lines += ["", f"{unit.unit}:", *details] if details else []
    return [*lines, "", f"For one unit's full report, give --run {history.units[0].job_id}."]


def _restart(history: History, round: Round) -> list[str]:
    cost = f"cost {wording.cost([round])} ({wording.cost_parts(round.cost or {})})"
    return [
        f"  round {round.number} ended at {duration(round.interrupted_at - history.start)}: {wording.cause(round)}",
        f"    {cost}; {wording.charge(round)}".rstrip("; "),
    ]


def json_of(history: History) -> str:
    return msgspec.json.format(msgspec.json.encode(_summary(history))).decode()


def _summary(history: History) -> dict[str, object]:
    return {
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
                "steps": [span._asdict() for span in round.steps],
                "saves": round.saves,
                "sections": round.sections,
            }
            for round in history.rounds
        ],
        **history.statuses,
        "root_cause": history.root_cause,
        "notices": [incident._asdict() for incident in history.incidents],
        "notes": list(map(printable, history.notes)),
        "role": history.role or None,
        "unit": history.unit or None,
        "units": list(map(_summary, history.units)),
        "earlier_runs": list(map(_summary, history.earlier_runs)),
    }
