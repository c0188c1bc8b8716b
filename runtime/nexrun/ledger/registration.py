"""Registering tasks. Each has a cursor: every slot up to it is accounted for, and none can run."""

from collections.abc import Collection, Sequence

from nexrun.ledger import definitions, schedule_changes
from nexrun.ledger.database import Row
from nexrun.ledger.models import IN_SLOT_ORDER, SCHEDULED, Registration, Span, TaskState
from nexrun.ledger.spans import read_spans, without, write_spans
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.times import moment_text
from nexrun.triggers.trigger import Follows

# Claims are written a little ahead. A cursor further ahead than this means the clock went back.
_MAX_AHEAD_MS = 5000
_NOTABLE_SILENCE_MS = 60_000
_CHUNK = 1024  # memory that a larger one took would never be given back

_COLUMNS = "name scope id cursor spent fingerprint zone keep_runs keep_days retries"
_KNOWN = """
    SELECT tasks.name, tasks.scope, id, cursor, spent, fingerprint,
        zone, keep_runs, keep_days, retries, contested
    FROM v CROSS JOIN tasks WHERE tasks.name = v.name"""
_SAVE = f"""
    INSERT INTO tasks ({_COLUMNS.replace(" ", ", ")}, since)
    SELECT v.*, ? FROM v WHERE true ON CONFLICT (id) DO UPDATE SET
        cursor = excluded.cursor, spent = excluded.spent, fingerprint = excluded.fingerprint,
        zone = excluded.zone, keep_runs = excluded.keep_runs, keep_days = excluded.keep_days,
        retries = excluded.retries"""


def register(tx: WriteTransaction, tasks: Sequence[TaskState]) -> list[Registration]:
    """Find or make each task's row. A new or changed task starts at the cursor that it brings."""
    chunks = (tasks[start : start + _CHUNK] for start in range(0, len(tasks), _CHUNK))
    found = [one for chunk in chunks for one in _register(tx, chunk)]
    tx.new_keys.update(zip(tasks, (one.key for one in found), strict=True))
    return found


def refreshed(tx: WriteTransaction, found: Sequence[Registration]) -> list[Registration]:
    """As later claims in the same transaction have left them."""
    sql = "SELECT tasks.id, cursor, spent FROM v CROSS JOIN tasks WHERE tasks.id = v.id"
    rows = tx.db.execute_with_rows("id", sql, [(one.key,) for one in found])
    now = {key: (cursor, read_spans(spans)) for key, cursor, spans in rows}
    return [Registration(key, max(cursor, now[key][0]), now[key][1]) for key, cursor, _ in found]


def unregister(tx: WriteTransaction, names: Collection[tuple[str, str]]) -> None:
    """These were taken off the schedule on purpose. If they come back, they have missed nothing."""
    sql = "SELECT id FROM v CROSS JOIN tasks WHERE tasks.name = v.name AND tasks.scope = v.scope"
    keys = {key for (key,) in tx.db.execute_with_rows("name scope", sql, list(names))}
    definitions.withdraw(tx, keys)
    rows = [(key,) for key in keys - definitions.of_other_hosts(tx, keys)]
    sql = "UPDATE tasks SET fingerprint = '' WHERE id IN (SELECT id FROM v)"
    tx.db.execute_with_rows("id", sql, rows)


