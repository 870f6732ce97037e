"""The page's plot of step time, over all runs of a training, with what happened to it marked."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from elaunch.report import speed, wording
from elaunch.report.history import History, Round, StepSpan
from elaunch.report.markup import Html, tag
from elaunch.report.timeline import time_ticks
from elaunch.text import count

_WIDTH, _HEIGHT = 1000, 200  # A unit is about a pixel.
_SAVE_HEIGHT = 8
_HOVER_WIDTH = 8
_MAX_GRID_LINES = 5
_HEADROOM = 3  # The axis ends at so many times the slowest tenth's step time, so that one long pause flattens nothing.
_KINDS = {
    "restart": "restart",
    "resize": "resize",
    "rerun": "new run",
    "notice-line": "notice",
    "save": "save",
}


class _Event(NamedTuple):
    kind: str
    share: float  # of the width
    text: str


class StepPlot:
    """Puts the runs side by side, without the time between them. Some round must have steps."""

    def __init__(self, runs: Sequence[History]) -> None:
        self._runs = runs
        *self._offsets_s, wall_s = itertools.accumulate((run.end - run.start for run in runs), initial=0.0)
        self._wall_s = max(wall_s, 0.001)
        self._lines = [
            self._coarse(number, round.steps) for number, run in enumerate(runs) for round in run.rounds
        ]
        spans = [span for line in self._lines for _, _, span in line]
        # A long step is one step of many, but it counts here for the time that it took.
        by_time = sorted(spans, key=lambda span: span.step_s)
        elapsed = list(itertools.accumulate(span.end - span.start for span in by_time))
        high_s = next(
            span.step_s for span, at in zip(by_time, elapsed, strict=True) if at >= 0.9 * elapsed[-1]
        )
        self._slowest_s = by_time[-1].step_s
        self._grid_s = _round_up(min(self._slowest_s, _HEADROOM * high_s) * 1.05 / _MAX_GRID_LINES)
        self._top_s = self._grid_s * (int(min(self._slowest_s, _HEADROOM * high_s) * 1.05 / self._grid_s) + 1)

    def draw(self) -> list[Html]:
        events, saves = list(self._events()), self._saves()
        kinds = {event.kind for event in events} | ({"save"} if saves else set())
        legend = (
            tag("span", tag(f"i.swatch.{kind}"), name) for kind, name in _KINDS.items() if kind in kinds
        )
        levels_s = [self._grid_s * number for number in range(round(self._top_s / self._grid_s) + 1)]
        labels = (
            tag("span", _label(level_s), style=f"bottom:{level_s / self._top_s:.2%}") for level_s in levels_s
        )
        picture = tag(
            "svg",
            tag("path.grid", d="".join(f"M0 {self._y(level_s)}H{_WIDTH}" for level_s in levels_s[1:])),
            tag("path.saves", d="".join(f"M{x} {_HEIGHT}v-{_SAVE_HEIGHT}" for x in saves)) if saves else "",
            tag("path.pace", d="".join(map(self._path, self._lines))),
            self._hovers(),
            viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
            preserveAspectRatio="none",
            role="img",
            aria_label="The time of a step, over the whole training",
        )
        marks = (tag(f"span.event.{e.kind}", title=e.text, style=f"left:{e.share:.3%}") for e in events)
        parts = [
            tag("p.legend", legend),
            tag("div.row.plot", tag("div.name", labels), tag("div.track", picture, marks)),
            tag("div.row.axis", tag("div.name"), tag("div.track", time_ticks(self._wall_s))),
        ]
        if self._slowest_s > self._top_s:
            parts.append(
                tag("p.quiet", f"The line is cut at the top. It reaches {wording.brief(self._slowest_s)}.")
            )
        return parts

    def _share(self, number: int, at: float) -> float:
        run = self._runs[number]
        return (self._offsets_s[number] + min(max(at, run.start), run.end) - run.start) / self._wall_s

    def _y(self, step_s: float) -> str:
        return f"{_HEIGHT * (1 - min(1, step_s / self._top_s)):.1f}"

    def _coarse(self, number: int, spans: Sequence[StepSpan]) -> list[tuple[float, float, StepSpan]]:
        """Returns spans with their left and right edges. Those that end within the same two units are merged."""
        merged = []
        for _, group in itertools.groupby(
            spans, key=lambda span: int(self._share(number, span.end) * _WIDTH / 2)
        ):
            same = list(group)
            step_s = sum(span.end - span.start for span in same) / sum(map(speed.steps_in, same))
            left, right = (self._share(number, at) * _WIDTH for at in (same[0].start, same[-1].end))
            merged.append((left, right, StepSpan(same[0].start, same[-1].end, same[-1].step, step_s)))
        return merged

    def _path(self, line: Sequence[tuple[float, float, StepSpan]]) -> str:
        return "".join(
            f"{'L' if place else 'M'}{left:.1f} {self._y(span.step_s)}H{max(right, left + 0.5):.1f}"
            for place, (left, right, span) in enumerate(line)
        )

    def _hovers(self) -> Iterator[Html]:
        """Yields areas that tell the step and its time when they are pointed at."""
        for line in self._lines:
            for _, group in itertools.groupby(line, key=lambda each: int(each[1] / _HOVER_WIDTH)):
                same = list(group)
                left, right, slowest = (
                    same[0][0],
                    same[-1][1],
                    max((s for *_, s in same), key=lambda s: s.step_s),
                )
                text = f"step {slowest.step:,}: {wording.brief(slowest.step_s)}, at {wording.moment(slowest.end)}"
                size = {"x": f"{left:.1f}", "width": f"{max(right - left, 1):.1f}", "height": str(_HEIGHT)}
                yield tag("rect", tag("title", text), **size)

    def _saves(self) -> list[int]:
        times = ((n, at) for n, run in enumerate(self._runs) for each in run.rounds for at in each.saves)
        return sorted({round(self._share(number, at) * _WIDTH) for number, at in times})

    def _events(self) -> Iterator[_Event]:
        before: Round | None = None
        for number, run in enumerate(self._runs):
            if number:
                text = f"run {run.run} began at {wording.moment(run.start)}"
                yield _Event("rerun", self._share(number, run.start), text)
            for place, each in enumerate(run.rounds):
                why = f": {wording.cause(before)}" if before and place else ""
                if before and before.world_size != each.world_size:
                    text = f"from {before.world_size:,} to {count(each.world_size, 'worker')}{why}"
                    yield _Event("resize", self._share(number, each.start), text)
                elif place:
                    yield _Event("restart", self._share(number, each.start), f"round {each.number}{why}")
                before = each
            for incident in run.incidents:
                yield _Event(
                    "notice-line", self._share(number, incident.time), f"{incident.kind}: {incident.summary}"
                )


def _round_up(value: float) -> float:
    """Returns the next of 1, 2, 5, 10, 20 and so on."""
    steps = (digit * 10.0**power for power in itertools.count(-9) for digit in (1, 2, 5))
    return next(step for step in steps if step >= value)


def _label(time_s: float) -> str:
    return "0" if not time_s else f"{time_s:g} s" if time_s >= 1 else f"{time_s * 1000:g} ms"
