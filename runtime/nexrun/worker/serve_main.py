"""The worker process of `nexrun serve`."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from functools import partial

from gevent.queue import Queue

from nexrun import timers
from nexrun.app_location import AppLocation, locate
from nexrun.errors import NexrunError
from nexrun.protocol.channel import Connection
from nexrun.protocol.messages import Begin, Failed, Load, Loaded, Stop, ToWorker, Write
from nexrun.protocol.status_page import StatusPage
from nexrun.registry import Registry
from nexrun.system import libc
from nexrun.system.logs import log
from nexrun.system.state import StateFolder
from nexrun.system.tracebacks import full_text
from nexrun.timers.real import real_clock
from nexrun.worker import capture
from nexrun.worker.loader import load
from nexrun.worker.process_setup import own_the_process
from nexrun.worker.runner import Runner
from nexrun.worker.worker import Worker, drop_timers, settings_of


def main(fd: int, page_fd: int) -> None:
    gc.set_threshold(20_000, 20, 20)
    connection, page = Connection(fd), StatusPage(page_fd)
    log.send = lambda line: connection.send(Write(2, line))
    capture.route_streams(partial(_printer, connection))
    own_the_process()
    try:
        _serve(connection, page)
        code = 0
    except BaseException as error:
        connection.send(Failed(str(error) if isinstance(error, NexrunError) else full_text(error)))
        code = 1
    atexit._run_exitfuncs()
    # A normal exit would wait for threads that jobs left, and wake greenlets that were abandoned.
    os._exit(code)


def _serve(connection: Connection, page: StatusPage) -> None:
    request = connection.receive()
    assert isinstance(request, Load)
    log.configure(request.log)
    sys.dont_write_bytecode |= request.watch
    location = locate(request.app) if request.app else None
    gc.disable()  # nearly all that loading makes is there to stay
    app = load(location, StateFolder(request.state_dir), request.crontabs, request.chosen, True)
    runner = Runner(app, real_clock(), connection.send, page, watched=True)
    worker = Worker(app, runner, connection.send, has_app=location is not None)
    inbox: Queue[Begin] = Queue()

    def receive(message: ToWorker) -> None:
        if isinstance(message, Begin):
            inbox.put(message)
        else:
            worker.receive(message)

    connection.send(Loaded(settings_of(app), dict(os.environ)))
    connection.listen(receive, lambda: os._exit(1))
    log.configure((begin := inbox.get()).log)
    worker.prepare(list(app.tasks.values()), begin.shared_ledger)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: connection.send(Stop()))
    gc.freeze()
    gc.enable()
    try:
        worker.call_start_hooks()
        files = _own_files(app, location) if begin.watch else []
        worker.send_ready(list(app.tasks.values()), files)
    except BaseException:
        drop_timers()
        worker.finish(call_stop_hooks=False)
        raise
    gc.freeze()
    libc.trim_heap()
    worker.exit_requested.wait()
    worker.finish(call_stop_hooks=True)
    timers.registry.freeze()


def _own_files(app: Registry, location: AppLocation | None) -> list[str]:
    """The app's own modules, and the files that define its tasks."""
    files = {getattr(module, "__file__", None) or "" for module in list(sys.modules.values())}
    own = [f for f in files if location and f.startswith(location.folder)]
    origins = {task.origin.file for task in app.tasks.values()}
    return [*(file for file in own if "site-packages" not in file), *origins]


def _printer(connection: Connection, fd: int) -> Callable[[str], None]:
    def write(text: str) -> None:
        data = text.encode(errors="backslashreplace")
        if connection.closed:  # in a fork, through a stream that it had kept
            os.write(fd, data)
        else:
            connection.send(Write(fd, data))

    return write
