"""`nexrun serve`: starting, reloading and stopping. It keeps a worker, and never loads the app."""

import gc
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

import gevent
from gevent.event import AsyncResult, Event

from nexrun.daemon.autoreload import FileWatcher
from nexrun.daemon.options import STOP_MARGIN_SECONDS, Options
from nexrun.daemon.sockets import listen_for_http
from nexrun.daemon.systemd import Systemd
from nexrun.daemon.worker_process import WorkerProcess
from nexrun.errors import NexrunError, NotRunning, Unavailable
from nexrun.protocol import messages
from nexrun.protocol.messages import Begin, Exit, Load, Loaded, Ready, ToScheduler
from nexrun.system import ipc, libc
from nexrun.system.background_writer import BackgroundWriter
from nexrun.system.logs import log
from nexrun.system.releases import pinned
from nexrun.system.spawn import Child, become_supervisor, kill_children, start_worker
from nexrun.system.state import StateFolder
from nexrun.text import join_words, plural
from nexrun.timers.real import real_clock
from nexrun.triggers.durations import format_duration
from nexrun.version import __version__

if TYPE_CHECKING:
    from nexrun.daemon.runtime import Runtime
    from nexrun.daemon.supervisor import Supervisor
    from nexrun.operations.daemon_api import DaemonAPI
    from nexrun.web.server import WebServer

_CHECK_SECONDS, _IDLE_CHECK_SECONDS = 0.5, 3.0
_PAUSE_TIMERS_TIMEOUT_SECONDS = 5.0
_STARTING_TIMEOUT_SECONDS = 1.5  # for a command that comes before the first worker is ready
# A worker that ends sooner than this, with no run to blame, is started again ever more slowly.
_SHORT_LIFE_SECONDS, _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 5.0, 0.1, 30.0