def _register(tx: WriteTransaction, tasks: Sequence[TaskState]) -> list[Registration]:
    db = tx.db
    names = list({(task.spec.name,): None for task in tasks})
    rows = db.execute_with_rows("name", _KNOWN, names)
    known, contested = {row[:2]: row[2:-1] for row in rows}, {row[2] for row in rows if row[-1]}
    reached = _reached(known, tx.now) if db.shared else {}
    keys = {name: row[0] for name, row in known.items()}
    last_key = db.value("SELECT max(id) FROM tasks") or 0
    for task in tasks:
        if (name := (task.spec.name, task.scope)) not in keys:
            keys[name] = last_key = last_key + 1
    outvoted: Collection[int] = ()
    if db.shared:
        mine = {keys[t.spec.name, t.scope]: t.fingerprint for t in tasks if t.fingerprint}
        outvoted = definitions.declare(tx, mine)
    schedule_changes.remember(db, tasks)
    found, changed = [], {}
    for task in tasks:
        spec, policy, key = task.spec, task.spec.policy, keys[name := (task.spec.name, task.scope)]
        already_run: Sequence[Span] = ()
        if (row := known.get(name)) is None:
            cursor = task.cursor
        elif not task.fingerprint or key in outvoted:  # it claims no slot, and changes nothing
            found.append(Registration(key, max(row[1], task.cursor), already_run))
            continue
        else:
            cursor, already_run = row[1], read_spans(row[2])
            if row[3] != task.fingerprint:
                gap = cursor, task.cursor
                schedule_changes.account_for(
                    tx, task, key, row[3], gap, already_run, key in contested
                )
                cursor = task.cursor and max(cursor, task.cursor)
            if cursor > tx.now + _MAX_AHEAD_MS:
                cursor, already_run = tx.now, _rewind(tx, task, key, cursor, already_run)
        # What ran before `on_every_server` was added or taken away does not run again.
        cursor = max(cursor, reached.get((spec.name, not task.scope), 0))
        settings = (str(spec.zone), policy.keep_runs, policy.keep_days, policy.retries_after_cut)
        known[name] = now = (key, cursor, write_spans(already_run), task.fingerprint, *settings)
        if now != row:
            changed[key] = name + now
        found.append(Registration(key, cursor, already_run))
        if tx.pipelines_version or isinstance(spec.trigger, Follows):
            tx.in_force[key] = spec.trigger
    db.execute_with_rows(_COLUMNS, _SAVE, list(changed.values()), tx.now)
    return found


def _reached(known: dict[Row, Row], now: int) -> dict[tuple[str, bool], int]:
    """How far each task has got: once for the fleet, and on any one host."""
    found: dict[tuple[str, bool], int] = {}
    for (name, scope), (_, cursor, *_) in known.items():
        if found.get((name, bool(scope)), 0) < cursor <= now + _MAX_AHEAD_MS:
            found[name, bool(scope)] = cursor
    return found


def _rewind(
    tx: WriteTransaction, task: TaskState, key: int, cursor: int, already_run: Sequence[Span]
) -> list[Span]:
    """The clock went back. Slots that were only missed are due again; return the others."""
    db, now, trigger = tx.db, tx.now, task.spec.trigger
    missed = db.query(
        "SELECT id, slot, last_slot FROM runs "
        f"WHERE task = ? AND kind = {SCHEDULED} AND outcome = 'missed' AND last_slot > ?",
        *(key, now),
    )
    # A task that was new or changed while the clock was ahead has nothing before its first row.
    sql = f"SELECT min(slot) FROM runs WHERE task = ? AND {IN_SLOT_ORDER} AND last_slot > ?"
    first = db.value(sql, key, now) or cursor + 1
    for id, slot, _ in missed:
        if (last := trigger.latest(slot - 1, now)) is None:
            db.query("DELETE FROM runs WHERE id = ?", id)
        else:
            sql = "UPDATE runs SET last_slot = ?, count = ? WHERE id = ?"
            db.query(sql, last, trigger.count(slot - 1, last), id)
    holes = [*already_run, *((slot - 1, last) for _, slot, last in missed)]
    spans = sorted([*already_run, *without((max(now, first - 1), cursor), holes)])
    coming = trigger.after(now) or 0
    for after, through in spans:
        if after < coming <= through > now + _NOTABLE_SILENCE_MS:
            until = moment_text(through, task.spec.zone, now)
            reason = f"the clock was set back, and its slots through {until} have run already"
            tx.report_health(key, "overdue", reason)
    return spans
