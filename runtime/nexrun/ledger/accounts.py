"""Enrolling tasks. Each has a cursor: every slot up to it is accounted for, and none can run."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b

from nexrun.ledger.posting import Posting
from nexrun.ledger.values import SCHEDULED, Account, Span
from nexrun.schedule.triggers import Trigger

# Claims are written a little ahead. A cursor further ahead than this means the clock went back.
_AHEAD = 5000


@lru_cache(maxsize=4096)
def fingerprint(trigger: Trigger) -> str:
    return blake2b(repr(trigger).encode(), digest_size=8).hexdigest()


def enrol(posting: Posting, accounts: Sequence[Account]) -> list[tuple[int, int, Sequence[Span]]]:
    """The key, cursor and spent spans of each. A new or changed task starts at its own cursor."""
    db = posting.db
    sql = """
        SELECT tasks.name, tasks.scope, id, cursor, spent, fingerprint, zone, keep_runs, keep_days
        FROM v CROSS JOIN tasks WHERE tasks.name = v.name AND tasks.scope = v.scope"""
    names = list({(account.task.name, account.scope): None for account in accounts})
    known = {row[:2]: row[2:] for row in db.many("name scope", sql, names)}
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
            if cursor > posting.now + _AHEAD:
                cursor, spent = posting.now, _rewind(posting, account, key, cursor, spent)
            if row[3] != account.fingerprint:
                cursor = account.cursor and max(cursor, account.cursor)
        known[name] = now = (key, cursor, write_spans(spent), *settings)
        if now != row:
            changed[key] = name + now
        found.append((key, cursor, spent))
    columns = "name scope id cursor spent fingerprint zone keep_runs keep_days"
    db.many(columns, _SAVE, list(changed.values()), posting.now)
    return found


_SAVE = """
    INSERT INTO tasks
        (name, scope, id, cursor, spent, fingerprint, zone, keep_runs, keep_days, since)
    SELECT v.*, ? FROM v WHERE true ON CONFLICT (id) DO UPDATE SET
        cursor = excluded.cursor, spent = excluded.spent, fingerprint = excluded.fingerprint,
        zone = excluded.zone, keep_runs = excluded.keep_runs, keep_days = excluded.keep_days"""


def _rewind(
    posting: Posting, account: Account, key: int, cursor: int, spent: Sequence[Span]
) -> list[Span]:
    """The clock went back. Slots that were only missed are due again; the others are spent."""
    db, now, trigger = posting.db, posting.now, account.task.trigger
    missed = db.query(
        "SELECT id, slot, last_slot FROM runs "
        f"WHERE task = ? AND kind = {SCHEDULED} AND outcome = 'missed' AND last_slot > ?",
        *(key, now),
    )
    for id, slot, _ in missed:
        if (last := trigger.latest(slot - 1, now)) is None:
            db.query("DELETE FROM runs WHERE id = ?", id)
        else:
            sql = "UPDATE runs SET last_slot = ?, count = ? WHERE id = ?"
            db.query(sql, last, trigger.count(slot - 1, last), id)
    return sorted([*spent, *without((now, cursor), ((a - 1, b) for _, a, b in missed))])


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
