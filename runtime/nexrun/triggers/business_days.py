"""Keeping a schedule to working days, or rolling it onto them. Days count from 1 January 1970."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Roll = Literal["forward", "backward"]
NextDay = Callable[[int], int | None]
"""The first matching day from that one on."""

_HORIZON_DAYS = 50 * 366
_LAST_DAY = 2**31


@dataclass(frozen=True, slots=True)
class WorkingDays:
    """A calendar as plain data, so that the scheduler needs no `holidays`."""

    name: str = ""
    first: int = 0
    flags: bytes = b""
    """1 for each working day, from `first` on. With none, Monday to Friday are."""

    def __contains__(self, day: int) -> bool:
        if not self.flags:
            return (day + 3) % 7 < 5  # 0 is a Thursday
        return 0 <= day - self.first < len(self.flags) and bool(self.flags[day - self.first])

    @property
    def span(self) -> tuple[int, int]:
        """The first and the last day that it knows."""
        return (self.first, self.first + len(self.flags) - 1) if self.flags else (-7, _LAST_DAY)


@dataclass(frozen=True, slots=True)
class BusinessRule:
    calendar: WorkingDays
    closed: frozenset[int]
    roll: Roll | None

    @property
    def span(self) -> tuple[int, int]:
        """The days whose slots are known. One at the edge may get a slot rolled from beyond it."""
        first, last = self.calendar.span
        if self.roll == "forward":
            return self._working(first, 1) + 1, last
        return first, self._working(last, -1) - 1 if self.roll else last

    def next_day(self, matching: NextDay, day: int) -> int | None:
        """The first day from `day` on that gets slots. None also if the calendar ends first."""
        first, last = self.span
        day, last = max(day, first), min(last, day + _HORIZON_DAYS)
        while (day := self._working(day, 1)) <= last:
            # Rolling forward, this day also takes the slots of the days off just before it.
            match = matching(self._working(day - 1, -1) + 1 if self.roll == "forward" else day)
            if match is None:
                return None
            day = self._working(match, -1 if self.roll == "backward" else 1)
            if day <= last and (self.roll or day == match):
                return day
        return None

    def _working(self, day: int, step: int) -> int:
        """The nearest working day in that direction, or the first day beyond the calendar."""
        first, last = self.calendar.span
        while first <= day <= last and (day not in self.calendar or day in self.closed):
            day += step
        return day
