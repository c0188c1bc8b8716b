"""Where things go in the charts. Places are percentages, so that a chart fits any width."""

from collections.abc import Sequence
from datetime import tzinfo
from statistics import median
from typing import NamedTuple

from nexrun.ledger.queries import RunRow
from nexrun.operations.timeline import Segment
from nexrun.triggers.zones import DAY, to_datetime

_QUARTER_HOUR_MS = 15 * 60_000
_MIN_WIDTH_PERCENT = 0.45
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
    """From a day before now to a day after."""

    def __init__(self, now: int, zone: tzinfo) -> None:
        self._start = now - DAY
        quarters = range(
            self._start - now % _QUARTER_HOUR_MS + _QUARTER_HOUR_MS, now + DAY, _QUARTER_HOUR_MS
        )
        moments = ((self._x(instant), to_datetime(instant, zone)) for instant in quarters)
        self.ticks = [(x, at) for x, at in moments if not (at.minute or at.hour % 6)]

    def place(self, segment: Segment) -> tuple[float, float]:
        """Its left edge and its width."""
        x = min(self._x(segment.start), 100 - _MIN_WIDTH_PERCENT)
        return x, max(_MIN_WIDTH_PERCENT, round(self._x(segment.end) - x, 2))

    def _x(self, instant: int) -> float:
        return round((instant - self._start) * 50 / DAY, 2)
