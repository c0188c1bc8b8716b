"""Real schedulers and workers on one virtual clock, around a ledger that can fail at any point."""

import random
import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import count

from nexrun import App, current_run
from nexrun.ledger import nodes, queries, schema
from nexrun.ledger.database import LedgerError
from nexrun.ledger.models import Node
from nexrun.ledger.sqlite import SQLite
from nexrun.observers.alerts import Alerts
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.protocol.messages import Result
from nexrun.scheduler.offline import OfflineClaims, OfflineMarker
from nexrun.scheduler.open_ledger import OpenLedger
from nexrun.scheduler.scheduler import Scheduler
from nexrun.system.state import StateFolder
from nexrun.testing.joined import JoinedWorker
from nexrun.timers.virtual import VirtualClock
from tests.harness import ROOT
from tests.ledger.writing import slots_in

START = 1_800_000_000_000
TABLE = (ROOT / "docs/architecture.md").read_text().partition("| In the ledger |")[2]
TRANSITIONS = {
    (state, after)
    for state, afters in re.findall(r"\| \*\*(\w+)\*\* \|.*\|(.*)\|", TABLE.partition("\n\n")[0])
    for after in re.findall(r"\*\*(\w+)\*\*", afters)
}
STATES = """
    SELECT id, daemon, outcome, CASE WHEN outcome <> 'running' THEN 'ended' WHEN run IS NULL
        THEN 'active' WHEN released IS NULL THEN 'waiting' ELSE 'released' END
    FROM runs LEFT JOIN waits ON run = id WHERE id >= ?"""


class HostClock(VirtualClock):
    """`true_wall` is the server's; the hosts' may be set wrong."""

    error = 0

    def true_wall(self):
        return super().wall()

    def wall(self):
        return super().wall() + self.error + self.skew


class FaultyConnection(SQLite):
    """One daemon's connection. `fault` is "down", "loses answers", "slow" or None."""

    fault = None

    def __init__(self, rig):
        super().__init__(None, 0)
        self.shared, self._rig, self._connection = rig.shared, rig, rig.db._connected()

    def close(self):
        pass

    @contextmanager
    def transaction(self, writing=True):
        if self.fault == "down":
            raise LedgerError("down")
        with super().transaction(writing):
            yield self._rig.clock.true_wall() if self.shared else None
        self._rig.check_commit()
        if self.fault == "loses answers":
            raise LedgerError("no answer")


class SlowThread:
    """Takes a few milliseconds each way, and does nothing once its daemon is dead."""

    def __init__(self, daemon, on_the_ledger=True):
        self._daemon, self._on_the_ledger, self._free = daemon, on_the_ledger, 0

    def submit(self, job, on_done):
        clock, delay = self._daemon.rig.clock, self._daemon.rig.random.uniform(0.001, 0.015)
        if self._on_the_ledger and self._daemon.db.fault == "slow":
            delay += 6
        self._free = max(self._free, clock.monotonic()) + 2 * delay
        clock.call_at(self._free - delay, self._work, job, on_done, delay)

    def close(self, last):
        self.submit(last, lambda *_: None)

    def _work(self, job, on_done, delay):
        if self._daemon.alive:
            try:
                answer = job(), None
            except Exception as error:
                answer = None, error
            daemon = self._daemon
            daemon.rig.clock.call_later(delay, lambda: daemon.alive and on_done(*answer))


class HostLocks:
    """As the kernel's: shared by the processes of a host."""

    def __init__(self, table, daemon):
        self._table, self._me = table, daemon

    def take(self, name, holder=0):
        if free := self.holder(name) is None:
            self._table[name] = (self._me, holder)
        return free

    def release(self, name):
        if self.holder(name) is None:
            self._table.pop(name, None)

    def holder(self, name, near=0):
        owner, number = self._table.get(name, (self._me, 0))
        return number if owner is not self._me and owner.alive else None


