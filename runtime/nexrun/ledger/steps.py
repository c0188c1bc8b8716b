"""The steps that `pipelines.py` has queued: claiming them, giving them up, and showing them."""

import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nexrun.ledger import claims, follows, pipelines
from nexrun.ledger.database import Database, Row
from nexrun.ledger.entry_claims import Claimed
from nexrun.ledger.models import STEP, EntryRef
from nexrun.ledger.pipelines import Ending, QueuedStep
from nexrun.ledger.transaction import WriteTransaction

_MAX_DROPPED_SINGLY = 1000

_COLUMNS = "slot, cause, key, q.zone, backfill, rerun"
_FIRST = "FROM queued_steps WHERE task {} ORDER BY task, slot, cause LIMIT 1"
# It leaps through the index from task to task, so the number of steps does not matter.
_QUEUES = f"""
    WITH RECURSIVE keys(id) AS (
        SELECT (SELECT task {_FIRST.format("> 0")})
        UNION ALL
        SELECT (SELECT task {_FIRST.format("> keys.id")}) FROM keys WHERE id IS NOT NULL)
    SELECT keys.id, name, EXISTS (SELECT 1 {_FIRST.format("= keys.id")} OFFSET 1), {_COLUMNS}
    FROM keys CROSS JOIN tasks CROSS JOIN queued_steps q WHERE tasks.id = keys.id
    AND q.task = keys.id AND (slot, cause) = (SELECT slot, cause {_FIRST.format("= keys.id")})"""
_OLDEST = f"SELECT {_COLUMNS} FROM queued_steps q WHERE task = ? ORDER BY task, slot, cause LIMIT ?"
_DELETE = "DELETE FROM queued_steps WHERE (task, slot, cause) IN (SELECT * FROM v)"
_PENDING = """(
    SELECT slot, key, zone, backfill FROM queued_steps WHERE task = ?
    UNION ALL SELECT slot, '', '', 0 FROM joins WHERE task = ? AND waits = 1) pending"""


class PendingStep(NamedTuple):
    slot: int
    key: str
    awaits: list[str]
    """The tasks that have yet to succeed. With none, it is queued."""


class Queue(NamedTuple):
    task_key: int
    task: str
    has_several: bool
    oldest: QueuedStep


def queues(db: Database) -> list[Queue]:
    """One for each task that has queued steps."""
    rows = db.query(_QUEUES)
    return [Queue(key, name, several, QueuedStep(*step)) for key, name, several, *step in rows]


def oldest(db: Database, queue: Queue, limit: int) -> list[QueuedStep]:
    if not queue.has_several:
        return [queue.oldest]
    return list(map(QueuedStep._make, db.query(_OLDEST, queue.task_key, limit)))


def claim(tx: WriteTransaction, chosen: Mapping[int, list[QueuedStep]]) -> dict[int, list[Claimed]]:
    """Open runs for these steps of each task."""
    runs: dict[int, list[Claimed]] = {task: [] for task in chosen}
    links, taken = [], []
    for task, steps in chosen.items():
        for slot, cause, key, zone, backfill, rerun in steps:
            runs[task].append(
                Claimed(id := tx.new_id(), slot, EntryRef.of_step(key, zone, backfill))
            )
            links.append((id, task, slot, slot, key, zone, backfill, rerun))
            taken.append((task, slot, cause))
    claims.open_rows(tx, [link[:3] for link in links], STEP)
    claims.link_steps(tx, links)
    tx.db.execute_with_rows("task slot cause", _DELETE, taken)
    tx.taken_over += [(links[0][0] - 1, links[-1][0])] if links else []
    return runs


def drop(tx: WriteTransaction, task: int, outcome: str, reason: str) -> list[int]:
    """End the task's steps that have no run yet. Returns their rows; very many share one."""
    db, limit = tx.db, _MAX_DROPPED_SINGLY + 1
    sql = f"SELECT slot, slot, 1, key, zone, backfill FROM {_PENDING} ORDER BY slot LIMIT ?"
    if len(rows := db.query(sql, task, task, limit)) == limit:
        sql = f"SELECT min(slot), max(slot), count(*), '', '', 0 FROM {_PENDING}"
        rows = db.query(sql, task, task)
    for table in ("queued_steps", "joins") if rows else ():
        db.query(f"DELETE FROM {table} WHERE task = ?", task)
    return _record(tx, [(task, *row) for row in rows], outcome, reason)


def drop_backfill(tx: WriteTransaction, id: int, reason: str) -> None:
    sql = "DELETE FROM queued_steps WHERE backfill = ? RETURNING task, slot, slot, 1, '', '', 0"
    _record(tx, tx.db.query(sql, id), "cancelled", reason)


def _record(tx: WriteTransaction, rows: list[Row], outcome: str, reason: str) -> list[int]:
    steps = [
        Ending(tx.new_id(), task, first, last, count, outcome, reason, STEP, key, zone, backfill)
        for task, first, last, count, key, zone, backfill in rows
    ]
    pipelines.record(tx, steps)
    tx.ended += (ids := [step.id for step in steps])
    return ids


def count_pending(db: Database, task: int) -> int:
    return int(db.value(f"SELECT count(*) FROM {_PENDING}", task, task))


def pending(db: Database, tasks: Collection[int], limit: int, at: int | None) -> list[PendingStep]:
    """The oldest steps of these tasks that have no run yet; or those for one slot."""
    found, graph = [], follows.read(db)
    where = "task = ? AND slot BETWEEN ? AND ? ORDER BY task, slot LIMIT ?"
    for task in tasks if db.format != 1 else ():
        values = task, at or 0, at or 2**62, limit
        queued = db.query(f"SELECT slot, key FROM queued_steps WHERE {where}", *values)
        found += [PendingStep(slot, key, []) for slot, key in queued]
        sql = f"SELECT slot, succeeded FROM joins WHERE waits = 1 AND {where}"
        for slot, succeeded in db.query(sql, *values):
            lacking = set(graph.parents.get(task, ())).difference(json.loads(succeeded))
            found.append(PendingStep(slot, "", sorted(graph.names[key] for key in lacking)))
    return sorted(found)[:limit]


def is_of_backfill(db: Database, run: int) -> bool:
    return bool(db.value("SELECT backfill FROM steps WHERE run = ?", run))


def count_queued(db: Database, name: str) -> int:
    keys = "SELECT id FROM tasks WHERE name = ?"
    return int(db.value(f"SELECT count(*) FROM queued_steps WHERE task IN ({keys})", name))
