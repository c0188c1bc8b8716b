"""Reading the ledger."""

import json
from collections.abc import Collection, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from nexrun.ledger.database import Database
from nexrun.ledger.models import ENTRY, HEALTH, IN_SLOT_ORDER, MANUAL, SCHEDULED, STEP, SUMMARY
from nexrun.ledger.schema import FAILED, NEWEST_FIRST, OLDEST_FIRST

_MAX_SCANNED = 20_000


class RunRow(NamedTuple):
    """A row of the history: one run, or `count` slots from `slot` through `last_slot`."""

    id: int
    task: str
    zone: str
    kind: int
    slot: int
    last_slot: int
    count: int  # type: ignore[assignment]
    started: float | None
    finished: float | None
    attempt: int
    outcome: str
    reason: str | None
    host: str
    daemon: int
    key: str | None
    """Its entry's, or that of the entry that it follows."""
    waiting: str | None = None
    """Why a running run waits. `LedgerAPI.with_states` fills it in."""

    @property
    def state(self) -> str:
        """Its outcome as people are shown it."""
        return self.outcome if self.waiting is None else "waiting"


class Details(NamedTuple):
    attempts: list[dict[str, Any]]
    traceback: str
    output: str


def row_columns(db: Database) -> str:
    """Of a `RunRow`, from `runs` and `tasks`."""
    zone, key = "zone", "NULL"
    if db.format != 1:
        own = f"""nullif(CASE
            WHEN kind = {ENTRY} THEN (SELECT e.{{0}} FROM entry_runs e WHERE run = runs.id)
            WHEN kind IN ({MANUAL}, {STEP}) THEN (SELECT s.{{0}} FROM steps s WHERE run = runs.id)
            END, '')"""
        zone, key = f"coalesce({own.format('zone')}, zone)", own.format("key")
    return f"""runs.id, name, {zone}, kind, slot, last_slot, count, started, finished, attempt,
        outcome, reason, host, daemon, {key}"""


def rows(db: Database, ids: str, *values: object) -> list[RunRow]:
    """The rows whose ids a query selects, newest first."""
    sql = f"""SELECT {row_columns(db)} FROM runs CROSS JOIN tasks
        WHERE tasks.id = task AND runs.id IN ({ids})"""
    return sorted(starmap(RunRow, db.query(sql, *values)), reverse=True)


def rows_by_id(db: Database, ids: Collection[int]) -> list[RunRow]:
    """Newest first."""
    return rows(db, ", ".join(map(str, ids))) if ids else []


def row(db: Database, id: int) -> RunRow | None:
    return next(iter(rows(db, "?", id)), None) if 0 < id < 2**62 else None


def names(db: Database) -> list[str]:
    return [name for (name,) in db.query("SELECT DISTINCT name FROM tasks")]


def keys_of(db: Database, name: str) -> list[int]:
    """A task that runs on every server has one for each host."""
    return [key for (key,) in db.query("SELECT id FROM tasks WHERE name = ?", name)]


def key_in_force(db: Database, name: str, scope: str, fingerprint: str) -> int | None:
    sql = "SELECT id FROM tasks WHERE name = ? AND scope = ? AND fingerprint = ?"
    key: int | None = db.value(sql, name, scope, fingerprint)
    return key


def zone_of(db: Database, name: str | None) -> str | None:
    """The task's zone or, without one, that of the first task."""
    sql = "SELECT zone FROM tasks WHERE name = ? OR ? ORDER BY id LIMIT 1"
    found: str | None = db.value(sql, name or "", name is None)
    return found


def newest(
    db: Database, keys: Sequence[int] | None, limit: int, failed: bool = False
) -> list[RunRow]:
    sql = "SELECT id FROM runs WHERE {} ORDER BY id DESC LIMIT ?"
    if keys is None:
        return rows(db, sql.format(FAILED if failed else "true"), limit)
    if failed:  # "+ 0" steers SQLite to the index of failures
        sql = sql.format(f"{FAILED} AND task + 0 = ?")
    else:
        sql = f"SELECT id FROM runs WHERE task = ? {NEWEST_FIRST} LIMIT ?"
    found = [row for key in keys for row in rows(db, sql, key, limit)]
    return sorted(found, reverse=True)[:limit]


