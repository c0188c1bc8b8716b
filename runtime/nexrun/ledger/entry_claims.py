"""Claiming the slots of entries. `entries.py` has the clients' side.

Whoever deletes a one-off entry's row, or moves a repeating one's `due`, runs that slot. There is no
cursor, so it does not matter in which order clients commit. A row that a client has locked is
passed over, and found by a later poll.
"""

from collections.abc import Collection, Sequence
from math import inf
from typing import NamedTuple

from nexrun.ledger import claims, definitions, waits
from nexrun.ledger.database import Database, Row
from nexrun.ledger.entries import TASKS_AND_FIRST_DUE
from nexrun.ledger.models import ENTRY, NOBODY, Alert, EntryRef, MissReason, TaskState
from nexrun.ledger.schema import BY_TIME
from nexrun.ledger.transaction import WriteTransaction
from nexrun.tasks.entry import trigger_of
from nexrun.text import did_you_mean, quoted
from nexrun.triggers.durations import format_duration
from nexrun.triggers.zones import DAY

_ON_TIME_MS = 250
_UNREADABLE_RETRY_MS = 3_600_000
_NO_ROOM = MissReason("its next slot was due before there was room to start it")

_DUE = f"""
    SELECT due, key, arguments, schedule, zone, expires, version FROM entries
    WHERE {BY_TIME} AND task = ? AND due <= ? ORDER BY task, due, key LIMIT ?"""
_LATER = f"""
    SELECT due FROM entries WHERE {BY_TIME} AND task = ? AND due > ? ORDER BY task, due LIMIT 1"""
_LINK = """
    INSERT INTO entry_runs (run, task, key, arguments, schedule, zone, expires, version)
    SELECT v.id, task, entries.key, arguments, schedule, zone, expires, version
    FROM v CROSS JOIN entries WHERE task = ? AND entries.key = v.key"""
_DELETE = "DELETE FROM entries WHERE task = ? AND key IN (SELECT key FROM v)"
_ADVANCE = "UPDATE entries SET due = v.slot FROM v WHERE task = ? AND entries.key = v.key"


class Outage(NamedTuple):
    """A time in which a task's slots could not run. Waiting for room is none."""

    start: float
    end: float
    reason: MissReason
    outcome: str = "missed"


class Claimed(NamedTuple):
    id: int
    due: float
    entry: EntryRef


class Claims(NamedTuple):
    runs: list[Claimed]
    next_due: float
    """Of the task's other entries; 0 if more are due than there was room for."""


def first_due(db: Database) -> dict[str, float]:
    """For each task that has entries."""
    return dict(db.query(TASKS_AND_FIRST_DUE))


def claim(
    tx: WriteTransaction,
    task: TaskState,
    room: int,
    now: float,
    through: float,
    outages: Sequence[Outage],
) -> Claims:
    """Open runs for up to `room` of the task's entries that are due by `through`, oldest first."""
    db, name, first_id = tx.db, task.spec.name, tx.next_id
    rows = db.query(_DUE + " FOR UPDATE SKIP LOCKED" * db.postgres, name, through, room)
    runs, not_run, links, ended, moved = [], [], [], [], []
    for due, *fields in rows:
        entry = EntryRef(*fields)
        lost: list[_Lost] = []
        if entry.schedule:
            due, lost, next_slot = _catch_up(task, entry, int(due), int(now), outages)
            moved.append((entry.key, next_slot))
        else:
            ended.append((entry.key,))
        if due is not None and entry.expires_ms and now > due + entry.expires_ms:
            lost.append(_Lost(int(due), int(due), 1, "missed", expired(entry)))
            due = None
        for slots in lost:
            not_run.append((id := tx.new_id(), task.key, *slots))
            links.append((id, entry.key))
            _report(tx, task, entry, slots)
        if due is not None:
            runs.append(Claimed(id := tx.new_id(), due, entry))
            links.append((id, entry.key))
        tx.size += len(entry.arguments)
    claims.open_rows(tx, [(id, task.key, int(due)) for id, due, _ in runs], ENTRY)
    claims.write_unstarted(tx, not_run, ENTRY)
    tx.ended += [row[0] for row in not_run]
    db.execute_with_rows("id key", _LINK, links, name)
    db.execute_with_rows("key", _DELETE, ended, name)
    db.execute_with_rows("key slot", _ADVANCE, moved, name)
    if runs:
        tx.taken_over.append((first_id - 1, tx.next_id - 1))
    if len(rows) == room:
        return Claims(runs, 0)
    later = db.value(_LATER, name, through)
    return Claims(runs, min([later or inf, *(slot for _, slot in moved)]))


def expired(entry: EntryRef) -> str:
    return f"it expired, {format_duration(entry.expires_ms / 1000)} after it was due"


