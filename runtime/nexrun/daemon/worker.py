"""The worker: the gevent process that runs the app, at its supervisor's word."""

import atexit
import gc
import os
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import gevent
from gevent.event import Event

from nexrun import timers
from nexrun.app_location import locate
from nexrun.daemon import tenancy
from nexrun.daemon.loader import load
from nexrun.daemon.options import Options
from nexrun.daemon.service import Service
from nexrun.errors import NexrunError
from nexrun.ledger import results
from nexrun.ledger.database import LedgerError
from nexrun.runners import capture
from nexrun.runners.process import anything_lingers
from nexrun.system import ipc
from nexrun.system.background_writer import BackgroundWriter
from nexrun.system.logs import log
from nexrun.system.state import StateFolder
from nexrun.system.tracebacks import full_text
from nexrun.system.vitals import Vitals
from nexrun.text import plural

if TYPE_CHECKING:
    from nexrun.web.server import WebServer


class Worker:
    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self._orders = map(ipc.decode, line.makefile("rb"))
        self._brief = next(self._orders)
        self._options = Options(**self._brief["options"])
        self._service: Service | None = None
        self._web: WebServer | None = None
        self._leaving, self._stopped = Event(), Event()

    def live(self) -> int:
        try:
            service = self._start()
        except BaseException as error:
            text = str(error) if isinstance(error, NexrunError) else full_text(error)
            if self._service is not None:
                self._service.stop(0)
            self._say("failed", error=text)
            return 1
        gevent.spawn_raw(self._obey, service)
        self._leaving.wait()
        if self._web is not None:
            self._web.settle(1)
        service.finish()
        timers.registry.freeze()
        self._say("closed")
        # What a command left in the background ends with this process, so it outlasts a reload.
        while anything_lingers() and not self._stopped.wait(1):
            pass
        return 0

    def _start(self) -> Service:
        options, brief = self._options, self._brief
        for fd in brief["fds"].values():
            os.set_inheritable(fd, False)
        log.set_level(options.log_level)
        sys.dont_write_bytecode |= options.watch
        state, target = StateFolder(options.state), options.app and locate(options.app)
        gc.disable()  # nearly all that loading makes is there to stay
        app = load(target or None, state, options.crontabs, to_serve=True)
        vitals = Vitals(brief["fds"]["vitals"])
        service = self._service = Service(app, state, options.ledger, options.app, vitals=vitals)
        service.prepare(app.tasks.values())
        if brief["successor"] and service.engine.journal.fault is not None:
            raise service.engine.journal.fault
        if "http" in brief["fds"]:
            from nexrun.web.server import WebServer

            self._web = WebServer(socket.socket(fileno=brief["fds"]["http"]), service.operations)
        self._say("loaded")
        next(self._orders)  # the worker before this one has stopped its timers
        service.on_signals(options.stop_timeout, partial(self._stop, service))
        gc.freeze()
        gc.enable()
        service.start_app()
        warnings, names = [], list(app.tasks)
        if service.engine.journal.fault is None:
            with suppress(LedgerError):
                warnings = service.operations.read(lambda reports: reports.missing_tasks(names))
        if not self._leaving.is_set():
            service.start_schedule(brief["fresh"])
        gc.freeze()
        if blame := brief["blame"]:
            service.engine.journal.post(lambda tx: results.blame(tx, *blame))
        service.listen(socket.socket(fileno=brief["fds"]["control"]), self._link)
        if self._web is not None:
            self._web.start()
        self._say(
            "ready", tasks=len(service.engine.accounts), warnings=warnings, files=self._files()
        )
        return service

    def _obey(self, service: Service) -> None:
        for order in self._orders:
            if order["op"] == "suspend":
                timers.registry.freeze()
            elif order["op"] == "resume":
                timers.registry.thaw()
            elif order["op"] == "retire":
                self._retire(service)
                if service.control is not None:
                    service.control.stop_accepting()
                if self._web is not None:
                    self._web.stop_accepting()
            self._say("done")
        self._stop(service)  # the supervisor is gone
        service.allow(0)

    def _stop(self, service: Service) -> None:
        self._stopped.set()
        self._retire(service)

    def _retire(self, service: Service) -> None:
        if not self._leaving.is_set():
            service.retire()
            if going := service.engine.executor.runs:
                names = sorted({run.task for run in going})
                log.info(f"waiting for {plural(len(going), 'run')}", tasks=", ".join(names[:20]))
            self._leaving.set()

    def _link(self) -> str:
        if self._web is None:
            raise NexrunError("the daemon serves no dashboard; start it with `serve --http 8080`")
        return self._web.link()

    def _files(self) -> list[str]:
        """What `--watch` watches: the app's own modules, and the crontabs."""
        if not self._options.watch or self._service is None:
            return []
        target = locate(self._options.app)
        files = {getattr(module, "__file__", None) or "" for module in list(sys.modules.values())}
        own = [
            f for f in files if target and f.startswith(target.folder) and "site-packages" not in f
        ]
        origins = {task.origin.file for task in self._service.app.tasks.values()}
        return [*own, *origins, *(path for path, _ in self._options.crontabs)]

    def _say(self, op: str, **fields: object) -> None:
        self._line.sendall(ipc.encode({"op": op, **fields}))


def main(fd: int) -> None:
    sys.setswitchinterval(0.001)  # the ledger's thread and the loop share the GIL
    gc.set_threshold(20_000, 20, 20)
    writers = {"stdout": BackgroundWriter(1), "stderr": log.writer}
    for writer in writers.values():
        writer.start()
    capture.route_streams({name: partial(_write, writer) for name, writer in writers.items()})
    tenancy.own_the_process()
    line = socket.socket(fileno=fd)
    line.set_inheritable(False)
    try:
        code = Worker(line).live()
        atexit._run_exitfuncs()
    except BaseException as error:
        code = 1
        log.error("the worker failed", exception=full_text(error))
    for writer in writers.values():
        writer.flush(1)
    # A normal exit would wait for threads that jobs left, and wake greenlets that were set aside.
    os._exit(code)


def _write(writer: BackgroundWriter, text: str) -> None:
    writer.write(text.encode(errors="backslashreplace"))
