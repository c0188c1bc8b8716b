"""The steps that `pipelines.py` has queued: claiming them, giving them up, and showing them."""

import json
from collections.abc import Collection
from typing import NamedTuple

from nexrun.ledger import claims, follows, pipelines
from nexrun.ledger.database import Database
from nexrun.ledger.entry_claims import Claimed, Claims
from nexrun.ledger.models import STEP, EntryRef, TaskState
from nexrun.ledger.pipelines import Ending
from nexrun.ledger.transaction import WriteTransaction

_MAX_DROPPED_SINGLY = 1000

_FIRST = "FROM queued_steps WHERE task {} ORDER BY task, slot LIMIT 1"
_FIRST_SLOTS = f"""
    WITH RECURSIVE keys(id) AS (
        SELECT (SELECT task {_FIRST.format("> 0")})
        UNION ALL
        SELECT (SELECT task {_FIRST.format("> keys.id")}) FROM keys WHERE id IS NOT NULL)
    SELECT keys.id, name, (SELECT slot {_FIRST.format("= keys.id")})
    FROM keys CROSS JOIN tasks WHERE tasks.id = keys.id"""
_OLDEST = """
    SELECT slot, cause, key, zone, backfill, rerun FROM queued_steps WHERE task = ?
    ORDER BY task, slot, cause LIMIT ?"""
_DELETE = "DELETE FROM queued_steps WHERE task = ? AND (slot, cause) <= (?, ?)"
_PENDING = """(
    SELECT slot, key, zone, backfill FROM queued_steps WHERE task = ?
    UNION ALL SELECT slot, '', '', 0 FROM joins WHERE task = ?) pending"""


class PendingStep(NamedTuple):
    slot: int
    key: str
    awaits: list[str]
    """The tasks that have yet to succeed. With none, it is queued."""


def first_slots(db: Database) -> list[tuple[int, str, int]]:
    """The key, the name and the oldest slot of each task with queued steps, however many."""
    return db.query(_FIRST_SLOTS)


def claim(tx: WriteTransaction, task: TaskState, room: int) -> Claims:
    """Open runs for up to `room` of the task's steps, oldest slot first."""
    rows = tx.db.query(_OLDEST, task.key, room)
    runs, links = [], []
    for slot, _, key, zone, backfill, rerun in rows:
        runs.append(Claimed(id := tx.new_id(), slot, EntryRef.of_step(key, zone, backfill)))
        links.append((id, task.key, slot, slot, key, zone, backfill, rerun))
    claims.open_rows(tx, [link[:3] for link in links], STEP)
    claims.link_steps(tx, links)
    tx.db.query(_DELETE, task.key, *rows[-1][:2])
    tx.taken_over.append((runs[0].id - 1, runs[-1].id))
    return Claims(runs, 0 if len(rows) == room else float("inf"))


def drop(tx: WriteTransaction, task: int, outcome: str, reason: str) -> list[int]:
    """End the task's steps that have no run yet. Returns their rows; very many share one."""
    db, limit = tx.db, _MAX_DROPPED_SINGLY + 1
    sql = f"SELECT slot, slot, 1, key, zone, backfill FROM {_PENDING} ORDER BY slot LIMIT ?"
    if len(rows := db.query(sql, task, task, limit)) == limit:
        sql = f"SELECT min(slot), max(slot), count(*), '', '', 0 FROM {_PENDING}"
        rows = db.query(sql, task, task)
    steps = [
        Ending(tx.new_id(), task, first, last, count, outcome, reason, STEP, key, zone, backfill)
        for first, last, count, key, zone, backfill in rows
    ]
    pipelines.record(tx, steps)
    for table in ("queued_steps", "joins") if rows else ():
        db.query(f"DELETE FROM {table} WHERE task = ?", task)
    tx.ended += (ids := [step.id for step in steps])
    return ids


def pending(db: Database, tasks: Collection[int], limit: int, at: int | None) -> list[PendingStep]:
    """The oldest steps of these tasks that have no run yet; or those for one slot."""
    found, graph = [], follows.read(db)
    where = "WHERE task = ? AND slot BETWEEN ? AND ? ORDER BY task, slot LIMIT ?"
    for task in tasks if db.format != 1 else ():
        values = task, at or 0, at or 2**62, limit
        queued = db.query(f"SELECT slot, key FROM queued_steps {where}", *values)
        found += [PendingStep(slot, key, []) for slot, key in queued]
        for slot, succeeded in db.query(f"SELECT slot, succeeded FROM joins {where}", *values):
            lacking = set(graph.parents.get(task, ())).difference(json.loads(succeeded))
            found.append(PendingStep(slot, "", sorted(graph.names[key] for key in lacking)))
    return sorted(found)[:limit]


def unfinished_keys(db: Database, task: int, slot: int) -> dict[str, str]:
    """The keys with which the task has a step at that slot and no success; each with its zone."""
    sql = """SELECT key, zone, coalesce(outcome, 'succeeded') FROM steps LEFT JOIN runs ON id = run
        WHERE steps.task = ? AND steps.last_slot = ? AND key <> ''"""
    rows = db.query(sql, task, slot)
    done = {key for key, _, outcome in rows if outcome == "succeeded"}
    return {key: zone for key, zone, _ in rows if key not in done or len(rows) == len(done)}
