"""Routing what runs print and log: into their own output, and into the log with their name."""

import io
import logging
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO

from nexrun.output import Output
from nexrun.runners.run import Run, going_run
from nexrun.system.logs import LEVELS, Fields, log
from nexrun.system.tracebacks import full_text
from nexrun.text import shorten

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

LINES_A_SECOND = 2000
_LONGEST_LINE = 4000
_RESERVED = ("timestamp", "level", "task", "run")

relay: ContextVar[Callable[[str, str], object] | None] = ContextVar("nexrun_relay", default=None)
"""Takes the output of a command that runs in the daemon for someone else's terminal."""


def output_of(run: Run) -> Output:
    if run.output is None:
        run.output = Output()
    return run.output


def printed(run: Run, stream: str, text: str) -> None:
    output = _keep(run, stream, text)
    if log.level > LEVELS["info"] or not _has_budget(run, output):
        return
    *lines, rest = (output.unended.pop(stream, "") + text).split("\n", output.budget)
    if len(lines) < output.budget and rest:
        if len(rest) < _LONGEST_LINE:
            output.unended[stream] = rest
        else:
            lines.append(rest)
    for line in lines:
        _log(run, output, "info", line, {"stream": stream})


def flush(run: Run) -> None:
    if (output := run.output) is not None:
        while output.unended:
            stream, line = output.unended.popitem()
            _log(run, output, "info", line, {"stream": stream})


def logged(run: Run | None, level: str, event: str, fields: Fields) -> None:
    fields = {f"{key}_" if key in _RESERVED else key: value for key, value in fields.items()}
    if run is None:
        log.write(level, event, fields)
        return
    exception = fields.get("exception")
    pairs = "".join(f" {key}={value!r}" for key, value in fields.items() if key != "exception")
    trace = f"{exception}\n" if exception else ""
    output = _keep(run, "stderr", f"[{level}] {event}{pairs}\n{trace}")
    if LEVELS[level] >= log.level and _has_budget(run, output):
        _log(run, output, level, event, fields)


def _keep(run: Run, stream: str, text: str) -> Output:
    output = run.output or output_of(run)
    output.add(stream, text)
    if not run.unsaved:
        run.unsaved = True
        run.executor.has_news(run)
    return output


def _has_budget(run: Run, output: Output) -> bool:
    if (second := int(time.monotonic())) != output.second:
        output.second, output.budget = second, LINES_A_SECOND
    return output.budget > 0


def _log(run: Run, output: Output, level: str, event: str, fields: Fields) -> None:
    tags = {"task": run.task, "run": run.id}
    log.write(level, shorten(event, _LONGEST_LINE), {**fields, **tags})
    output.budget -= 1 + min(len(event), _LONGEST_LINE) // 200
    if output.budget <= 0:
        log.write("warning", "the run prints too fast for the log: some lines are left out", tags)


class Stream(io.TextIOBase):
    """Stands in for stdout or stderr for good, since swapping them would mix runs' output."""

    encoding = "utf-8"
    errors = "backslashreplace"

    def __init__(self, name: str, real: TextIO, elsewhere: Callable[[str], object]) -> None:
        self.name, self.real, self._elsewhere = name, real, elsewhere
        self.buffer = _Bytes(self)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if text:
            if (run := going_run()) is not None:
                printed(run, self.name, text)
            elif (taker := relay.get()) is not None:
                taker(self.name, text)
            else:
                self._elsewhere(text)
        return len(text)

    def flush(self) -> None:
        self.real.flush()

    def close(self) -> None:
        """One run must not close it for all."""

    def reconfigure(self, **_: object) -> None:
        """It is unbuffered UTF-8 already."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.real.fileno()

    def isatty(self) -> bool:
        return going_run() is None and relay.get() is None and self.real.isatty()


class _Bytes(io.RawIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def write(self, data: Any) -> int:
        self._stream.write(str(data, "utf-8", "replace"))
        return len(data)

    def close(self) -> None:
        """One run must not close it for all."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()


def route_streams(elsewhere: dict[str, Callable[[str], object]] | None = None) -> None:
    """What is printed outside runs goes to `elsewhere`, or where it went before."""
    for name in ("stdout", "stderr"):
        if not isinstance(real := getattr(sys, name), Stream):
            setattr(sys, name, Stream(name, real, elsewhere[name] if elsewhere else real.write))


class _Handler(logging.Handler):
    def __init__(self, everything: bool) -> None:
        super().__init__()
        self._everything = everything

    def createLock(self) -> None:
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        if (run := going_run()) is None and not self._everything:
            return False
        try:
            level = next(
                (n for n, least in reversed(LEVELS.items()) if record.levelno >= least), "debug"
            )
            fields: Fields = {"logger": record.name}
            if record.exc_info and record.exc_info[1] is not None:
                fields["exception"] = full_text(record.exc_info[1])
            logged(run, level, record.getMessage(), fields)
        except Exception:
            self.handleError(record)
        return True


def route_logging(import_structlog: bool = True) -> None:
    """Call it after the app has loaded: what the app has set up for itself stays."""
    root = logging.getLogger()
    if not any(isinstance(handler, _Handler) for handler in root.handlers):
        if not root.handlers and root.level == logging.WARNING:
            root.setLevel(min(log.level, logging.INFO))
        for handler in root.handlers:
            if getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
                handler.addFilter(lambda _: going_run() is None)
        root.addHandler(_Handler(everything=not root.handlers))
    if import_structlog or "structlog" in sys.modules:
        import structlog

        if not structlog.is_configured():
            structlog.configure([structlog.contextvars.merge_contextvars, _deliver], _wrapper())


def logger_for(run: Run) -> "FilteringBoundLogger":
    import structlog

    processors = [structlog.contextvars.merge_contextvars, _deliver]
    made: FilteringBoundLogger = _wrapper()(run, processors, {})  # type: ignore[call-arg]
    return made


def _wrapper() -> "type[FilteringBoundLogger]":
    import structlog

    return structlog.make_filtering_bound_logger(min(log.level, logging.INFO))


def _deliver(logger: object, method: str, fields: Any) -> Any:
    import structlog

    if cause := fields.pop("exc_info", None):
        error = cause if isinstance(cause, BaseException) else sys.exception()
        fields["exception"] = error and full_text(error)
    level = {"exception": "error", "warn": "warning", "fatal": "critical"}.get(method, method)
    run = logger if isinstance(logger, Run) else going_run()
    logged(run, level if level in LEVELS else "info", str(fields.pop("event", "")), fields)
    raise structlog.DropEvent
