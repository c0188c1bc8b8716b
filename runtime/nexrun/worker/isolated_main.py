"""The process of one isolated attempt. The scheduler ends it; it reports its log and its result."""

import pickle
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import gevent

from nexrun.app_location import locate
from nexrun.errors import NexrunError
from nexrun.output import Excerpt
from nexrun.protocol.channel import Connection
from nexrun.protocol.messages import SUCCEEDED, Printed, RunIsolated, StepDone, Write
from nexrun.registry import Registry
from nexrun.system.logs import log
from nexrun.system.state import StateFolder
from nexrun.tasks.work import Work
from nexrun.timers.clock import Clock
from nexrun.timers.real import real_clock
from nexrun.worker import capture
from nexrun.worker.attempt import call_for
from nexrun.worker.deadlines import Cancelled, DeadlineExceeded, call_in_scope
from nexrun.worker.interrupt import raise_in
from nexrun.worker.loader import LoadFailed, load
from nexrun.worker.outcome import result_of
from nexrun.worker.process_setup import own_the_process
from nexrun.worker.run import RunContext, active_run
from nexrun.worker.watchdog import Watchdog


class _Owner:
    def __init__(self, connection: Connection) -> None:
        self.clock: Clock = real_clock()
        self.watchdog: Watchdog | None = None
        self._connection = connection

    def on_output(self, run: RunContext, stream: str, text: str) -> None:
        self._connection.send(Printed(0, stream, Excerpt(text)))

    def abandon(self, run: RunContext, error: BaseException, stack: str) -> None:
        """The scheduler kills the process first."""


def main(fd: int) -> None:
    connection = Connection(fd)
    request = connection.receive()
    assert isinstance(request, RunIsolated)
    own_the_process()
    sys.path[:] = request.path

    log.configure(request.log)
    log.send = lambda line: connection.send(Write(2, line))
    result = SUCCEEDED
    try:
        _attempt(request, _Owner(connection))
    except BaseException as error:
        result = result_of(error)
        if isinstance(error, LoadFailed):
            result = result._replace(reason=error.reason, traceback=str(error))
        elif result.outcome != "succeeded":  # it may have been sent SIGTERM by someone else
            result = result._replace(outcome="failed")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    connection.send(StepDone(0, result))


def _attempt(request: RunIsolated, owner: _Owner) -> None:
    app = load(locate(request.app) if request.app else None, StateFolder(request.state_dir))
    info, main_greenlet = request.run, gevent.getcurrent()
    run = RunContext(owner, info.task, info.zone, info.id, info.slot)
    run.attempt = info.attempt
    fn, args, kwargs = call_for(app, run, _work(request, app))
    active_run.set(run)
    capture.route_logging()

    def end(_: int, frame: FrameType | None) -> None:
        late = owner.clock.monotonic() >= request.deadline
        error = DeadlineExceeded(request.timeout) if late else Cancelled("it was told to stop")
        if frame is not None and gevent.getcurrent() is not gevent.get_hub():
            raise_in(frame, error)
        else:
            gevent.get_hub().loop.run_callback_threadsafe(main_greenlet.throw, error)

    def body(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if run.scope is not None:
            run.scope.deadline = request.deadline  # only to be read: the scheduler enforces it
        return fn(*args, **kwargs)

    signal.signal(signal.SIGTERM, end)
    call_in_scope(run, None, body, (fn, *args), kwargs)


def _work(request: RunIsolated, app: Registry) -> Work:
    if request.pickled_work is not None:
        work: Work = pickle.loads(request.pickled_work)
        return work
    if request.run.task not in app.tasks:
        raise NexrunError("the code on disk no longer defines this task; run `nexrun reload`")
    return app.tasks[request.run.task].work
