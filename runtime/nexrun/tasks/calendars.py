"""Reading the arguments of `business_days`, and the calendars of the `holidays` package."""

import re
import warnings
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time
from functools import lru_cache
from typing import TYPE_CHECKING, get_args

from nexrun.errors import NexrunError, require_extra
from nexrun.tasks.frequencies import flatten
from nexrun.text import did_you_mean, join_words, quoted
from nexrun.triggers.business_days import BusinessRule, Roll, WorkingDays
from nexrun.triggers.days import day_number
from nexrun.triggers.times import parse_moment

if TYPE_CHECKING:
    from holidays import HolidayBase

_EXAMPLES = 'a country ("US"), a subdivision ("DE-BY") or a market ("NYSE")'


def parse_business_days(calendar: object, closed: object, roll: object) -> BusinessRule:
    if calendar is not None and not (isinstance(calendar, str) and len(calendar) <= 100):
        raise ValueError(f"the calendar is {_EXAMPLES}, not {quoted(calendar)}")
    if isinstance(closed, Mapping) and not closed:  # as a new holidays.US() is, until it is asked
        raise ValueError('closed= has no dates; give a list, or name a calendar as in "US"')
    working = WorkingDays() if calendar is None else _calendar(calendar.strip())
    return BusinessRule(working, frozenset(map(_day, flatten([closed], True))), _roll(roll))


def _day(given: object) -> int:
    day = parse_moment(given)
    if isinstance(day, datetime) and day.time() != time():
        raise ValueError(f"closed= takes whole days, and {quoted(given)} has a time of day")
    return day_number(day)


def _roll(given: object) -> Roll | None:
    known: tuple[Roll, ...] = get_args(Roll)
    word = str(given).strip().lower()
    found = next((roll for roll in known if word in (roll, f"{roll}s")), None)
    if found is None and given is not None:
        raise ValueError(f"roll= is 'forward', 'backward' or None, not {quoted(given)}")
    return found


@lru_cache(maxsize=1024)
def _calendar(name: str) -> WorkingDays:
    try:
        require_extra("holidays", f"the calendar {quoted(name)}", "holidays")
    except NexrunError as error:
        raise ValueError(str(error)) from None
    with warnings.catch_warnings(action="ignore"):  # of its own coming releases
        name, calendar = _find(name)
    years: dict[int, bytes] = {}
    for year in range(max(calendar.start_year, 1970), calendar.end_year + 1):
        days = range(date(year, 1, 1).toordinal(), date(year + 1, 1, 1).toordinal())
        # Some calendars say only by a warning that they lack a year, as India's does.
        with warnings.catch_warnings(record=True, action="always") as caught:
            flags = bytes([calendar.is_working_day(date.fromordinal(day)) for day in days])
        if not any(warning.category is UserWarning for warning in caught):
            years[year] = flags
        elif years:
            break
    return WorkingDays(name, day_number(date(min(years), 1, 1)), b"".join(years.values()))


def _find(name: str) -> tuple[str, HolidayBase]:
    """Also returns its name in one spelling, since that is part of the fingerprint."""
    from holidays import country_holidays, financial_holidays
    from holidays.registry import EntityLoader

    code, *rest = re.split(r"\s*[-_/]\s*", name, maxsplit=1)
    markets, countries = {*EntityLoader.get_financial_codes()}, {*EntityLoader.get_country_codes()}
    if (code := code.upper()) not in markets | countries:
        hint = did_you_mean(code, markets | countries) if len(code) <= 4 else ""
        raise ValueError(f"unknown calendar {quoted(name)}; give the code of {_EXAMPLES}.{hint}")
    make = financial_holidays if code in markets else country_holidays
    whole = make(code)
    code = code if code in markets else whole.country
    if not rest:
        return code, whole
    parts = [*whole.subdivisions, *whole.subdivisions_aliases]
    if (part := next((p for p in parts if p.casefold() == rest[0].casefold()), None)) is None:
        raise ValueError(
            f"{code} has no subdivision {quoted(rest[0])}; {_some(whole.subdivisions)}"
        )
    part = whole.subdivisions_aliases.get(part, part)
    return f"{code}-{part}", make(code, subdiv=part)


def _some(subdivisions: Iterable[str]) -> str:
    names = list(subdivisions)
    return f"it has {join_words(names)}" if names else "give its code alone"