def latest_run(db: Database, keys: Sequence[int]) -> RunRow | None:
    """The last that started, or that failed before it could."""
    sql = f"""SELECT id FROM runs WHERE task = ? AND kind <> {SUMMARY}
        AND (started IS NOT NULL OR outcome = 'failed') {NEWEST_FIRST} LIMIT 1"""
    return max((row for key in keys for row in rows(db, sql, key)), default=None)


def latest_of_each(db: Database) -> list[RunRow]:
    """For each task, its last row that has an outcome."""
    return rows(
        db,
        f"""SELECT (SELECT id FROM runs WHERE task = t.id AND outcome <> 'running'
                   {NEWEST_FIRST} LIMIT 1) FROM tasks t""",
    )


def running(db: Database) -> list[RunRow]:
    return rows(db, "SELECT id FROM runs WHERE outcome = 'running'")


def around(db: Database, key: int, instant: int) -> list[RunRow]:
    """The last row that begins at or before the instant, and the row after it."""
    own = "SELECT id FROM runs WHERE task = ?"
    sql = f"{own} AND slot <= ? AND {IN_SLOT_ORDER} {NEWEST_FIRST} LIMIT 1"
    before = rows(db, sql, key, instant)
    sql = f"{own} AND id > ? AND kind = {SCHEDULED} {OLDEST_FIRST} LIMIT 1"
    return before + rows(db, sql, key, before[0].id if before else 0)


def others_at(db: Database, key: int, first: int, last: int) -> list[RunRow]:
    """The newest rows for that time among those that `around` leaves out, as runs by hand are."""
    sql = f"""SELECT id FROM (
            SELECT id, kind, last_slot, started, finished FROM runs WHERE task = ? AND slot <= ?
            {NEWEST_FIRST} LIMIT {_MAX_SCANNED}) newest
        WHERE NOT {IN_SLOT_ORDER}
        AND (last_slot >= ? OR (finished >= ? AND started <= ?)) LIMIT 50"""
    found = rows(db, sql, key, last, first, first, last)
    if db.format != 1:  # however many have come since
        sql = "SELECT run FROM steps WHERE task = ? AND is_range = 0 AND last_slot BETWEEN ? AND ?"
        found += rows(db, f"{sql} LIMIT 50", key, first, last)
    return sorted(set(found), reverse=True)


def ids_at(db: Database, task: int, slot: int, key: str | None) -> list[int]:
    """The runs for that slot of a task that has none of its own: an entry's, or by hand."""
    if key is not None:
        sql = """SELECT run FROM entry_runs e CROSS JOIN runs CROSS JOIN tasks
            WHERE key = ? AND tasks.id = ? AND e.task = name AND runs.id = run AND slot = ?"""
        return [id for (id,) in db.query(sql, key, task, slot)]
    sql = f"SELECT id FROM runs WHERE task = ? AND slot = ? {NEWEST_FIRST} LIMIT 1"
    return [id for (id,) in db.query(sql, task, slot)]


def of_entry(db: Database, task: str, key: str, limit: int) -> list[RunRow]:
    sql = """SELECT run FROM entry_runs WHERE task = ? AND key = ?
        ORDER BY key DESC, task DESC, run DESC LIMIT ?"""
    return rows(db, sql, task, key, limit)


def arguments(db: Database, run: RunRow) -> str | None:
    """Of an entry's run, as JSON."""
    sql = "SELECT arguments FROM entry_runs WHERE run = ?"
    return str(db.value(sql, run.id)) if run.kind == ENTRY else None


def summaries(db: Database, key: int) -> list[RunRow]:
    """The rows that count the task's pruned runs."""
    return rows(db, f"SELECT id FROM runs WHERE task = ? AND kind = {SUMMARY}", key)


def details(db: Database, id: int) -> Details:
    for attempts, *texts in db.query(
        "SELECT attempts, traceback, output FROM details WHERE run = ?", id
    ):
        return Details(json.loads(attempts), *texts)
    return Details([], "", "")


def troubles(db: Database) -> dict[str, str]:
    source = "(SELECT name, max(trouble) AS worst FROM tasks WHERE trouble > 0 GROUP BY name) t"
    return {name: HEALTH[rank] for name, rank in db.query_as_json("name, worst", source)}


def last_claimed(db: Database) -> int:
    """The latest slot of any task."""
    return int(db.value("SELECT max(cursor) FROM tasks") or 0)


def last_served(db: Database) -> int | None:
    found: int | None = db.value("SELECT max(seen) FROM daemons WHERE role <> 'one-off'")
    return found
