"""A scheduler with its ledger, observers and operators' API, however its process was started."""

import gc
from collections.abc import Callable
from importlib import import_module
from math import inf

from gevent import Greenlet

from nexrun.daemon import wakeups
from nexrun.delivery_queue import finish_deliveries
from nexrun.ledger.database import LedgerAccessError, LedgerFormatError
from nexrun.observers import log_lines, mail
from nexrun.observers.alerts import Alerts
from nexrun.observers.event_hooks import EventForwarder
from nexrun.observers.pings import Pings
from nexrun.observers.receivers import receivers
from nexrun.operations.daemon_api import DaemonAPI
from nexrun.operations.entries import DaemonEntries
from nexrun.protocol.messages import (
    AddTasks,
    AppSettings,
    CancelCommands,
    Drain,
    Ready,
    ToScheduler,
)
from nexrun.scheduler.dispatcher import STOPPED
from nexrun.scheduler.open_ledger import open_ledger
from nexrun.scheduler.scheduler import Scheduler
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.system.logs import log
from nexrun.system.state import APP_NAME, LEDGER_URL, StateFolder
from nexrun.timers.real import real_clock

_ALERT_FLUSH_TIMEOUT_SECONDS = 5.0
_STUCK_SECONDS = 10.0  # a hold for which the heartbeat is left out


def preload() -> None:
    """Import now what is elsewhere imported on first use, to keep commands quick.

    The scheduler outlives releases, so the files may be gone by then. And first use may be in
    the hub, where croniter's import, which runs a program, would fail.
    """
    for name in ("croniter", "cron_descriptor", "difflib", "email.message", "tzlocal"):
        import_module(name)
    if not log.as_json:
        import_module("structlog.dev")


class Runtime:
    def __init__(self, state: StateFolder, ledger: str, role: str, settings: AppSettings) -> None:
        gc.set_threshold(20_000, 20, 20)  # a burst makes many objects, and hardly any cycles
        self.clock = real_clock()
        self.scheduler = scheduler = Scheduler(
            self.clock,
            open_ledger(state, ledger, settings.name, role),
            state.locks,
            settings.limits,
            str(state),
        )
        self.api = DaemonAPI(scheduler, state, DaemonEntries(state, ledger, settings.name))
        self.cancel_at = inf
        """Once it is stopping: when the runs that are left are cancelled."""
        self.app_name = settings.name
        self._state, self._ledger_url = state, ledger
        self._kill_reason = ""
        self._wakeups: Greenlet[..., None] | None = None
        self._alerts = Alerts(scheduler, self.api.describe_hold)
        self._pings = Pings(self.clock, scheduler.events, self._is_working)
        self._event_hooks = EventForwarder(scheduler.events, scheduler.dispatcher)
        log_lines.attach(scheduler.events)
        mail.attach(scheduler.events)
        self._alerts.send_to(receivers(settings.alerts))

    def join(self) -> None:
        """Make the first write. A ledger that is only out of reach is tried again later."""
        self.wait_for_ledger()
        self.scheduler.membership.start()
        if self.scheduler.writer.me.role == "serve":
            state, url, on_stored = self._state, self._ledger_url, self.scheduler.entries.on_stored
            state.write(LEDGER_URL, url)  # for commands and clients, as early as `on_start`
            state.write(APP_NAME, self.app_name)
            self._wakeups = wakeups.listen(state, url, self.app_name, self.clock.wall, on_stored)

    def wait_for_ledger(self) -> None:
        """Raises where waiting any longer would not help."""
        self.scheduler.writer.flush_and_wait()
        if isinstance(error := self.scheduler.writer.error, LedgerFormatError | LedgerAccessError):
            raise error

    def wait_for_fork_server(self) -> None:
        """So that it has the same code as the worker, whatever is deployed next."""
        while self.scheduler.executor.isolated.preloading and not self.scheduler.draining:
            self.clock.sleep(0.01)

    def use_worker(
        self, worker: WorkerHandle, settings: AppSettings, ready: Ready, run_at_start: bool
    ) -> None:
        scheduler = self.scheduler
        scheduler.set_limits(settings.limits)
        self.api.app_zone = settings.timezone
        self._pings.expect(ready.tasks)
        scheduler.use_worker(worker, ready.tasks, run_at_start)
        self._alerts.send_to(receivers(settings.alerts))
        self._event_hooks.on_new_worker(ready.has_event_hooks)
        self._pings.set_heartbeat(settings.heartbeat if scheduler.scheduling else None)

    def receive(self, worker: WorkerHandle, message: ToScheduler) -> None:
        if isinstance(message, AddTasks):
            self._pings.expect(message.tasks)
        self.scheduler.receive(worker, message)

    def stop(self, timeout: float, kill_reason: str = "") -> None:
        """Start nothing more, and allow what is running this long. An operator gives a reason."""
        if not self.scheduler.draining:
            self.scheduler.drain()
            self._pings.set_heartbeat(None)
            for worker in self.scheduler.dispatcher.workers:
                worker.link.send(Drain())
            log_lines.note_waiting(self.scheduler.executor.runs)
        self.cancel_at = min(self.cancel_at, self.clock.monotonic() + timeout)
        self._kill_reason = self._kill_reason or kill_reason

    def wait_for_runs(self, give_up: Callable[[float], bool]) -> None:
        """After `stop`. `give_up` gets the seconds since what is left was cancelled."""
        scheduler, dispatcher, cancelled = self.scheduler, self.scheduler.dispatcher, False
        while scheduler.busy or any(worker.has_commands for worker in dispatcher.workers):
            if dispatcher.current is None and not dispatcher.closed:
                dispatcher.close()
            if (late := self.clock.monotonic() - self.cancel_at) < 0:
                scheduler.interrupt_runs(STOPPED, waiting_past=self.cancel_at)
            elif give_up(late):
                break
            else:
                for run in list(scheduler.executor.runs) if self._kill_reason else ():
                    scheduler.executor.cancel(run, self._kill_reason)
                scheduler.interrupt_runs(STOPPED)
                for worker in () if cancelled else dispatcher.workers:
                    worker.link.send(CancelCommands(STOPPED))
                cancelled = True
            self.clock.sleep(0.02)
        scheduler.writer.flush_and_wait()  # for the events that only a written result gives

    def close(self) -> None:
        self._alerts.finish(_ALERT_FLUSH_TIMEOUT_SECONDS)
        if self._wakeups is not None:
            self._wakeups.kill()
        self.api.entries.store.close()
        self.scheduler.close()
        finish_deliveries(_ALERT_FLUSH_TIMEOUT_SECONDS)

    def _is_working(self) -> bool:
        worker = self.scheduler.dispatcher.current
        return worker is not None and worker.held_seconds() < _STUCK_SECONDS
