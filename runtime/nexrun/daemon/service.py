"""An app at work in this process: the engine with its ledger, observers and watchdog."""

import signal
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from math import inf
from typing import Any

import gevent
from greenlet import greenlet

from nexrun import aio, timers
from nexrun.daemon.control import ControlServer
from nexrun.daemon.loader import AppError
from nexrun.delivery_queue import finish_deliveries
from nexrun.engine.checks import check_tasks
from nexrun.engine.engine import Engine
from nexrun.errors import NexrunError
from nexrun.ledger.database import LedgerAccessError, LedgerFormatError
from nexrun.ledger.opening import open_journal
from nexrun.observers import alerts, hooks, log_lines, mail
from nexrun.observers.pings import Pings
from nexrun.operations.daemon_api import DaemonAPI
from nexrun.registry import Registry
from nexrun.runners import capture
from nexrun.runners.guard import STOPPED, Cancelled
from nexrun.runners.isolated import Isolation
from nexrun.runners.run import going_run
from nexrun.runners.watchdog import Watchdog
from nexrun.system.logs import log
from nexrun.system.state import StateFolder
from nexrun.system.tracebacks import full_text
from nexrun.system.vitals import Vitals
from nexrun.tasks.task import Task
from nexrun.text import plural
from nexrun.timers.real import real_clock
from nexrun.timers.user_timers import name_of

# At the end, seconds for: a cancelled run to be set aside, if it must; timer callbacks that have
# begun; control requests that have begun; and the last alerts.
_CLEAN_UP, _CALLBACKS, _ANSWERS, _FAREWELL = 6.0, 2.0, 1.0, 5.0


