"""The scheduler as the child of a program with the app: see `worker/embedded.py`."""

import os
import socket

import gevent
from gevent.event import Event

from nexrun.daemon.control import ControlServer
from nexrun.daemon.runtime import Runtime, preload
from nexrun.errors import NexrunError
from nexrun.protocol import messages
from nexrun.protocol.channel import BufferedConnection
from nexrun.protocol.messages import Begin, Embed, Exit, Failed, Serving, ToScheduler
from nexrun.protocol.status_page import StatusPage
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.system import ipc
from nexrun.system.logs import log
from nexrun.system.spawn import become_supervisor, kill_children
from nexrun.system.state import StateFolder
from nexrun.timers.real import real_clock

_CLEAN_UP_SECONDS = 6.0  # for a cancelled run to be abandoned, if it must


class HostedDaemon:
    _runtime: Runtime

    def __init__(self, fd: int, page_fd: int) -> None:
        self._connection = BufferedConnection(fd)
        request = self._connection.receive()
        assert isinstance(request, Embed)
        self._request = request
        self._state = StateFolder(request.state_dir)
        self._worker = WorkerHandle(
            real_clock(), self._connection, StatusPage(page_fd), os.getppid()
        )
        self._worker.app = request.app
        self._ready, self._stopping, self._host_done = Event(), Event(), Event()

    def run(self, client: socket.socket | None) -> None:
        request, state = self._request, self._state
        log.configure(request.log)
        log.writer.start()
        become_supervisor()
        preload()
        try:
            if client is None:
                state.claim()
            self._runtime = Runtime(state, request.ledger, request.role, request.settings)
            self._runtime.join()
        except NexrunError as error:
            self._connection.send(Failed(str(error)))
            return
        self._connection.listen(self._receive, self._on_close)
        self._connection.send(Begin(self._runtime.scheduler.writer.db.shared, log.settings))
        gevent.wait([self._ready, self._stopping], count=1)
        control = None if self._stopping.is_set() else self._serve(client)
        while not self._stopping.wait(3) and self._runtime.scheduler.writer.bug is None:
            pass
        if not self._stopping.is_set():
            log.writer.flush(1)
            os._exit(1)  # the program starts another
        self._runtime.wait_for_runs(give_up=lambda late: late > _CLEAN_UP_SECONDS)
        if control is not None:
            control.finish()
        self._connection.send(Exit())
        self._host_done.wait()
        self._runtime.close()
        kill_children()
        if client is None:
            ipc.unlisten(state, ipc.CONTROL)
        log.writer.flush(1)

    def _serve(self, client: socket.socket | None) -> ControlServer | None:
        try:
            self._runtime.wait_for_ledger()
            listener = None
            if client is None:
                listener = ipc.listen(self._state, ipc.CONTROL)
        except NexrunError as error:
            self._connection.send(Failed(str(error)))
            return None
        api = self._runtime.api
        others = {"reload": _no_reload, "dashboard": _no_dashboard}
        control = ControlServer(listener, lambda: api, entries=api.entries.for_job, **others)
        if client is not None:
            control.serve_one(client)
        self._connection.send(Serving())
        return control

    def _receive(self, message: ToScheduler) -> None:
        match message:
            case messages.Write():
                log.write_line(message.data)
            case messages.Ready() if not self._stopping.is_set():
                request = self._request
                self._runtime.use_worker(
                    self._worker, request.settings, message, request.run_at_start
                )
                self._ready.set()
            case messages.Stop():
                self._runtime.stop(*message)
                self._stopping.set()
            case _:
                self._runtime.receive(self._worker, message)

    def _on_close(self) -> None:
        result = messages.Result("interrupted", "the program that ran it had ended")
        self._runtime.stop(0)
        self._runtime.scheduler.dispatcher.on_death(self._worker, lambda _: result)
        self._stopping.set()
        self._host_done.set()


def _no_reload() -> None:
    raise NexrunError("an embedded app cannot reload; restart its program")


def _no_dashboard() -> None:
    raise NexrunError("an embedded app has no dashboard; use `nexrun serve --http 8080`")
