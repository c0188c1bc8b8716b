"""Times of day and moments, as people write and read them."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache

from nexrun.text import quoted
from nexrun.triggers.durations import parse_duration
from nexrun.triggers.zones import DAY, parse_zone, to_datetime, to_instant

Time = str | time
Moment = str | date | datetime

_TIME = re.compile(r"(\d\d?)(?:[:.h](\d\d)(?::(\d\d))?)?\s*(?:([ap])\.?\s?m\.?)?", re.ASCII)
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[ T](.+))?", re.ASCII)
_NAMED = {"midnight": "00:00", "noon": "12:00"}


def parse_time(value: object) -> int:
    """A time of day, in milliseconds since midnight."""
    if isinstance(value, str) and len(value) <= 100 and (found := _time_of(value)) is not None:
        value = found
    if not isinstance(value, time):
        raise ValueError(
            f'{quoted(value)} is not a time of day; write "13:00", "02:00:30" or "2:30pm"'
        )
    if value.tzinfo is not None:
        raise ValueError(f"{quoted(value)} carries a zone; give it to .timezone() instead")
    return ((value.hour * 60 + value.minute) * 60 + value.second) * 1000 + value.microsecond // 1000


@lru_cache(maxsize=4096)
def _time_of(text: str) -> time | None:
    text = " ".join(text.lower().split())
    match = _TIME.fullmatch(_NAMED.get(text, text))
    if match is None or not (match[2] or match[4]):
        return None
    hour, minute, second = (int(part or 0) for part in match.group(1, 2, 3))
    if match[4]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if match[4] == "p" else 0)
    return time(hour, minute, second) if hour < 24 and minute < 60 and second < 60 else None


def parse_moment(value: object) -> date:
    """A datetime, or a date where no time of day is given."""
    found = _moment_of(" ".join(value.upper().split())) if isinstance(value, str) else value
    if found is None and isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value):
        raise ValueError(f"there is no day {quoted(value)}; write the year, the month and the day")
    if not isinstance(found, date):
        raise ValueError(
            f"{quoted(value)} is not a date and time; "
            'write the year first, as in "2027-03-01 14:30" or "2027-03-01T14:30+01:00"'
        )
    if not 1970 <= found.year <= 9000:
        raise ValueError(f"{quoted(value)} must lie between the years 1970 and 9000")
    if isinstance(found, datetime):
        # Within one zone, the two passes of a repeated hour compare as equal. Offsets do not.
        offset = found.utcoffset()
        return found.replace(tzinfo=None if offset is None else timezone(offset), fold=0)
    return found


def _moment_of(text: str) -> date | None:
    if len(text) > 100 or not (match := _DATE.fullmatch(text)):
        return None
    try:
        day = date(*map(int, match.group(1, 2, 3)))
        if match[4] is None:
            return day
        rest = match[4].replace("UTC", "Z")
        return datetime.combine(day, _time_of(rest) or time.fromisoformat(rest.replace(" ", "")))
    except ValueError:
        return None


def first_instant(moment: date, zone: tzinfo) -> int:
    whole = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
    return to_instant(whole, zone)


def last_instant(moment: date, zone: tzinfo) -> int:
    if isinstance(moment, datetime):
        return to_instant(moment, zone)
    return first_instant(moment + timedelta(days=1), zone) - 1


def parse_relative(
    text: str, zone: tzinfo, now: int, *, past: bool, end_of_day: bool = False
) -> int:
    """A moment on the command line: also "now", a time of day, or a duration from now.

    A plain date means the start of that day, unless `end_of_day` is set.
    """
    text, zone = _without_zone(re.sub(r"(?i)\s+at\s+", " ", text.strip()), zone, now)
    word = " ".join(text.lower().split())
    today = to_datetime(now, zone).date()
    named, _, rest = word.partition(" ")
    if word == "now":
        return now
    if (days := {"yesterday": -1, "today": 0, "tomorrow": 1}.get(named)) is not None:
        text = f"{today + timedelta(days=days)} {rest}"
    elif not re.fullmatch(r"\d+h\d+", word) and (clock := _time_of(word[:100])) is not None:
        instant = to_instant(datetime.combine(today, clock), zone)
        if (instant <= now) != past:
            other = today + timedelta(days=-1 if past else 1)
            instant = to_instant(datetime.combine(other, clock), zone)
        return instant
    elif re.fullmatch(r"[\d.]+ ?[a-z][a-z\d ]*", word):
        back = past or word.endswith(" ago")
        return now + round(parse_duration(word.removesuffix(" ago")) * (-1000 if back else 1000))
    return (last_instant if end_of_day else first_instant)(parse_moment(text), zone)


def _without_zone(text: str, zone: tzinfo, now: int) -> tuple[str, tzinfo]:
    """A last word may name a zone: UTC, a place, or an abbreviation that `zone` has that year."""
    rest, _, last = text.rpartition(" ")
    if not rest or not last[0].isalpha():
        return text, zone
    if last.upper() in ("UTC", "GMT", "Z"):
        return rest, UTC
    if "/" in last:
        return rest, parse_zone(last)
    for moment in (to_datetime(now + days * DAY, zone) for days in (0, 120, 240)):
        if moment.tzname() == last.upper():
            return rest, timezone(moment.utcoffset() or timedelta())
    return text, zone


def zone_text(instant: float, zone: tzinfo) -> str:
    """As in "CET", or "+05:45" where it has no letters."""
    name = to_datetime(instant, zone).tzname() or ""
    return f"UTC{name}" if name[:1] in "+-" else name


def clock_text(ms: int) -> str:
    """A time of day, with seconds and milliseconds only if it has them."""
    seconds, rest = divmod(ms, 1000)
    text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}"
    if rest or seconds % 60:
        text += f":{seconds % 60:02}"
    return f"{text}.{rest:03}" if rest else text


def moment_text(instant: int, zone: tzinfo, near: int | None = None) -> str:
    """An instant for a sentence. The date is left out if it is that of `near`."""
    moment = to_datetime(instant, zone)
    clock = clock_text(parse_time(moment.time()))
    same_day = near is not None and to_datetime(near, zone).date() == moment.date()
    return clock if same_day else f"{moment.date()} {clock}"


def iso(instant: float | None, zone: tzinfo) -> str | None:
    if instant is None:
        return None
    return to_datetime(instant, zone).isoformat(
        "T", "milliseconds" if instant % 1000 else "seconds"
    )
