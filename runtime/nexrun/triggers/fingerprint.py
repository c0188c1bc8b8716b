"""A schedule in the ledger: the digest by which a change is noticed, and the schedule as JSON."""

import json
from datetime import tzinfo
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from nexrun.triggers.business_days import BusinessRule, WorkingDays
from nexrun.triggers.days import BusinessDays, DayRule
from nexrun.triggers.trigger import (
    AtStart,
    Bounded,
    Calendar,
    Follows,
    Interval,
    LocalInterval,
    Once,
    OnDemand,
    Trigger,
)
from nexrun.triggers.zones import stored_zone

# These names and fields are part of the ledger's format. Were one to change, an upgrade would
# take every such schedule for new, and catch nothing up.
_STORED_AS: dict[type, tuple[str, tuple[str, ...]]] = {
    Once: ("Once", ("slot",)),
    AtStart: ("AtStart", ("boot",)),
    OnDemand: ("OnDemand", ()),
    Follows: ("Follows", ("names", "shifts")),
    Interval: ("Interval", ("period",)),
    Calendar: ("Calendar", ("zone", "days", "fixed", "times")),
    LocalInterval: ("LocalInterval", ("zone", "days", "fixed", "interval", "windows")),
    Bounded: ("Bounded", ("inner", "shift", "first", "last")),
    DayRule: ("DayRule", ("months", "dates", "weekdays", "week")),
    BusinessDays: ("BusinessDays", ("days", "rule")),
    BusinessRule: ("BusinessRule", ("calendar", "closed", "roll")),
    WorkingDays: ("WorkingDays", ("name",)),  # so that new holidays are no new schedule
}


@lru_cache(maxsize=4096)
def fingerprint(trigger: Trigger) -> str:
    return blake2b(_text(trigger).encode(), digest_size=8).hexdigest()


def to_json(trigger: Trigger) -> str:
    return json.dumps(_plain(trigger), separators=(",", ":"))


@lru_cache(maxsize=256)
def from_json(
    text: str, expected_fingerprint: str, calendar: WorkingDays | None = None
) -> Trigger | None:
    """None if it does not come back the same, as with a zone that has no name.

    Only a calendar's name is stored. Unless it is that of `calendar`, it has no holidays.
    """
    trigger: Trigger = _rebuilt(json.loads(text), calendar)
    return trigger if fingerprint(trigger) == expected_fingerprint else None


def _plain(value: object) -> object:
    if type(value) in _STORED_AS:
        name, fields = _STORED_AS[type(value)]
        return {name: [_plain(getattr(value, field)) for field in fields]}
    if isinstance(value, tzinfo):
        return {"zone": str(value)}
    if type(value) is tuple and value and type(value[0]) is DayRule:
        return list(map(_plain, value))
    return {"set": sorted(value)} if isinstance(value, frozenset) else value


def _rebuilt(value: Any, calendar: WorkingDays | None) -> Any:
    if isinstance(value, dict):
        [(name, content)] = value.items()
        if name == "zone":
            return stored_zone(content)
        if name == "set":
            return frozenset(content)
        kind = next(kind for kind, (stored, _) in _STORED_AS.items() if stored == name)
        if calendar is not None and kind is WorkingDays and content == [calendar.name]:
            return calendar
        return kind(*_rebuilt(content, calendar))
    return tuple(_rebuilt(one, calendar) for one in value) if isinstance(value, list) else value


def _text(value: object) -> str:
    if type(value) in _STORED_AS:
        name, fields = _STORED_AS[type(value)]
        return f"{name}({', '.join(f'{field}={_text(getattr(value, field))}' for field in fields)})"
    if type(value) is tuple and value and type(value[0]) is DayRule:
        return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
    return repr(sorted(value) if isinstance(value, frozenset) else value)
