"""The log: structlog lines on stderr, readable on a terminal and JSON otherwise."""

import json
import os
import time
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from nexrun.errors import NexrunError
from nexrun.system.background_writer import BackgroundWriter
from nexrun.text import join_words, printable, quoted, redact

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
Fields = dict[str, Any]

_SCALARS = (int, float, bool, type(None))
_encode = json.JSONEncoder(default=repr, skipkeys=True).encode


class Log:
    def __init__(self) -> None:
        self.level = LEVELS["info"]
        self.writer = BackgroundWriter(2)
        style = os.environ.get("NEXRUN_LOG_FORMAT", "").strip().lower()
        self.as_json = style != "text" if style else not os.isatty(2)
        self._reported = 0

    def set_level(self, name: str) -> None:
        word = name.strip().lower()
        if (level := LEVELS.get("warning" if word == "warn" else word)) is None:
            raise NexrunError(f"the log level is {join_words(LEVELS, 'or')}, not {quoted(name)}")
        self.level = level

    def info(self, event: str, **fields: Any) -> None:
        self.write("info", event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self.write("warning", event, fields)

    def error(self, event: str, **fields: Any) -> None:
        self.write("error", event, fields)

    def write(self, level: str, event: str, fields: Fields) -> None:
        if LEVELS[level] < self.level:
            return
        if self._put(level, event, fields) and self.writer.dropped > self._reported:
            lost, self._reported = self.writer.dropped - self._reported, self.writer.dropped
            self._put("warning", "log lines were dropped: nobody read them", {"count": lost})

    def _put(self, level: str, event: str, fields: Fields) -> bool:
        second, ms = divmod(time.time_ns() // 1_000_000, 1000)
        whole = {"level": level, "event": event, **fields}
        for key, value in whole.items():
            if type(value) is str:
                whole[key] = redact(value) if "=" in value or "://" in value else value
            elif type(value) not in _SCALARS:
                whole[key] = _plain(value)
        line = self._render(second, ms, whole)
        return self.writer.write(f"{line}\n".encode(errors="backslashreplace"))

    @cached_property
    def _render(self) -> Callable[[int, int, Fields], str]:
        return _as_json if self.as_json else _for_people()


def _for_people() -> Callable[[int, int, Fields], str]:
    from structlog.dev import ConsoleRenderer

    colors = os.isatty(2) and not os.environ.get("NO_COLOR")
    renderer = ConsoleRenderer(colors=colors, sort_keys=False, pad_event_to=16)

    def render(second: int, ms: int, fields: Fields) -> str:
        for key, value in fields.items():
            if isinstance(value, str):
                fields[key] = printable(value, "\n\t")
        fields["timestamp"] = f"{time.strftime('%H:%M:%S', time.localtime(second))}.{ms:03}"
        return renderer(None, "", fields).rstrip()

    return render


def _as_json(second: int, ms: int, fields: Fields) -> str:
    return _encode({"timestamp": f"{_utc(second)}.{ms:03}Z", **fields})


def _plain(value: object) -> object:
    """The value itself, unless it hides a secret or JSON cannot hold it."""
    try:
        text = _encode(value)
    except (ValueError, RecursionError):
        return quoted(value)
    return value if redact(text) == text else redact(repr(value))


@lru_cache(maxsize=1)
def _utc(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


log = Log()
