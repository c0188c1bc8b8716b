"""Tasks that can never run again: finished, gone from the code, or those of a retired host."""

from collections.abc import Mapping, Sequence

from nexrun.ledger import definitions, health
from nexrun.ledger.models import TaskState
from nexrun.ledger.retention import BATCH_ROWS, delete_details
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.trigger import Untimed
from nexrun.triggers.zones import DAY

_MIN_KEEP_DAYS = 90
_MAX_TROUBLED = 1000  # at a time

_READ = """
    SELECT tasks.id, name, ended, trouble, trouble_since, cursor, keep_days
    FROM v CROSS JOIN tasks WHERE tasks.id = v.id"""


def sweep(tx: WriteTransaction, keys: Sequence[int], tasks: Mapping[str, TaskState]) -> None:
    """Look at these, and at those in trouble. Trouble ends after a day, and the name in time."""
    db, now = tx.db, tx.now
    troubled = db.query(f"SELECT id FROM tasks WHERE trouble > 0 LIMIT {_MAX_TROUBLED}")
    rows = db.execute_with_rows("id", _READ, list({*troubled, *((key,) for key in keys)}))
    elsewhere = definitions.of_other_hosts(tx, [row[0] for row in rows])
    marks: list[tuple[int, int | None]] = []
    cleared = []
    for key, name, ended, trouble, since, cursor, keep_days in rows:
        mine = task if (task := tasks.get(name)) is not None and task.key == key else None
        if mine is None and key in elsewhere:
            continue  # that host knows whether it has a slot to come
        if mine is not None and _can_run(mine, now):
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
        db.query("DELETE FROM definitions WHERE task = ?", key)
        db.query("DELETE FROM tasks WHERE id = ?", key)
