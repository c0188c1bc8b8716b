"""Claiming slots. Whoever moves a task's cursor to a slot runs it, and accounts for any gap."""

import time
from collections.abc import Iterable, Sequence
from functools import lru_cache

from nexrun.ledger.database import Row
from nexrun.ledger.models import MANUAL, SCHEDULED, Claim, MissReason, Registration, Span, TaskState
from nexrun.ledger.spans import read_spans, within, without, write_spans
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.trigger import Trigger

_UNRECORDED = "it may have run while the ledger could not be written"
_NEVER = 2**62
# Measuring gaps takes time, and PostgreSQL throws out a writer that it does not hear from.
_MAX_SILENCE_SECONDS = 0.2

_SLOW_PATH = """
    SELECT id, cursor, spent, CASE WHEN contested = 1 THEN fingerprint END FROM v CROSS JOIN tasks
    WHERE id = v.task
    AND NOT (cursor >= v.after AND cursor < v.slot AND spent = '' AND contested = 0)"""
_OPEN = """
    INSERT INTO runs (id, task, slot, last_slot, started, kind, daemon, host)
    SELECT id, task, slot, slot, CASE WHEN slot BETWEEN ? AND ? THEN slot ELSE ? END, ?, ?, ?
    FROM v"""
_ADVANCE = """
    UPDATE tasks SET cursor = runs.slot FROM runs
    WHERE runs.id BETWEEN ? AND ? AND tasks.id = runs.task"""
_MOVE = "UPDATE tasks SET cursor = v.cursor, spent = v.spent FROM v WHERE tasks.id = v.id"
_UNSTARTED = """
    INSERT INTO runs (id, task, slot, last_slot, count, outcome, reason,
                      attempt, finished, kind, daemon, host)
    SELECT v.*, 0, ?, ?, ?, ? FROM v"""


def claim(tx: WriteTransaction, claims: Sequence[Claim]) -> list[list[int]]:
    """Open a run for each task that wins its slot. Returns each claim's run ids, 0 for a loss.

    Nearly always a task's cursor stands just before the slot. That fast path takes three
    statements for any number of tasks. The others are worked out here, one by one.
    """
    keys = [[task.key or tx.new_keys[task] for task in one.tasks] for one in claims]
    ids: list[list[int]] = [[] for _ in claims]
    manual: list[Row] = []
    steps: list[Row] = []
    for one, its_keys, its_ids in zip(claims, keys, ids, strict=True):
        for key in its_keys if one.kind == MANUAL else ():
            its_ids.append(id := tx.new_id())
            manual.append((id, key, one.slot))
            if one.step is not None:
                steps.append((id, key, one.slot, one.slot, one.step.key or "", one.step.zone, 0, 1))
    open_rows(tx, manual, MANUAL)
    link_steps(tx, steps)
    scheduled = [three for three in zip(claims, keys, ids, strict=True) if three[0].kind != MANUAL]
    rows = _slow_path_tasks(tx, [(one, its_keys) for one, its_keys, _ in scheduled])
    cursors = {key: (cursor, read_spans(spans)) for key, cursor, spans, _ in rows}
    in_force = {key: fingerprint for key, _, _, fingerprint in rows if fingerprint}
    unrecorded = _unrecorded(tx) if rows else None
    won: list[Row] = []
    gaps: list[Row] = []
    moved: dict[int, bool] = {}  # False where `_ADVANCE` is enough
    write_at = time.monotonic() + _MAX_SILENCE_SECONDS
    for one, its_keys, its_ids in scheduled:
        slot = one.slot
        for task, key in zip(one.tasks, its_keys, strict=True):
            if key in cursors:
                cursor, already_run = cursors[key]
                if in_force.get(key, task.fingerprint) != task.fingerprint:
                    cursor = _NEVER
                if slot > cursor:
                    cursors[key] = slot, [span for span in already_run if span[1] > slot]
                    moved[key] = bool(already_run) or one.missed or key in moved
                    if one.missed or cursor < one.after:
                        spans = without((cursor, slot if one.missed else slot - 1), already_run)
                        gaps += _gap_rows(tx, task, key, spans, one.miss_reason, unrecorded)
                        if time.monotonic() > write_at:
                            _write_gaps(tx, gaps)
                            write_at = time.monotonic() + _MAX_SILENCE_SECONDS
                if slot <= cursor or one.missed or within(already_run, slot):
                    its_ids.append(0)
                    continue
            id = tx.next_id
            tx.next_id = id + 1
            its_ids.append(id)
            won.append((id, key, slot))
    if won:
        open_rows(tx, won, SCHEDULED)
        tx.db.query(_ADVANCE, won[0][0], won[-1][0])
    rows = [(key, cursors[key][0], write_spans(cursors[key][1])) for key in moved if moved[key]]
    tx.db.execute_with_rows("id cursor spent", _MOVE, rows)
    _write_gaps(tx, gaps)
    return ids


