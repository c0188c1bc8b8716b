"""A schedule in the ledger: the digest by which a change is noticed, and the schedule as JSON."""

import json
from datetime import tzinfo
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from nexrun.triggers.days import DayRule
from nexrun.triggers.trigger import (
    AtStart,
    Bounded,
    Calendar,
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
    Interval: ("Interval", ("period",)),
    Calendar: ("Calendar", ("zone", "days", "fixed", "times")),
    LocalInterval: ("LocalInterval", ("zone", "days", "fixed", "interval", "windows")),
    Bounded: ("Bounded", ("inner", "shift", "first", "last")),
    DayRule: ("DayRule", ("months", "dates", "weekdays", "week")),
}


@lru_cache(maxsize=4096)
def fingerprint(trigger: Trigger) -> str:
    return blake2b(_text(trigger).encode(), digest_size=8).hexdigest()


def to_json(trigger: Trigger) -> str:
    return json.dumps(_plain(trigger), separators=(",", ":"))


@lru_cache(maxsize=256)
def from_json(text: str, expected_fingerprint: str) -> Trigger | None:
    """None if it does not come back the same, as with a zone that has no name."""
    trigger: Trigger = _rebuilt(json.loads(text))
    return trigger if fingerprint(trigger) == expected_fingerprint else None


def _plain(value: object) -> object:
    if type(value) in _STORED_AS:
        name, fields = _STORED_AS[type(value)]
        return {name: [_plain(getattr(value, field)) for field in fields]}
    if isinstance(value, tzinfo):
        return {"zone": str(value)}
    if type(value) is tuple and value and type(value[0]) is DayRule:
        return list(map(_plain, value))
    return value


def _rebuilt(value: Any) -> Any:
    if isinstance(value, dict):
        [(name, content)] = value.items()
        if name == "zone":
            return stored_zone(content)
        kind = next(kind for kind, (stored, _) in _STORED_AS.items() if stored == name)
        return kind(*map(_rebuilt, content))
    return tuple(map(_rebuilt, value)) if isinstance(value, list) else value


def _text(value: object) -> str:
    if type(value) in _STORED_AS:
        name, fields = _STORED_AS[type(value)]
        return f"{name}({', '.join(f'{field}={_text(getattr(value, field))}' for field in fields)})"
    if type(value) is tuple and value and type(value[0]) is DayRule:
        return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
    return repr(value)
