"""The page's timeline: the job's rounds, its uses of time, and a lane for each node."""

from collections.abc import Iterable, Iterator

from elaunch.report.history import History, Mark, NodeRow, Period, Round, Use
from elaunch.report.markup import Html, tag
from elaunch.text import count, duration

MAX_ROOMY_LANES = 16
MARKS = {
    "failure": ("×", "root cause"),
    "lost": ("?", "vanished"),
    "left": ("–", "left"),
    "notice": ("!", "notice"),
}
_UNITS = 10_000  # across the whole width
_THINNEST_UNITS = 12  # about a pixel, so that a short restart in a long job still shows
_NAME_EVERY = 10
_MAX_TICKS = 8
_TICK_STEPS = [
    *((size, 0.001, "ms") for size in (10, 20, 50)),
    *((size, 1, "s") for size in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30)),
    *((size, 60, "min") for size in (1, 2, 5, 10, 20, 30)),
    *((size, 3600, "h") for size in (1, 2, 3, 6, 12)),
    *((size, 86_400, "d") for size in (1, 2, 5, 10, 20, 50, 100, 1000, 10**6)),
]


def time_ticks(wall_s: float) -> Iterator[Html]:
    """Yields the labels of an axis that is so long."""
    size, unit_s, unit = next(step for step in _TICK_STEPS if step[0] * step[1] * _MAX_TICKS >= wall_s)
    for number in range(int(0.97 * wall_s / (size * unit_s)) + 1):
        left = number * size * unit_s / wall_s
        yield tag("span", f"{number * size:g} {unit}" if number else "0", style=f"left:{left:.3%}")


class Timeline:
    def __init__(self, history: History) -> None:
        self._history = history
        self._wall_s = max(history.end - history.start, 0.001)

    def draw(self) -> Html:
        history = self._history
        crowded = len(history.node_rows) > MAX_ROOMY_LANES
        return tag(
            "div.timeline",
            self._row("axis", "", time_ticks(self._wall_s)),
            self._row("rounds", "rounds", map(self._round, history.rounds)),
            self._row("job", "whole job", [self._bar(history.periods)]),
            (self._lane(node, crowded, place) for place, node in enumerate(history.node_rows)),
            self._row("axis", "", time_ticks(self._wall_s)) if crowded else "",
        )

    def _share(self, at: float) -> float:
        return min(1.0, max(0.0, (at - self._history.start) / self._wall_s))

    def _row(self, kind: str, name: str, content: Iterable[str]) -> Html:
        return tag(
            f"div.row.{kind}",
            tag("div.name", tag("span", name)),
            tag("div.track", content),
            title=name or None,
        )

    def _round(self, round: Round) -> Html:
        left, width = self._share(round.start), self._share(round.end) - self._share(round.start)
        size = f"{count(round.world_size, 'worker')} on {count(round.nodes, 'node')}"
        labels = (
            (0.3, f"round {round.number}: {size}"),
            (0.07, f"round {round.number}"),
            (0.02, str(round.number)),
        )
        label = next((text for least_width, text in labels if width > least_width), "")
        return tag(
            "a",
            label,
            href=f"#round-{round.number}",
            title=f"round {round.number}: {size}, {duration(round.end - round.start)}",
            style=f"left:{left:.3%};width:{width:.3%}",
        )

    def _lane(self, node: NodeRow, crowded: bool, place: int) -> Html:
        """Draws a node's lane. Among many, only nodes that failed, left early or had a notice get the full height."""
        eventful = any(
            mark.kind == "failure" or mark.time < self._history.end - self._slack_s for mark in node.marks
        )
        thin = crowded and not eventful
        kind = "node.thin" if thin else "node.eventful" if crowded else "node"
        if thin and self._has_room_for_name(place):
            kind += ".named"
        return self._row(
            kind, node.name, [self._bar(node.periods), *(() if thin else map(self._mark, node.marks))]
        )

    @property
    def _slack_s(self) -> float:
        """Returns how near the end a mark may be and not stand out. Without a verdict, every node has one there."""
        return 0 if self._history.state not in ("killed", "unfinished") else max(15, self._wall_s / 100)

    def _has_room_for_name(self, place: int) -> bool:
        neighbours = self._history.node_rows[place + 1 : place + 3]
        return place % _NAME_EVERY == 0 and not any(node.marks for node in neighbours if not self._slack_s)

    def _bar(self, periods: Iterable[Period]) -> Html:
        """Draws one path for each use, with later ones on top."""
        shapes: dict[Use, list[list[int]]] = {use: [] for use in (Use.WAITING, Use.PRODUCTIVE, *Use)}
        for period in periods:
            left, right = (round(self._share(at) * _UNITS) for at in (period.start, period.end))
            if period.use in (Use.STALLED, Use.STOPPING):
                right = max(right, left + _THINNEST_UNITS)
            boxes = shapes[period.use]
            if boxes and boxes[-1][0] <= left <= boxes[-1][1]:
                boxes[-1][1] = max(boxes[-1][1], right)
            elif right > left:
                boxes.append([left, right])
        paths = (
            tag(f"path.{use}", d="".join(f"M{left} 0H{right}V1H{left}z" for left, right in boxes))
            for use, boxes in shapes.items()
            if boxes
        )
        return tag("svg", paths, viewBox=f"0 0 {_UNITS} 1", preserveAspectRatio="none", aria_hidden="true")

    def _mark(self, mark: Mark) -> Html:
        return tag(
            f"a.mark.{mark.kind}",
            MARKS[mark.kind][0],
            href={"failure": f"#failure-{mark.round}", "notice": "#notices"}.get(mark.kind),
            title=mark.text,
            style=f"left:{self._share(mark.time):.3%}",
        )
