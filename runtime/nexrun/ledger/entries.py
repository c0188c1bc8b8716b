"""Entries, as clients store, cancel and read them. `entry_claims.py` has the daemons' side.

On PostgreSQL a client may write inside a caller's transaction, which can stay open for any time.
So it never takes the daemons' turn to write, and locks no row that a daemon would wait for.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from nexrun.ledger import queries, waits
from nexrun.ledger.database import Database, Row
from nexrun.ledger.models import CANCEL_LOCKS
from nexrun.ledger.queries import RunRow
from nexrun.ledger.schema import BY_TIME
from nexrun.tasks.entry import NewEntry

PAGE_ROWS = 200
NOTICE_MS = 3000
"""A fleet's hosts look for entries every second, so they need no word of one that is due later."""
_MAX_SORTED_ROWS = 20_000

_COLUMNS = "key due arguments schedule zone expires"
# An unchanged schedule keeps its slots, and its version.
_STORE = """
    INSERT INTO {schema}entries AS old (key, due, arguments, schedule, zone, expires, task, version)
    {rows} ON CONFLICT (key, task) DO UPDATE SET
        due = CASE WHEN {same} THEN old.due ELSE excluded.due END,
        version = CASE WHEN {same} THEN old.version ELSE excluded.version END,
        arguments = excluded.arguments, schedule = excluded.schedule, zone = excluded.zone,
        expires = excluded.expires""".replace(
    "{same}", "old.schedule <> '' AND old.schedule = excluded.schedule AND old.zone = excluded.zone"
)
_FROM_TEXTS = "SELECT v.*, ?, CAST(? AS int8) FROM unnest({}) v".format(
    ", ".join(
        f"CAST(string_to_array(?, chr(31)) AS {kind}[])"
        for kind in ("text", "float8", "text", "text", "text", "int8")
    )
)
_UNFINISHED = """
    SELECT runs.id, waits.run IS NOT NULL, begun >= attempt, cancels.run IS NOT NULL
    FROM entry_runs CROSS JOIN runs
    LEFT JOIN waits ON waits.run = runs.id LEFT JOIN cancels ON cancels.run = runs.id
    WHERE entry_runs.task = ? AND key = ? AND runs.id = entry_runs.run
    AND outcome || '' = 'running'"""
_READ = "SELECT due, task, key, arguments, schedule, zone FROM entries"
_WAITING = """
    SELECT slot, r.task, key, arguments, schedule, zone
    FROM waits CROSS JOIN entry_runs r CROSS JOIN runs
    WHERE r.run = waits.run AND runs.id = waits.run AND started IS NULL AND (r.task = ? OR ?)
    AND substr(key, 1, ?) = ? AND (slot, r.task, key) > (?, ?, ?)
    AND NOT EXISTS (SELECT 1 FROM entries WHERE task = r.task AND key = r.key)
    AND NOT EXISTS (SELECT 1 FROM cancels WHERE run = r.run) ORDER BY 1, 2, 3 LIMIT ?"""
"""One-off entries that have been claimed, and wait for a lock or the like."""
_FIRST = f"FROM entries WHERE {BY_TIME} AND task {{}} ORDER BY task, due LIMIT 1"
# It leaps through the index from task to task, so the number of entries does not matter.
_TASKS = f"""
    WITH RECURSIVE names(name) AS (
        SELECT (SELECT task {_FIRST.format("> ''")})
        UNION ALL
        SELECT (SELECT task {_FIRST.format("> name")}) FROM names WHERE name IS NOT NULL)"""
TASKS_AND_FIRST_DUE = f"""{_TASKS}
    SELECT name, (SELECT due {_FIRST.format("= name")}) FROM names WHERE name IS NOT NULL"""
_NEXT_DUE = f"""{_TASKS}
    SELECT name, (SELECT due {_FIRST.format("= name AND due >= ?")}) AS next FROM names"""


class Writable(Protocol):
    """A connection of the client's own, or a caller's transaction."""

    schema: str
    postgres: bool

    def query(self, sql: str, *values: object) -> list[Row]: ...