def note_unrecorded(tx: WriteTransaction, span: Span) -> None:
    """Slots of this host's own tasks that may have started offline. It holds for good, since a
    task may be added again at any later time: a gap there is interrupted, and never caught up."""
    after, through = _unrecorded(tx) or span
    sql = """INSERT INTO unrecorded VALUES (?, ?, ?)
        ON CONFLICT (scope) DO UPDATE SET after = excluded.after, through = excluded.through"""
    tx.db.query(sql, _own_scope(tx), min(after, span[0]), max(through, span[1]))


def claim_unrecorded(tx: WriteTransaction, tasks: Iterable[tuple[TaskState, Registration]]) -> bool:
    """Move these tasks' cursors past that span. Returns whether any had to be."""
    if (span := _unrecorded(tx)) is None:
        return False
    scope = _own_scope(tx)
    behind = [
        t for t, new in tasks if t.scope == scope and t.fingerprint and 0 < new.cursor < span[1]
    ]
    if behind:
        claim(tx, [Claim(behind, span[1], missed=True)])
    return bool(behind)


def unrecorded_for(tx: WriteTransaction, task: TaskState) -> Span | None:
    return _unrecorded(tx) if task.scope == _own_scope(tx) else None


def record_gaps(
    tx: WriteTransaction, task: TaskState, key: int, spans: list[Span], why: MissReason
) -> None:
    _write_gaps(tx, _gap_rows(tx, task, key, spans, why, unrecorded_for(tx, task)))


def open_runs(tx: WriteTransaction, key: int, slots: Sequence[int]) -> list[int]:
    open_rows(tx, rows := [(tx.new_id(), key, slot) for slot in slots], SCHEDULED)
    return [id for id, _, _ in rows]


def _own_scope(tx: WriteTransaction) -> str:
    return tx.me.host if tx.db.shared else ""


def _unrecorded(tx: WriteTransaction) -> Span | None:
    sql = "SELECT after, through FROM unrecorded WHERE scope = ?"
    return next(iter(tx.db.query(sql, _own_scope(tx))), None)


def _slow_path_tasks(tx: WriteTransaction, claims: list[tuple[Claim, list[int]]]) -> list[Row]:
    """Read the cursors of tasks with a gap, a rival, a clock that went back, or two claims."""
    asked: list[Row] = []
    for one, keys in claims:
        after, slot = _NEVER if one.missed else one.after, one.slot
        asked += [(key, after, slot) for key in keys]
    if len(claims) > 1 and len(distinct := {row[0] for row in asked}) < len(asked):
        asked = [(key, _NEVER, 0) for key in distinct]
    return tx.db.execute_with_rows("task after slot", _SLOW_PATH, asked)


def open_rows(tx: WriteTransaction, rows: Sequence[Row], kind: int) -> None:
    """Until the result is written, the start is taken to be the slot, or now if that is past."""
    now, me = tx.now, tx.me
    tx.db.execute_with_rows("id task slot", _OPEN, rows, now, now + 5000, now, kind, me.id, me.host)


def write_unstarted(tx: WriteTransaction, rows: Sequence[Row], kind: int) -> None:
    columns, me = "id task slot last_slot count outcome reason", tx.me
    tx.db.execute_with_rows(columns, _UNSTARTED, rows, tx.now, kind, me.id, me.host)


def link_steps(tx: WriteTransaction, rows: Sequence[Row]) -> None:
    """So that these rows of `runs`, which are in no order of slots, can be found by theirs."""
    columns = "run task slot last_slot key zone backfill rerun"
    sql = "INSERT INTO steps SELECT v.*, CASE WHEN slot < last_slot THEN 1 ELSE 0 END FROM v"
    tx.db.execute_with_rows(columns, sql, rows)


def _write_gaps(tx: WriteTransaction, gaps: list[Row]) -> None:
    write_unstarted(tx, gaps, SCHEDULED)
    tx.ended += [gap[0] for gap in gaps]
    gaps.clear()


def _gap_rows(
    tx: WriteTransaction,
    task: TaskState,
    key: int,
    spans: list[Span],
    why: MissReason,
    unrecorded: Span | None,
) -> list[Row]:
    parts = [(span, "missed") for span in spans]
    if unrecorded is not None and (task.scope or not tx.db.shared):
        sure = [part for span in spans for part in without(span, [unrecorded])]
        unsure = [part for span in spans for part in without(span, sure)]
        parts = sorted([(s, "missed") for s in sure] + [(s, "interrupted") for s in unsure])
    rows = []
    for span, outcome in parts:
        if measured := measure(task.spec.trigger, *span):
            first, last, count = measured
            reason = why.describe(task.spec.zone, last) if outcome == "missed" else _UNRECORDED
            rows.append((id := tx.new_id(), key, first, last, count, outcome, reason))
            tx.not_started[id] = task.spec.trigger
            tx.lost[outcome] += count
            tx.report_health(key, "missed" if outcome == "missed" else "failing", reason)
    return rows


@lru_cache(maxsize=256)
def measure(trigger: Trigger, after: int, through: int) -> tuple[int, int, int] | None:
    """The first and the last slot of that span, and how many there are."""
    first, last = trigger.after(after), trigger.latest(after, through)
    return None if first is None or last is None else (first, last, trigger.count(after, through))