class Daemon:
    def __init__(self, rig, host, fault):
        self.rig, self.host, self.alive = rig, host, True
        self.db = FaultyConnection(rig)
        self.db.fault = fault
        clock, locks = rig.clock, HostLocks(rig.locks[host], self)
        me = Node(next(rig.ids), host, host, 0, "serve", int(clock.wall()))
        locks.take(nodes.life_lock(me.id))
        self.marker = OfflineMarker(StateFolder(str(rig.folder / host)))
        offline = OfflineClaims(self.marker, SlowThread(self, on_the_ledger=False), 0)
        ledger = OpenLedger(me, self.db, SlowThread(self), self.db, SlowThread(self), offline)
        self.scheduler = Scheduler(clock, ledger, locks, App().limits)
        self.alerts = Alerts(self.scheduler, lambda: None)
        self.alerts.send_to({name: partial(self._notify, name) for name in rig.receivers})
        self.workers = []
        clock.spawn(self._start)

    def start_worker(self):
        """A start, a reload or a replacement."""
        self.app = App(timezone="UTC")
        self.app.schedule(lambda schedule: self.rig.define(partial(self._task, schedule)))
        self.app.finish_loading()
        self.workers.append(joined := JoinedWorker(self.scheduler, self.app, {}, execute=True))
        self.app.sink = joined.worker
        joined.worker.send_ready(list(self.app.tasks.values()))

    def add(self, define):
        self.app.schedule(lambda schedule: define(partial(self._task, schedule)))

    def kill_workers(self):
        while self.workers:
            (joined := self.workers.pop()).die()
            self.scheduler.dispatcher.on_death(
                joined.handle, lambda _: Result("interrupted", "died")
            )

    def stop(self, timeout=0):
        """As on SIGTERM. Returns when it has ended."""
        scheduler, clock = self.scheduler, self.rig.clock

        def stopping():
            scheduler.drain()
            cut_at = clock.monotonic() + timeout
            while scheduler.busy and (late := clock.monotonic() - cut_at) < 20:
                scheduler.interrupt_runs("the daemon stopped", cut_at if late < 0 else None)
                clock.sleep(0.02)
            scheduler.writer.flush_and_wait()
            self.alerts.finish(5)
            scheduler.close()
            self.alive = False

        clock.spawn(stopping)
        while self.alive:
            clock.advance(0.05)

    def kill(self):
        self.alive = False
        self.scheduler.drain()
        self.scheduler.membership.stop()
        self.scheduler.interrupt_runs("killed")
        self.kill_workers()
        self.marker.close()

    def _start(self):
        self.scheduler.writer.flush_and_wait()
        if self.alive:
            self.scheduler.membership.start()
            self.start_worker()

    def _notify(self, name, message):
        self.rig.clock.sleep(0.05)
        if taken := self.alive and name not in self.rig.refusing:
            self.rig.receivers[name].append((self.rig.clock.true_wall(), message))
        return taken

    def _task(self, schedule, name, takes=0, fails=lambda run: False):
        return schedule.call(self._work, self.app, takes, fails).name(name)

    def _work(self, app, takes, fails):
        run, rig = current_run(), self.rig
        per_host = rig.shared and app.tasks[run.task].policy.on_every_server
        key = run.task, self.host if per_host else ""
        slot = round(run.scheduled_for.timestamp() * 1000)
        # A retry that the ledger has not heard of keeps its number only until the daemon dies.
        unrecorded = run.attempt > 1 and bool(self.db.fault or self.scheduler.writer.error)
        rig.started[key].append((slot, -run.attempt if unrecorded else run.attempt, self.host))
        rig.inside[key] += 1
        rig.most_inside[key] = max(rig.most_inside[key], rig.inside[key])
        try:
            if takes:
                run.sleep(takes)
            assert not fails(run)
        finally:
            rig.inside[key] -= 1


class Rig:
    """`define(task)` makes the tasks, each with `task(name, takes, fails)`."""

    def __init__(self, folder, define, shared=False, seed=0):
        self.folder, self.define, self.shared = folder, define, shared
        self.clock, self.random, self.ids = HostClock(START), random.Random(seed), count(1)
        random.seed(seed)  # for the jitter of retries
        self.db = SQLite(None, 0)
        self.locks, self.started = defaultdict(dict), defaultdict(list)
        self.inside, self.most_inside = Counter(), Counter()
        self.advance = self.clock.advance
        self.receivers, self.refusing = {}, set()
        self.worsened = []
        """When each task's health got worse in the ledger."""
        self._states, self._troubles = {}, {}

    def check_commit(self):
        """Hold the ledger to the transitions that docs/architecture.md lists."""
        if not self.db.has_tables():
            return
        live = [id for id, (_, _, state) in self._states.items() if state != "ended"]
        rows = self.db.query(STATES, min(live, default=max(self._states, default=0)) - 20)
        states = {id: rest for id, *rest in rows}
        for id, (daemon, outcome, state) in states.items():
            if (old := self._states.get(id)) is not None and old != states[id]:
                assert old[2] == state or (old[2], state) in TRANSITIONS, (id, old, state)
                assert state != "active" or old[0] == daemon, "it was begun without being adopted"
                assert old[2] != "ended" or old[1] in ("interrupted", outcome), (id, old, outcome)
        self._states = states
        for key, name, trouble in self.db.query("SELECT id, name, trouble FROM tasks"):
            if trouble > self._troubles.get(key, 0):
                self.worsened.append((self.clock.true_wall(), name))
            self._troubles[key] = trouble

    @contextmanager
    def ledger(self):
        """As a command has it, to which every daemon looks dead."""
        with self.db.transaction():
            schema.format_of(self.db)
            self.db.now = self.clock.true_wall()
            yield LedgerAPI(self.db, StateFolder(str(self.folder / "one")))

    def titles(self, receiver="mail"):
        return [message.title.partition(": ")[2] for _, message in self.receivers[receiver]]

    def serve(self, host="one", fault=None):
        daemon = Daemon(self, host, fault)
        self.advance(0.1)
        return daemon

    def rows(self, task, scope=""):
        key = self.db.value("SELECT id FROM tasks WHERE name = ? AND scope = ?", task, scope)
        return queries.newest(self.db, [key], 10**9)[::-1]

    def slots(self, task, scope=""):
        return [slot for slot, _, _ in self.started[task, scope]]

    def audit(self, daemon, task, scope=""):
        """No attempt started twice; every slot is in one row; none that started is `missed`."""
        trigger, rows = daemon.app.tasks[task].trigger, self.rows(task, scope)
        attempts = Counter(start[:2] for start in self.started[task, scope] if start[1] > 0)
        assert set(attempts.values()) == {1}
        found = slots_in(rows, trigger)
        assert found == Counter(trigger.slots(min(found) - 1, max(found)))
        begun = slots_in([r for r in rows if r.outcome not in ("missed", "skipped")], trigger)
        assert set(self.slots(task, scope)) <= set(begun)
        assert all(r.slot > self.clock.wall() - 5000 for r in rows if r.outcome == "running")
        assert not [row for row in rows if row.outcome == "cancelled"]