class EntryRow(NamedTuple):
    """With `due` None, no run of it is to come."""

    due: float | None
    task: str
    key: str
    arguments: str
    schedule: str
    zone: str
    last: RunRow | None = None

    @property
    def position(self) -> Position:
        return self.due or 0, self.task, self.key


class UnfinishedRun(NamedTuple):
    id: int
    waits: bool
    has_begun: bool
    """Its node has said so. If it neither waits nor has begun, it may begin at any moment."""
    cancelled: bool


Position = tuple[float, str, str]
"""The `due`, task and key after which a list goes on."""
BEGINNING: Position = (-1.0, "", "")


def store(db: Writable, task: str, entries: Sequence[NewEntry], first_due: float) -> None:
    """One statement, unless it is a batch for SQLite. The keys must differ."""
    values: Sequence[object] = (*entries[0], task, time.time_ns())
    rows = "VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
    if len(entries) > 1 and db.postgres:
        # One text for each column is far quicker than a list, and any driver takes it.
        texts = ["\x1f".join(map(str, column)) for column in zip(*entries, strict=True)]
        rows, values = _FROM_TEXTS, (*values[-2:], *texts)
    elif len(entries) > 1:
        assert isinstance(db, Database)
        sql = _STORE.format(schema="", rows="SELECT v.*, ?, ? FROM v WHERE true")
        db.execute_with_rows(_COLUMNS, sql, entries, *values[-2:])
        return
    sql = _STORE.format(schema=db.schema, rows=rows)
    if db.postgres and first_due < time.time() * 1000 + NOTICE_MS:
        sql = f"WITH stored AS ({sql}) SELECT 1 FROM pg_notify(?, ?)"
        values = (*values, channel(db), str(first_due))
    db.query(sql, *values)


def notify(db: Writable, due: float) -> None:
    db.query("SELECT pg_notify(?, ?)", channel(db), str(due))


def channel(db: Writable) -> str:
    return db.schema.strip('".')


def remove(db: Writable, task: str, key: str) -> bool:
    """From now on no daemon can claim a slot of it, even before this is committed."""
    sql = f"DELETE FROM {db.schema}entries WHERE task = ? AND key = ? RETURNING 1"
    return bool(db.query(sql, task, key))


def forbid_attempts(db: Writable, run: int) -> None:
    if db.postgres:
        db.query("SELECT 1 FROM pg_advisory_xact_lock_shared(?)", CANCEL_LOCKS + run)
    db.query(f"INSERT INTO {db.schema}cancels VALUES (?) ON CONFLICT DO NOTHING", run)


def unfinished_runs(db: Database, task: str, key: str) -> list[UnfinishedRun]:
    return list(map(UnfinishedRun._make, db.query(_UNFINISHED, task, key)))


def any_stopped(db: Database, runs: Sequence[int]) -> bool:
    """Whether a cancel has cost any of these runs an attempt, or is sure to."""
    sql = """SELECT 1 FROM v CROSS JOIN runs LEFT JOIN waits ON run = v.id WHERE runs.id = v.id
        AND (run IS NOT NULL OR (outcome = 'cancelled' AND runs.reason LIKE ?))"""
    return bool(db.execute_with_rows("id", sql, [(id,) for id in runs], f"{waits.CANCELLED}%"))


def exist_for(db: Database, task: str) -> bool:
    return db.format != 1 and bool(db.query(f"SELECT 1 {_FIRST.format('= ?')}", task))


def get(db: Database, task: str, key: str) -> EntryRow | None:
    """An entry that has run its course is known for as long as the history has a run of it."""
    found = db.query(f"{_READ} WHERE task = ? AND key = ?", task, key) or db.query(
        """SELECT NULL, task, key, arguments, schedule, zone FROM entry_runs
            WHERE task = ? AND key = ? ORDER BY key DESC, task DESC, run DESC LIMIT 1""",
        *(task, key),
    )
    if not found:
        return None
    [entry] = _with_last_runs(db, found)
    if entry.due is None and entry.last and entry.last.waiting and not entry.last.started:
        return entry._replace(due=entry.last.slot)
    return entry


