"""An app at work in this process: the engine with its ledger, observers and watchdog."""

import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from math import inf
from typing import Any

import gevent

from nexrun import aio, timers
from nexrun.daemon.loader import BrokenApp
from nexrun.engine.checks import check_tasks
from nexrun.engine.engine import Engine
from nexrun.errors import NexrunError
from nexrun.ledger.database import Refused, Unreadable
from nexrun.ledger.opening import open_journal
from nexrun.observers import alerts, hooks, logbook, mail
from nexrun.observers.courier import finish_deliveries
from nexrun.observers.pings import Pings
from nexrun.operations.live import Operations
from nexrun.registry import Registry
from nexrun.runners import capture
from nexrun.runners.isolated import Isolation
from nexrun.runners.run import active_run
from nexrun.runners.watchdog import Watchdog
from nexrun.schedule.task import Task
from nexrun.system.logs import log
from nexrun.system.state import StateFolder
from nexrun.system.tracebacks import full_text
from nexrun.system.vitals import Vitals
from nexrun.text import plural
from nexrun.timers.real import real_clock
from nexrun.timers.registry import name_of

# Time for a cancelled run to be set aside, if it must.
_CLEAN_UP = 6.0
_FAREWELL = 5.0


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
        self.operations = Operations(app, self.engine, state)
        self.watchdog = Watchdog(vitals)
        self._pings = Pings(self.engine.events, journal.me.id)
        self._started = False
        self._timer = 0

    def prepare(self, tasks: Iterable[Task]) -> None:
        """Everything that can fail before any of the app's code has run."""
        engine, journal = self.engine, self.engine.journal
        self._check(list(tasks))
        journal.settle()
        self._check_ledger()
        logbook.attach(engine.events)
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
                raise BrokenApp(f"the hook {name_of(hook)} failed:\n{full_text(error)}") from None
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

    def retire(self) -> None:
        """Start nothing more. Runs go on."""
        self.engine.retire()
        self._pings.stop(self.clock)
        self.clock.cancel(self._timer)
        if dropped := timers.ids():
            names = sorted({info["callback"] for id in dropped[:100] if (info := timers.info(id))})
            log.info(f"{plural(len(dropped), 'timer')} dropped", callbacks=", ".join(names))
            timers.clear_all()
        timers.registry.thaw()

    def stop(self, seconds: float) -> None:
        """Wait for the runs that are going, cancel what is left after that long, and close."""
        self.retire()
        self.hurry(seconds)
        self.finish()

    def hurry(self, seconds: float) -> None:
        """Give the runs this much longer. Those that would only wait are cancelled now."""
        engine, moment = self.engine, self.clock.monotonic() + seconds
        self.watchdog.cancel_at = min(self.watchdog.cancel_at, moment)
        self.clock.soon(engine.cancel_runs, "the daemon stopped before its turn came", moment)
        self.clock.cancel(self._timer)
        self._timer = self.clock.call_at(moment, self._cancel_all)

    def stop_on_signals(self, seconds: float, then: Callable[[], object] = bool) -> None:
        """The first TERM or INT gives the runs this long; the second cancels them."""

        def stop() -> None:
            then()
            self.hurry(max(0.0, self.watchdog.cancel_at - self.clock.monotonic()))

        def take_note(*_: object) -> None:
            # This may interrupt any code, so it does no more. The watchdog acts on `cancel_at`
            # even if a run never lets the hub hear the bell.
            first = self.watchdog.cancel_at == inf
            self.watchdog.cancel_at = self.clock.monotonic() + (seconds if first else 0)
            bell.send()

        bell: Any = gevent.get_hub().loop.async_()
        bell.start(stop)
        signal.signal(signal.SIGTERM, take_note)
        signal.signal(signal.SIGINT, take_note)

    def finish(self) -> None:
        engine = self.engine
        while not engine.drain(0.25):
            if self.clock.monotonic() > self.watchdog.cancel_at + _CLEAN_UP:
                break
        self.clock.cancel(self._timer)
        self.watchdog.cancel_at = inf
        for hook in self.app.stop_hooks if self._started else ():
            try:
                aio.call(hook)
            except (Exception, SystemExit) as error:
                log.error("hook failed", hook=name_of(hook), exception=full_text(error))
        self.app.live = None
        engine.close()
        finish_deliveries(_FAREWELL)
        self.watchdog.stop()
        gevent.Greenlet.remove_spawn_callback(_inherit_context)
        sys.stdout.flush()

    def _cancel_all(self) -> None:
        self.engine.cancel_runs("the daemon stopped")
        self._timer = self.clock.call_later(0.05, self._cancel_all)  # some were only just claimed

    def _check(self, tasks: Sequence[Task]) -> None:
        check_tasks(tasks, self.engine.executor.isolation, self.engine.journal.db.shared)
        for task in tasks:
            self._pings.expect(task)

    def _check_ledger(self) -> None:
        if isinstance(fault := self.engine.journal.fault, Unreadable | Refused):
            raise fault


def _inherit_context(child: "gevent.Greenlet[..., object]") -> None:
    """A greenlet that a run starts prints and logs as that run."""
    if child.gr_context is None and (active_run.get() or capture.relay.get()):
        child.gr_context = copy_context()
