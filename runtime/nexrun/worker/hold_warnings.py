"""Saying in the log where a load hangs, or a loop is held.

A native thread looks, since a signal would break off system calls in the code that it looks at.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf
from traceback import walk_stack
from types import FrameType

from greenlet import getcurrent

from nexrun import aio
from nexrun.protocol import status_page
from nexrun.protocol.status_page import HELD_SECONDS, StatusPage
from nexrun.system.libc import TimerFile
from nexrun.system.logs import log
from nexrun.system.threads import Empty, SimpleQueue, original, start_thread
from nexrun.system.tracebacks import stack_text, users_frames
from nexrun.triggers.durations import format_duration
from nexrun.worker.run import RunContext

_WARN_EVERY_SECONDS, _SLOW_LOAD_SECONDS = 60.0, 5.0
_HINT = "give this work to a task with .isolated()"
_ASYNCIO_HINT = "await it, as with asyncio.to_thread, or make the job a plain def"
_HINTS_BY_PACKAGE = {
    "grpc": "gRPC blocks unless grpc.experimental.gevent.init_gevent() is called as the app loads; "
    "OpenTelemetry also has an exporter over HTTP",
}


@contextmanager
def watching_the_load() -> Iterator[None]:
    done: SimpleQueue[None] = SimpleQueue()
    thread, loader, began = original("_thread", "get_ident")(), getcurrent(), time.monotonic()

    def watch() -> None:
        wait = _SLOW_LOAD_SECONDS
        while True:
            with suppress(Empty):
                return done.get(timeout=wait)
            frame = loader.gr_frame or sys._current_frames()[thread]
            span, wait = format_duration(round(time.monotonic() - began)), _WARN_EVERY_SECONDS
            log.warning(
                f"the app is still loading after {span}", at=_place(frame), stack=stack_text(frame)
            )

    start_thread(watch)
    try:
        yield
    finally:
        done.put(None)


class HoldWarnings:
    def __init__(self, page: StatusPage, runs: Mapping[int, RunContext]) -> None:
        self.armed = True
        """If not, call `arm` whenever code gets the loop."""
        self._numbers, self._runs = page.numbers, runs
        self._warned: dict[str, float] = {}
        self._stopped = False

    def start(self) -> None:
        self._timer, self._main = TimerFile(), original("_thread", "get_ident")()
        self.armed = False
        start_thread(self._watch)

    def stop(self) -> None:
        self.armed = self._stopped = True
        self._timer.set(0)

    def arm(self, since: float) -> None:
        self.armed = True
        self._timer.set(since + HELD_SECONDS)

    def _watch(self) -> None:
        with suppress(OSError):  # a job has closed it
            while os.read(self._timer.fd, 8) and not self._stopped:
                self.armed = False
                self._look()
            original("os", "close")(self._timer.fd)

    def _look(self) -> None:
        numbers, now = self._numbers, time.monotonic()
        since = numbers[status_page.HELD_SINCE] or inf
        asyncio_since = numbers[status_page.ASYNCIO_HELD_SINCE] or inf
        if now - since >= HELD_SECONDS:
            event = "the loop is held, which delays the worker's other tasks and timers"
            frame = sys._current_frames()[self._main]
            self._warn(event, now - since, numbers[status_page.HOLDER], frame, _hint_for(frame))
        elif now - asyncio_since >= HELD_SECONDS and aio.runner and (waits := aio.runner.gr_frame):
            event = "the asyncio loop is held, which delays the worker's other coroutines"
            ticket = numbers[status_page.ASYNCIO_HOLDER]
            self._warn(event, now - asyncio_since, ticket, waits, _ASYNCIO_HINT)
        elif (first := min(since, asyncio_since)) < inf:
            self.arm(max(first, now - HELD_SECONDS + 0.01))

    def _warn(self, event: str, held: float, ticket: float, frame: FrameType, hint: str) -> None:
        run, now = self._runs.get(int(ticket)), time.monotonic()
        culprit = run.name if run else users_frames(frame)[0].f_code.co_qualname
        if now - self._warned.get(culprit, -inf) < _WARN_EVERY_SECONDS:
            return
        if len(self._warned) > 1000:
            self._warned.clear()
        self._warned[culprit] = now
        who = {"task": culprit, "run": run.id} if run else {"callback": culprit}
        log.warning(f"{event}, for {format_duration(held)}", **who, at=_place(frame), hint=hint)


def _place(frame: FrameType) -> str:
    own = users_frames(frame)[0]
    return f"{own.f_code.co_filename}:{own.f_lineno}"


def _hint_for(frame: FrameType) -> str:
    packages = (str(f.f_globals.get("__name__")).partition(".")[0] for f, _ in walk_stack(frame))
    return next(filter(None, map(_HINTS_BY_PACKAGE.get, packages)), _HINT)
