"""Tasks that can never run again: finished, gone from the code, or those of a retired host."""

from collections.abc import Collection, Mapping, Sequence

from nexrun.ledger import backfills, definitions, follows, health, steps, waits
from nexrun.ledger.models import TaskState
from nexrun.ledger.retention import BATCH_ROWS, delete_details
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.timing import beyond_calendar
from nexrun.triggers.trigger import Untimed
from nexrun.triggers.zones import DAY

_MIN_KEEP_DAYS = 90
_MAX_TROUBLED = 1000  # at a time

_READ = """
    SELECT tasks.id, name, ended, trouble, trouble_since, cursor, keep_days
    FROM v CROSS JOIN tasks WHERE tasks.id = v.id"""


def sweep(tx: WriteTransaction, keys: Sequence[int], tasks: Mapping[str, TaskState]) -> None:
    """Look at these, and at those in trouble. Trouble ends after a day, and the name in time.

    A task whose calendar has run out has not ended, but is failing.
    """
    db, now = tx.db, tx.now
    troubled = db.query(f"SELECT id FROM tasks WHERE trouble > 0 LIMIT {_MAX_TROUBLED}")
    rows = db.execute_with_rows("id", _READ, list({*troubled, *((key,) for key in keys)}))
    elsewhere = definitions.of_other_hosts(tx, [row[0] for row in rows])
    marks: list[tuple[int, int | None]] = []
    cleared, gone = [], set()
    for key, name, ended, trouble, since, cursor, keep_days in rows:
        mine = task if (task := tasks.get(name)) is not None and task.key == key else None
        if mine is None and key in elsewhere:
            continue  # that host knows whether it has a slot to come
        if mine is None and ended is not None and now - ended > DAY:
            gone.add(key)
        if mine is not None and (problem := beyond_calendar(mine.spec.trigger, now, now)):
            tx.report_health(key, "failing", problem)
        elif mine is not None and _can_run(mine, now):
            marks += [(key, None)] if ended is not None else []
        elif ended is None:
            marks.append((key, now))
        elif trouble and now - max(ended, since or 0) > DAY:
            cleared.append(key)
        elif mine is None and now - max(ended, cursor) > max(keep_days, _MIN_KEEP_DAYS) * DAY:
            _delete(tx, key, name)
    db.execute_with_rows(
        "id ended", "UPDATE tasks SET ended = v.ended FROM v WHERE tasks.id = v.id", marks
    )
    health.clear(tx, cleared)
    _leave_pipelines(tx, gone)


def keep_only(tx: WriteTransaction, tasks: Collection[tuple[str, str]]) -> None:
    """This host has no tasks but those with these names and scopes. Another may have the rest."""
    sql = "SELECT tasks.id, name, scope FROM v CROSS JOIN tasks WHERE tasks.id = v.id"
    rows = tx.db.execute_with_rows("id", sql, [(key,) for key in _in_pipelines(tx)])
    lacking = {key for key, name, scope in rows if (name, scope) not in tasks}
    _leave_pipelines(tx, lacking - definitions.of_other_hosts(tx, lacking, live=False))


def _in_pipelines(tx: WriteTransaction) -> set[int]:
    if not tx.pipelines_version:
        return set()
    return {
        *follows.graph(tx).parents,
        *(queue.task_key for queue in steps.queues(tx.db)),
        *(backfill.task_key for backfill in backfills.running(tx.db)),
    }


def _leave_pipelines(tx: WriteTransaction, keys: set[int]) -> None:
    """Otherwise their steps would pile up, and their backfills never end."""
    if not (keys and (keys := keys & _in_pipelines(tx))):
        return
    for backfill in backfills.running(tx.db):
        if backfill.task_key in keys:
            backfills.cancel(tx, backfill.id, waits.TASK_GONE)
    for key in sorted(keys):
        steps.drop(tx, key, "skipped", waits.TASK_GONE)
    follows.remove(tx, keys)


def _can_run(task: TaskState, now: int) -> bool:
    return isinstance(task.spec.trigger, Untimed) or task.spec.trigger.after(now) is not None


def _delete(tx: WriteTransaction, key: int, name: str) -> None:
    """A step of it. A pause, or a run that may yet be written, keeps the name."""
    db = tx.db
    if db.query("SELECT 1 FROM pauses WHERE task = ?", name):
        return
    rows = db.query(f"SELECT id, outcome FROM runs WHERE task = ? LIMIT {BATCH_ROWS}", key)
    ids = [(id,) for id, outcome in rows if outcome != "running"]
    delete_details(db, ids)
    db.execute_with_rows("id", "DELETE FROM runs WHERE id IN (SELECT id FROM v)", ids)
    if len(ids) == len(rows) < BATCH_ROWS:
        for table in ("definitions", "steps", "backfills"):
            db.query(f"DELETE FROM {table} WHERE task = ?", key)
        db.query("DELETE FROM tasks WHERE id = ?", key)
