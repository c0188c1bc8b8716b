"""Registering tasks. Each has a cursor: every slot up to it is accounted for, and none can run."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nexrun.ledger.database import Row
from nexrun.ledger.models import MANUAL, SCHEDULED, Span, TaskState
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.trigger import Trigger

# Claims are written a little ahead. A cursor further ahead than this means the clock went back.
_MAX_AHEAD_MS = 5000
_CHUNK = 1024  # memory that a larger one took would never be given back


class Registration(NamedTuple):
    key: int
    cursor: int
    already_run: Sequence[Span]


def register(tx: WriteTransaction, tasks: Sequence[TaskState]) -> list[Registration]:
    """Find or make each task's row. A new or changed task starts at the cursor that it brings."""
    chunks = (tasks[start : start + _CHUNK] for start in range(0, len(tasks), _CHUNK))
    return [found for chunk in chunks for found in _register(tx, chunk)]


def _register(tx: WriteTransaction, tasks: Sequence[TaskState]) -> list[Registration]:
    db = tx.db
    sql = """
        SELECT tasks.name, tasks.scope, id, cursor, spent, fingerprint, zone, keep_runs, keep_days
        FROM v CROSS JOIN tasks WHERE tasks.name = v.name"""
    names = list({(task.spec.name,): None for task in tasks})
    known = {row[:2]: row[2:] for row in db.execute_with_rows("name", sql, names)}
    reached = _reached(known, tx.now) if db.shared else {}
    last_key = db.value("SELECT max(id) FROM tasks") or 0
    found, changed = [], {}
    for task in tasks:
        spec, name = task.spec, (task.spec.name, task.scope)
        settings = (task.fingerprint, str(spec.zone), spec.policy.keep_runs, spec.policy.keep_days)
        already_run: Sequence[Span] = ()
        if (row := known.get(name)) is None:
            key, cursor = (last_key := last_key + 1), task.cursor
        elif not task.fingerprint:  # it is only run by hand, which changes nothing
            found.append(Registration(row[0], row[1], already_run))
            continue
        else:
            key, cursor, already_run = row[0], row[1], read_spans(row[2])
            if row[3] != task.fingerprint:
                cursor = task.cursor and max(cursor, task.cursor)
            if cursor > tx.now + _MAX_AHEAD_MS:
                cursor, already_run = tx.now, _rewind(tx, spec.trigger, key, cursor, already_run)
        # What ran before `on_every_server` was added or taken away does not run again.
        cursor = max(cursor, reached.get((spec.name, not task.scope), 0))
        known[name] = now = (key, cursor, write_spans(already_run), *settings)
        if now != row:
            changed[key] = name + now
        found.append(Registration(key, cursor, already_run))
    columns = "name scope id cursor spent fingerprint zone keep_runs keep_days"
    db.execute_with_rows(columns, _SAVE, list(changed.values()), tx.now)
    return found


def _reached(known: dict[Row, Row], now: int) -> dict[tuple[str, bool], int]:
    """How far each task has got: once for the fleet, and on any one host."""
    found: dict[tuple[str, bool], int] = {}
    for (name, scope), (_, cursor, *_) in known.items():
        if found.get((name, bool(scope)), 0) < cursor <= now + _MAX_AHEAD_MS:
            found[name, bool(scope)] = cursor
    return found


_SAVE = """
    INSERT INTO tasks
        (name, scope, id, cursor, spent, fingerprint, zone, keep_runs, keep_days, since)
    SELECT v.*, ? FROM v WHERE true ON CONFLICT (id) DO UPDATE SET
        cursor = excluded.cursor, spent = excluded.spent, fingerprint = excluded.fingerprint,
        zone = excluded.zone, keep_runs = excluded.keep_runs, keep_days = excluded.keep_days"""


def _rewind(
    tx: WriteTransaction, trigger: Trigger, key: int, cursor: int, already_run: Sequence[Span]
) -> list[Span]:
    """The clock went back. Slots that were only missed are due again; return the others."""
    db, now = tx.db, tx.now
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
    holes = [*already_run, *((slot - 1, last) for _, slot, last in missed)]
    return sorted([*already_run, *without((max(now, first - 1), cursor), holes)])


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
