"""Time zones, as periods with a constant offset from UTC."""

import os
import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from nexrun.text import did_you_mean, quoted

DAY = 86_400_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
END = 253_370_764_800_000
"""The start of the year 9999. No slot lies beyond it, where datetime would soon overflow."""
_BLOCK_MS = 64 * DAY
_ABBREVIATION_OR_OFFSET = r"[A-Z]{2,5}|(?i:[a-z]{1,3}t|[a-z_]{0,4}[+-]_?\d.*)"


class OffsetPeriod(NamedTuple):
    """From `start` to just before `end`, wall time is the instant plus `offset`."""

    start: int
    end: int
    offset: int
    offset_before: int


def parse_zone(value: object) -> tzinfo:
    if isinstance(value, ZoneInfo | timezone):
        return value
    # pytz zones know their name, but give wrong offsets when used as a plain tzinfo.
    name = getattr(value, "zone", value)
    if not isinstance(name, str) or len(name) > 100:
        raise ValueError(f'{quoted(value)} is not a time zone; give a name such as "Europe/Berlin"')
    return _named(name.strip().replace(" ", "_"))


@lru_cache(maxsize=1024)
def _named(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError, TypeError:  # tzdata imports the name as a package
        known = _known_names()
    for key in known:
        if key.lower() == name.lower():
            return ZoneInfo(key)
    if re.fullmatch(r"(?:UTC|GMT|UCT)[+-]?0{1,2}(?::00)?", name):
        return ZoneInfo("UTC")
    if re.fullmatch(_ABBREVIATION_OR_OFFSET, name):  # the nearest spelling would be hours off
        raise ValueError(
            f"unknown time zone {quoted(name)}. Name a place, such as "
            '"Europe/Berlin": an abbreviation or an offset does not follow the clock changes.'
        )
    hint = did_you_mean(name, known) or ' Use a name such as "Europe/Berlin" or "UTC".'
    raise ValueError(f"unknown time zone {quoted(name)}.{hint}")


@cache
def _known_names() -> list[str]:
    return sorted(available_timezones())


@lru_cache(maxsize=1024)
def stored_zone(name: str) -> tzinfo:
    """The zone whose `str` this is. One that cannot be found again only affects display."""
    try:
        if name.startswith(("UTC+", "UTC-")):
            return datetime.strptime(name, "UTC%z").tzinfo or UTC
        return parse_zone(name)
    except ValueError:
        return UTC


@cache
def machine_zone() -> tzinfo:
    from tzlocal import get_localzone

    try:
        # POSIX's way to write a fixed offset, which counts westwards.
        fixed = r"(?:[A-Za-z]{3,9}|<[\w+-]{3,9}>)([+-]?)(\d\d?)(?::([0-5]\d))?"
        if found := re.fullmatch(fixed, os.environ.get("TZ", "")):
            offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
            return timezone(offset if found[1] == "-" else -offset)
        return get_localzone()
    except (KeyError, ValueError, OSError) as error:
        cause = (
            f"TZ is {quoted(name)}, which is no place" if (name := os.environ.get("TZ")) else error
        )
        raise ValueError(
            f"the machine's time zone cannot be read ({cause}); "
            'name one, as in App(timezone="Europe/Berlin") or NEXRUN_TIMEZONE=UTC'
        ) from None


def to_datetime(instant: float, zone: tzinfo) -> datetime:
    return datetime.fromtimestamp(instant / 1000, zone)


def to_instant(moment: datetime, zone: tzinfo) -> int:
    """A naive time is in `zone`; if a clock change skips it, it means the end of the gap."""
    if moment.utcoffset() is not None:
        return (moment - EPOCH) // MILLISECOND
    instant = (moment.replace(tzinfo=zone) - EPOCH) // MILLISECOND
    exists = to_datetime(instant, zone).utcoffset() == zone.utcoffset(moment.replace(tzinfo=zone))
    return instant if exists else offset_period_at(zone, instant).start


def offset_period_at(zone: tzinfo, instant: int) -> OffsetPeriod:
    for period in _offset_periods(zone, instant // _BLOCK_MS):
        if instant < period.end:
            break
    return period


def next_change(zone: tzinfo, after: int) -> OffsetPeriod | None:
    """The period that the next clock change begins, if there is one within 400 days."""
    period = offset_period_at(zone, after)
    while period.end < after + 400 * DAY:
        offset, period = period.offset, offset_period_at(zone, period.end)
        if period.offset != offset:
            return period
    return None


@lru_cache(maxsize=8192)
def _offset_periods(zone: tzinfo, block: int) -> list[OffsetPeriod]:
    """zoneinfo does not list its changes, so look at each day and bisect where two differ."""

    def offset_at(instant: int) -> int:
        return (to_datetime(instant, zone).utcoffset() or timedelta()) // MILLISECOND

    # Starting early keeps a repeated hour whole when it straddles two blocks.
    start, end = block * _BLOCK_MS - 2 * DAY, (block + 1) * _BLOCK_MS
    before = offset = offset_at(start)
    found = []
    for low in range(start, end, DAY):
        high = low + DAY
        if offset_at(high) != offset:
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if offset_at(middle) == offset else (low, middle)
            found.append(OffsetPeriod(start, high, offset, before))
            start, before, offset = high, offset, offset_at(high)
    return [*found, OffsetPeriod(start, end, offset, before)]
