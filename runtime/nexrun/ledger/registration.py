"""Enrolling tasks. Each has a cursor: every slot up to it is accounted for, and none can run."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b

from nexrun.ledger.database import Row
from nexrun.ledger.models import MANUAL, SCHEDULED, Span, TaskState
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.trigger import Trigger

# Claims are written a little ahead. A cursor further ahead than this means the clock went back.
_AHEAD = 5000


@lru_cache(maxsize=4096)
def fingerprint(trigger: Trigger) -> str:
    return blake2b(repr(trigger).encode(), digest_size=8).hexdigest()


def enrol(
    tx: WriteTransaction, accounts: Sequence[TaskState]
) -> list[tuple[int, int, Sequence[Span]]]:
    """The key, cursor and spent spans of each. A new or changed task starts at its own cursor."""
    db = tx.db
    sql = """
        SELECT tasks.name, tasks.scope, id, cursor, spent, fingerprint, zone, keep_runs, keep_days
        FROM v CROSS JOIN tasks WHERE tasks.name = v.name"""
    names = list({(account.task.name,): None for account in accounts})
    known = {row[:2]: row[2:] for row in db.execute_with_rows("name", sql, names)}
    reached = _reached(known, tx.now) if db.shared else {}
    last_key = db.value("SELECT max(id) FROM tasks") or 0
    found, changed = [], {}
    for account in accounts:
        task, name = account.task, (account.task.name, account.scope)
        settings = (
            account.fingerprint,
            str(task.zone),
            task.policy.keep_runs,
            task.policy.keep_days,
        )
        spent: Sequence[Span] = ()
        if (row := known.get(name)) is None:
            key, cursor = (last_key := last_key + 1), account.cursor
        elif not account.fingerprint:  # it is only run by hand, which changes nothing
            found.append((row[0], row[1], spent))
            continue
        else:
            key, cursor, spent = row[0], row[1], read_spans(row[2])
            if row[3] != account.fingerprint:
                cursor = account.cursor and max(cursor, account.cursor)
            if cursor > tx.now + _AHEAD:
                cursor, spent = tx.now, _rewind(tx, account, key, cursor, spent)
        # What ran before `on_every_server` was added or taken away does not run again.
        cursor = max(cursor, reached.get((task.name, not account.scope), 0))
        known[name] = now = (key, cursor, write_spans(spent), *settings)
        if now != row:
            changed[key] = name + now
        found.append((key, cursor, spent))
    columns = "name scope id cursor spent fingerprint zone keep_runs keep_days"
    db.execute_with_rows(columns, _SAVE, list(changed.values()), tx.now)
    return found


def _reached(known: dict[Row, Row], now: int) -> dict[tuple[str, bool], int]:
    """How far each task has got: once for the fleet, and on any one host."""
    found: dict[tuple[str, bool], int] = {}
    for (name, scope), (_, cursor, *_) in known.items():
        if found.get((name, bool(scope)), 0) < cursor <= now + _AHEAD:
            found[name, bool(scope)] = cursor
    return found


_SAVE = """
    INSERT INTO tasks
        (name, scope, id, cursor, spent, fingerprint, zone, keep_runs, keep_days, since)
    SELECT v.*, ? FROM v WHERE true ON CONFLICT (id) DO UPDATE SET
        cursor = excluded.cursor, spent = excluded.spent, fingerprint = excluded.fingerprint,
        zone = excluded.zone, keep_runs = excluded.keep_runs, keep_days = excluded.keep_days"""


def _rewind(
    tx: WriteTransaction, account: TaskState, key: int, cursor: int, spent: Sequence[Span]
) -> list[Span]:
    """The clock went back. Slots that were only missed are due again; the others are spent."""
    db, now, trigger = tx.db, tx.now, account.task.trigger
    missed = db.query(
        "SELECT id, slot, last_slot FROM runs "
        f"WHERE task = ? AND kind = {SCHEDULED} AND outcome = 'missed' AND last_slot > ?",
        *(key, now),
    )
    # A task that was new or changed while the clock was ahead has nothing before its first row.
    sql = f"SELECT min(slot) FROM runs WHERE task = ? AND kind <> {MANUAL} AND last_slot > ?"
    first = db.value(sql, key, now) or cursor + 1
    for id, slot, _ in missed:
        if (last := trigger.latest(slot - 1, now)) is None:
            db.query("DELETE FROM runs WHERE id = ?", id)
        else:
            sql = "UPDATE runs SET last_slot = ?, count = ? WHERE id = ?"
            db.query(sql, last, trigger.count(slot - 1, last), id)
    holes = [*spent, *((slot - 1, last) for _, slot, last in missed)]
    return sorted([*spent, *without((max(now, first - 1), cursor), holes)])


def without(span: Span, holes: Iterable[Span]) -> list[Span]:
    after, through = span
    parts = []
    for start, end in sorted(holes):
        parts.append((after, min(start, through)))
        after = max(after, end)
    return [(a, b) for a, b in [*parts, (after, through)] if a < b]


def within(spans: Sequence[Span], slot: int) -> bool:
    return any(after < slot <= through for after, through in spans)


def read_spans(text: str) -> Sequence[Span]:
    return [(after, through) for after, through in json.loads(text)] if text else ()


def write_spans(spans: Sequence[Span]) -> str:
    return json.dumps(spans) if spans else ""
