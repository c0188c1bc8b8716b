"""Each task's health. A change is stored together with the alert that tells of it."""

from dataclasses import dataclass

from nexrun.ledger import alerts
from nexrun.ledger.damping import Damper
from nexrun.ledger.database import Row
from nexrun.ledger.models import HEALTH, Alert, HealthChange
from nexrun.ledger.schema import NEWEST_FIRST
from nexrun.ledger.transaction import WriteTransaction

_READ = """
    SELECT tasks.id, name, trouble, trouble_since, trouble_reason,
        quiet_until, alert_at, failures, recoveries"""
_COLUMNS = "id trouble trouble_since reason quiet_until alert_at failures recoveries"
# The last success is noted as trouble begins. Later it may lie behind a million failures.
_WRITE = f"""
    UPDATE tasks SET last_success = CASE WHEN coalesce(tasks.trouble_since, 0) <> v.trouble_since
        THEN (SELECT finished FROM runs WHERE task = v.id AND outcome = 'succeeded'
              {NEWEST_FIRST} LIMIT 1) ELSE last_success END,
        trouble = v.trouble, trouble_since = v.trouble_since,
        trouble_reason = v.reason, quiet_until = v.quiet_until, alert_at = v.alert_at,
        failures = v.failures, recoveries = v.recoveries
    FROM v WHERE tasks.id = v.id"""


@dataclass(slots=True)
class _Health:
    name: str
    rank: int
    since: int | None
    reason: str
    damper: Damper


def update(tx: WriteTransaction) -> None:
    """Apply what the transaction has reported, where that is worse than before, or a recovery."""
    worse = {report.task for report in tx.health_reports if report.rank}
    better = {report.task for report in tx.health_reports} - worse
    sql = f"{_READ} FROM v CROSS JOIN tasks WHERE tasks.id = v.id"
    # "+ 0" keeps the plan off the partial index: see `postgres._with_rows`.
    rows = tx.db.execute_with_rows("id", f"{sql} AND trouble + 0 > 0", [(key,) for key in better])
    known = _parse(rows + tx.db.execute_with_rows("id", sql, [(key,) for key in worse]))
    changed = {}
    for key, rank, reason, record in tx.health_reports:
        if (task := known.get(key)) is not None and (rank > task.rank or (task.rank and not rank)):
            task.since = (task.since or tx.now) if rank else None
            task.rank, task.reason, changed[key] = rank, reason, task
            tx.health_changes.append(HealthChange(HEALTH[rank], task.name, reason, record))
            if rank and tx.db.shared and not tx.receivers:  # a host that has some will `remind`
                task.damper.failures, task.damper.alert_at = task.damper.failures + 1, tx.now
            elif task.damper.on_change(bool(rank), tx.now) and tx.receivers:
                run = alerts.run_facts(record) if record else None
                tx.alerts.append(Alert(f"task_{HEALTH[rank]}", task.name, reason, run))
    _write(tx, changed)


def remind(tx: WriteTransaction) -> None:
    """Tell of the tasks whose quiet time is over, or whose trouble has lasted another day."""
    due = _parse(tx.db.query(f"{_READ} FROM tasks WHERE alert_at <= ?", tx.now))
    for task in due.values():
        counts = task.damper.on_time(bool(task.rank), tx.now)
        kind, reason = f"task_{HEALTH[task.rank]}", task.reason if task.rank else None
        tx.alerts.append(Alert(kind, task.name, reason, None, counts, task.since))
    _write(tx, due)


def clear(tx: WriteTransaction, keys: list[int]) -> None:
    """With no event or alert: these tasks have not recovered, but can never run again."""
    _write(tx, {key: _Health("", 0, None, "", Damper()) for key in keys})


def _parse(rows: list[Row]) -> dict[int, _Health]:
    return {row[0]: _Health(row[1], row[2], row[3], row[4], Damper(*row[5:])) for row in rows}


def _write(tx: WriteTransaction, tasks: dict[int, _Health]) -> None:
    rows = [
        (key, t.rank, t.since, t.reason, d.quiet_until, d.alert_at, d.failures, d.recoveries)
        for key, t in tasks.items()
        for d in [t.damper]
    ]
    tx.db.execute_with_rows(_COLUMNS, _WRITE, rows)
