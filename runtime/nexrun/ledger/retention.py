"""Pruning. Finding what to prune only reads, and the write is short. Cursors never move."""

from collections.abc import Sequence

from nexrun.ledger.database import Database
from nexrun.ledger.models import SUMMARY
from nexrun.ledger.schema import NEWEST_FIRST, OLDEST_FIRST
from nexrun.triggers.zones import DAY

BATCH_ROWS = 2000
ROW_BYTES = 170
# A very long gap may come from a wrong clock. Its row is what makes those slots due again.
_PRUNABLE = f"""task = ? AND kind <> {SUMMARY} AND outcome <> 'running'
    AND (outcome <> 'missed' OR last_slot - slot < {30 * DAY})"""

_SURPLUS = f"""
    SELECT id FROM runs WHERE {_PRUNABLE} AND outcome = 'succeeded' AND id > ? AND id <= (
        SELECT id FROM runs WHERE {_PRUNABLE} AND outcome = 'succeeded'
        {NEWEST_FIRST} LIMIT 1 OFFSET ?)
    {OLDEST_FIRST} LIMIT {BATCH_ROWS}"""
_AGED = f"""
    SELECT id FROM runs WHERE {_PRUNABLE} AND outcome <> 'succeeded'
    AND last_slot < ? AND coalesce(finished, started, 0) < ? AND id < coalesce(
        (SELECT id FROM runs WHERE task = ? AND slot >= ? AND started >= ?
         {OLDEST_FIRST} LIMIT 1), ?)
    {OLDEST_FIRST} LIMIT {BATCH_ROWS}"""
_TOTALS = f"""
    SELECT task, outcome, min(runs.id), min(slot), max(last_slot), sum(count), max(finished),
        max(runs.id)
    FROM v CROSS JOIN runs WHERE runs.id = v.id AND kind <> {SUMMARY} GROUP BY task, outcome"""
_ARGUMENT_SIZES = f"""
    SELECT runs.task, sum(length(arguments) + {ROW_BYTES}) FROM entry_runs CROSS JOIN runs
    WHERE id = run GROUP BY runs.task"""
_DELETE_STEPS = """
    DELETE FROM steps WHERE run IN (SELECT id FROM v) AND (rerun = 0
        OR (SELECT outcome FROM runs WHERE id = run) <> 'succeeded') RETURNING task, slot"""
_DELETE_JOINS = "DELETE FROM joins WHERE (task, slot) IN (SELECT * FROM v) AND waits = 0"
_FIRST_RUNNING = """
    SELECT task + 0, min(id) FROM runs WHERE outcome = 'running' AND id < ? GROUP BY task + 0"""


def task_keys(db: Database, after: int, limit: int) -> list[int]:
    sql = "SELECT id FROM tasks WHERE id > ? ORDER BY id LIMIT ?"
    return [key for (key,) in db.query(sql, after, limit)]


def expired(db: Database, task: int, now: float) -> list[int]:
    """The next runs that the task's `keep` settings let go."""
    if not (found := db.query("SELECT keep_runs, keep_days, pruned FROM tasks WHERE id = ?", task)):
        return []  # it has just been deleted
    [(runs, days, pruned)] = found
    old = int(now - days * DAY)
    rows = db.query_as_json("id", f"({_SURPLUS}) surplus", task, pruned, task, runs)
    rows += db.query_as_json("id", f"({_AGED}) aged", task, old, old, task, old, old, 2**62)
    return [id for (id,) in rows]


def usage(db: Database) -> dict[int, int]:
    """Roughly the bytes that each task takes."""
    used = {t: n * ROW_BYTES for t, n in db.query("SELECT task, count(*) FROM runs GROUP BY task")}
    sql = "SELECT task, sum(size) FROM details CROSS JOIN runs WHERE id = run GROUP BY task"
    for task, size in db.query(f"{sql} UNION ALL {_ARGUMENT_SIZES}"):
        used[task] = used.get(task, 0) + int(size)
    return used


def oldest(db: Database, task: int, size: int) -> tuple[list[int], int]:
    """The task's oldest runs, short of its latest, up to about `size` bytes; and their bytes."""
    rows = db.query(
        f"""SELECT id, coalesce(size, 0) + coalesce(
                (SELECT length(arguments) + {ROW_BYTES} FROM entry_runs WHERE run = id), 0)
            FROM runs LEFT JOIN details ON run = id
            WHERE {_PRUNABLE} {OLDEST_FIRST} LIMIT {BATCH_ROWS + 1}""",
        task,
    )
    ids, freed = [], 0
    for id, details in rows[:-1]:
        if freed < size:
            ids.append(id)
            freed += ROW_BYTES + details
    return ids, freed


def delete_details(db: Database, ids: Sequence[tuple[int]]) -> None:
    """A slot that succeeded only when it was run again keeps its row in `steps`.

    Otherwise its earlier failure, which is kept for longer, would be taken for the last word.
    """
    if steps := db.execute_with_rows("id", _DELETE_STEPS, ids):
        db.execute_with_rows("task slot", _DELETE_JOINS, steps)
    for table in ("details", "entry_runs"):
        db.execute_with_rows("id", f"DELETE FROM {table} WHERE run IN (SELECT id FROM v)", ids)


def summarize(db: Database, ids: Sequence[int]) -> None:
    """Replace runs with one counted row for each task and outcome."""
    rows = [(id,) for id in ids]
    totals = db.execute_with_rows("id", _TOTALS, rows)
    delete_details(db, rows)
    db.execute_with_rows(
        "id", f"DELETE FROM runs WHERE id IN (SELECT id FROM v) AND kind <> {SUMMARY}", rows
    )
    running: dict[int, int] = dict(db.query(_FIRST_RUNNING, max(ids, default=0)))
    for task, outcome, id, first, last, count, finished, newest in totals:
        sql = f"""
            DELETE FROM runs WHERE task = ? AND outcome = ? AND kind = {SUMMARY}
            RETURNING id, slot, last_slot, count, finished"""
        for old in db.query(sql, task, outcome):
            id, first, last = min(id, old[0]), min(first, old[1]), max(last, old[2])
            count, finished = count + old[3], max(finished or 0, old[4] or 0) or None
        db.query(
            f"""INSERT INTO runs (id, task, kind, slot, last_slot, count, finished, attempt,
                                  outcome, reason, daemon, host)
                VALUES (?, ?, {SUMMARY}, ?, ?, ?, ?, 0, ?, 'older runs, pruned', 0, '')""",
            *(id, task, first, last, int(count), finished, outcome),
        )
        if outcome == "succeeded":
            # The next search starts here, but never beyond a run that may yet succeed.
            limit = min(newest, running.get(task, 2**62) - 1)
            db.query("UPDATE tasks SET pruned = ? WHERE id = ?", limit, task)
