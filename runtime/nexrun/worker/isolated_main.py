"""The process of one isolated attempt: plain Python, with nothing patched.

It loads the app, waits to be told its run, and reports its log and result. The scheduler ends it.
"""

import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, cast

import gevent
from gevent.hub import Hub

from nexrun import aio
from nexrun.app_location import locate
from nexrun.errors import NexrunError
from nexrun.output import Excerpt
from nexrun.protocol.channel import Connection
from nexrun.protocol.messages import (
    SUCCEEDED,
    LoadIsolated,
    Printed,
    Result,
    RunIsolated,
    StepDone,
    Waiting,
    Write,
)
from nexrun.registry import Registry
from nexrun.system.imports import when_imported
from nexrun.system.logs import log
from nexrun.system.state import StateFolder
from nexrun.tasks.work import Work
from nexrun.timers.clock import Clock
from nexrun.worker import capture
from nexrun.worker.attempt import call_for
from nexrun.worker.deadlines import Cancelled, DeadlineExceeded, call_in_scope
from nexrun.worker.libraries.psycopg import cancel_other_threads_queries, cancel_psycopg_queries
from nexrun.worker.loader import LoadFailed, load_plain
from nexrun.worker.outcome import result_of
from nexrun.worker.process_setup import reset_in_forks
from nexrun.worker.run import RunContext, give_process_to
from nexrun.worker.watchdog import Watchdog


def main(fd: int) -> None:
    connection = Connection(fd)
    app = load_or_report(connection)
    sys.exit(1 if app is None else wait_and_attempt(app, connection))


def load_or_report(connection: Connection) -> Registry | None:
    request = connection.receive()
    assert isinstance(request, LoadIsolated)
    sys.path[:] = request.path
    log.configure(request.log)
    log.send = lambda line: connection.send(Write(2, line))
    aio.use_plain_asyncio()
    when_imported("psycopg", cancel_psycopg_queries)
    try:
        app = load_plain(
            locate(request.app) if request.app else None, StateFolder(request.state_dir)
        )
    except BaseException as error:
        connection.send(StepDone(0, _failure(error)))
        return None
    for work in request.pickled_works:
        with suppress(Exception):  # its own run will fail of this
            pickle.loads(work)
    capture.route_logging()
    return app


def wait_and_attempt(app: Registry, connection: Connection) -> int | None:
    """Returns an exit code, in case the job has closed the channel. None if no run came."""
    log.send = lambda line: connection.send(Write(2, line))
    connection.send(Waiting(os.getpid()))
    try:
        request = connection.receive()
    except EOFError:
        return None
    assert isinstance(request, RunIsolated)
    for name, value in request.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    info = request.run
    run = RunContext(_Owner(connection), info.task, info.zone, info.id, info.slot)
    run.update(info)
    give_process_to(run)
    try:
        _attempt(app, run, request)
    except BaseException as error:
        connection.send(StepDone(0, result := _failure(error)))
        if result is not SUCCEEDED and not isinstance(error, Cancelled):
            capture.tell_app(f"task {run.name!r} failed", error)
    else:
        connection.send(StepDone(0, result := SUCCEEDED))
    connection.flush()
    return result.exit_code


def _attempt(app: Registry, run: RunContext, request: RunIsolated) -> None:
    fn, args, kwargs = call_for(app, run, _work(request, app))
    main_greenlet = gevent.getcurrent()

    def end(_: int, frame: FrameType | None) -> None:
        late = time.monotonic() >= request.deadline
        error = DeadlineExceeded(request.timeout) if late else Cancelled("it was told to stop")
        if run.scope is not None:
            run.scope.error = error
        cancel_other_threads_queries()
        if frame is not None and not isinstance(gevent.getcurrent(), Hub):
            raise error
        gevent.get_hub().loop.run_callback_threadsafe(main_greenlet.throw, error)

    def job_handles_it() -> bool:
        return signal.getsignal(signal.SIGTERM) is not end

    def body(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if run.scope is not None:  # only to be read: the scheduler enforces it
            run.scope.deadline, run.scope.timeout = request.deadline, request.timeout
        return fn(*args, **kwargs)

    reset_in_forks({signal.SIGTERM: signal.SIG_DFL}, unless=job_handles_it)
    signal.signal(signal.SIGTERM, end)
    try:
        call_in_scope(run, None, body, (fn, *args), kwargs)
    finally:
        if not job_handles_it():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _work(request: RunIsolated, app: Registry) -> Work:
    if request.pickled_work is not None:
        work, wrappers = pickle.loads(request.pickled_work)
        app.run_wrappers += wrappers
        return cast(Work, work)
    if request.run.task not in app.tasks:
        raise NexrunError("the code on disk no longer defines this task; run `nexrun reload`")
    return app.tasks[request.run.task].work


def _failure(error: BaseException) -> Result:
    """Only the scheduler can say that it was cut: someone else may have sent the SIGTERM."""
    result = result_of(error)
    if isinstance(error, LoadFailed):
        return result._replace(reason=error.reason, traceback=str(error))
    return result if result is SUCCEEDED else result._replace(outcome="failed")


class _PlainClock(Clock):
    """It has no timers and needs no hub, so any thread may use it."""

    def wall(self) -> float:
        return time.time() * 1000

    def sleep(self, seconds: float) -> None:
        gevent.sleep(seconds)  # greenlets that the job has spawned go on

    def _wake(self) -> None:
        pass


class _Owner:
    def __init__(self, connection: Connection) -> None:
        self.clock: Clock = _PlainClock(gevent.getcurrent(), time.monotonic)
        self.watchdog: Watchdog | None = None
        self._connection = connection

    def on_output(self, run: RunContext, stream: str, text: str) -> None:
        self._connection.send(Printed(0, stream, Excerpt(text)))

    def abandon(self, run: RunContext, error: BaseException, stack: str) -> None:
        """The scheduler kills the process first."""

    def on_threads_left(self, run: RunContext, error: BaseException) -> bool:
        return False
