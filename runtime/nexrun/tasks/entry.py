"""An entry, from the keywords of `Client.schedule` to what is stored; and its slots."""

import json
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from math import isfinite
from typing import Any, NamedTuple
from uuid import UUID

from nexrun.errors import ScheduleError
from nexrun.tasks.frequencies import cron_frequency
from nexrun.text import join_words, quoted
from nexrun.triggers.describe import describe
from nexrun.triggers.durations import duration_in_words, parse_duration, parse_timeout
from nexrun.triggers.times import first_instant, moment_text, parse_moment
from nexrun.triggers.timing import Timing, resolve
from nexrun.triggers.trigger import Bounded, Interval, Trigger
from nexrun.triggers.zones import END, parse_zone, stored_zone

MAX_KEY_LEN = 200
MAX_ARGUMENTS_BYTES = 256 * 1024
MAX_DEPTH = 100
KEYWORDS = ("key", "args", "kwargs", "at", "delay", "cron", "every", "timezone", "expires")
NO_ARGUMENTS = "[[],{}]"

_EVERY = "every "
_CONTROL = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")
_SCALARS = frozenset((str, int, bool, type(None)))
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class NewEntry(NamedTuple):
    key: str
    due: float
    """Its first slot. Parts of a millisecond are kept, so that it starts neither early nor late."""
    arguments: str
    """JSON: a list of the positional arguments and the keyword arguments."""
    schedule: str
    """A cron expression, "every " and milliseconds, or empty for a one-off entry."""
    zone: str
    """Empty for its task's."""
    expires_ms: int
    """0 for never."""


def parse_entry(
    now: float,
    key: object = None,
    args: object = (),
    kwargs: object = None,
    at: object = None,
    delay: object = None,
    cron: object = None,
    every: object = None,
    timezone: object = None,
    expires: object = None,
) -> NewEntry:
    try:
        zone = None if timezone is None else _named_zone(timezone)
        due, schedule = now, ""
        if not (at is None and delay is None and cron is None and every is None):
            due, schedule = _when(now, zone, at, delay, cron, every)
        return NewEntry(
            # Keys that grow with time are added at the end of the index, which is quickest.
            f"{int(now):x}{os.urandom(8).hex()}" if key is None else parse_key(key),
            due,
            _arguments(args, kwargs),
            schedule,
            str(zone or ""),
            0 if expires is None else round(parse_duration(expires) * 1000),
        )
    except ValueError as error:
        raise ScheduleError(str(error)) from None


def parse_key(key: object) -> str:
    if type(key) is int or isinstance(key, UUID):
        return str(key)
    if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_LEN or _CONTROL.search(key):
        raise ScheduleError(
            f"{quoted(key)} is not a key; give text of 1 to {MAX_KEY_LEN} characters, on one line"
        )
    return str.__str__(key)


def trigger_of(schedule: str, zone: str, slot: int) -> Trigger:
    """Of a repeating entry. `slot` is any of its slots."""
    if schedule.startswith(_EVERY):
        period = int(schedule.removeprefix(_EVERY))
        return Bounded(Interval(period), slot % period, 0, END)
    return _cron(schedule, zone)[1]


def in_english(schedule: str, zone: tzinfo, slot: int) -> str:
    if schedule.startswith(_EVERY):
        period = duration_in_words(int(schedule.removeprefix(_EVERY)) / 1000)
        return f"Every {period.removeprefix('1 ')}"
    if schedule:
        return f"{describe(_cron(schedule, 'UTC')[0])} ({zone})"
    return f"Once, at {moment_text(slot // 1000 * 1000, zone)} ({zone})"


def _when(
    now: float, zone: tzinfo | None, at: object, delay: object, cron: object, every: object
) -> tuple[float, str]:
    if (at, delay, cron, every).count(None) < 3:
        given = {"at": at, "delay": delay, "cron": cron, "every": every}
        names = join_words(name for name, value in given.items() if value is not None)
        raise ValueError(f"{names} each say when it runs; give only one")
    if delay is not None:
        return now + parse_timeout(delay) * 1000, ""
    if every is not None:
        period = round(parse_duration(every) * 1000)
        return int(now) + period, f"{_EVERY}{period}"
    if at is not None:
        if type(at) is datetime and at.tzinfo and 1970 < at.year < 9000:  # quickly, for batches
            return at.timestamp() * 1000, ""
        moment = parse_moment(at)
        if zone is None and getattr(moment, "tzinfo", None) is None:
            raise ValueError(
                f"the time {moment} has no time zone; give one with it, or as timezone"
            )
        part_of_ms = moment.microsecond % 1000 / 1000 if isinstance(moment, datetime) else 0
        return max(1, first_instant(moment, zone or UTC) + part_of_ms), ""
    schedule = " ".join(cron_frequency(cron).cron)
    if zone is None:
        raise ValueError('a cron schedule needs a timezone, such as "Europe/Berlin" or "UTC"')
    return _first_slot(schedule, str(zone), int(now) // 1000 * 1000), schedule


@lru_cache(maxsize=4096)
def _cron(schedule: str, zone: str) -> tuple[Timing, Trigger]:
    # `stored_zone` would take a zone that this machine lacks for UTC.
    found = stored_zone(zone) if zone.startswith("UTC") else parse_zone(zone)
    return resolve(Timing(cron_frequency(schedule), found))


@lru_cache(maxsize=256)
def _first_slot(schedule: str, zone: str, after: int) -> int:
    return _cron(schedule, zone)[1].after(after) or END


def _named_zone(given: object) -> tzinfo:
    zone = parse_zone(given)
    if str(stored_zone(str(zone))) != str(zone):
        raise ValueError(f'the time zone {zone} cannot be stored; name one such as "Europe/Berlin"')
    return zone


def _arguments(args: Any, kwargs: Any) -> str:
    if not isinstance(args, list | tuple):
        raise ValueError(f"args is a list, such as [17], not {quoted(args)}")
    if not (kwargs is None or isinstance(kwargs, Mapping)):
        raise ValueError(f'kwargs is a dict, such as {{"full": True}}, not {quoted(kwargs)}')
    if not (args or kwargs):
        return NO_ARGUMENTS
    _check_json(args, "args", 0)
    if kwargs:
        _check_json(kwargs := dict(kwargs), "kwargs", 0)
    text = _to_json((args, kwargs or {}))
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise ValueError("the arguments hold text that is not valid Unicode; correct it") from None
    if size > MAX_ARGUMENTS_BYTES:
        raise ValueError(
            f"the arguments take {size:,} bytes, and the limit is {MAX_ARGUMENTS_BYTES:,}; "
            "store the data elsewhere, and pass its id"
        )
    return text


def _check_json(value: object, path: str, depth: int) -> None:
    """Refuse what would not come back equal."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the arguments are nested more than {MAX_DEPTH} deep; flatten them")
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            if (kind := type(item)) not in _SCALARS and not (kind is float and isfinite(item)):
                _check_json(item, f"{path}[{index}]", depth + 1)
    elif isinstance(value, dict):
        for name, item in value.items():
            if not isinstance(name, str):
                raise ValueError(f"{path} has the key {quoted(name)}; JSON's keys must be text")
            if type(item) not in _SCALARS:
                _check_json(item, f"{path}[{quoted(name)}]", depth + 1)
    elif not (isinstance(value, str | int) or (isinstance(value, float) and isfinite(value))):
        raise ValueError(
            f"{path} is {quoted(value)}, which JSON cannot hold; "
            "use text, finite numbers, booleans, None, lists and dicts"
        )
