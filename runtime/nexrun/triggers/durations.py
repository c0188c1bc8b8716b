"""Durations: seconds, a timedelta, or text such as "1h30m"."""

import re
from datetime import timedelta
from functools import lru_cache

from nexrun.text import plural, quoted

Duration = float | str | timedelta

_MAX_SECONDS = 100 * 365 * 86400
_UNITS = (
    (604_800_000, "week", "w wk wks"),
    (86_400_000, "day", "d"),
    (3_600_000, "hour", "h hr hrs"),
    (60_000, "minute", "m min mins"),
    (1000, "second", "s sec secs"),
    (1, "millisecond", "ms msec msecs"),
)
_MILLISECONDS = {
    spelling: size
    for size, name, short in _UNITS
    for spelling in (name, name + "s", *short.split())
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*(?:(?:,\s*|and\s+)+(?=[\d.]))?", re.ASCII)


def parse_duration(value: object) -> float:
    """Seconds, from a millisecond to a hundred years."""
    seconds: float | None = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and len(value) <= 100:
        seconds = _from_text(" ".join(value.lower().split()))
    if seconds is None:
        raise ValueError(
            f"{quoted(value)} is not a duration; write a number of seconds, a timedelta, "
            'or text such as "250ms", "5m", "1h30m" or "2 days"'
        )
    if not 0.001 <= seconds <= _MAX_SECONDS:
        raise ValueError(f"the duration {quoted(value)} must be from 1 millisecond to 100 years")
    return float(seconds)


def parse_timeout(value: object) -> float:
    """A duration, or zero."""
    return 0.0 if str(value) in ("0", "0.0", "0s", "0:00:00") else parse_duration(value)


@lru_cache(maxsize=1024)
def _from_text(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text, re.ASCII):
        return float(text)
    total, position = 0.0, 0
    while (part := _PART.match(text, position)) and part[2] in _MILLISECONDS:
        total += float(part[1]) * _MILLISECONDS[part[2]]
        position = part.end()
    return total / 1000 if text and position == len(text) else None


def format_duration(seconds: float) -> str:
    """A duration for a table or a message, in at most two units: "250ms", "1.5s", "2h5m"."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms" if seconds >= 0.001 else f"{seconds * 1000:.1f}ms"
    if seconds < 59.95:
        return f"{seconds:.3g}s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    day, hour = divmod(hours, 24)
    parts = [(day, "d"), (hour, "h"), (minute, "m"), (second, "s")]
    first = next(index for index, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def duration_in_words(seconds: float) -> str:
    """A duration in its largest exact unit: "90 minutes"."""
    ms = round(seconds * 1000)
    return next(plural(ms // size, name) for size, name, _ in _UNITS if ms % size == 0)
