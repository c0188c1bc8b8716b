"""Reading cron expressions as Debian's cron does, plus L, #, ? and ranges that wrap."""

import re
from functools import lru_cache
from typing import NamedTuple

from nexrun.text import did_you_mean, quoted
from nexrun.triggers.days import EVERY_DAY, LAST, MONTHS, WEEKDAYS, DayRule, Days

ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
MAX_LEN = 1000
# Made once, so that many thousands of schedules share the numbers.
_MINUTES_OF_DAY = tuple(range(0, 86_400_000, 60_000))


class Field(NamedTuple):
    name: str
    low: int
    high: int
    names: tuple[str, ...] = ()

    def value(self, given: object) -> int:
        """One number or name of this field."""
        text = str(given).strip().lower()
        for number, name in enumerate(self.names, self.low):
            if len(text) >= 3 and name.lower().startswith(text):
                return number
        if re.fullmatch(r"[0-9]{1,9}", text) and self.low <= int(text) <= self.high:
            return int(text)
        names = f' or a name such as "{self.names[1][:3].lower()}"' if self.names else ""
        raise ValueError(
            f"the {self.name} must be from {self.low} to {self.high}{names}, not {quoted(given)}"
        )


MINUTE = Field("minute", 0, 59)
HOUR = Field("hour", 0, 23)
DATE = Field("day of the month", 1, 31)
MONTH = Field("month", 1, 12, MONTHS)
WEEKDAY = Field("day of the week", 0, 7, WEEKDAYS)


class Cron(NamedTuple):
    fields: tuple[str, ...]
    days: Days
    times: tuple[int, ...]
    fixed: bool


def parse_cron(expression: object) -> Cron:
    if not isinstance(expression, str) or len(expression) > MAX_LEN:
        raise ValueError(
            f"{quoted(expression)} is not a cron expression: text of at most {MAX_LEN} characters"
        )
    text = expression.strip().lower()
    if text == "@reboot":
        raise ValueError("@reboot is an event, not a time; use .at_start()")
    if text.startswith("@") and text not in ALIASES:
        hint = did_you_mean(text, ALIASES) or f" Known: {', '.join(ALIASES)}."
        raise ValueError(f"unknown alias {quoted(expression)}.{hint}")
    fields = tuple("*" if part == "?" else part for part in ALIASES.get(text, text).split())
    if len(fields) != 5:
        seconds = '; for seconds use .every("10s")' if len(fields) > 5 else ""
        raise ValueError(
            f"{quoted(expression)} has {len(fields)} fields, but cron has 5: "
            f"minute, hour, day of the month, month, day of the week{seconds}"
        )
    minute, hour, date, month, weekday = fields
    times = times_of(expand(MINUTE, minute), expand(HOUR, hour))
    return Cron(fields, _days(date, month, weekday), times, "*" not in (minute[0], hour[0]))


@lru_cache(maxsize=4096)
def times_of(minutes: tuple[int, ...], hours: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(_MINUTES_OF_DAY[hour * 60 + minute] for hour in hours for minute in minutes)


@lru_cache(maxsize=4096)
def expand(field: Field, text: str) -> tuple[int, ...]:
    """The sorted values of a list of numbers, ranges and steps."""
    return tuple(sorted({value for item in text.split(",") for value in _item(field, item)}))


def _item(field: Field, item: str) -> list[int]:
    if field is DATE and item == "l":
        return [LAST]
    if field is DATE and (nearest := re.fullmatch(r"(l|\d\d?)w", item)):
        method = "last_day_of_month()" if nearest[1] == "l" else f"monthly_on({nearest[1]})"
        roll = '"backward"' if nearest[1] == "l" else '"forward"'
        raise ValueError(
            f"{quoted(item.upper())} is not supported; for a weekday near that date, "
            f"write .{method}.business_days(roll={roll}) in an app"
        )
    span, slash, step = item.partition("/")
    if slash and not re.fullmatch(r"0{0,8}[1-9][0-9]{0,8}", step):
        raise ValueError(f"the step of the {field.name} must be 1 or more, not {quoted(step)}")
    first, dash, last = span.partition("-")
    if span == "*":
        low, high = field.low, field.high
    else:
        low = field.value(first)
        high = field.value(last) if dash else field.high if slash else low
    size = 7 if field is WEEKDAY else field.high - field.low + 1
    values = range(low, (high if high >= low else high + size) + 1, int(step or 1))
    return [(value - field.low) % size + field.low for value in values]


@lru_cache(maxsize=4096)
def _days(date: str, month: str, weekday: str) -> Days:
    base = DayRule(expand(MONTH, month))
    dates = expand(DATE, date)
    by_weekday = []
    plain = []
    for item in weekday.split(","):
        if nth := re.fullmatch(r"(\w+)#([1-5])|(\w+)l|l(\d)", item):
            day = WEEKDAY.value(nth[1] or nth[3] or nth[4]) % 7
            by_weekday.append(base._replace(weekdays=(day,), week=int(nth[2] or LAST)))
        else:
            plain.append(item)
    if plain:
        by_weekday.append(base._replace(weekdays=expand(WEEKDAY, ",".join(plain))))
    if "*" in (date[0], weekday[0]):
        days = tuple(rule._replace(dates=dates) for rule in by_weekday)
    else:
        days = (base._replace(dates=dates), *by_weekday)
    return EVERY_DAY if EVERY_DAY[0] in days else days