class Daemon:
    """Workers start in `folder`. `given` has the command line's options, which beat variables."""

    _runtime: Runtime
    _supervisor: Supervisor

    def __init__(self, load: Load, folder: str, given: Mapping[str, Any], systemd: Systemd) -> None:
        self._load, self._folder, self._given = load, folder, given
        self._state = StateFolder(load.state_dir)
        self._clock = real_clock()
        self._systemd = systemd
        self._variables = dict(os.environ)  # each worker starts from these
        self._options = Options.resolve(given, self._variables)
        self._stdout = BackgroundWriter(1)
        self._files = FileWatcher()
        self._web: WebServer | None = None
        self._workers: list[WorkerProcess] = []
        self._current: WorkerProcess | None = None
        self._has_runtime = self._served = self._stopping = False
        self._serving, self._wake = Event(), Event()
        self._reloads: list[AsyncResult[ipc.Message]] = []
        self._replace_at, self._backoff = inf, 0.0
        self._check_timer = 0
        self._failure: str | None = None

    def run(self, first_worker: Child) -> None:
        self._state.claim()
        listener = ipc.listen(self._state, ipc.CONTROL)
        become_supervisor()
        log.writer.start()
        self._stdout.start()
        for number in (signal.SIGTERM, signal.SIGINT):
            gevent.signal_handler(number, self._stop)
        gevent.signal_handler(signal.SIGHUP, self._request_reload)
        try:
            worker = self._load_app(first_worker)  # while the rest is imported here
            from nexrun.daemon.control import ControlServer

            control = ControlServer(
                listener,
                self._api,
                reload=self._reload,
                dashboard=self._link,
                entries=self._entries,
            )
            self._check()
            try:
                self._start(worker)
                self._keep_a_worker()
            except NexrunError as error:
                self._failure = None if self._stopping else str(error)
            self._stop_workers()
            control.finish()  # these may still have to read the ledger
            if self._web is not None:
                self._web.finish()
            if self._has_runtime:
                self._runtime.close()
        finally:
            kill_children()
            if self._state.is_intact():
                ipc.unlisten(self._state, ipc.CONTROL)
            if self._served:
                log.info("stopped")
            self._stdout.flush(1)
            log.writer.flush(1)
        if self._failure is not None:
            raise NexrunError(self._failure)

    def _load_app(self, child: Child) -> WorkerProcess:
        worker = WorkerProcess(child, self._receive, self._on_exit)
        app, options = self._load.app, self._options
        worker.app = pinned(app) if app and os.path.isabs(app) else app
        worker.link.send(self._load._replace(app=worker.app, watch=options.watch, log=options.log))
        self._workers.append(worker)
        return worker

    def _start(self, worker: WorkerProcess) -> None:
        """The first worker. Only once it has loaded the app is it known which ledger is meant."""
        from nexrun.daemon.runtime import Runtime, preload
        from nexrun.daemon.supervisor import Supervisor

        preload()
        if self._options.http:
            self._import_web()
        loaded = worker.expect(Loaded)
        self._adopt(loaded)
        options, state = self._options, self._state
        listener = listen_for_http(options.http) if options.http else None
        self._runtime = Runtime(state, options.ledger, "serve", loaded.settings)
        self._supervisor = Supervisor(self._runtime.scheduler, self._request_replacement)
        self._has_runtime = True
        self._runtime.join()
        if listener is not None:
            from nexrun.web.server import WebServer

            self._web = WebServer(listener, self._runtime.api)
        self._begin(worker, loaded)
        self._runtime.wait_for_ledger()
        self._runtime.wait_for_fork_server()
        if self._web is not None:
            self._web.start()
        gc.freeze()
        where = {"http": "{}:{}".format(*listener.getsockname())} if listener else {}
        self._announce("started", **where, state=str(state), version=__version__)
        self._served = True
        self._serving.set()

    def _keep_a_worker(self) -> None:
        """Until the stop, start a worker whenever one is wanted, one at a time."""
        while not self._stopping:
            if not self._reloads and (left := self._replace_at - self._clock.monotonic()) > 0:
                self._wake.wait(None if left == inf else left)
                self._wake.clear()
                continue
            reloads, self._reloads, self._replace_at = self._reloads, [], inf
            had_worker = self._current is not None
            try:
                answer = self._replace(is_reload=bool(reloads) and had_worker)
            except NexrunError as error:
                failure = self._on_failed_start(str(error), bool(reloads))
                for reload in reloads:
                    reload.set_exception(NexrunError(failure))
            else:
                for reload in reloads:
                    reload.set(answer)

    def _replace(self, is_reload: bool) -> ipc.Message:
        """The new worker loads; the old one's timers stop; the new one starts and takes over."""
        from nexrun.observers.receivers import receivers

        if is_reload:
            self._systemd.reloading()
        worker = self._load_app(start_worker(self._folder, self._variables))
        try:
            loaded = worker.expect(Loaded)
            receivers(loaded.settings.alerts)
            changed = self._options.needing_restart(self._resolve(loaded))
            if changed := changed + ["its name"] * (loaded.settings.name != self._runtime.app_name):
                problem = f"the app now sets {join_words(changed)} otherwise; that takes a restart"
                if is_reload:
                    raise NexrunError(problem)
                log.error(problem)  # a worker is needed all the same
            if (old := self._runtime.scheduler.dispatcher.available) is not None:
                with suppress(Unavailable):
                    old.request("pause timers", _PAUSE_TIMERS_TIMEOUT_SECONDS)
            self._begin(worker, loaded)
        except NexrunError:
            if not self._stopping:
                worker.kill()
            raise
        self._runtime.scheduler.writer.flush_and_wait()
        self._runtime.wait_for_fork_server()
        if is_reload:  # the new code may have mended them
            self._runtime.scheduler.executor.admission.backoffs.clear()
        if self._web is not None:
            self._web.read_tokens()
        return self._announce("reloaded" if is_reload else "the worker was replaced")

    def _begin(self, worker: WorkerProcess, loaded: Loaded) -> None:
        if self._stopping:
            raise Unavailable("the daemon is stopping")
        options, worker.loaded = self._resolve(loaded), loaded
        worker.link.send(
            Begin(self._runtime.scheduler.writer.db.shared, options.log, options.watch)
        )
        worker.expect(Ready)
        if not worker.ready:
            raise Unavailable("the daemon is stopping")

    def _take_over(self, worker: WorkerProcess, ready: Ready) -> None:
        """At once, in the hub: the worker's very next message may change its tasks."""
        assert worker.loaded is not None
        old, self._current, worker.ready = self._current, worker, True
        self._replace_at = inf
        if self._served:
            self._adopt(worker.loaded)
        self._runtime.use_worker(worker, worker.loaded.settings, ready, not self._served)
        self._files.add([*ready.files, *(path for path, _ in self._load.crontabs)])
        if old is not None:
            self._supervisor.retire(old)
        self._check()

    def _announce(self, event: str, **facts: object) -> ipc.Message:
        count, warnings = len(self._runtime.scheduler.tasks), self._runtime.api.task_warnings()
        worker = self._current and self._current.pid
        libc.trim_heap()
        log.info(event, tasks=count, pid=os.getpid(), worker=worker, **facts)
        for warning in warnings:
            log.warning(warning)
        self._systemd.notify(READY=1, STATUS=f"Scheduling {plural(count, 'task')}")
        return {"tasks": count, "warnings": warnings}

    def _on_failed_start(self, error: str, asked_for: bool) -> str:
        if self._stopping:
            return "the daemon is stopping"
        if (old := self._current) is not None:
            old.ask("resume timers", lambda _: None)
            self._systemd.notify(READY=1)
        if old is not None and asked_for:
            log.error("the reload failed, and the old code goes on", exception=error)
            return f"the reload failed, and the old code goes on: {error}"
        log.error("the new worker did not start, and will be tried again", exception=error)
        self._runtime.api.report_no_worker(error)
        self._replace_after_backoff()
        return error

    def _resolve(self, loaded: Loaded) -> Options:
        return Options.resolve(self._given, loaded.variables)

    def _adopt(self, loaded: Loaded) -> None:
        """Take on the app's variables, which also hold such things as PGPASSWORD and proxies."""
        options = self._resolve(loaded)
        if self._served:
            old = self._options
            options = options._replace(ledger=old.ledger, http=old.http, host=old.host)
        self._options = options
        log.configure(options.log)
        os.environ.clear()
        os.environ.update(loaded.variables, NEXRUN_HOST=options.host or "")

    def _receive(self, worker: WorkerProcess, message: ToScheduler) -> None:
        match message:
            case messages.Write(fd=1):
                self._stdout.write(message.data)
            case messages.Write():
                log.write_line(message.data)
            case messages.Ready() if not self._stopping:
                self._take_over(worker, message)
            case messages.Stop() if worker is self._current and not self._stopping:
                log.warning("the worker was sent a signal to stop, and is replaced", pid=worker.pid)
                self._request_replacement()
            case messages.Unfit() if self._has_runtime:
                self._runtime.receive(worker, message)
                self._check()
            case _ if self._has_runtime:
                self._runtime.receive(worker, message)

    def _on_exit(self, worker: WorkerProcess, code: int) -> None:
        self._workers.remove(worker)
        if not worker.ready:
            return
        blamed = self._supervisor.on_exit(worker, code)
        if worker is self._current:
            self._current = None
            if blamed or self._clock.monotonic() - worker.born > _SHORT_LIFE_SECONDS:
                self._backoff, self._replace_at = 0.0, 0.0
                self._wake.set()
            else:
                self._replace_after_backoff()

    def _replace_after_backoff(self) -> None:
        self._backoff = min(_MAX_BACKOFF_SECONDS, 2 * self._backoff or _FIRST_BACKOFF_SECONDS)
        self._replace_at = self._clock.monotonic() + self._backoff
        self._wake.set()
        if not self._stopping:
            self._systemd.notify(STATUS=f"Replacing the worker in {format_duration(self._backoff)}")

    def _request_replacement(self) -> None:
        starting = any(not worker.ready for worker in self._workers)
        if self._replace_at == inf and not starting:
            self._replace_at = 0.0
            self._wake.set()

    def _request_reload(self) -> AsyncResult[ipc.Message]:
        self._reloads.append(AsyncResult())
        self._wake.set()
        return self._reloads[-1]

    def _reload(self) -> ipc.Message | None:
        if self._stopping:
            raise Unavailable("the daemon is stopping")
        return self._request_reload().get()

    def _link(self) -> str:
        self._api()
        if self._web is None:
            raise NexrunError("the daemon serves no dashboard; start it with `serve --http 8080`")
        return self._web.link()

    def _entries(self, method: str, args: list) -> Any:  # type: ignore[type-arg]
        """Unlike the rest of the API, it answers during `on_start`."""
        if not self._has_runtime:
            raise NotRunning("the daemon is starting")
        return self._runtime.api.entries.for_job(method, args)

    def _api(self) -> DaemonAPI:
        if not self._serving.wait(_STARTING_TIMEOUT_SECONDS):
            raise Unavailable(f"the daemon is {'stopping' if self._stopping else 'starting'}")
        return self._runtime.api

    def _import_web(self) -> None:
        with suppress(ImportError):  # `listen_for_http` says what to install
            import nexrun.web.server  # noqa: F401

    def _check(self) -> None:
        self._clock.cancel(self._check_timer)
        options, watchdog = self._options, self._systemd.watchdog_seconds
        if watchdog:
            self._systemd.notify(WATCHDOG=1)
        if not self._stopping and not self._state.is_intact():
            self._fail(
                f"the state folder {self._state} was removed or replaced, so nothing would keep a "
                "second daemon from doubling runs; start again"
            )
        if options.watch and self._files.changed():
            self._request_reload()
        eager = options.watch or options.max_memory or self._stopping or len(self._workers) > 1
        if self._has_runtime:
            scheduler = self._runtime.scheduler
            if scheduler.writer.bug is not None and not self._stopping:
                self._fail("a bug in nexrun keeps it from writing the ledger; the log has more")
            self._supervisor.check(self._workers, options)
            eager = eager or scheduler.writer.db.shared or scheduler.dispatcher.available is None
        seconds = min(_CHECK_SECONDS if eager else _IDLE_CHECK_SECONDS, (watchdog or inf) / 3)
        self._check_timer = self._clock.call_later(seconds, self._check)

    def _fail(self, why: str) -> None:
        self._failure = why
        log.error(why)
        self._stop()

    def _stop(self) -> None:
        """The first call allows the stop timeout, and a second no more time."""
        timeout = 0.0 if self._stopping else self._options.stop_timeout
        margin = STOP_MARGIN_SECONDS / 2 if self._stopping else STOP_MARGIN_SECONDS
        if not self._stopping:
            self._stopping = True
            self._systemd.notify(STOPPING=1, STATUS="Waiting for runs to end")
            log.info("stopping: a second signal cuts the runs that are under way")
            self._clock.soon(self._check)
        if self._has_runtime:
            self._runtime.stop(timeout)
        for worker in self._workers:
            worker.kill_at = min(worker.kill_at, self._clock.monotonic() + timeout + margin)
            if worker.loaded is None:  # none of its hooks has been called
                worker.kill()
            elif not worker.ready:
                worker.abort_start()  # the other workers need not wait for its `on_start`
        self._wake.set()

    def _stop_workers(self) -> None:
        self._stopping = True
        for reload in self._reloads:
            reload.set_exception(Unavailable("the daemon is stopping"))
        if not self._has_runtime:
            return
        if self._failure is not None and not self._served:
            self._runtime.stop(0)
        # Runs that cannot be cancelled end with their worker, which is killed in the end.
        self._runtime.wait_for_runs(give_up=lambda late: late > STOP_MARGIN_SECONDS + 1)
        for worker in self._workers:
            worker.exiting = True
            worker.kill_at = min(worker.kill_at, self._runtime.cancel_at + STOP_MARGIN_SECONDS)
            if worker.loaded is None:
                worker.kill()
            else:
                worker.link.send(Exit())
        while self._workers:
            self._clock.sleep(0.005)
