"""Reads that cover many tasks, for the dashboard and the metrics."""

from collections.abc import Collection
from itertools import starmap
from typing import Any, NamedTuple

from nexrun.ledger.database import Database
from nexrun.ledger.models import HEALTH, SUMMARY
from nexrun.ledger.queries import RunRow, row_columns
from nexrun.ledger.schema import FAILED, NEWEST_FIRST, OLDEST_FIRST

_MAX_SCANNED = 1500


class TroubleFacts(NamedTuple):
    name: str
    rank: int
    since: int | None
    reason: str
    last_success: float | None
    row: int | None
    zone: str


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


def wait_reasons(db: Database) -> dict[str, str]:
    """By name, why its oldest waiting run does."""
    source = """waits CROSS JOIN runs CROSS JOIN tasks WHERE runs.id = run AND tasks.id = task
        AND run IN (SELECT min(run) FROM waits CROSS JOIN runs WHERE id = run GROUP BY task)"""
    return dict(db.query_as_json("name, waits.reason", source))


def trouble_facts(db: Database, names: Collection[str]) -> list[TroubleFacts]:
    """A success ends any trouble, so the row that shows its cause is never far back."""
    rows = f"FROM runs WHERE task = t.id AND kind <> {SUMMARY}"
    # A row of skipped slots goes on growing after a run by hand, so the newest may not be the last.
    sql = f"""
        SELECT t.name, trouble, trouble_since, trouble_reason, last_success, CASE trouble
            WHEN {HEALTH.index("failing")} THEN (
                SELECT id {rows} AND {FAILED} {NEWEST_FIRST} LIMIT 1)
            WHEN {HEALTH.index("missed")} THEN (
                SELECT id {rows} AND outcome = 'missed' {NEWEST_FIRST} LIMIT 1)
            ELSE (SELECT id FROM (SELECT id, last_slot {rows} {NEWEST_FIRST} LIMIT 10) newest
                  ORDER BY last_slot DESC LIMIT 1) END, zone
        FROM v CROSS JOIN tasks t WHERE t.name = v.name AND trouble + 0 > 0"""
    return list(map(TroubleFacts._make, db.execute_with_rows("name", sql, [(n,) for n in names])))


def serving_times(db: Database) -> list[list[int]]:
    """Each daemon's id, when it started, and when it was last known to be up; oldest first."""
    source = "daemons WHERE role <> 'one-off'"
    rows = db.query_as_json("id, started, coalesce(stopped, seen)", source)
    return sorted(rows, key=lambda row: row[1])


def last_successes(db: Database) -> dict[str, float]:
    source = f"""(
        SELECT name, max(CASE WHEN trouble > 0 THEN last_success ELSE (
            SELECT finished FROM runs WHERE task = t.id AND outcome = 'succeeded'
            {NEWEST_FIRST} LIMIT 1) END) AS latest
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


def activity(
    db: Database, names: Collection[str], since: int, until: int, step: int, now: int
) -> list[list[Any]]:
    """Name, start, end, outcome, count and newest id, of the runs in each step of time.

    Runs that were pruned, or are more than can be read quickly, have the outcome "older".
    """
    edges = f"""
        SELECT task, (SELECT slot FROM runs WHERE task = {{key}} {OLDEST_FIRST} LIMIT 1),
            CAST(coalesce(started, slot) AS BIGINT), 'older', 0, id
        FROM runs WHERE coalesce(started, slot) >= {since} AND id = (
            SELECT id FROM runs WHERE task = {{key}} AND slot <= {until}
            {NEWEST_FIRST} LIMIT 1 OFFSET {_MAX_SCANNED})"""
    source = f"""(
        SELECT task, min(began) AS first, max(ended) AS last, result, sum(count) AS n, max(id) AS id
        FROM ({_spans(db, names, since, until, now)}) spans GROUP BY task, began / {step}, result
        UNION ALL {_for_each(db, names, edges)}) r CROSS JOIN tasks WHERE tasks.id = r.task"""
    return db.query_as_json("name, first, last, result, n, r.id", source)


def nearest(db: Database, name: str, at: int, within: int, now: int, limit: int) -> list[int]:
    """The ids of rows that `activity` puts near that time."""
    sql = f"""SELECT id FROM ({_spans(db, [name], at - within, at + within, now)}) s
        ORDER BY result = 'succeeded', abs(began - {at}) LIMIT {limit}"""
    return [id for (id,) in db.query(sql)]


def _spans(db: Database, names: Collection[str], since: int, until: int, now: int) -> str:
    """When these tasks' rows began and ended, as far as that meets this time."""
    newest = (
        f"FROM runs WHERE task = {{key}} AND slot <= {until} {NEWEST_FIRST} LIMIT {_MAX_SCANNED}"
    )
    if db.shared:
        source = f"({_for_each(db, names, f'SELECT * {newest}')}) newest"
    else:  # SQLite's cache is small, and in order of id it reads each page once
        source = f"runs WHERE id IN ({_for_each(db, names, f'SELECT id {newest}')})"
    return f"""SELECT * FROM (
        SELECT id, task, count, CAST(coalesce(started, slot) AS BIGINT) AS began,
            CAST(CASE WHEN outcome = 'running' THEN {now} WHEN started IS NULL THEN last_slot
                 ELSE coalesce(finished, started) END AS BIGINT) AS ended,
            CASE WHEN kind = {SUMMARY} THEN 'older' WHEN outcome <> 'running' THEN outcome
                 WHEN EXISTS (SELECT 1 FROM waits WHERE run = id) THEN 'waiting' ELSE outcome
            END AS result
        FROM {source}) timed WHERE ended >= {since} AND began <= {min(until, now)}"""


def _for_each(db: Database, names: Collection[str], sql: str) -> str:
    """The query for each key of these tasks. The two databases share no lateral join."""
    marks = ", ".join("?" * len(names)) or "NULL"
    keys = [key for (key,) in db.query_as_json("id", f"tasks WHERE name IN ({marks})", *names)]
    return " UNION ALL ".join(f"SELECT * FROM ({sql.format(key=key)}) k" for key in keys or [0])


def _rows(db: Database, runs: str, *values: object) -> list[RunRow]:
    source = f"({runs}) runs CROSS JOIN tasks WHERE tasks.id = runs.task"
    return sorted(starmap(RunRow, db.query_as_json(row_columns(db), source, *values)), reverse=True)
