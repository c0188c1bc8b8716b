"""Reads that cover many tasks, for the dashboard and the metrics."""

from collections.abc import Collection
from itertools import starmap
from typing import Any

from nexrun.ledger.database import Database
from nexrun.ledger.models import SUMMARY
from nexrun.ledger.queries import RunRow, row_columns
from nexrun.ledger.schema import NEWEST_FIRST, OLDEST_FIRST

_MAX_SCANNED = 1500


def running(db: Database, by: str, now: int) -> dict[str, int]:
    """How many runs are running or waiting, by "name" or by "host"."""
    source = f"""(
        SELECT {by}, count(*) AS n FROM runs CROSS JOIN tasks
        WHERE outcome = 'running' AND tasks.id = task AND coalesce(started, 0) <= ?
        GROUP BY {by}) g"""
    return dict(db.query_as_json(f"{by}, n", source, now))


def waiting(db: Database) -> dict[str, int]:
    """How many of those wait, by name."""
    source = """(
        SELECT name, count(*) AS n FROM waits CROSS JOIN runs CROSS JOIN tasks
        WHERE runs.id = run AND tasks.id = task GROUP BY name) g"""
    return dict(db.query_as_json("name, n", source))


def running_rows(db: Database, name: str | None, now: int, limit: int) -> list[RunRow]:
    ids = """
        SELECT runs.* FROM runs CROSS JOIN tasks
        WHERE outcome = 'running' AND tasks.id = task + 0 AND coalesce(started, 0) <= ?
        AND (name = ? OR ?)
        ORDER BY runs.id DESC LIMIT ?"""
    return _rows(db, ids, now, name or "", name is None, limit)


def last_successes(db: Database) -> dict[str, float]:
    source = f"""(
        SELECT name, max((SELECT finished FROM runs WHERE task = t.id AND outcome = 'succeeded'
                          {NEWEST_FIRST} LIMIT 1)) AS latest
        FROM tasks t GROUP BY name) s"""
    return {name: at for name, at in db.query_as_json("name, latest", source) if at is not None}


def recent(db: Database, names: Collection[str], limit: int) -> dict[str, list[RunRow]]:
    """The newest rows of each task, on all hosts, newest first."""
    found: dict[str, list[RunRow]] = {name: [] for name in names}
    each = f"SELECT * FROM runs WHERE task = {{key}} AND kind <> {SUMMARY} {NEWEST_FIRST}"
    for row in _rows(db, _for_each(db, names, f"{each} LIMIT {limit}")):
        if len(rows := found[row.task]) < limit:
            rows.append(row)
    return found


def activity(db: Database, names: Collection[str], since: int, step: int) -> list[list[Any]]:
    """Name, start, end, outcome, count and newest id, of the runs in each step of time.

    Runs that were pruned, or are more than can be read quickly, have the outcome "older".
    """
    newest = f"FROM runs WHERE task = {{key}} {NEWEST_FIRST} LIMIT"
    columns = "id, task, kind, slot, last_slot, count, started, finished, outcome"
    each = f"""
        SELECT task, min(began) AS first, max(ended) AS last, result, sum(count) AS n, max(id) AS id
        FROM (
            SELECT id, task, count, CAST(coalesce(started, slot) AS BIGINT) AS began,
                CASE WHEN started IS NULL THEN last_slot ELSE coalesce(finished, started) END
                    AS ended,
                CASE WHEN kind = {SUMMARY} THEN 'older' ELSE outcome END AS result
            FROM (SELECT {columns} {newest} {_MAX_SCANNED}) newest) spans
        WHERE ended >= {since} OR result = 'running' GROUP BY task, began / {step}, result
        UNION ALL
        SELECT task, (SELECT slot FROM runs WHERE task = {{key}} {OLDEST_FIRST} LIMIT 1),
            slot, 'older', 0, id
        FROM (SELECT id, task, slot {newest} 1 OFFSET {_MAX_SCANNED}) edge WHERE slot >= {since}"""
    source = f"({_for_each(db, names, each)}) r CROSS JOIN tasks WHERE tasks.id = r.task"
    return db.query_as_json("name, first, last, result, n, r.id", source)


def _for_each(db: Database, names: Collection[str], sql: str) -> str:
    """The query for each key of these tasks. The two databases share no lateral join."""
    marks = ", ".join("?" * len(names)) or "NULL"
    keys = [key for (key,) in db.query_as_json("id", f"tasks WHERE name IN ({marks})", *names)]
    return " UNION ALL ".join(f"SELECT * FROM ({sql.format(key=key)}) k" for key in keys or [0])


def _rows(db: Database, runs: str, *values: object) -> list[RunRow]:
    source = f"({runs}) runs CROSS JOIN tasks WHERE tasks.id = runs.task"
    return sorted(starmap(RunRow, db.query_as_json(row_columns(db), source, *values)), reverse=True)
