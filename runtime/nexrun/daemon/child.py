"""The process of one isolated attempt. It tells the daemon its log lines and its result."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import gevent

from nexrun.app_location import locate
from nexrun.daemon.loader import LoadFailed, load
from nexrun.daemon.tenancy import own_the_process
from nexrun.errors import NexrunError
from nexrun.ledger.models import TaskState
from nexrun.registry import Registry
from nexrun.runners import capture
from nexrun.runners.command import invoke
from nexrun.runners.guard import Cancelled, Deadline, guarded
from nexrun.runners.interrupt import raise_in
from nexrun.runners.isolated import Request, kind_name
from nexrun.runners.run import Run, active_run
from nexrun.runners.verdict import exit_code, verdict_on
from nexrun.system import ipc
from nexrun.system.background_writer import BackgroundWriter
from nexrun.system.logs import log
from nexrun.system.state import StateFolder
from nexrun.tasks.task import Policy, SourceLocation, Task
from nexrun.tasks.work import Call, Command, Work
from nexrun.timers.clock import Clock
from nexrun.timers.real import real_clock
from nexrun.triggers.timing import Frequency, Timing
from nexrun.triggers.trigger import AtStart
from nexrun.triggers.zones import stored_zone


class _Host:
    """All that a run needs of an executor here: the daemon does the recording and the ending."""

    clock: Clock = real_clock()

    def has_news(self, run: Run) -> None: ...
    def abandon(self, run: Run, error: BaseException) -> None: ...


def main(fd: int) -> None:
    os.set_inheritable(fd, False)
    own_the_process()
    request = Request(*pickle.load(sys.stdin.buffer))
    sys.path[:] = request.path
    log.writer, log.level, log.as_json = BackgroundWriter(fd), min(request.log_level, 20), True
    result: dict[str, Any] = {}
    try:
        _attempt(request)
    except BaseException as error:
        outcome, reason, traceback = verdict_on(error)
        if isinstance(error, LoadFailed):
            reason, traceback = error.reason, str(error)
        if outcome != "succeeded":
            kinds = [kind_name(kind) for kind in type(error).__mro__]
            code = exit_code(outcome, error)
            result = {"reason": reason, "traceback": traceback, "kinds": kinds, "code": code}
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    log.writer.write(ipc.encode(result))


def _attempt(request: Request) -> None:
    host = _Host()
    deadline = request.seconds_left and host.clock.monotonic() + request.seconds_left
    app = load(locate(request.app) if request.app else None, StateFolder(request.state))
    work = _work(request, app)
    timing = Timing(Frequency(""), stored_zone(request.zone))
    task = Task(request.task, work, timing, AtStart(), Policy(), SourceLocation("", 0), True)
    run = Run(TaskState(task, "", "", 0), request.slot, host)
    run.id, run.attempt = request.id, request.attempt
    active_run.set(run)
    capture.route_logging(import_structlog=False)
    main_greenlet = gevent.getcurrent()

    def end(_: int, frame: FrameType | None) -> None:
        late = deadline and host.clock.monotonic() >= deadline - 0.01
        error = Deadline(request.seconds_left or 0) if late else Cancelled("it was told to stop")
        if frame is not None and gevent.getcurrent() is not gevent.get_hub():
            raise_in(frame, error)
        else:
            gevent.get_hub().loop.run_callback_threadsafe(main_greenlet.throw, error)

    def body(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if run.guard is not None and deadline:
            run.guard.deadline = deadline  # only to be read: the daemon enforces it
        return fn(*args, **kwargs)

    signal.signal(signal.SIGTERM, end)
    if type(work) is Call:
        guarded(run, None, body, (work.fn, *work.args), work.kwargs)
    elif type(work) is Command:
        guarded(run, None, body, (invoke, app.commands, work.argv))


def _work(request: Request, app: Registry) -> Work:
    if request.work is not None:
        work: Work = pickle.loads(request.work)
        return work
    if request.task not in app.tasks:
        raise NexrunError("the code on disk no longer defines this task; run `nexrun reload`")
    return app.tasks[request.task].work
