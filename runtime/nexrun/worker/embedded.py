"""A program that is the worker itself, and starts its scheduler as a child.

That is `app.start()`, and `schedule:run` where no daemon is running.
"""

import atexit
import os
import sys
from collections.abc import Callable, Sequence

import gevent
from gevent import monkey
from gevent.event import Event
from gevent.queue import Queue

from nexrun.config import setting
from nexrun.errors import NexrunError
from nexrun.protocol.channel import Connection
from nexrun.protocol.messages import Begin, Embed, Failed, Serving, Stop, ToWorker, Write
from nexrun.protocol.status_page import StatusPage
from nexrun.registry import Registry
from nexrun.system.logs import LEVELS, log, parse_level
from nexrun.system.requirements import check_event_loop, check_system
from nexrun.system.spawn import exit_text, start_child, watch_exit
from nexrun.system.state import StateFolder
from nexrun.system.state_location import ambient_folder, default_folder, folder_to_serve
from nexrun.tasks.task import Task
from nexrun.timers.real import real_clock
from nexrun.worker.runner import Runner
from nexrun.worker.worker import Worker, drop_timers, settings_of

_FIRST_RESTART_SECONDS, _MAX_RESTART_SECONDS = 0.1, 30.0


class ChildScheduler:
    """One scheduler process, with the worker that it drives. It cannot outlive this program."""

    def __init__(
        self,
        app: Registry,
        request: Embed,
        control_fds: Sequence[int] = (),
        on_death: Callable[[str], object] = lambda _: None,
    ) -> None:
        check_system()
        check_event_loop()
        child = start_child((sys.executable, "-P", "-m", "nexrun.daemon"), control_fds)
        self._group, self._connection = child.group, Connection(child.channel_fd)
        watch_exit(self._group.pid, self._on_exit)
        send = self._connection.send
        runner = Runner(app, real_clock(), send, StatusPage(child.page_fd), watched=True)
        self.worker = Worker(app, runner, send, has_app=request.app is not None)
        self._on_death = on_death
        self._serving = False
        self._inbox: Queue[Begin | Serving | Failed] = Queue()
        self._exited = Event()
        self._connection.listen(self._receive)
        log.send = lambda line: send(Write(2, line))
        send(request)

    def start(self, tasks: Callable[[], list[Task]], call_start_hooks: bool) -> None:
        """Returns when the tasks are scheduled. If it raises, the scheduler has ended."""
        try:
            self.worker.prepare(tasks(), self._expect(Begin).shared_ledger)
            atexit.register(self.worker.close)  # the watchdog's signal would kill Python at exit
            if call_start_hooks:
                self.worker.call_start_hooks()
            self.worker.send_ready(tasks())
            self._expect(Serving)
            self._serving = True
        except BaseException:
            if call_start_hooks and self.worker.app.sink is self.worker:
                self.stop(0, call_stop_hooks=False)
            else:  # the program's timers are none of our business yet, or go on
                self.close()
            raise

    def request_stop(self, timeout: float, reason: str = "") -> None:
        """Safe in a signal handler."""
        self._serving = False
        self._connection.send(Stop(timeout, reason))

    def stop(self, timeout: float, call_stop_hooks: bool) -> None:
        drop_timers()
        self.request_stop(timeout)
        self.worker.exit_requested.wait()
        self.worker.finish(call_stop_hooks)
        self.close()

    def close(self) -> None:
        """Wait for the scheduler to write its last records, and to exit."""
        atexit.unregister(self.worker.close)
        self.worker.close()
        log.send = log.write_line
        self._connection.close()
        self._exited.wait()

    def _expect[T](self, kind: type[T]) -> T:
        if isinstance(message := self._inbox.get(), Failed):
            raise NexrunError(message.error)
        assert isinstance(message, kind)
        return message

    def _receive(self, message: ToWorker) -> None:
        if isinstance(message, Begin | Serving | Failed):
            self._inbox.put(message)
        else:
            self.worker.receive(message)

    def _on_exit(self, code: int) -> None:
        self._connection.drain()
        self._group.close()
        log.send, reason = log.write_line, f"its scheduler ended: {exit_text(code)}"
        # Their locks have gone with it, and the next scheduler may retry them.
        self.worker.runner.cancel_all(reason)
        self._inbox.put(Failed(f"the app could not start, since {reason}"))
        self.worker.exit_requested.set()
        self._exited.set()
        if self._serving:
            self._on_death(reason)


class EmbeddedApp:
    def __init__(self, app: Registry, state_dir: str | None, ledger: str | None) -> None:
        if not monkey.is_module_patched("socket"):
            raise NexrunError(
                "app.start() needs a program that gevent has patched; make `from gevent import "
                "monkey; monkey.patch_all()` its first line, or use `nexrun serve`"
            )
        app.state = StateFolder(state_dir) if state_dir else app.state or ambient_folder()
        is_named = state_dir or os.environ.get("NEXRUN_STATE_DIR")
        if not is_named and default_folder(app.state.path) == app.state.path:
            app.state = folder_to_serve(app.state.path)  # which lies beside the app's file
        url = ledger or os.environ.get("NEXRUN_LEDGER", "").strip()
        log.level = setting("log_level", None, parse_level, LEVELS["info"])
        app.finish_loading()
        self._app, self._pid = app, os.getpid()
        self._request = Embed(
            "serve", None, str(app.state), url, settings_of(app), log.settings, True
        )
        self._restart: gevent.Greenlet[..., None] | None = None
        self._chosen_before, StateFolder.chosen = StateFolder.chosen, app.state
        try:
            self._start(first=True)
        except BaseException:
            StateFolder.chosen = self._chosen_before
            raise

    def stop(self, timeout: float) -> None:
        if os.getpid() != self._pid:  # a forked child, on its way out through a `finally`
            return
        if self._restart is not None:
            self._restart.kill()
        self._scheduler.stop(timeout, call_stop_hooks=True)
        StateFolder.chosen = self._chosen_before

    def _start(self, first: bool) -> None:
        request = self._request._replace(run_at_start=first)
        self._scheduler = ChildScheduler(self._app, request, on_death=self._on_death)
        if not first:
            self._app.sink = self._scheduler.worker
        self._scheduler.start(lambda: list(self._app.tasks.values()), call_start_hooks=first)

    def _on_death(self, reason: str) -> None:
        log.error(f"the app's runs are interrupted, since {reason}")
        self._restart = gevent.spawn(self._start_again)

    def _start_again(self) -> None:
        while self._scheduler.worker.runner.runs:
            gevent.sleep(0.02)
        self._scheduler.close()
        pause = _FIRST_RESTART_SECONDS
        while True:
            gevent.sleep(pause)
            try:
                return self._start(first=False)
            except (NexrunError, OSError) as error:
                log.error("the scheduler did not start, and will be tried again", error=str(error))
                pause = min(2 * pause, _MAX_RESTART_SECONDS)
