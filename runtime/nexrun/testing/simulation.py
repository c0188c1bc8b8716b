"""`simulate`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import count
from typing import cast

from greenlet import getcurrent

from nexrun import aio, timers
from nexrun.client.client import Client, RecordedRun, recorded
from nexrun.client.store import Connections, LedgerStore
from nexrun.errors import NexrunError
from nexrun.ledger import queries
from nexrun.ledger.database import Database, connect
from nexrun.ledger.models import Node
from nexrun.ledger.queries import RunRow
from nexrun.observers.event_hooks import EventForwarder
from nexrun.operations.ledger_api import pick
from nexrun.outcomes import OUTCOMES, Outcome
from nexrun.registry import Registry
from nexrun.scheduler.io_thread import InlineThread
from nexrun.scheduler.open_ledger import OpenLedger
from nexrun.scheduler.scheduler import Scheduler
from nexrun.tasks.task import Task, require_calendar
from nexrun.testing.fakes import Fake, SimulatedWriter, VirtualTimers
from nexrun.testing.hybrid_clock import HybridClock
from nexrun.testing.joined import JoinedWorker
from nexrun.text import did_you_mean, join_words, quoted
from nexrun.timers.virtual import VirtualClock
from nexrun.triggers.durations import Duration, parse_duration
from nexrun.triggers.times import Moment, first_instant, parse_moment
from nexrun.triggers.zones import machine_zone, to_datetime

Failure = bool | int | BaseException | type[BaseException]


class _SimulatedLedger(Connections):
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._test = simulation, getcurrent()

    @contextmanager
    def use(self) -> Iterator[Database]:
        if not self._simulation._over:
            self._simulation._record()
        yield self._simulation._db

    def wake(self, due: float) -> None:
        self._simulation.scheduler.entries.on_stored(due)

    def sleep(self, seconds: float) -> None:
        """No time passes, but the scheduler gets to answer."""
        clock = self._simulation.clock
        clock.advance(0) if getcurrent() is self._test else clock.sleep(0)

    def close(self) -> None:
        pass


class Simulation:
    def __init__(self, app: Registry, start: float, execute: bool) -> None:
        self.clock = HybridClock(start, self._working) if execute else VirtualClock(start)
        self.timers = VirtualTimers(self.clock)
        self._app = app
        self._execute = execute
        self._db = connect("", None)
        self._fakes: dict[str, Fake] = {}
        self._daemons = count(1)
        self._scheduler: Scheduler | None = None
        self._over = False
        self.client = Client._over(LedgerStore(_SimulatedLedger(self)), self.clock.wall)
        """Stores entries in the simulation. Meanwhile `app.client` is the same."""

    @property
    def now(self) -> datetime:
        return to_datetime(self.clock.wall(), self._app.timezone or machine_zone())

    @property
    def scheduler(self) -> Scheduler:
        """It starts on first use, so that fakes can be set before `at_start` tasks run."""
        if self._over:
            raise NexrunError("the simulation is over; use it inside its `with` block")
        return self._scheduler or self._boot()

    def advance(self, duration: Duration) -> None:
        """Let time pass. A slot at the very end is included."""
        self.scheduler.clock_monitor.check()
        seconds, now = parse_duration(duration) if duration else 0, int(self.clock.wall())
        for task in self._app.tasks.values():
            if task.timing.business is not None:
                require_calendar(task, now + 1, now + round(seconds * 1000))
        self.clock.advance(seconds)

    def downtime(self, duration: Duration) -> None:
        """The daemon dies now, and starts again after `duration`."""
        seconds = parse_duration(duration)
        self._crash()
        self.clock.stall(seconds)
        self._boot()

    def fake(self, task: str, takes: Duration = 0, fails: Failure = False) -> None:
        """Stand in for a task's work. `fails`: always, the next so many attempts, or with this."""
        failures = count()

        def error() -> BaseException | None:
            if isinstance(fails, int):
                failing = fails is True or next(failures) < fails
                return RuntimeError("a simulated failure") if failing else None
            return fails() if isinstance(fails, type) else fails

        self._fakes[self._name(task)] = Fake(parse_duration(takes) if takes else 0, error)

    def runs(self, task: str | None = None, outcome: Outcome | None = None) -> list[RecordedRun]:
        """What became of the slots so far, oldest first, skipped and missed ones included."""
        if outcome is not None and outcome not in OUTCOMES:
            raise NexrunError(
                f"an outcome is {join_words(OUTCOMES, 'or')}, not {quoted(outcome)}."
                + did_you_mean(str(outcome), OUTCOMES)
            )
        return [recorded(row) for row in self.rows(task) if outcome in (None, row.outcome)]

    def rows(self, task: str | None = None) -> list[RunRow]:
        if not self._over:
            self._record()
        elif self._scheduler is None:
            return []
        keys = None if task is None else queries.keys_of(self._db, self._name(task))
        return queries.newest(self._db, keys, 2**62)[::-1]

    def add(self, tasks: Sequence[Task]) -> None:
        if self._scheduler is not None:
            self._joined.worker.add(tasks)

    def remove(self, name: str) -> None:
        if self._scheduler is not None:
            self._joined.worker.remove(name)

    def close(self) -> None:
        """The ledger stays, so that `runs` can be read after the `with` block."""
        if self._scheduler is not None:
            self._crash()
            for hook in self._app.stop_hooks if self._execute else ():
                aio.call(hook)
        self._over = True

    def _working(self) -> bool:
        return self.timers.working() or self._joined.runner.working()

    def _name(self, task: str) -> str:
        if not isinstance(task, str):
            hint = did_you_mean(getattr(task, "__name__", type(task).__name__), self._app.tasks)
            raise NexrunError(f"give the task's name, as text, not {quoted(task)}.{hint}")
        known = queries.names(self._db) if self._scheduler else []
        return pick(task, {*self._app.tasks, *known}, "the app")

    def _boot(self) -> Scheduler:
        app, clock, thread = self._app, self.clock, InlineThread()
        me = Node(next(self._daemons), "simulation", "", 0, "serve", int(clock.wall()))
        ledger = OpenLedger(me, self._db, thread, self._db, thread)
        scheduler = Scheduler(clock, ledger, None, app.limits, writer_class=SimulatedWriter)
        self._scheduler = scheduler
        self._joined = JoinedWorker(scheduler, app, self._fakes, self._execute)
        if self._execute and app.event_hooks:
            EventForwarder(scheduler.events, scheduler.dispatcher).on_new_worker(has_hooks=True)
            # Some events come only of a written result.
            scheduler.events.listen(lambda _: clock.soon(scheduler.writer.flush), "run_finished")
        scheduler.writer.flush()
        for hook in app.start_hooks if self._execute else ():
            aio.call(hook)
        self._joined.worker.send_ready(list(app.tasks.values()))
        clock.advance(0)
        scheduler.pruner.stop()  # a simulation keeps every run
        scheduler.overdue_check.stop()
        return scheduler

    def _record(self) -> None:
        scheduler = self.scheduler
        scheduler.dispatcher.collect_unreported(self._joined.handle)
        for run in scheduler.executor.runs:
            scheduler.writer.save_progress(run)
        scheduler.writer.flush()

    def _crash(self) -> None:
        """Nothing that happens to the runs from here on is recorded, or told to a hook."""
        self._record()
        cast(SimulatedWriter, self.scheduler.writer).dead = True
        self._joined.die()
        self.scheduler.drain()
        self.scheduler.interrupt_runs("the simulated daemon died")
        timers.clear_all()
        self.clock.advance(0)


@contextmanager
def simulate(
    app: Registry, start: Moment | None = None, execute: bool = False
) -> Iterator[Simulation]:
    """Run `app` from `start`, in its zone. Only with `execute` do its jobs and hooks run."""
    if app.sink is not None:
        raise NexrunError("an app that is running cannot be simulated")
    app.finish_loading()
    zone = app.timezone or machine_zone()
    instant = int(time.time() * 1000) if start is None else first_instant(parse_moment(start), zone)
    simulation = Simulation(app, instant, execute)
    with ExitStack() as undo:
        if not timers.registry.frozen:  # jobs turn the hub, which would fire the real ones
            timers.registry.freeze()
            undo.callback(timers.registry.thaw)
        undo.callback(timers.use, timers.use(simulation.timers))
        for owner, name, stand_in in (
            (app, "sink", simulation),
            (app, "state", None),
            (app, "tasks", dict(app.tasks)),
            (app.cache, "now", lambda: simulation.clock.wall() / 1000),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)
        undo.callback(vars(app).pop, "client", None)
        vars(app)["client"] = simulation.client
        app.cache.clear()
        undo.callback(simulation.close)
        yield simulation
