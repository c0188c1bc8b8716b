"""The methods that give a frequency. A task has exactly one."""

from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache, lru_cache
from itertools import islice
from typing import Self

from nexrun.tasks.builder_base import BuilderBase
from nexrun.tasks.naming import parse_name
from nexrun.tasks.usage_errors import explain_wrong_arguments
from nexrun.text import join_words, quoted
from nexrun.triggers.cron import DATE, HOUR, MINUTE, MONTH, WEEKDAY, expand, parse_cron, times_of
from nexrun.triggers.days import (
    ALL_MONTHS,
    LAST,
    MONTHS,
    DayRule,
    Days,
    exists,
    on_dates,
    weekday_names,
)
from nexrun.triggers.durations import Duration, duration_in_words, parse_duration
from nexrun.triggers.times import Moment, Time, parse_moment, parse_time
from nexrun.triggers.timing import Frequency
from nexrun.triggers.trigger import AtStart, Follows, OnDemand

Day = int | str
ON_DEMAND = Frequency("on_demand", "On demand", untimed=OnDemand())
_QUARTERS = (1, 4, 7, 10)
_MAX_VALUES = 10_000


@explain_wrong_arguments
class FrequencyOptions(BuilderBase):
    __slots__ = ()

    def _when(self, parse: Callable[..., Frequency], *given: object) -> Self:
        return self._add("frequency", parse, *given)

    def every(self, duration: Duration) -> Self:
        """At each whole multiple of `duration` since the Unix epoch."""
        return self._when(_every, duration)

    def every_second(self) -> Self:
        return self._when(_interval, "every_second", 1)

    def every_two_seconds(self) -> Self:
        return self._when(_interval, "every_two_seconds", 2)

    def every_five_seconds(self) -> Self:
        return self._when(_interval, "every_five_seconds", 5)

    def every_ten_seconds(self) -> Self:
        return self._when(_interval, "every_ten_seconds", 10)

    def every_fifteen_seconds(self) -> Self:
        return self._when(_interval, "every_fifteen_seconds", 15)

    def every_twenty_seconds(self) -> Self:
        return self._when(_interval, "every_twenty_seconds", 20)

    def every_thirty_seconds(self) -> Self:
        return self._when(_interval, "every_thirty_seconds", 30)

    def every_minute(self) -> Self:
        return self._when(_minutes, "every_minute", 1)

    def every_two_minutes(self) -> Self:
        return self._when(_minutes, "every_two_minutes", 2)

    def every_three_minutes(self) -> Self:
        return self._when(_minutes, "every_three_minutes", 3)

    def every_four_minutes(self) -> Self:
        return self._when(_minutes, "every_four_minutes", 4)

    def every_five_minutes(self) -> Self:
        return self._when(_minutes, "every_five_minutes", 5)

    def every_ten_minutes(self) -> Self:
        return self._when(_minutes, "every_ten_minutes", 10)

    def every_fifteen_minutes(self) -> Self:
        return self._when(_minutes, "every_fifteen_minutes", 15)

    def every_thirty_minutes(self) -> Self:
        return self._when(_minutes, "every_thirty_minutes", 30)

    def hourly(self) -> Self:
        return self._when(_hours, "hourly", "hour", "*", 0)

    def hourly_at(self, minute: int | Iterable[int], *more: int) -> Self:
        """At these minutes of each hour."""
        return self._when(_hours, "hourly_at", "hour", "*", minute, *more)

    def every_two_hours(self, minute: int = 0) -> Self:
        return self._when(_hours, "every_two_hours", "2 hours", "*/2", minute)

    def every_three_hours(self, minute: int = 0) -> Self:
        return self._when(_hours, "every_three_hours", "3 hours", "*/3", minute)

    def every_four_hours(self, minute: int = 0) -> Self:
        return self._when(_hours, "every_four_hours", "4 hours", "*/4", minute)

    def every_six_hours(self, minute: int = 0) -> Self:
        return self._when(_hours, "every_six_hours", "6 hours", "*/6", minute)

    def every_odd_hour(self, minute: int = 0) -> Self:
        return self._when(_hours, "every_odd_hour", "odd hour", "1-23/2", minute)

    def daily(self) -> Self:
        return self._when(Frequency, "daily", "Every day")

    def daily_at(self, time: Time, *more: Time) -> Self:
        return self._when(_daily, "daily_at", time, *more)

    def twice_daily(self, first: int | Time = 1, second: int | Time = 13) -> Self:
        """At two hours, or two times of day."""
        times = (f"{time}:00" if str(time).isdigit() else time for time in (first, second))
        return self._when(_daily, "twice_daily", *times)

    def weekly(self) -> Self:
        """On Sunday at 00:00, unless day methods or `at` say otherwise."""
        return self._when(_weekly, "weekly", 0, None)

    def weekly_on(self, day: Day | Iterable[Day], time: Time | None = None) -> Self:
        return self._when(_weekly, "weekly_on", day, time)

    def monthly(self) -> Self:
        return self._when(_monthly, "monthly", "month", ALL_MONTHS, None, 1)

    def monthly_on(self, day: int = 1, time: Time | None = None) -> Self:
        """On this day of each month, or on the last day of a month that is shorter."""
        return self._when(_monthly, "monthly_on", "month", ALL_MONTHS, time, day)

    def twice_monthly(self, first: int = 1, second: int = 16, time: Time | None = None) -> Self:
        return self._when(_monthly, "twice_monthly", "month", ALL_MONTHS, time, first, second)

    def last_day_of_month(self, time: Time | None = None) -> Self:
        days = (DayRule(dates=(LAST,)),)
        return self._when(_on, "last_day_of_month", "On the last day of every month", days, time)

    def quarterly(self) -> Self:
        return self._when(_monthly, "quarterly", "quarter", _QUARTERS, None, 1)

    def quarterly_on(self, day: int = 1, time: Time | None = None) -> Self:
        """On this day of January, April, July and October."""
        return self._when(_monthly, "quarterly_on", "quarter", _QUARTERS, time, day)

    def yearly(self) -> Self:
        return self._when(_yearly, "yearly", 1, 1, None)

    def yearly_on(self, month: int | str = 1, day: int = 1, time: Time | None = None) -> Self:
        return self._when(_yearly, "yearly_on", month, day, time)

    def cron(self, expression: str) -> Self:
        """Five fields or an @alias, as Debian's cron reads them."""
        return self._when(cron_frequency, expression)

    def once_at(self, moment: Moment) -> Self:
        """Once, across restarts. A moment without a zone is in the task's."""
        return self._when(lambda: Frequency("once_at", once=parse_moment(moment)))

    def at_start(self) -> Self:
        """Once for each `nexrun serve`, and not again at a reload."""
        return self._when(
            lambda: Frequency("at_start", "When the daemon starts", untimed=AtStart())
        )

    def follows(self, task: str | Iterable[str], *more: str) -> Self:
        """Once for each slot for which all these tasks have succeeded, and with that slot."""
        return self._when(_follows, task, *more)

    def on_demand(self) -> Self:
        """No slots of its own: it runs for the entries that a `Client` stores, or by hand."""
        return self._when(lambda: ON_DEMAND)


