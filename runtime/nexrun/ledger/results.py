"""Writing what became of runs."""

import json
from collections.abc import Iterable, Mapping, Sequence

from nexrun.ledger import follows, waits
from nexrun.ledger.database import Row
from nexrun.ledger.models import FAILURES, Progress, RunRecord, TaskState
from nexrun.ledger.schema import NEWEST_FIRST
from nexrun.ledger.transaction import WriteTransaction
from nexrun.text import storable
from nexrun.triggers.durations import format_duration

# A run that was taken for interrupted gets its true result, unless another daemon took it over.
_SUCCEED = """
    UPDATE runs SET started = v.started, finished = v.finished, outcome = 'succeeded', reason = NULL
    FROM v WHERE runs.id = v.id AND daemon = ?"""
_FINISH = """
    UPDATE runs SET started = v.started, finished = v.finished, attempt = v.attempt,
        outcome = v.outcome, reason = v.reason
    FROM v WHERE runs.id = v.id AND daemon = ?"""
_DETAILS = """
    INSERT INTO details SELECT v.* FROM v CROSS JOIN runs WHERE runs.id = v.run AND daemon = ?
    ON CONFLICT (run) DO UPDATE SET size = excluded.size, attempts = excluded.attempts,
        traceback = excluded.traceback, output = excluded.output"""
_UNLOCK = "DELETE FROM locks WHERE run IN (SELECT id FROM v) AND daemon = ?"
_STOP_WAITING = """
    DELETE FROM waits WHERE run IN (
        SELECT v.id FROM v CROSS JOIN runs WHERE runs.id = v.id AND daemon = ?)"""
_LAST_SUCCESS = f"""
    SELECT tasks.id, coalesce(
        (SELECT finished FROM runs WHERE task = v.id AND outcome = 'succeeded'
         {NEWEST_FIRST} LIMIT 1), since)
    FROM v CROSS JOIN tasks WHERE tasks.id = v.id AND trouble < 2"""


def save_progress(tx: WriteTransaction, progress: Mapping[RunRecord, Progress]) -> set[int]:
    """The state and output so far of runs that have not ended. Returns those that were ours."""
    ours = waits.save(tx, progress)
    _save_details(tx, [record for record in progress if record.id not in tx.refused])
    waits.release(tx.db, [r.id for r, p in progress.items() if p.released and r.id in ours], tx.now)
    return ours


def finish(tx: WriteTransaction, records: Sequence[RunRecord]) -> None:
    db, me = tx.db, tx.me.id
    if tx.pipelines_version:
        _note_endings(tx, records)
    plain, others = [], []
    for r in records:
        if r.outcome == "succeeded" and r.attempt == 1:
            plain.append((r.id, r.started, r.finished))
        else:
            reason = r.reason and storable(r.reason)
            attempt = r.attempt if r.started else 0
            others.append((r.id, r.started, r.finished, attempt, r.outcome, reason))
            if r.outcome in ("skipped", "missed"):
                tx.not_started[r.id] = r.task.spec.trigger.effective
    db.execute_with_rows("id started finished", _SUCCEED, plain, me)
    db.execute_with_rows("id started finished attempt outcome reason", _FINISH, others, me)
    _save_details(tx, records)
    unusual = [r for r in records if r.holds_fleet_lock or r.has_waited]
    db.execute_with_rows("id", _UNLOCK, [(r.id,) for r in unusual], me)
    db.execute_with_rows("id", _STOP_WAITING, [(r.id,) for r in unusual if r.has_waited], me)
    if others or (plain and tx.any_unhealthy()):
        for r in records:
            if r.outcome == "succeeded":
                tx.report_health(r.task.key, "recovered", "it succeeded", r)
            elif r.outcome in FAILURES:
                tx.report_health(r.task.key, "failing", storable(r.reason or r.outcome), r)
            elif r.outcome == "missed":
                tx.report_health(r.task.key, "missed", storable(r.reason or r.outcome))


def _note_endings(tx: WriteTransaction, records: Sequence[RunRecord]) -> None:
    """Not those that are written a second time, because the answer to the first was lost."""
    members = follows.graph(tx).names
    rows = [(r.id, r.outcome) for r in records if r.task.key in members or r.backfill]
    sql = """SELECT v.id FROM v CROSS JOIN runs
        WHERE runs.id = v.id AND daemon = ? AND runs.outcome <> v.outcome"""
    tx.ended += [id for (id,) in tx.db.execute_with_rows("id outcome", sql, rows, tx.me.id)]


def _save_details(tx: WriteTransaction, records: Sequence[RunRecord]) -> None:
    rows: list[Row] = []
    for r in [r for r in records if r.output or r.traceback or r.attempts]:
        texts = [json.dumps(r.attempts), storable(r.traceback), storable(str(r.output or ""))]
        rows.append((r.id, len("".join(texts).encode()), *texts))
    tx.size += sum(row[1] for row in rows)
    tx.db.execute_with_rows("run size attempts traceback output", _DETAILS, rows, tx.me.id)


def check_overdue(tx: WriteTransaction, tasks: Iterable[TaskState]) -> float:
    """Check tasks with `expect_success_every`. Returns seconds until one could next be overdue."""
    limits = {task.key: task.spec.policy.expect_success or 0 for task in tasks}
    soonest = min(limits.values())
    for key, last in tx.db.execute_with_rows("id", _LAST_SUCCESS, [(key,) for key in limits]):
        if (left := limits[key] - (tx.now - last) / 1000) > 0:
            soonest = min(soonest, left)
        else:
            tx.report_health(
                key, "overdue", f"no run has succeeded for {format_duration(limits[key])}"
            )
    return soonest
