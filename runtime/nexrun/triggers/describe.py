"""A timing in plain English."""

import re
from functools import lru_cache

from nexrun.text import join_words, plural
from nexrun.triggers.cron import DATE, HOUR, MINUTE, WEEKDAY, Field, expand
from nexrun.triggers.days import EVERY_DAY, weekday_names
from nexrun.triggers.durations import format_duration
from nexrun.triggers.times import clock_text, first_instant, moment_text
from nexrun.triggers.timing import Frequency, Timing

# cron-descriptor knows names only by their first three letters. A final l is for "last".
_LONG_MONTH = re.compile(r"([a-z]{3})[a-z]+")
_LONG_WEEKDAY = re.compile(r"([a-z]{3})[a-km-z]+")


@lru_cache(maxsize=4096)
def describe(timing: Timing) -> str:
    frequency, zone = timing.frequency, timing.zone
    weekdays = timing.weekdays
    if frequency.once is not None:
        text = f"Once, at {moment_text(first_instant(frequency.once, zone), zone)}"
    elif frequency.cron:
        text = _cron(frequency)
    elif frequency.method == "weekly":
        text, weekdays = f"Every {weekday_names(weekdays or (0,))}", ()
    else:
        text = frequency.english
    if frequency.fixed and not (frequency.cron or frequency.once or frequency.untimed):
        text += f" at {join_words(map(clock_text, timing.at or frequency.times or (0,)))}"
    parts = [text]
    if weekdays:
        named = {(1, 2, 3, 4, 5): "weekdays", (0, 6): "weekends"}
        parts.append(f"on {named.get(weekdays) or weekday_names(weekdays)}")
    if (rule := timing.business) is not None:
        days = {None: "on business days", "forward": "or the next business day"}
        notes = [rule.calendar.name] if rule.calendar.name else []
        notes += [plural(len(rule.closed), "closed day")] if rule.closed else []
        within = f" ({', '.join(notes)})" if notes else ""
        parts.append(days.get(rule.roll, "or the business day before") + within)
    for label, windows in (("between", timing.between), ("not between", timing.unless_between)):
        parts += [f"{label} {clock_text(a)} and {clock_text(b)}" for a, b in windows]
    for label, moment in (("from", timing.starting), ("until", timing.until)):
        parts += [f"{label} {moment}"] if moment else []
    if timing.shift:
        parts.append(f"spread by +{format_duration(timing.shift / 1000)}")
    return ", ".join(parts)


def _cron(frequency: Frequency) -> str:
    """Times and days are described apart: a large crontab has few distinct ones of each."""
    minute, hour, date, month, weekday = frequency.cron
    if frequency.times is not None and len(frequency.times) <= 4:
        text = f"At {join_words(map(clock_text, frequency.times))}"
    else:
        text = _described(_even(MINUTE, minute), _even(HOUR, hour), "*", "*", "*")
    if frequency.days == EVERY_DAY:
        return text
    only = ""
    if re.fullmatch(r"\*/\d+", weekday):  # or it would say "every 7 days of the week"
        weekday, only = "*", f", only on {weekday_names(expand(WEEKDAY, weekday))}"
    if weekday == "*" and date.startswith("*/") and len(dates := expand(DATE, date)) <= 7:
        date = ",".join(map(str, dates))  # "every 10 days" would hide that it starts again monthly
    days = date, _LONG_MONTH.sub(r"\1", month), _LONG_WEEKDAY.sub(r"\1", weekday)
    return text + _described("0", "0", *days).removeprefix("At 00:00") + only


def _even(field: Field, text: str) -> str:
    """A step of 25 is not every 25 minutes, since it starts again each hour: list such values."""
    step = text.removeprefix("*/")
    uneven = step != text and step.isdigit() and (field.high + 1) % int(step)
    return ",".join(map(str, expand(field, text))) if uneven else text


@lru_cache(maxsize=4096)
def _described(*fields: str) -> str:
    from cron_descriptor import Options, get_description  # type: ignore[import-untyped]

    options = Options(use_24hour_time_format=True, locale_code="en_US")
    try:
        return str(get_description(" ".join(fields).upper(), options))
    except Exception:  # it knows fewer spellings than parse_cron does
        days = fields[2:] != ("*", "*", "*")
        return f", on days {' '.join(fields[2:])}" if days else f"At {' '.join(fields[:2])}"
