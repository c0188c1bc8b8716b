"""Where things go in the charts. Places are percentages, so that a chart fits any width."""

from collections.abc import Iterable, Sequence
from datetime import datetime, tzinfo
from statistics import median
from typing import NamedTuple

from nexrun.ledger.queries import RunRow
from nexrun.operations.timeline import LAYERS, Mark, Window
from nexrun.triggers.zones import to_datetime

_QUARTER_HOUR_MS = 15 * 60_000
_TICK_MINUTES, _MAX_TICKS = (15, 60, 120, 360, 1440, 2880), 9
_MIN_BARS = 30
_ROUND_SECONDS = (
    *(digit * 10.0**power for power in range(-3, 1) for digit in (1, 2, 4, 6)),
    *(10, 20, 40, 60, 120, 240, 360, 600, 1200, 2400),
    *(hours * 3600 for hours in (1, 2, 4, 6, 12, 24)),
)


class Bar(NamedTuple):
    row: RunRow
    seconds: float
    x: float
    width: float
    height: float


class Tick(NamedTuple):
    x: float
    at: datetime
    is_minor: bool


class Plot(NamedTuple):
    bars: list[Bar]
    top: float
    median: float
    longest: float


def duration_plot(rows: Sequence[RunRow]) -> Plot | None:
    """A bar for each of these runs that has ended, with the newest on the right."""
    ended = [
        (row, max(0.0, row.finished - row.started) / 1000)
        for row in reversed(rows)
        if row.started and row.finished
    ]
    if not ended:
        return None
    longest = max(seconds for _, seconds in ended)
    top = next((size for size in _ROUND_SECONDS if size >= longest), longest)
    step = 100 / max(len(ended), _MIN_BARS)
    bars = [
        Bar(row, seconds, 100 + step * (place + 0.1), step * 0.8, max(2, 100 * seconds / top))
        for place, (row, seconds) in enumerate(ended, -len(ended))
    ]
    return Plot(bars, top, median(seconds for _, seconds in ended), longest)


class Axis:
    """Across a window of time."""

    def __init__(self, window: Window, zone: tzinfo) -> None:
        self.start, self.end = window
        self.span = self.end - self.start
        minutes = next(n for n in _TICK_MINUTES if self.span / (n * 60_000) <= _MAX_TICKS)
        first = self.start - self.start % _QUARTER_HOUR_MS + _QUARTER_HOUR_MS
        moments = ((at, to_datetime(at, zone)) for at in range(first, self.end, _QUARTER_HOUR_MS))
        self.ticks = [
            Tick(self.x(at), moment, bool(wall // minutes % 2))
            for at, moment in moments
            if not (wall := (moment.toordinal() * 24 + moment.hour) * 60 + moment.minute) % minutes
        ]

    def x(self, instant: float) -> float:
        return round((min(max(instant, self.start), self.end) - self.start) * 100 / self.span, 2)

    def paths(self, marks: Iterable[Mark]) -> dict[str, str]:
        """One SVG path for each outcome, bottom first. An element for each mark would be slow."""
        paths = dict.fromkeys(LAYERS, "")
        for mark in marks:
            paths[mark.outcome] += (
                f"M{self.x(mark.start)} 0H{self.x(mark.end)}V1H{self.x(mark.start)}z"
            )
        return {outcome: path for outcome, path in paths.items() if path}