def flatten(values: Iterable[object], may_be_empty: bool = False) -> list[object]:
    """Let `f(a, b)` and `f([a, b])` mean the same."""
    flat: list[object] = []
    for value in values:
        if not isinstance(value, str | bytes) and isinstance(value, Iterable):
            flat += islice(value, _MAX_VALUES + 1)
        else:
            flat.append(value)
    if len(flat) > _MAX_VALUES:
        raise ValueError(f"a list may hold at most {_MAX_VALUES:,} values; shorten it")
    if not flat and not may_be_empty:
        raise ValueError("an empty list chooses nothing; give at least one value")
    return flat


def parse_weekdays(*days: object) -> tuple[int, ...]:
    # calendar.MONDAY is 0, which is cron's Sunday, so an enum goes by its name.
    texts = (day.name if isinstance(day, Enum) else str(day) for day in flatten(days))
    return tuple(sorted(set().union(*(expand(WEEKDAY, text) for text in texts))))


def _follows(*given: object) -> Frequency:
    for name in (names := flatten(given)):
        if not isinstance(name, str):
            raise ValueError(f"follows() takes the names of tasks, as text, not {quoted(name)}")
    parents = tuple(sorted(set(map(parse_name, names))))
    return Frequency("follows", f"After {join_words(parents)}", untimed=Follows(parents))


def _every(duration: object) -> Frequency:
    return _interval("every", parse_duration(duration))


@lru_cache(maxsize=1024)
def _interval(method: str, seconds: float) -> Frequency:
    english = f"Every {duration_in_words(seconds).removeprefix('1 ')}"
    return Frequency(method, english, fixed=False, period=round(seconds * 1000))


@cache
def _minutes(method: str, step: int) -> Frequency:
    english = f"Every {duration_in_words(step * 60).removeprefix('1 ')}"
    times = times_of(tuple(range(0, 60, step)), expand(HOUR, "*"))
    return Frequency(method, english, times=times, fixed=False)


def _hours(method: str, unit: str, hours: str, *given: object) -> Frequency:
    minutes = tuple(sorted({MINUTE.value(minute) for minute in flatten(given)}))
    past = "" if minutes == (0,) else f" at {join_words(f':{minute:02}' for minute in minutes)}"
    times = times_of(minutes, expand(HOUR, hours))
    return Frequency(method, f"Every {unit}{past}", times=times, fixed=False)


def _daily(method: str, *times: object) -> Frequency:
    return Frequency(method, "Every day", times=tuple(sorted(set(map(parse_time, flatten(times))))))


def _on(method: str, english: str, days: Days, time: object) -> Frequency:
    return Frequency(method, english, days, None if time is None else (parse_time(time),))


def _weekly(method: str, day: object, time: object) -> Frequency:
    weekdays = parse_weekdays(day)
    return _on(method, f"Every {weekday_names(weekdays)}", (DayRule(weekdays=weekdays),), time)


def _monthly(
    method: str, unit: str, months: tuple[int, ...], time: object, *on: object
) -> Frequency:
    dates = sorted({DATE.value(date) for date in flatten(on)})
    english = f"On day {join_words(map(str, dates))} of every {unit}"
    return _on(method, english, on_dates(dates, months), time)


def _yearly(method: str, month: object, day: object, time: object) -> Frequency:
    number, date = MONTH.value(month), DATE.value(day)
    named = f"{date} {MONTHS[number - 1]}"
    if not exists(number, date):
        raise ValueError(f"there is no {named}; choose a day that the month has")
    return _on(method, f"Every year on {named}", on_dates([date], (number,)), time)


def cron_frequency(expression: object) -> Frequency:
    return _cron(expression) if isinstance(expression, str) else _cron.__wrapped__(expression)


@lru_cache(maxsize=4096)
def _cron(expression: object) -> Frequency:
    fields, days, times, fixed = parse_cron(expression)
    return Frequency("cron", "", days, times, fixed, 0, None, None, fields)
