"""Paging through the history, newest first."""

from collections.abc import Sequence
from typing import NamedTuple

from nexrun.ledger import queries
from nexrun.ledger.database import Database
from nexrun.ledger.models import FAILURES, SUMMARY
from nexrun.ledger.queries import RunRow
from nexrun.ledger.schema import FAILED, NEWEST_FIRST

NO_LIMIT = 2**62
OUTCOME_FILTERS = (
    *("all", "failed", "running", "waiting", "succeeded"),
    *("timed_out", "interrupted", "skipped", "missed", "cancelled"),
)
_MAX_SCANNED = 30_000
_CLAIMED_AHEAD_MS = 5000

# No earlier than the row with this id was recorded. A slot says nothing of that.
_RECORDED_AT = f"""
    SELECT min(coalesce(started, finished)) FROM (
        SELECT started, finished FROM runs WHERE id >= ? AND kind <> {SUMMARY}
        ORDER BY id LIMIT 50) probe"""


class RunFilter(NamedTuple):
    """The outcome "failed" takes in every failure, and "running" the runs that wait."""

    outcome: str = "all"
    since: int = 0
    until: int = NO_LIMIT
    """These two are of the slot."""
    before: int = NO_LIMIT
    """An id."""


class RunPage(NamedTuple):
    rows: list[RunRow]
    older: int | None
    """The `before` of the next page. A page may be short, or empty, and still have one."""


def page(db: Database, tasks: Sequence[int] | None, wanted: RunFilter, limit: int) -> RunPage:
    """Of these tasks, or of all.

    Only a task's rows have an index by slot. Among all, a time is found by when rows were recorded,
    so `until` passes over those that came later for an earlier slot, as a backfill's do.
    """
    after = 0
    if wanted.since:
        after = _last_recorded_by(db, wanted.since - _CLAIMED_AHEAD_MS)
    if tasks is None and wanted.until < NO_LIMIT and wanted.outcome not in FAILURES:
        # If no daemon ran then, its slots were recorded when the next one started.
        resumed = db.value(_RECORDED_AT, _last_recorded_by(db, wanted.until) + 1) or NO_LIMIT
        last = _last_recorded_by(db, max(resumed, wanted.until) + 60_000)
        wanted = wanted._replace(before=min(wanted.before, last + 1))
    found: list[int] = []
    floor = 0  # below it, some task's rows have not been looked at
    for task in [None] if tasks is None else tasks:
        ids, scanned_to = _scan(db, task, wanted, after, limit + 1)
        found, floor = found + ids, max(floor, scanned_to)
    ids = sorted((id for id in found if id >= floor), reverse=True)
    rows = queries.rows_by_id(db, ids[:limit])
    return RunPage(rows, ids[limit - 1] if len(ids) > limit else floor or None)


def _scan(
    db: Database, task: int | None, wanted: RunFilter, after: int, limit: int
) -> tuple[list[int], int]:
    """The ids that match; and the lowest that was looked at, if it gave up there."""
    outcome, order = wanted.outcome, "ORDER BY id DESC"
    # What an index can check picks the rows to look at. The rest is checked on those alone.
    indexed, rest = [f"id < {wanted.before}", f"id > {after}"], [f"last_slot >= {wanted.since}"]
    if outcome in FAILURES or outcome in ("running", "waiting"):
        indexed.append(FAILED if outcome in FAILURES else "outcome = 'running'")
        indexed += [] if task is None else [f"task + 0 = {task}"]
    elif task is not None:
        indexed, order = [*indexed, f"task = {task}", f"slot <= {wanted.until}"], NEWEST_FIRST
    rest.append(f"slot <= {wanted.until}")
    if outcome == "waiting":
        rest.append("EXISTS (SELECT 1 FROM waits WHERE run = r.id)")
    elif outcome not in ("all", "failed"):
        rest.append(f"outcome = '{OUTCOME_FILTERS[OUTCOME_FILTERS.index(outcome)]}'")
    source = f"FROM runs WHERE {' AND '.join(indexed)} {order}"
    sql = f"""SELECT id FROM (SELECT id, slot, last_slot, outcome {source} LIMIT {_MAX_SCANNED}) r
        WHERE {" AND ".join(rest)} LIMIT {limit}"""
    if len(ids := [id for (id,) in db.query_as_json("id", f"({sql}) found")]) == limit:
        return ids, 0
    return ids, db.value(f"SELECT id {source} LIMIT 1 OFFSET {_MAX_SCANNED - 1}") or 0


def _last_recorded_by(db: Database, instant: int) -> int:
    """An id, found by bisection. Ids rise with time, which is near the first start that follows."""
    low, high = 0, db.value("SELECT max(id) FROM runs") or 0
    while low < high:
        middle = (low + high + 1) // 2
        recorded = db.value(_RECORDED_AT, middle) or NO_LIMIT
        low, high = (middle, high) if recorded <= instant else (low, middle - 1)
    return low