def first_due(db: Database, task: str) -> float | None:
    due: float | None = db.value(f"SELECT min(due) FROM entries WHERE task = ? AND {BY_TIME}", task)
    return due


def page(
    db: Database, task: str | None, prefix: str, after: Position, limit: int = PAGE_ROWS
) -> list[EntryRow]:
    """The next entries with a run to come, soonest first."""
    rows: list[Row] = []
    sql = f"{_READ} WHERE (task, key) IN (SELECT name, key FROM v)"
    start, left = after, limit
    while left:
        first = _positions(db, task, prefix, after, left)
        read = db.execute_with_rows("name key", sql, [(name, key) for _, name, key in first])
        # Each statement sees anew, so some may have gone or moved. A short page would be the last.
        wanted = set(first)
        rows += [row for row in read if row[:3] in wanted]
        if len(first) < left:
            break
        after, left = first[-1], limit - len(rows)
    values = task or "", task is None, len(prefix), prefix, *start, limit
    return _with_last_runs(db, sorted(rows + db.query(_WAITING, *values))[:limit])


def _positions(
    db: Database, task: str | None, prefix: str, after: Position, limit: int
) -> list[Position]:
    """Few matching keys are found by key and sorted. Many are met soon enough in order of time."""
    if prefix:
        span = (prefix, prefix + "\U0010ffff" * 201)
        few = f"""(SELECT task, due, key FROM entries WHERE key >= ? AND key < ?
            ORDER BY key LIMIT {_MAX_SORTED_ROWS}) few"""
        if db.value(f"SELECT count(*) FROM {few}", *span) < _MAX_SORTED_ROWS:
            sql = f"""SELECT due, task, key FROM {few} WHERE (task = ? OR ?)
                AND (due, task, key) > (?, ?, ?) ORDER BY due, task, key LIMIT ?"""
            return db.query(sql, *span, task or "", task is None, *after, limit)
    found: list[Position] = []
    source = f"({_NEXT_DUE}) t WHERE next IS NOT NULL"
    tasks: list[Any] = [[0, task]] if task else db.query_as_json("next, name", source, after[0])
    for due, name in sorted(tasks):
        if len(found) == limit and (due, name) > found[-1][:2]:
            break  # nor can any task after it have one for this page
        found = sorted(found + _of_task(db, name, prefix, after, limit))[:limit]
    return found


def _of_task(db: Database, task: str, prefix: str, after: Position, limit: int) -> list[Position]:
    due, last_task, last_key = after
    key = last_key if task == last_task else "" if task > last_task else "\U0010ffff" * 201
    sql = f"""SELECT due, key FROM entries WHERE {BY_TIME} AND task = ? AND (due, key) > (?, ?)
        AND substr(key, 1, ?) = ? ORDER BY task, due, key LIMIT ?"""
    return [(at, task, k) for at, k in db.query(sql, task, due, key, len(prefix), prefix, limit)]


def _with_last_runs(db: Database, rows: list[Row]) -> list[EntryRow]:
    entries = [EntryRow(*row) for row in rows]
    sql = """SELECT (SELECT run FROM entry_runs WHERE task = v.name AND key = v.key
        ORDER BY key DESC, task DESC, run DESC LIMIT 1) FROM v"""
    found = db.execute_with_rows("name key", sql, [(e.task, e.key) for e in entries])
    ids = [id for (id,) in found if id is not None]
    runs = queries.rows_by_id(db, ids)
    reasons = waits.reasons(db, [run.id for run in runs if run.outcome == "running"])
    last = {(run.task, run.key): run._replace(waiting=reasons.get(run.id)) for run in runs}
    zones = {name: queries.zone_of(db, name) or "UTC" for name in {e.task for e in entries}}
    return [
        e._replace(zone=e.zone or zones[e.task], last=last.get((e.task, e.key))) for e in entries
    ]
