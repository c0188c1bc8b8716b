"""Real schedulers and workers on one virtual clock, around a ledger that can fail at any point."""

import random
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import count

from nexrun import App, current_run
from nexrun.ledger import nodes, queries
from nexrun.ledger.database import LedgerError
from nexrun.ledger.models import Node
from nexrun.ledger.sqlite import SQLite
from nexrun.protocol.messages import Result
from nexrun.scheduler.offline import OfflineClaims, OfflineMarker
from nexrun.scheduler.scheduler import Scheduler
from nexrun.scheduler.writer import OpenLedger
from nexrun.system.state import StateFolder
from nexrun.testing.joined import JoinedWorker
from nexrun.timers.virtual import VirtualClock
from tests.ledger.writing import slots_in

START = 1_800_000_000_000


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
        self.shared, self._clock, self._connection = rig.shared, rig.clock, rig.db._connected()

    def close(self):
        pass

    @contextmanager
    def transaction(self, writing=True):
        if self.fault == "down":
            raise LedgerError("down")
        with super().transaction(writing):
            yield self._clock.true_wall() if self.shared else None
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
        self.workers = []
        clock.spawn(self._start)

    def start_worker(self):
        """A start, a reload or a replacement."""
        self.app = App(timezone="UTC")
        self.app.schedule(lambda schedule: self.rig.define(partial(self._task, schedule)))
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

    def kill(self):
        self.alive = False
        self.scheduler.drain()
        self.scheduler.membership.stop()
        self.scheduler.cancel_runs("killed")
        self.kill_workers()
        self.marker.close()

    def _start(self):
        self.scheduler.writer.flush_and_wait()
        if self.alive:
            self.scheduler.membership.start()
            self.start_worker()

    def _task(self, schedule, name, takes=0):
        return schedule.call(self._work, self.app, takes).name(name)

    def _work(self, app, takes):
        run, rig = current_run(), self.rig
        per_host = rig.shared and app.tasks[run.task].policy.on_every_server
        key = run.task, self.host if per_host else ""
        slot = round(run.scheduled_for.timestamp() * 1000)
        # A retry that the ledger has not heard of keeps its number only until the daemon dies.
        unrecorded = run.attempt > 1 and self.db.fault is not None
        rig.started[key].append((slot, -run.attempt if unrecorded else run.attempt, self.host))
        rig.inside[key] += 1
        rig.most_inside[key] = max(rig.most_inside[key], rig.inside[key])
        try:
            if takes:
                run.sleep(takes)
        finally:
            rig.inside[key] -= 1


class Rig:
    """`define(task)` makes the tasks, each with `task(name, takes)`."""

    def __init__(self, folder, define, shared=False, seed=0):
        self.folder, self.define, self.shared = folder, define, shared
        self.clock, self.random, self.ids = HostClock(START), random.Random(seed), count(1)
        self.db = SQLite(None, 0)
        self.locks, self.started = defaultdict(dict), defaultdict(list)
        self.inside, self.most_inside = Counter(), Counter()
        self.advance = self.clock.advance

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
        attempts = Counter(start[:2] for start in self.started[task, scope])
        assert set(attempts.values()) == {1}
        found = slots_in(rows, trigger)
        assert found == Counter(trigger.slots(min(found) - 1, max(found)))
        begun = slots_in([r for r in rows if r.outcome not in ("missed", "skipped")], trigger)
        assert set(self.slots(task, scope)) <= set(begun)
        assert all(r.slot > self.clock.wall() - 5000 for r in rows if r.outcome == "running")
