"""The log: structlog lines on stderr, readable on a terminal and JSON otherwise."""

import json
import os
import time
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from nexrun.system.background_writer import BackgroundWriter
from nexrun.text import join_words, printable, quoted, redact

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
Fields = dict[str, Any]

_SCALARS = (int, float, bool, type(None))
_encode = json.JSONEncoder(default=repr, skipkeys=True).encode


class LogSettings(NamedTuple):
    level: int
    as_json: bool


class Log:
    def __init__(self) -> None:
        self.level = LEVELS["info"]
        self.writer = BackgroundWriter(2)
        self.as_json = wants_json()
        self.send: Callable[[bytes], object] = self.write_line
        """Where finished lines go. A worker sends them to its scheduler."""
        self.on_app_error: Callable[[str, BaseException], object] = lambda *_: None
        """A worker passes these on to the app's own log handlers."""
        self._reported = 0

    @property
    def settings(self) -> LogSettings:
        return LogSettings(self.level, self.as_json)

    def configure(self, settings: LogSettings) -> None:
        self.level, self.as_json = settings

    def info(self, event: str, **fields: Any) -> None:
        self.write("info", event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self.write("warning", event, fields)

    def error(self, event: str, **fields: Any) -> None:
        self.write("error", event, fields)

    def bug(self, doing: str, error: Exception) -> None:
        from nexrun.system.tracebacks import full_text

        self.error(f"a bug in nexrun broke off {doing}", exception=full_text(error))

    def app_error(self, event: str, error: BaseException, **fields: Any) -> None:
        """The app's code has raised, outside a run."""
        from nexrun.system.tracebacks import full_text

        self.error(event, **fields, exception=full_text(error))
        self.on_app_error(event, error)

    def write(self, level: str, event: str, fields: Fields) -> None:
        if LEVELS[level] >= self.level:
            self.send(self._line(level, event, fields))

    def write_line(self, line: bytes) -> None:
        if self.writer.write(line) and self.writer.dropped > self._reported:
            lost, self._reported = self.writer.dropped - self._reported, self.writer.dropped
            event = "log lines were dropped: nobody read them"
            self.writer.write(self._line("warning", event, {"count": lost}))

    def _line(self, level: str, event: str, fields: Fields) -> bytes:
        second, ms = divmod(time.time_ns() // 1_000_000, 1000)
        whole = {"level": level, "event": event, **fields}
        for key, value in whole.items():
            if type(value) is str:
                whole[key] = redact(value) if "=" in value or "://" in value else value
            elif type(value) not in _SCALARS:
                whole[key] = _plain(value)
        line = (_as_json if self.as_json else _for_people())(second, ms, whole)
        return f"{line}\n".encode(errors="backslashreplace")


def parse_level(name: str) -> int:
    word = name.strip().lower()
    if (level := LEVELS.get("warning" if word == "warn" else word)) is None:
        raise ValueError(f"the log level is {join_words(LEVELS, 'or')}, not {quoted(name)}")
    return level


def wants_json(variables: Mapping[str, str] = os.environ) -> bool:
    style = variables.get("NEXRUN_LOG_FORMAT", "").strip().lower()
    return style != "text" if style else not os.isatty(2)


@cache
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
    except ValueError, RecursionError:
        return quoted(value)
    return value if redact(text) == text else redact(repr(value))


@lru_cache(maxsize=1)
def _utc(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


log = Log()
os.register_at_fork(after_in_child=lambda: setattr(log, "send", log.write_line))
