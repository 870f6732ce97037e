"""The report as one page, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from elaunch.agent.reporting.records import Failure, RoundEnded
from elaunch.report import wording
from elaunch.report.history import History, Incident, Round, Use, seconds_by_use
from elaunch.report.markup import Html, tag
from elaunch.report.step_plot import StepPlot
from elaunch.report.timeline import MARKS, MAX_ROOMY_LANES, Timeline
from elaunch.report.wording import percent
from elaunch.text import count, duration

_MAX_OPEN_FAILURES = 5
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_STATES = ("succeeded", "failed", "stopped", "running", "killed", "unfinished")


def page_of(history: History) -> str:
    style = Html(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = tag(
        "head", _HEAD, tag("title", f"{history.job_id}: {history.state} · elaunch"), tag("style", style)
    )
    sections = _sections_of_roles(history) if history.units else _sections(history)
    body = tag(
        "main",
        _header(history),
        "" if history.units else _figures(history),
        (tag("p.note", note) for note in history.notes),
        (
            tag("section", tag("h2", title), content, id=title.lower().replace(" ", "-"))
            for title, content in sections.items()
            if content
        ),
    )
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _sections(history: History) -> dict[str, Html | Sequence[Html]]:
    return {
        "Where the time went": _uses(history),
        "Step time": _step_time(history),
        "Sections": _cells("sections", wording.SECTION_HEADINGS, wording.section_rows(history)),
        "Timeline": _timeline(history),
        "Rounds": _rounds(history),
        "Failures": _failures(history),
        "Notices": [_incident(history, incident) for incident in history.incidents],
    }


def _sections_of_roles(history: History) -> dict[str, Html | Sequence[Html]]:
    return {
        "Roles": _cells("roles", wording.UNIT_HEADINGS, list(map(wording.unit_row, history.units))),
        "Failures": [
            tag("div", tag("h3", unit.unit), found) for unit in history.units if (found := _failures(unit))
        ],
        "Notices": [
            _incident(history, each) for part in (history, *history.units) for each in part.incidents
        ],
    }


def _header(history: History) -> Html:
    state = history.state if history.state in _STATES else "unfinished"
    facts = filter(None, (history.entrypoint, f"run {history.run}", f"began {wording.moment(history.start)}"))
    cause = history.root_cause
    return tag(
        "header",
        tag("h1", tag("span", history.job_id), tag(f"span.state.is-{state}", state)),
        tag("p.quiet", " · ".join(facts)),
        tag("p", f"The job {wording.outcome(history)}.") if state != "succeeded" else "",
        (tag("p", line) for line in wording.statuses(history)),
        tag("p.cause", tag("a", "Root cause", href="#failures"), f": {wording.blame(cause)}")
        if cause
        else "",
    )


def _figures(history: History) -> Html:
    restarts, wall_s = history.restarts, history.end - history.start
    longest = max(restarts, key=lambda round: sum((round.cost or {}).values()), default=None)
    spent = sum(bool(round.ending and round.ending.charged) for round in restarts)
    sizes = sorted({round.world_size for round in history.rounds})
    workers = count(sizes[-1], "worker") if sizes else "no round formed"
    bound = "≤ " if history.goodput and not history.has_heartbeats else ""
    figures = [
        (
            "Goodput",
            bound + percent(history.goodput),
            f"{duration(seconds_by_use(history.periods)[Use.PRODUCTIVE])} productive",
        ),
        ("Wall time", duration(wall_s), count(len(history.rounds), "round")),
        ("Restarts", f"{len(restarts):,}", f"{spent:,} from the budget"),
        (
            "Lost to restarts",
            wording.cost(restarts).replace("at least", "≥") if restarts else "none",
            f"the longest {wording.cost([longest])}" if longest else "",
        ),
        ("Nodes", f"{len(history.node_rows):,}", f"{sizes[0]:,} to {workers}" if len(sizes) > 1 else workers),
    ]
    return tag(
        "dl.figures",
        (
            tag("div", tag("dt", name), tag("dd", value), tag("dd.quiet", aside))
            for name, value, aside in figures
        ),
    )


def _stack(seconds: dict[Use, float], whole_s: float) -> Html:
    return tag(
        "div.stack",
        (
            tag(f"span.{use}", title=f"{use}: {duration(time_s)}", style=f"width:{time_s / whole_s:.3%}")
            for use, time_s in seconds.items()
            if time_s
        ),
    )


def _table(kind: str, headings: Iterable[Html], rows: Iterable[Html]) -> Html:
    return tag("div.scroll", tag(f"table.{kind}", tag("thead", tag("tr", headings)), tag("tbody", rows)))


def _cells(kind: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Html]:
    """Returns a table of plain text, or nothing if it has no rows."""
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return [_table(kind, (tag("th", heading) for heading in headings), body)] if rows else []


def _step_time(history: History) -> list[Html]:
    parts = []
    if pace := wording.pace(history):
        parts += [tag("p", f"A step takes {pace}."), *StepPlot(history.runs).draw()]
    if history.earlier_runs:
        parts.append(tag("p", f"{wording.training(history)}. The plot leaves out the time between them."))
        parts += _cells("runs", wording.RUN_HEADINGS, wording.run_rows(history))
    return parts


def _uses(history: History) -> list[Html]:
    totals, wall_s = seconds_by_use(history.periods), history.end - history.start
    rows = [
        tag(
            "tr",
            tag("td.use", tag(f"i.swatch.{use}"), use.value),
            tag("td.number", duration(time_s)),
            tag("td.number", percent(time_s / wall_s)),
            tag("td.quiet.wide", wording.MEANINGS[use]),
        )
        for use, time_s in totals.items()
        if time_s
    ]
    return [_stack(totals, wall_s), tag("table.uses", tag("tbody", rows))] if rows else []


def _timeline(history: History) -> list[Html]:
    if not history.node_rows:
        return []
    totals = seconds_by_use(history.periods)
    marks = {mark.kind for row in history.node_rows for mark in row.marks}
    legend = tag(
        "p.legend",
        (tag("span", tag(f"i.swatch.{use}"), use.value) for use, time_s in totals.items() if time_s),
        (
            tag("span", tag(f"i.mark.{kind}", sign), name)
            for kind, (sign, name) in MARKS.items()
            if kind in marks
        ),
    )
    hint = "Nodes with nothing of note are drawn thin. Point at a lane for its name."
    parts = [legend, Timeline(history).draw()]
    if len(history.node_rows) > MAX_ROOMY_LANES:
        parts.append(tag("p.quiet", hint))
    return parts


def _rounds(history: History) -> list[Html]:
    if not history.rounds:
        return []
    longest_s = max((sum((round.cost or {}).values()) for round in history.rounds), default=0)
    headings = [tag("th.number", name) for name in ("Round", "Began at", "Lasted", "Nodes", "Workers")]
    rows = (
        tag(
            "tr",
            tag("td.number", str(round.number)),
            tag("td.number", duration(round.start - history.start), title=wording.moment(round.start)),
            tag("td.number", duration(max(0, round.end - round.start))),
            tag("td.number", f"{round.nodes:,}"),
            tag("td.number", f"{round.world_size:,}"),
            tag("td.wide", _ending(history, round)),
            tag("td.cost", _cost(round, longest_s)),
            id=f"round-{round.number}",
        )
        for round in history.rounds
    )
    return [_table("rounds", [*headings, tag("th", "How it ended"), tag("th", "Cost of the restart")], rows)]


def _ending(history: History, round: Round) -> Iterator[str]:
    if round.failure:
        yield tag("a", wording.cause(round), href=f"#failure-{round.number}")
    elif round.ending or round is not history.rounds[-1]:
        yield wording.cause(round)
    else:
        yield "still running" if history.state == "running" else history.why or history.state
    if round.cost is not None:
        yield tag("div.quiet", wording.charge(round))


def _cost(round: Round, longest_s: float) -> list[Html]:
    if not round.cost:
        return []
    total = tag("b", wording.cost([round]))
    return [
        tag("div.total", total, _stack(round.cost, longest_s)),
        tag("div.quiet", wording.cost_parts(round.cost)),
    ]


def _failures(history: History) -> list[Html]:
    """Returns a card for each failure, the latest first."""
    failed = [(round, round.failure) for round in reversed(history.rounds) if round.failure]
    cards = [
        _failure(
            failure,
            f"Round {round.number}",
            round.ending,
            place < _MAX_OPEN_FAILURES,
            f"failure-{round.number}",
        )
        for place, (round, failure) in enumerate(failed)
    ]
    if history.root_cause and history.root_cause not in (failure for _, failure in failed):
        cards.insert(0, _failure(history.root_cause, "Last round", None, True, None))
    return cards


def _failure(failure: Failure, when: str, ending: RoundEnded | None, shown: bool, id: str | None) -> Html:
    facts = [wording.moment(failure.time), f"pid {failure.pid}"]
    if ending and ending.followed:
        facts.append(f"ranks that failed after it: {ending.followed}")
    if ending and ending.stopped:
        facts.append(f"ranks stopped by elaunch: {ending.stopped}")
    return tag(
        "details.card",
        tag("summary", tag("b", when), wording.blame(failure)),
        tag("p.quiet", " · ".join(facts), id=id),  # a link to the inside of <details> opens it
        tag("pre", failure.detail or "It left no traceback."),
        open="" if shown else None,
    )


def _incident(history: History, incident: Incident) -> Html:
    where = f"at {duration(max(0, incident.time - history.start))}, found by {incident.node}"
    return tag(
        "details.card.warning",
        tag("summary", tag("b", incident.kind.capitalize()), incident.summary),
        tag("p.quiet", where if incident.round is None else f"Round {incident.round}, {where}"),
        tag("pre", incident.detail) if incident.detail else "",
    )
