"""Which days a schedule covers. croniter searches the calendar, and sees only plain dates."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache, partial
from typing import NamedTuple

from nexrun.text import join_words
from nexrun.triggers.business_days import BusinessRule

WEEKDAYS = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
LAST = -1
ALL_MONTHS = tuple(range(1, 13))
ALL_DATES = tuple(range(1, 32))
ALL_WEEKDAYS = tuple(range(7))
_MONTH_LENGTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_FIRST_DAY = datetime(1970, 1, 1)


class DayRule(NamedTuple):
    """Days that match every field. `week` picks the nth, or LAST, such weekday of its month."""

    months: tuple[int, ...] = ALL_MONTHS
    dates: tuple[int, ...] = ALL_DATES
    weekdays: tuple[int, ...] = ALL_WEEKDAYS
    week: int = 0


Days = tuple[DayRule, ...]
"""The days that match any of the rules."""

EVERY_DAY: Days = (DayRule(),)


@dataclass(frozen=True, slots=True)
class BusinessDays:
    days: Days
    rule: BusinessRule


def day_number(day: date) -> int:
    return day.toordinal() - _FIRST_DAY.toordinal()


def date_of(day: int) -> date:
    return _FIRST_DAY.date() + timedelta(days=day)


def on_dates(dates: Iterable[int], months: tuple[int, ...] = ALL_MONTHS) -> Days:
    """These dates of the month; in a month too short for one, its last day."""
    wanted = tuple(sorted(set(dates)))
    short = tuple(m for m in months if wanted[-1] > (28 if m == 2 else _MONTH_LENGTHS[m - 1]))
    return (DayRule(months, wanted), *([DayRule(short, (LAST,))] if short else []))


def only_on(days: Days, weekdays: Iterable[int]) -> Days:
    wanted = set(weekdays)
    return tuple(rule._replace(weekdays=tuple(sorted(wanted & {*rule.weekdays}))) for rule in days)


def weekday_names(weekdays: tuple[int, ...]) -> str:
    return join_words(WEEKDAYS[day] for day in sorted(weekdays, key=lambda day: (day - 1) % 7))


def exists(month: int, date: int) -> bool:
    return date <= _MONTH_LENGTHS[month - 1]


def next_day(days: Days | BusinessDays, day: int) -> int | None:
    """The first matching day from `day` on. Days count from 1 January 1970."""
    if isinstance(days, BusinessDays):
        return days.rule.next_day(partial(next_day, days.days), day)
    if days == EVERY_DAY:
        return day
    found = [match for rule in days if (match := _next_match(rule, day)) is not None]
    return min(found, default=None)


@lru_cache(maxsize=16384)
def _next_match(rule: DayRule, day: int) -> int | None:
    if not rule.weekdays or not any(exists(month, rule.dates[0]) for month in rule.months):
        return None
    if rule == DayRule(weekdays=rule.weekdays):
        return day + min((weekday - 4 - day) % 7 for weekday in rule.weekdays)  # 0 is a Thursday
    from croniter import CroniterBadDateError, croniter

    form = {0: "{}", LAST: "L{}"}.get(rule.week, f"{{}}#{rule.week}")
    fields = (
        ",".join("L" if date == LAST else str(date) for date in rule.dates),
        ",".join(map(str, rule.months)),
        ",".join(map(form.format, rule.weekdays)),
    )
    full = (rule.dates == ALL_DATES, rule.months == ALL_MONTHS, rule.weekdays == ALL_WEEKDAYS)
    pattern = " ".join("*" if all_ else field for field, all_ in zip(fields, full, strict=True))
    start = _FIRST_DAY + timedelta(days=day, minutes=-1)
    try:
        match: datetime = croniter(f"0 0 {pattern}", start, day_or=False).get_next(datetime)
    except CroniterBadDateError:
        return None
    return (match - _FIRST_DAY).days
