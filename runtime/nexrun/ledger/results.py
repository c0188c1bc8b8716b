"""Writing what became of runs."""

import json
from collections.abc import Iterable, Sequence

from nexrun.ledger.database import Row
from nexrun.ledger.models import FAILURES, RunRecord, TaskState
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
_PROGRESS = """
    UPDATE runs SET started = coalesce(v.started, runs.started), attempt = v.attempt
    FROM v WHERE runs.id = v.id AND daemon = ? AND outcome = 'running'"""
_DETAILS = """
    INSERT INTO details SELECT v.* FROM v CROSS JOIN runs WHERE runs.id = v.run AND daemon = ?
    ON CONFLICT (run) DO UPDATE SET size = excluded.size, attempts = excluded.attempts,
        traceback = excluded.traceback, output = excluded.output"""
_UNLOCK = "DELETE FROM locks WHERE run IN (SELECT id FROM v) AND daemon = ?"
_LAST_SUCCESS = f"""
    SELECT tasks.id, coalesce(
        (SELECT finished FROM runs WHERE task = v.id AND outcome = 'succeeded'
         {NEWEST_FIRST} LIMIT 1), since)
    FROM v CROSS JOIN tasks WHERE tasks.id = v.id AND trouble < 2"""


def note_progress(tx: WriteTransaction, records: Iterable[RunRecord]) -> None:
    """The attempt and output so far of runs that are still going."""
    running = [record for record in records if record.id > 0]
    rows = [(record.id, record.started, record.attempt) for record in running]
    tx.db.execute_with_rows("id started attempt", _PROGRESS, rows, tx.me.id)
    _save_details(tx, running)


def finish(tx: WriteTransaction, records: Sequence[RunRecord]) -> None:
    db, me = tx.db, tx.me.id
    written = [record for record in records if record.id > 0]
    plain, others = [], []
    for r in written:
        if r.outcome == "succeeded" and r.attempt == 1:
            plain.append((r.id, r.started, r.finished))
        else:
            reason = r.reason and storable(r.reason)
            attempt = r.attempt if r.started else 0
            others.append((r.id, r.started, r.finished, attempt, r.outcome, reason))
            if r.outcome == "skipped":
                tx.unrun[r.id] = r.account
    db.execute_with_rows("id started finished", _SUCCEED, plain, me)
    db.execute_with_rows("id started finished attempt outcome reason", _FINISH, others, me)
    _save_details(tx, written)
    if db.shared:
        db.execute_with_rows("id", _UNLOCK, [(r.id,) for r in written if r.holds_fleet_lock], me)
    if others or (plain and tx.any_trouble()):
        for r in written:
            if r.outcome == "succeeded":
                tx.judge(r.account.key, "recovered", "it succeeded", r)
            elif r.outcome in FAILURES:
                tx.judge(r.account.key, "failing", storable(r.reason or r.outcome), r)


def _save_details(tx: WriteTransaction, records: list[RunRecord]) -> None:
    rows: list[Row] = []
    for record in records:
        if (output := record.captured()) or record.traceback or record.attempts:
            texts = [json.dumps(record.attempts), storable(record.traceback), storable(output)]
            rows.append((record.id, len("".join(texts).encode()), *texts))
    tx.size += sum(row[1] for row in rows)
    tx.db.execute_with_rows("run size attempts traceback output", _DETAILS, rows, tx.me.id)


def check_overdue(tx: WriteTransaction, accounts: Iterable[TaskState]) -> float:
    """Judge tasks with `expect_success_every`. Returns seconds until one could next be overdue."""
    limits = {account.key: account.task.policy.expect_success or 0 for account in accounts}
    soonest = min(limits.values())
    for key, last in tx.db.execute_with_rows("id", _LAST_SUCCESS, [(key,) for key in limits]):
        if (left := limits[key] - (tx.now - last) / 1000) > 0:
            soonest = min(soonest, left)
        else:
            tx.judge(key, "overdue", f"no run has succeeded for {format_duration(limits[key])}")
    return soonest


def blame(tx: WriteTransaction, run: int, outcome: str, reason: str) -> None:
    """Say more exactly what ended a run that was cut with its worker."""
    sql = "UPDATE runs SET outcome = ?, reason = ? WHERE id = ? AND outcome = 'interrupted'"
    tx.db.query(sql, outcome, reason, run)
