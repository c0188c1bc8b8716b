"""Claiming slots. Whoever moves a task's cursor to a slot runs it, and accounts for any gap."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from nexrun.ledger.database import Row
from nexrun.ledger.models import MANUAL, SCHEDULED, Claim, MissReason, Span, TaskState
from nexrun.ledger.registration import read_spans, within, without, write_spans
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.trigger import Trigger

_UNRECORDED = "it may have run while the ledger could not be written"
_NEVER = 2**62
# Measuring gaps takes time, and PostgreSQL throws out a writer that it does not hear from.
_MAX_UNWRITTEN_GAPS = 100

_SLOW_PATH = """
    SELECT id, cursor, spent FROM v CROSS JOIN tasks
    WHERE id = v.task AND NOT (cursor >= v.after AND cursor < v.slot AND spent = '')"""
_OPEN = """
    INSERT INTO runs (id, task, slot, last_slot, started, kind, daemon, host)
    SELECT id, task, slot, slot, CASE WHEN slot BETWEEN ? AND ? THEN slot ELSE ? END, ?, ?, ?
    FROM v"""
_ADVANCE = """
    UPDATE tasks SET cursor = runs.slot FROM runs
    WHERE runs.id BETWEEN ? AND ? AND tasks.id = runs.task"""
_MOVE = "UPDATE tasks SET cursor = v.cursor, spent = v.spent FROM v WHERE tasks.id = v.id"
_GAP = """
    INSERT INTO runs (id, task, slot, last_slot, count, outcome, reason,
                      attempt, finished, kind, daemon, host)
    SELECT v.*, 0, ?, ?, ?, ? FROM v"""


def claim(
    tx: WriteTransaction,
    claims: Sequence[Claim],
    new_keys: Mapping[TaskState, int],
    unrecorded: Span | None,
) -> list[list[int]]:
    """Open a run for each task that wins its slot. Returns each claim's run ids, 0 for a loss.

    `new_keys` are those of tasks that this same transaction has registered. Slots in
    `unrecorded` may have started offline, so a gap there is interrupted rather than missed.

    Nearly always a task's cursor stands just before the slot. That fast path takes three
    statements for any number of tasks. The others are worked out here, one by one.
    """
    keys = [[task.key or new_keys[task] for task in one.tasks] for one in claims]
    ids: list[list[int]] = [[] for _ in claims]
    manual: list[Row] = []
    for one, its_keys, its_ids in zip(claims, keys, ids, strict=True):
        for key in its_keys if one.kind == MANUAL else ():
            its_ids.append(id := tx.new_id())
            manual.append((id, key, one.slot))
    _open(tx, manual, MANUAL)
    scheduled = [three for three in zip(claims, keys, ids, strict=True) if three[0].kind != MANUAL]
    cursors = _slow_path_tasks(tx, [(one, its_keys) for one, its_keys, _ in scheduled])
    won: list[Row] = []
    gaps: list[Row] = []
    moved: dict[int, None] = {}
    for one, its_keys, its_ids in scheduled:
        slot = one.slot
        for task, key in zip(one.tasks, its_keys, strict=True):
            if key in cursors:
                cursor, already_run = cursors[key]
                if slot > cursor:
                    cursors[key] = slot, [span for span in already_run if span[1] > slot]
                    moved[key] = None
                    if one.missed or cursor < one.after:
                        spans = without((cursor, slot if one.missed else slot - 1), already_run)
                        gaps += _gap_rows(tx, task, key, spans, one.miss_reason, unrecorded)
                        if len(gaps) >= _MAX_UNWRITTEN_GAPS:
                            _write_gaps(tx, gaps)
                if slot <= cursor or one.missed or within(already_run, slot):
                    its_ids.append(0)
                    continue
            id = tx.next_id
            tx.next_id = id + 1
            its_ids.append(id)
            won.append((id, key, slot))
    if won:
        _open(tx, won, SCHEDULED)
        tx.db.query(_ADVANCE, won[0][0], won[-1][0])
    rows = [(key, cursors[key][0], write_spans(cursors[key][1])) for key in moved]
    tx.db.execute_with_rows("id cursor spent", _MOVE, rows)
    _write_gaps(tx, gaps)
    return ids


def _slow_path_tasks(
    tx: WriteTransaction, claims: list[tuple[Claim, list[int]]]
) -> dict[int, tuple[int, Sequence[Span]]]:
    """Read the cursors of tasks with a gap, a rival, a clock that went back, or two claims."""
    asked: list[Row] = []
    for one, keys in claims:
        after, slot = _NEVER if one.missed else one.after, one.slot
        asked += [(key, after, slot) for key in keys]
    if len(claims) > 1 and len(distinct := {row[0] for row in asked}) < len(asked):
        asked = [(key, _NEVER, 0) for key in distinct]
    rows = tx.db.execute_with_rows("task after slot", _SLOW_PATH, asked)
    return {key: (cursor, read_spans(spans)) for key, cursor, spans in rows}


def _open(tx: WriteTransaction, rows: Sequence[Row], kind: int) -> None:
    """Until the result is written, the start is taken to be the slot, or now if that is past."""
    now, me = tx.now, tx.me
    tx.db.execute_with_rows("id task slot", _OPEN, rows, now, now + 5000, now, kind, me.id, me.host)


def _write_gaps(tx: WriteTransaction, gaps: list[Row]) -> None:
    columns, me = "id task slot last_slot count outcome reason", tx.me
    tx.db.execute_with_rows(columns, _GAP, gaps, tx.now, SCHEDULED, me.id, me.host)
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
        if measured := _measure(task.spec.trigger, *span):
            first, last, count = measured
            reason = why.describe(task.spec.zone, last) if outcome == "missed" else _UNRECORDED
            rows.append((id := tx.new_id(), key, first, last, count, outcome, reason))
            tx.not_started[id] = task.spec.trigger
            tx.lost[outcome] += count
            tx.report_health(key, "missed", reason)
    return rows


@lru_cache(maxsize=256)
def _measure(trigger: Trigger, after: int, through: int) -> tuple[int, int, int] | None:
    first, last = trigger.after(after), trigger.latest(after, through)
    return None if first is None or last is None else (first, last, trigger.count(after, through))
