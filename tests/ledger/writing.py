"""Writing to a ledger one request at a time, as a scheduler would; and checking its rows."""

import time
from collections import Counter
from itertools import count

from nexrun import App
from nexrun.ledger import queries
from nexrun.ledger.batch import WriteRequest, write
from nexrun.ledger.models import MANUAL, NO_DAEMON, SUMMARY, Claim, Node, RunRecord, TaskState
from nexrun.tasks.spec import specs_of
from nexrun.timers.virtual import VirtualClock

SECOND, HOUR, DAY = 1000, 3_600_000, 86_400_000
YEAR = 365 * DAY
_node_ids = count(1)


def nothing():
    pass


def spec_of(words, name="task"):
    app = App(timezone="UTC")
    app.schedule(lambda schedule: words(schedule.call(nothing).name(name)))
    return specs_of(app.tasks.values(), lambda _: None)[0]


def slots_in(rows, trigger):
    """How often each slot is accounted for. A row's count must match its range."""
    found = Counter()
    for row in rows:
        if row.kind not in (MANUAL, SUMMARY):
            slots = list(trigger.slots(row.slot - 1, row.last_slot))
            assert len(slots) == row.count, row
            found.update(slots)
    return found


class LedgerNode:
    """PostgreSQL goes by its own clock, so instants count from `now`, which is the real time."""

    def __init__(self, db, host="one"):
        self.db = db
        self.now = int(time.time()) * SECOND
        self.clock = VirtualClock(self.now)
        self.me = Node(next(_node_ids), host, host, 1, "serve", self.now)
        self.write(join=True)

    def write(self, **parts):
        result = write(self.db, self.me, self.clock, WriteRequest(**parts))
        if result.error is not None:
            raise result.error
        for task, found in zip(parts.get("register", ()), result.registered, strict=True):
            task.key = found.key
        return result

    def call(self, fn, *args):
        return self.write(queries=[lambda tx: fn(tx, *args)]).answers[0]

    def read(self, fn, *args):
        with self.db.transaction(writing=False):
            return fn(self.db, *args)

    def change(self, fn, *args):
        with self.db.transaction():
            return fn(self.db, *args)

    def task(self, cursor, words=lambda task: task.every_second(), name="task", scope=""):
        spec = spec_of(words, name)
        return TaskState(spec, scope, spec.fingerprint, cursor)

    def register(self, *args, **options):
        task = self.task(*args, **options)
        [(_, task.cursor, task.already_run)] = self.write(register=[task]).registered
        return task

    def request(self, task, slot, why=NO_DAEMON, **options):
        return Claim([task], slot, slot - SECOND, why, **options)

    def claim(self, task, slot, *args, **options):
        """The record, if it won."""
        [[id]] = self.write(claims=[self.request(task, slot, *args, **options)]).run_ids
        return record_of(task, slot, id) if id else None

    def end(self, record, outcome="succeeded", reason=None, **fields):
        record.outcome, record.reason, record.finished = outcome, reason, record.slot + 5.5
        record.started = None if outcome == "skipped" else record.slot + 0.5
        vars(record).update(fields)
        return record

    def run(self, task, slots, *args, **fields):
        """Claim these slots, and finish them in one more request. Returns the result of that."""
        won = self.write(claims=[self.request(task, slot) for slot in slots]).run_ids
        records = [record_of(task, slot, id) for slot, [id] in zip(slots, won, strict=True) if id]
        return self.write(results=[self.end(record, *args, **fields) for record in records])

    def rows(self, task=None):
        """Oldest first."""
        return self.read(queries.newest, task and [task.key], 10**9)[::-1]

    def summary(self, origin, task=None):
        """Each row's outcome, its first slot in seconds from `origin`, and its count."""
        return [(r.outcome, (r.slot - origin) // SECOND, r.count) for r in self.rows(task)]


def record_of(task, slot, id):
    record = RunRecord(task, slot)
    record.id = id
    return record


def seconds(origin, *span):
    return [origin + second * SECOND for second in range(*span)]
