"""The digest by which the ledger notices that a task's schedule has changed."""

from functools import lru_cache
from hashlib import blake2b

from nexrun.triggers.days import DayRule
from nexrun.triggers.trigger import (
    AtStart,
    Bounded,
    Calendar,
    Interval,
    LocalInterval,
    Once,
    Trigger,
)

# These names and fields are part of the ledger's format. Were one to change, an upgrade would
# take every such schedule for new, and catch nothing up.
_STORED_AS: dict[type, tuple[str, tuple[str, ...]]] = {
    Once: ("Once", ("slot",)),
    AtStart: ("AtStart", ("boot",)),
    Interval: ("Interval", ("period",)),
    Calendar: ("Calendar", ("zone", "days", "fixed", "times")),
    LocalInterval: ("LocalInterval", ("zone", "days", "fixed", "interval", "windows")),
    Bounded: ("Bounded", ("inner", "shift", "first", "last")),
    DayRule: ("DayRule", ("months", "dates", "weekdays", "week")),
}


@lru_cache(maxsize=4096)
def fingerprint(trigger: Trigger) -> str:
    return blake2b(_text(trigger).encode(), digest_size=8).hexdigest()


def _text(value: object) -> str:
    if type(value) in _STORED_AS:
        name, fields = _STORED_AS[type(value)]
        return f"{name}({', '.join(f'{field}={_text(getattr(value, field))}' for field in fields)})"
    if type(value) is tuple and value and type(value[0]) is DayRule:
        return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
    return repr(value)