def review(tx: WriteTransaction, begun: Sequence[Row], unstarted: Sequence[int]) -> dict[int, str]:
    """Tell clients which attempts have begun. Returns this node's runs that are to begin no more.

    `begun` has ids and attempts.
    """
    db, found = tx.db, waits.replaced(tx.db, unstarted)
    sql = "UPDATE entry_runs SET begun = v.attempt FROM v WHERE run = v.id"
    db.execute_with_rows("id attempt", sql, begun)
    released, over = [], []
    for id, node, outcome in db.query(
        "SELECT run, daemon, outcome FROM cancels LEFT JOIN runs ON id = run"
    ):
        if outcome != "running":
            over.append((id,))
        elif node == NOBODY:
            released.append(id)
        elif node == tx.me.id:
            found[id] = waits.CANCELLED
    waits.end(tx, released, "cancelled", waits.CANCELLED, tx.now)
    db.execute_with_rows("id", "DELETE FROM cancels WHERE run IN (SELECT id FROM v)", over)
    return found


def unknown_tasks(tx: WriteTransaction, due: Collection[str], mine: Collection[str]) -> set[str]:
    """The names with entries that are due, and that no live host defines. Each alerts daily."""
    db = tx.db
    sql = """SELECT DISTINCT entry_runs.task FROM waits CROSS JOIN entry_runs
        WHERE released IS NOT NULL AND entry_runs.run = waits.run"""
    if not (names := {*due, *(name for (name,) in db.query(sql))}.difference(mine)):
        return names
    sql = "SELECT id, tasks.name FROM v CROSS JOIN tasks WHERE tasks.name = v.name"
    keys: dict[int, str] = dict(db.execute_with_rows("name", sql, [(name,) for name in names]))
    names -= {keys[key] for key in definitions.of_other_hosts(tx, keys)}
    if tx.receivers:
        db.query("DELETE FROM unknown_tasks WHERE alerted < ?", tx.now - DAY)
        sql = """INSERT INTO unknown_tasks SELECT name, ? FROM v WHERE true
            ON CONFLICT DO NOTHING RETURNING name"""
        for (name,) in db.execute_with_rows("name", sql, [(name,) for name in names], tx.now):
            tx.alerts.append(Alert("task_unknown", name, describe_unknown(name, mine)))
    return names


def describe_unknown(name: str, known: Collection[str]) -> str:
    return (
        f"entries for {quoted(name)} are due, but no running host defines that task, so they wait."
        + did_you_mean(name, known)
    )


class _Lost(NamedTuple):
    """Slots that will not run."""

    first: int
    last: int
    count: int  # type: ignore[assignment]
    outcome: str
    reason: str


def _catch_up(
    task: TaskState, entry: EntryRef, first: int, now: int, outages: Sequence[Outage]
) -> tuple[int | None, list[_Lost], int]:
    """For a repeating entry: the slot to run, those that are lost, and the next.

    As for a task, only the latest slot runs, or with `every=True` each in the catch-up window.
    But a slot is too old only if it came in an outage: one that has merely waited its turn among
    thousands of others runs however late.
    """
    try:
        trigger = trigger_of(entry.schedule, entry.zone, first)
    except ValueError as error:  # such as a zone that only the client's machine knows
        lost = _Lost(first, first, 1, "failed", f"its schedule cannot be read here: {error}")
        return None, [lost], now + _UNREADABLE_RETRY_MS
    policy, slot = task.spec.policy, first
    window_ms = max(int(policy.catch_up * 1000), _ON_TIME_MS)
    if (following := trigger.after(first)) is not None and following <= now:
        slot = trigger.latest(first, now) or first
        if policy.catch_up_every:
            slot = min(slot, trigger.after(max(first, now - window_ms) - 1) or slot)
        following = trigger.after(slot)
    outage = _outage_at(outages, slot)
    runs = outage is None or (outage.outcome == "missed" and now - slot <= window_ms)
    last = trigger.latest(first - 1, slot - 1) if runs else slot
    losses = []
    if last is not None:
        outage = _outage_at(outages, last) or _outage_at(outages, first) or Outage(0, 0, _NO_ROOM)
        reason = outage.reason.describe(task.spec.zone, last)
        losses.append(_Lost(first, last, trigger.count(first - 1, last), outage.outcome, reason))
    return slot if runs else None, losses, following or 2**53


def _outage_at(outages: Sequence[Outage], slot: int) -> Outage | None:
    return next((outage for outage in outages if outage.start <= slot <= outage.end), None)


def _report(tx: WriteTransaction, task: TaskState, entry: EntryRef, lost: _Lost) -> None:
    if lost.outcome != "skipped":
        tx.lost[lost.outcome] += lost.count
        health = "missed" if lost.outcome == "missed" else "failing"
        tx.report_health(task.key, health, f"entry {quoted(entry.key)}: {lost.reason}")
