"""Triggers: stateless values that give the next slot after an instant."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo

from nexrun.triggers.days import BusinessDays, Days, next_day
from nexrun.triggers.zones import DAY, END, offset_period_at

Windows = tuple[tuple[int, int], ...]
"""Sorted spans of the day, in milliseconds, with both ends inside."""

# The rarest real schedule, 29 February on a given weekday, can be 40 years apart.
_HORIZON_MS = 50 * 366 * DAY


class Trigger(ABC):
    __slots__ = ()

    @abstractmethod
    def after(self, instant: int) -> int | None:
        """The first slot strictly after `instant`."""

    @abstractmethod
    def count(self, after: int, through: int) -> int:
        """How many slots lie in (after, through], without visiting each."""

    @property
    def effective(self) -> Trigger:
        """The trigger whose slots the task's runs have."""
        return self

    def slots(self, after: int, through: float = float("inf")) -> Iterator[int]:
        slot = self.after(after)
        while slot is not None and slot <= through:
            yield slot
            slot = self.after(slot)

    def latest(self, after: int, through: int) -> int | None:
        """The last slot in (after, through], found by bisection."""
        found = None
        probe = after
        while after < through:
            slot = self.after(probe)
            if slot is not None and slot <= through:
                probe = slot if found is None else (slot + through) // 2
                found = after = slot
            else:
                through = probe
                probe = (after + through) // 2
        return found


@dataclass(frozen=True, slots=True)
class Once(Trigger):
    slot: int

    def after(self, instant: int) -> int | None:
        return self.slot if instant < self.slot else None

    def count(self, after: int, through: int) -> int:
        return int(after < self.slot <= through)


class Untimed(Trigger):
    """No slots: something other than time makes the task run."""

    __slots__ = ()

    def after(self, instant: int) -> int | None:
        return None

    def count(self, after: int, through: int) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class AtStart(Untimed):
    """The task runs when `serve` starts or, with `boot`, once in that boot."""

    boot: str | None = None


@dataclass(frozen=True, slots=True)
class OnDemand(Untimed):
    """The task runs for entries, or by hand."""


@dataclass(frozen=True, slots=True)
class Follows(Untimed):
    """The task runs when those others have succeeded. `tasks/pipelines.py` fills in the rest."""

    names: tuple[str, ...]
    shifts: tuple[int, ...] = ()
    """By how much `spread` has moved the slots of each. The task's own move by the most."""
    root: Trigger = OnDemand()

    @property
    def effective(self) -> Trigger:
        return self.root


@dataclass(frozen=True, slots=True)
class Interval(Trigger):
    """Whole multiples of `period` since the epoch."""

    period: int

    def after(self, instant: int) -> int:
        return (instant // self.period + 1) * self.period

    def count(self, after: int, through: int) -> int:
        return max(0, through // self.period - after // self.period)


@dataclass(frozen=True, slots=True)
class _Local(Trigger):
    """Slots chosen by their wall time. Within one offset period, that is plain arithmetic."""

    zone: tzinfo
    days: Days | BusinessDays
    fixed: bool

    @abstractmethod
    def _first(self, time: int, midnight: int) -> int | None:
        """The first time of day from `time` on, on a day whose time zero is at `midnight`."""

    @abstractmethod
    def _between(self, after: int, through: int, midnight: int) -> int:
        """How many times of that day lie in (after, through]."""

    def after(self, instant: int) -> int | None:
        earliest, horizon = instant + 1, min(instant + _HORIZON_MS, END)
        while earliest < horizon:
            start, end, offset, offset_before = offset_period_at(self.zone, earliest)
            wall = earliest + offset
            if self.fixed:
                # Go on from the wall time at which the change came: that takes in the times
                # that it skipped, and leaves out those that it repeats.
                resume = start + offset_before
                wall = resume if earliest == start else max(wall, resume)
            day, time = divmod(wall, DAY)
            while True:
                match = next_day(self.days, day)
                if match is None:
                    return None
                midnight = match * DAY - offset
                if midnight >= end:
                    break
                found = self._first(time if match == day else 0, midnight)
                if found is not None:
                    if midnight + found < end:
                        return max(midnight + found, start)
                    break
                day, time = match + 1, 0
            # Leap to just before that day, unless a change might soon bring back an earlier one.
            earliest = end if end - earliest < 2 * DAY else max(end, (match - 1) * DAY)
        return None

    def count(self, after: int, through: int) -> int:
        total = 0
        while (slot := self.after(after)) is not None and slot <= through:
            period = offset_period_at(self.zone, slot)
            midnight = slot - (slot + period.offset) % DAY
            # A slot at a change may make up for a skipped day, and say nothing about this one.
            day_end = slot if slot == period.start else midnight + DAY - 1
            after = min(through, period.end - 1, day_end)
            total += 1 + self._between(slot - midnight, after - midnight, midnight)
        return total


@dataclass(frozen=True, slots=True)
class Calendar(_Local):
    """Certain times of day on certain days. `fixed` times run exactly once when clocks change."""

    times: tuple[int, ...]

    def __hash__(self) -> int:
        # A sample, since there may be 1,440 times and triggers are the keys of large tables.
        return hash((self.zone, self.days, self.times[:: len(self.times) // 8 + 1]))

    def _first(self, time: int, midnight: int) -> int | None:
        index = bisect_left(self.times, time)
        return self.times[index] if index < len(self.times) else None

    def _between(self, after: int, through: int, midnight: int) -> int:
        return bisect_right(self.times, through) - bisect_right(self.times, after)


@dataclass(frozen=True, slots=True)
class LocalInterval(_Local):
    """An interval, kept to certain days and windows of the day."""

    interval: Interval
    windows: Windows

    def _first(self, time: int, midnight: int) -> int | None:
        for opens, closes in self.windows:
            found = self.interval.after(midnight + max(time, opens) - 1) - midnight
            if found <= closes:
                return found
        return None

    def _between(self, after: int, through: int, midnight: int) -> int:
        return sum(
            self.interval.count(midnight + max(after, opens - 1), midnight + min(through, closes))
            for opens, closes in self.windows
        )


@dataclass(frozen=True, slots=True)
class Bounded(Trigger):
    """Another trigger, moved by `shift` and kept from `first` through `last`."""

    inner: Trigger
    shift: int
    first: int
    last: int

    def after(self, instant: int) -> int | None:
        slot = self.inner.after(max(instant, self.first - 1) - self.shift)
        return slot + self.shift if slot is not None and slot + self.shift <= self.last else None

    def count(self, after: int, through: int) -> int:
        after, through = max(after, self.first - 1), min(through, self.last)
        return self.inner.count(after - self.shift, through - self.shift)
