"""Writing to a ledger one batch at a time, as a daemon would; and checking its accounts."""

import time
from collections import Counter
from itertools import count

from nexrun import App
from nexrun.ledger import queries
from nexrun.ledger.batch import Batch
from nexrun.ledger.models import MANUAL, NOBODY, SUMMARY, Claim, Node, RunRecord, TaskState
from nexrun.ledger.registration import fingerprint
from nexrun.timers.virtual import VirtualClock

SECOND, HOUR, DAY = 1000, 3_600_000, 86_400_000
YEAR = 365 * DAY
_daemons = count(1)


def nothing():
    pass


def task_of(words, name="task"):
    app = App(timezone="UTC")
    app.schedule(lambda schedule: words(schedule.call(nothing).name(name)))
    return app.tasks[name]


def slots_in(lines, trigger):
    """How often each slot is accounted for. A row's count must match its range."""
    found = Counter()
    for line in lines:
        if line.kind not in (MANUAL, SUMMARY):
            slots = list(trigger.slots(line.slot - 1, line.last_slot))
            assert len(slots) == line.count, line
            found.update(slots)
    return found


class Printing(RunRecord):
    output = ""

    def captured(self):
        return self.output


class Books:
    """PostgreSQL goes by its own clock, so instants count from `now`, which is the real time."""

    def __init__(self, db, host="one"):
        self.db = db
        self.now = int(time.time()) * SECOND
        self.clock = VirtualClock(self.now)
        self.me = Node(next(_daemons), host, host, 1, "serve", self.now)
        self.write(joining=True)

    def write(self, **parts):
        batch = Batch()
        vars(batch).update(parts)
        batch.write(self.db, self.me, self.clock)
        return batch

    def call(self, fn, *args):
        return self.write(calls=[lambda tx: fn(tx, *args)]).answers[0]

    def read(self, fn, *args):
        with self.db.transaction(writing=False):
            return fn(self.db, *args)

    def change(self, fn, *args):
        with self.db.transaction():
            return fn(self.db, *args)

    def account(self, cursor, words=lambda task: task.every_second(), name="task", scope=""):
        task = task_of(words, name)
        return TaskState(task, scope, fingerprint(task.trigger), cursor)

    def enrol(self, *args, **options):
        account = self.account(*args, **options)
        [(_, account.cursor, account.spent)] = self.write(enrolling=[account]).enrolled
        return account

    def asking(self, account, slot, cause=NOBODY, **options):
        return Claim([Printing(account, slot)], slot - SECOND, cause, None, **options)

    def claim(self, *args, **options):
        """The record, if it won."""
        self.write(claims=[claim := self.asking(*args, **options)])
        return claim.records[0] if claim.records[0].id else None

    def end(self, record, outcome="succeeded", reason=None, **fields):
        record.outcome, record.reason, record.finished = outcome, reason, record.slot + 5.5
        record.started = None if outcome == "skipped" else record.slot + 0.5
        for name, value in fields.items():
            setattr(record, name, value)
        return record

    def run(self, account, slots, *args, **fields):
        """Claim and finish these slots, in one batch. Returns that batch."""
        claims = [self.asking(account, slot) for slot in slots]
        results = [self.end(claim.records[0], *args, **fields) for claim in claims]
        return self.write(claims=claims, results=results)

    def lines(self, account=None):
        """Oldest first."""
        return self.read(queries.newest, account and [account.key], 10**9)[::-1]

    def summary(self, origin, account=None):
        """Each row's outcome, its first slot in seconds from `origin`, and its count."""
        return [(r.outcome, (r.slot - origin) // SECOND, r.count) for r in self.lines(account)]


def seconds(origin, *span):
    return [origin + second * SECOND for second in range(*span)]
