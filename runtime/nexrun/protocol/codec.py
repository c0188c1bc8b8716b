"""Messages as bytes: pickles that can hold only nexrun's own plain values.

Unpickling imports whatever a pickle names, and the scheduler must never import the app. So the
sender turns users' subclasses into their plain bases, and the receiver refuses any other name.
"""

import pickle
import struct
from datetime import date, datetime, timedelta, timezone
from functools import cache
from importlib import import_module
from io import BytesIO
from typing import Any
from zoneinfo import ZoneInfo

from nexrun.errors import NexrunError
from nexrun.protocol.messages import KINDS, Message
from nexrun.triggers.zones import machine_zone, parse_zone

HEADER = struct.Struct("<IB")
"""The length of the pickle, and the kind of message."""

_NUMBER_OF = {kind: number for number, kind in enumerate(KINDS)}
_VALUE_MODULES = (
    *("nexrun.protocol.messages", "nexrun.config", "nexrun.output", "nexrun.tasks.spec"),
    *("nexrun.tasks.task", "nexrun.tasks.work", "nexrun.triggers.days", "nexrun.triggers.timing"),
    *("nexrun.triggers.trigger", "nexrun.triggers.business_days", "nexrun.system.logs"),
)
_MAKERS = {
    (maker.__module__, maker.__name__): maker
    for maker in (str, int, float, date, datetime, timedelta, timezone, parse_zone, machine_zone)
}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__ in _VALUE_MODULES:
            return NotImplemented
        if isinstance(value, ZoneInfo):
            return _zone_by_name(value)
        if isinstance(value, str):
            return str, (str.__str__(value),)
        if isinstance(value, int | float):
            return (int, (int(value),)) if isinstance(value, int) else (float, (float(value),))
        if isinstance(value, datetime):
            return datetime, (*value.timetuple()[:6], value.microsecond, value.tzinfo)
        if isinstance(value, date):
            return date, value.timetuple()[:3]
        return NotImplemented


def _zone_by_name(zone: ZoneInfo) -> Any:
    try:
        named = parse_zone(zone.key)
    except ValueError:
        named = None
    if named is not zone and zone is machine_zone():  # read from a file, whose name says nothing
        return machine_zone, ()
    if named is None:
        raise NexrunError(
            f"the time zone {zone} has no name by which the scheduler could find it; "
            'give one such as "Europe/Berlin"'
        )
    return parse_zone, (zone.key,)


@cache
def _find_class(module: str, name: str) -> Any:
    if module in _VALUE_MODULES:
        found = vars(import_module(module)).get(name)
        if isinstance(found, type) and found.__module__ == module:
            return found
    elif (module, name) in _MAKERS:
        return _MAKERS[module, name]
    raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


class _Unpickler(pickle.Unpickler):
    find_class = staticmethod(_find_class)


def encode(message: Message) -> bytes:
    _Pickler(file := BytesIO(), pickle.HIGHEST_PROTOCOL).dump(tuple(message))
    return HEADER.pack(file.tell(), _NUMBER_OF[type(message)]) + file.getvalue()


def decode(kind: int, body: bytes | bytearray) -> Message:
    return KINDS[kind](*_Unpickler(BytesIO(body)).load())
