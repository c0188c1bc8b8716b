"""Real engines on one virtual clock, around a ledger that can fail at any point."""

import random
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import count

from nexrun import App, current_run
from nexrun.engine.engine import Engine
from nexrun.ledger import blind, nodes, queries
from nexrun.ledger.database import LedgerError
from nexrun.ledger.journal import Journal
from nexrun.ledger.mark import Mark
from nexrun.ledger.models import Node
from nexrun.ledger.sqlite import SQLite
from nexrun.runners.isolated import Isolation
from nexrun.system.state import StateFolder
from nexrun.timers.virtual import VirtualClock
from tests.ledger.books import slots_in

START = 1_800_000_000_000


class HostClock(VirtualClock):
    """`true_wall` is the server's; the hosts' may be set wrong."""

    error = 0

    def true_wall(self):
        return super().wall()

    def wall(self):
        return super().wall() + self.error + self.skew


class Line(SQLite):
    """One daemon's connection. `fault` is "down", "loses answers" or None."""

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
        if self.fault:
            raise LedgerError("no answer")


class SlowLane:
    """Takes a few milliseconds each way, and does nothing once its daemon is dead."""

    def __init__(self, daemon):
        self._daemon, self._free = daemon, 0

    def submit(self, job, then):
        clock, delay = self._daemon.rig.clock, self._daemon.rig.random.uniform(0.001, 0.015)
        self._free = max(self._free, clock.monotonic()) + 2 * delay
        clock.call_at(self._free - delay, self._work, job, then, delay)

    def close(self, last):
        self.submit(last, lambda *_: None)

    def _work(self, job, then, delay):
        if self._daemon.alive:
            try:
                answer = job(), None
            except LedgerError as error:
                answer = None, error
            self._daemon.rig.clock.call_later(delay, lambda: self._daemon.alive and then(*answer))


class Locks:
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

    def holder(self, name):
        owner, number = self._table.get(name, (self._me, 0))
        return number if owner is not self._me and owner.alive else None


class Daemon:
    def __init__(self, rig, host, fault):
        self.rig, self.host, self.alive, self.error = rig, host, True, None
        self.line = Line(rig)
        self.line.fault = fault
        clock, locks = rig.clock, Locks(rig.locks[host], self)
        me = Node(next(rig.ids), host, host, 0, "serve", int(clock.wall()))
        locks.take(nodes.life_lock(me.id))
        rig.monkeypatch.setattr(blind, "Lane", partial(SlowLane, self))
        self.mark = Mark(StateFolder(str(rig.folder / host)))
        lanes = [(self.line, SlowLane(self)) for _ in range(2)]
        self.journal = Journal(clock, me, *lanes, blind.Blind(clock, self.mark, locks, 0))
        self.app = App(timezone="UTC")
        self.app.schedule(lambda schedule: rig.define(partial(self._task, schedule)))
        isolation = Isolation(None, "", {})
        self.engine = Engine(clock, self.journal, locks, self.app.limits, {}, isolation)
        clock.spawn(self._start)

    def add(self, define):
        before = set(self.app.tasks)
        self.app.schedule(lambda schedule: define(partial(self._task, schedule)))
        self.engine.add([task for task in self.app.tasks.values() if task.name not in before])

    def kill(self):
        self.alive = False
        self.engine.scheduling = False
        self.engine.scheduler.clear()
        self.engine.heartbeat.stop()
        self.engine.upkeep.stop()
        self.engine.cancel_runs("killed")
        self.journal.blind.step_down()
        self.mark.close()

    def _start(self):
        self.journal.settle()
        self.engine.heartbeat.start()
        try:
            self.engine.start(list(self.app.tasks.values()), True)
        except LedgerError as error:
            self.error = error

    def _task(self, schedule, name, takes=0):
        return schedule.call(self._work, takes).name(name)

    def _work(self, takes):
        run, rig = current_run(), self.rig
        if self.alive:
            key = run.task, run.account.scope
            rig.started[key].append((run.slot, run.attempt, self.host))
            rig.inside[key] += 1
            rig.most_inside[key] = max(rig.most_inside[key], rig.inside[key])
            try:
                run.sleep(takes)
            finally:
                rig.inside[key] -= 1


class Rig:
    """`define(task)` makes the tasks, each with `task(name, takes)`."""

    def __init__(self, folder, monkeypatch, define, shared=False, seed=0):
        self.folder, self.monkeypatch, self.define, self.shared = (
            folder,
            monkeypatch,
            define,
            shared,
        )
        self.clock, self.random, self.ids = HostClock(START), random.Random(seed), count(1)
        self.db = SQLite(None, 0)
        self.locks, self.started = defaultdict(dict), defaultdict(list)
        self.inside, self.most_inside = Counter(), Counter()
        self.advance = self.clock.advance

    def serve(self, host="one", fault=None):
        daemon = Daemon(self, host, fault)
        self.advance(0.1)
        return daemon

    def lines(self, task, scope=""):
        key = self.db.value("SELECT id FROM tasks WHERE name = ? AND scope = ?", task, scope)
        return queries.newest(self.db, [key], 10**9)[::-1]

    def slots(self, task, scope=""):
        return [slot for slot, _, _ in self.started[task, scope]]

    def audit(self, daemon, task, scope=""):
        """No attempt started twice; every slot is in one row; none that started is `missed`."""
        trigger, lines = daemon.app.tasks[task].trigger, self.lines(task, scope)
        attempts = Counter(start[:2] for start in self.started[task, scope])
        assert set(attempts.values()) == {1}
        found = slots_in(lines, trigger)
        assert found == Counter(trigger.slots(min(found) - 1, max(found)))
        begun = slots_in([r for r in lines if r.outcome not in ("missed", "skipped")], trigger)
        assert set(self.slots(task, scope)) <= set(begun)
        assert all(r.slot > self.clock.wall() - 5000 for r in lines if r.outcome == "running")
