"""Adds up the steps and sections of a training's runs."""

from collections.abc import Iterable, Sequence

from elaunch.agent.reporting.records import SectionTotal
from elaunch.report.history import History, StepSpan


def spans_of(runs: Iterable[History]) -> list[StepSpan]:
    return [span for run in runs for round in run.rounds for span in round.steps]


def steps_in(span: StepSpan) -> float:
    return (span.end - span.start) / span.step_s


def quantile(spans: Sequence[StepSpan], share: float) -> float:
    """Returns the step time that this share of the steps does not exceed. Each step counts with its span's mean."""
    left = share * sum(map(steps_in, spans))
    for span in sorted(spans, key=lambda span: span.step_s):
        if (left := left - steps_in(span)) <= 0:
            break
    return span.step_s


def section_totals(runs: Iterable[History]) -> dict[str, SectionTotal]:
    """Returns the totals by name, the largest first."""
    totals: dict[str, SectionTotal] = {}
    for name, each in (item for run in runs for round in run.rounds for item in round.sections.items()):
        known = totals.get(name, SectionTotal(0, 0, 0))
        totals[name] = SectionTotal(
            known.calls + each.calls, known.total_s + each.total_s, max(known.longest_s, each.longest_s)
        )
    return dict(sorted(totals.items(), key=lambda item: -item[1].total_s))
