"""Routing what runs print and log: into their own output, and into the log with their name."""

import io
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO

from nexrun.output import without_reserved
from nexrun.system.imports import when_imported
from nexrun.system.logs import LEVELS, Fields, log
from nexrun.system.tracebacks import full_text
from nexrun.worker.run import RunContext, running_run

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

relay: ContextVar[Callable[[str, str], object] | None] = ContextVar("nexrun_relay", default=None)
"""Takes the output of a command that runs in the daemon for someone else's terminal."""


_TAKEN = "_nexrun_logged"


def _logged(run: RunContext | None, level: str, event: str, fields: Fields) -> None:
    if run is None:
        log.write(level, event, without_reserved(fields))
    else:
        run.own_output().logged(level, event, fields)


class Stream(io.TextIOBase):
    """Stands in for stdout or stderr for good, since swapping them would mix runs' output."""

    encoding = "utf-8"
    errors = "backslashreplace"

    def __init__(self, name: str, real: TextIO, elsewhere: Callable[[str], object]) -> None:
        self.name, self.real, self._elsewhere = name, real, elsewhere
        self.buffer = _Bytes(self)
        self._unended = ""  # `print` writes twice, and a log line must not come in between

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if text:
            if (run := running_run()) is not None:
                run.own_output().printed(self.name, text)
            elif (taker := relay.get()) is not None:
                taker(self.name, text)
            elif "\n" in text or len(self._unended) > io.DEFAULT_BUFFER_SIZE:
                self._pass_on(text)
            else:
                self._unended += text
        return len(text)

    def flush(self) -> None:
        self._pass_on("")
        self.real.flush()

    def _pass_on(self, text: str) -> None:
        text, self._unended = self._unended + text, ""
        if text:
            self._elsewhere(text)

    def close(self) -> None:
        """One run must not close it for all."""

    def reconfigure(self, **_: object) -> None:
        """It is unbuffered UTF-8 already."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.real.fileno()

    def isatty(self) -> bool:
        return running_run() is None and relay.get() is None and self.real.isatty()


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


def route_streams(writer_for: Callable[[int], Callable[[str], object]] | None = None) -> None:
    """What is printed outside runs goes to the writer for its descriptor, or where it did."""
    for fd, name in enumerate(("stdout", "stderr"), 1):
        if not isinstance(real := getattr(sys, name), Stream):
            setattr(sys, name, Stream(name, real, writer_for(fd) if writer_for else real.write))


def _take(record: logging.LogRecord) -> None:
    """Into its run's output and the log: once, however many handlers it comes by."""
    if not getattr(record, _TAKEN, False):
        setattr(record, _TAKEN, True)
        level = next(
            (n for n, least in reversed(LEVELS.items()) if record.levelno >= least), "debug"
        )
        fields: Fields = {"logger": record.name}
        if record.exc_info and record.exc_info[1] is not None:
            fields["exception"] = full_text(record.exc_info[1])
        _logged(running_run(), level, record.getMessage(), fields)


def route_logging() -> None:
    """Call it after the app has loaded: what the app has set up for itself stays."""
    _wrap_logging()
    when_imported("structlog", _route_structlog)


@cache
def _wrap_logging() -> None:
    """A handler of our own would make a job's `basicConfig` do nothing, or be removed by it."""
    root, consoles = logging.getLogger(), (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    call_handlers, emit = logging.Logger.callHandlers, logging.StreamHandler.emit
    if (unconfigured := not root.handlers) and root.level == logging.WARNING:
        root.setLevel(min(log.level, logging.INFO))

    def take_and_call(logger: logging.Logger, record: logging.LogRecord) -> None:
        above: logging.Logger | None = logger
        while above is not None and above is not root:
            above = above.parent if above.propagate else None
        if above is root and (unconfigured or running_run()):
            try:
                _take(record)
            except Exception:
                logging.Handler().handleError(record)
        call_handlers(logger, record)

    def emit_unless_taken(handler: Any, record: logging.LogRecord) -> None:
        if handler.stream not in consoles or not (running_run() or hasattr(record, _TAKEN)):
            return emit(handler, record)
        with suppress(Exception):
            _take(record)
        return None

    logging.Logger.callHandlers = take_and_call  # type: ignore[assignment]
    logging.StreamHandler.emit = emit_unless_taken  # type: ignore[assignment]


def tell_app(event: str, error: BaseException) -> None:
    """Let the app's log handlers, and Sentry, hear of an error that nexrun itself has logged."""
    with suppress(Exception):
        if sentry := sys.modules.get("sentry_sdk"):  # from version 3, it leaves logged errors out
            sentry.capture_exception(error, extras={"nexrun": event})
    with suppress(Exception):
        logging.getLogger("nexrun").error("%s", event, exc_info=error, extra={_TAKEN: True})


def _route_structlog() -> None:
    import structlog

    if not structlog.is_configured():
        structlog.configure([structlog.contextvars.merge_contextvars, _deliver], _wrapper())


def logger_for(run: RunContext) -> FilteringBoundLogger:
    import structlog

    processors = [structlog.contextvars.merge_contextvars, _deliver]
    made: FilteringBoundLogger = _wrapper()(run, processors, {})  # type: ignore[call-arg]
    return made


def _wrapper() -> type[FilteringBoundLogger]:
    import structlog

    return structlog.make_filtering_bound_logger(min(log.level, logging.INFO))


def _deliver(logger: object, method: str, fields: Any) -> Any:
    import structlog

    if cause := fields.pop("exc_info", None):
        error = cause if isinstance(cause, BaseException) else sys.exception()
        fields["exception"] = error and full_text(error)
    level = {"exception": "error", "warn": "warning", "fatal": "critical"}.get(method, method)
    run = logger if isinstance(logger, RunContext) else running_run()
    _logged(run, level if level in LEVELS else "info", str(fields.pop("event", "")), fields)
    raise structlog.DropEvent