class Service:
    """`source` is what a child must load to get the same app."""

    def __init__(
        self,
        app: Registry,
        state: StateFolder,
        ledger: str,
        source: str | None,
        role: str = "serve",
        vitals: Vitals | None = None,
    ) -> None:
        self.app, self.state = app, state
        self.clock = real_clock()
        app.state = state
        vitals = vitals or Vitals()
        journal = open_journal(self.clock, state, ledger, role)
        isolation = Isolation(source, str(state), app.tasks)
        self.engine = Engine(
            self.clock, journal, state.locks, app.limits, app.commands, isolation, vitals
        )
        self.operations = DaemonAPI(app, self.engine, state)
        self.watchdog = Watchdog(vitals)
        self._pings = Pings(self.engine.events, journal.me.id)
        self._started = False
        self.control: ControlServer | None = None

    def prepare(self, tasks: Iterable[Task]) -> None:
        """Everything that can fail before any of the app's code has run."""
        engine, journal = self.engine, self.engine.journal
        self._check(list(tasks))
        journal.settle()
        self._check_ledger()
        log_lines.attach(engine.events)
        alerts.attach(engine.events, self.app.alerts, journal.me.host)
        hooks.attach(engine.events, self.app.event_hooks)
        mail.attach(engine.events)
        capture.route_streams()
        capture.route_logging()
        gevent.Greenlet.add_spawn_callback(_inherit_context)
        if journal.fault is not None:
            engine.ledger_down(journal.fault)
        self.watchdog.start()
        engine.heartbeat.start()

    def start_app(self) -> None:
        self.app.live = self
        timers.registry.thaw()
        for hook in self.app.start_hooks:
            try:
                aio.call(hook)
            except NexrunError:
                raise
            except (Exception, SystemExit) as error:
                raise AppError(f"the hook {name_of(hook)} failed:\n{full_text(error)}") from None
        self._started = True

    def start_schedule(self, fresh: bool = True) -> None:
        """It returns before any run has begun. `fresh` runs the `at_start` tasks."""
        app, engine = self.app, self.engine
        engine.start(list(app.tasks.values()), fresh)
        self._check_ledger()
        if app.heartbeat:
            self._pings.beat(self.clock, app.heartbeat)

    def add(self, tasks: Sequence[Task]) -> None:
        self._check(tasks)
        if self.engine.scheduling:
            self.engine.add(tasks)

    def remove(self, name: str) -> None:
        self.engine.remove(name)

    def listen(self, listener: socket.socket, link: Callable[[], str]) -> None:
        self.control = ControlServer(listener, self.operations, link)

    def retire(self) -> None:
        """Start nothing more: no slot, and no timer but a run's own."""
        self.engine.retire()
        self._pings.stop(self.clock)
        if dropped := timers.ids():
            names = sorted({info["callback"] for id in dropped[:100] if (info := timers.info(id))})
            log.info(f"{plural(len(dropped), 'timer')} dropped", callbacks=", ".join(names))
            timers.clear_all()
        timers.drop_new_unless(going_run)
        timers.registry.thaw()

    def allow(self, seconds: float) -> None:
        """What is still going after this long is cancelled. Safe in a signal handler."""
        self.watchdog.cancel_at = min(self.watchdog.cancel_at, self.clock.monotonic() + seconds)

    def on_signals(self, seconds: float, then: Callable[[], object]) -> None:
        """The first TERM or INT allows this long, the second no longer. The hub calls `then`."""

        def take_note(*_: object) -> None:
            self.allow(seconds if self.watchdog.cancel_at == inf else 0)
            bell.send()

        bell: Any = gevent.get_hub().loop.async_()
        bell.start(then)
        signal.signal(signal.SIGTERM, take_note)
        signal.signal(signal.SIGINT, take_note)

    def stop(self, seconds: float) -> None:
        self.retire()
        self.allow(seconds)
        self.finish()

    def finish(self) -> None:
        """After `retire`: wait for what is going, for as long as is allowed, and close."""
        self._drain()
        _end(timers.registry.waiting, gevent.GreenletExit(), after=_CALLBACKS)
        if self.control is not None:
            self.control.finish(_ANSWERS)
        timers.use(timers.registry)
        for hook in self.app.stop_hooks if self._started else ():
            try:
                aio.call(hook)
            except BaseException as error:
                log.error("hook failed", hook=name_of(hook), exception=full_text(error))
        self.app.live = None
        self.engine.close()
        finish_deliveries(_FAREWELL)
        self.watchdog.stop()
        gevent.Greenlet.remove_spawn_callback(_inherit_context)
        sys.stdout.flush()

    def _drain(self) -> None:
        engine, commands = self.engine, self.operations.commands
        while engine.busy or commands:
            now, cancel_at = self.clock.monotonic(), self.watchdog.cancel_at
            if now > cancel_at + _CLEAN_UP:
                return
            if now >= cancel_at:
                engine.cancel_runs(STOPPED)
                _end(commands, Cancelled(STOPPED))
            elif cancel_at < inf:
                engine.cancel_runs(f"{STOPPED} while it waited", waiting_past=cancel_at)
            self.clock.sleep(0.02 if cancel_at < inf else 0.25)

    def _check(self, tasks: Sequence[Task]) -> None:
        check_tasks(tasks, self.engine.executor.isolation, self.engine.journal.db.shared)
        for task in tasks:
            self._pings.expect(task)

    def _check_ledger(self) -> None:
        if isinstance(fault := self.engine.journal.fault, LedgerFormatError | LedgerAccessError):
            raise fault


def _inherit_context(child: "gevent.Greenlet[..., object]") -> None:
    """A greenlet that a run starts prints and logs as that run."""
    if child.gr_context is None and (going_run() or capture.relay.get()):
        child.gr_context = copy_context()


def _end(greenlets: set[greenlet], error: BaseException, after: float = 0) -> None:
    """Each leaves the set when it ends. The rest get the error, and a second to clean up."""
    _wait_until_empty(greenlets, after)
    for member in greenlets:
        gevent.kill(member, error)
    _wait_until_empty(greenlets, 1)
    greenlets.clear()


def _wait_until_empty(greenlets: set[greenlet], seconds: float) -> None:
    with gevent.Timeout(seconds, False):
        while greenlets:
            gevent.sleep(0.01)
