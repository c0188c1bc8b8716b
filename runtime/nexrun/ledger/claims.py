"""Claiming slots. Whoever moves a task's cursor to a slot runs it, and accounts for any gap."""

from collections.abc import Sequence
from functools import lru_cache

from nexrun.ledger.database import Row
from nexrun.ledger.models import MANUAL, SCHEDULED, Claim, RunRecord, Span, TaskState
from nexrun.ledger.registration import read_spans, within, without, write_spans
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.trigger import Trigger

_UNRECORDED = "it may have run while the ledger could not be written"
_NEVER = 2**62
# Measuring gaps takes time, and PostgreSQL throws out a writer that it does not hear from.
_GAPS_AT_ONCE = 100

_UNUSUAL = """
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


def claim(tx: WriteTransaction, claims: Sequence[Claim], unrecorded: Span | None = None) -> None:
    """Give an id to each record that wins its slot. In `unrecorded`, slots may have started."""
    manual = [record for one in claims if one.kind == MANUAL for record in one.records]
    _open(tx, [(_number(tx, r), r.account.key, r.slot) for r in manual], MANUAL)
    claims = [one for one in claims if one.kind != MANUAL]
    db, unusual = tx.db, _unusual(tx, claims)
    won: list[Row] = []
    gaps: list[Row] = []
    moved: dict[int, None] = {}
    for one in claims:
        slot = one.slot
        for record in one.records:
            key = record.account.key
            if key in unusual:
                cursor, spent = unusual[key]
                if slot <= cursor:
                    continue
                unusual[key] = slot, spent and [span for span in spent if span[1] > slot]
                moved[key] = None
                if one.missed or cursor < one.after:
                    spans = without((cursor, slot if one.missed else slot - 1), spent)
                    gaps += _gap_rows(tx, record.account, spans, one, unrecorded)
                    if len(gaps) >= _GAPS_AT_ONCE:
                        _write_gaps(tx, gaps)
                if one.missed or (spent and within(spent, slot)):
                    continue
            won.append((_number(tx, record), key, slot))
    if won:
        _open(tx, won, SCHEDULED)
        db.query(_ADVANCE, won[0][0], won[-1][0])
    cursors = [(key, unusual[key][0], write_spans(unusual[key][1])) for key in moved]
    db.execute_with_rows("id cursor spent", _MOVE, cursors)
    _write_gaps(tx, gaps)


def _unusual(tx: WriteTransaction, claims: list[Claim]) -> dict[int, tuple[int, Sequence[Span]]]:
    """The cursor and spent spans of each task, unless its one claim simply takes its next slot."""
    asked = [
        (record.account.key, _NEVER if one.missed else one.after, one.slot)
        for one in claims
        for record in one.records
    ]
    if len(claims) > 1 and len(keys := {row[0] for row in asked}) < len(asked):
        asked = [(key, _NEVER, 0) for key in keys]
    rows = tx.db.execute_with_rows("task after slot", _UNUSUAL, asked)
    return {key: (cursor, read_spans(spent)) for key, cursor, spent in rows}


def _number(tx: WriteTransaction, record: RunRecord) -> int:
    if record.id <= 0:
        record.id = tx.next_id
        tx.next_id += 1
    return record.id


def _open(tx: WriteTransaction, rows: Sequence[Row], kind: int) -> None:
    """Until the result is written, the start is taken to be the slot, or now if that is past."""
    now, me = tx.now, tx.me
    tx.db.execute_with_rows("id task slot", _OPEN, rows, now, now + 5000, now, kind, me.id, me.host)


def _write_gaps(tx: WriteTransaction, gaps: list[Row]) -> None:
    columns, me = "id task slot last_slot count outcome reason", tx.me
    tx.db.execute_with_rows(columns, _GAP, gaps, tx.now, SCHEDULED, me.id, me.host)
    gaps.clear()


def _gap_rows(
    tx: WriteTransaction, account: TaskState, spans: list[Span], by: Claim, unrecorded: Span | None
) -> list[Row]:
    parts = [(span, "missed") for span in spans]
    if unrecorded is not None and (account.scope or not tx.db.shared):
        sure = [part for span in spans for part in without(span, [unrecorded])]
        unsure = [part for span in spans for part in without(span, sure)]
        parts = sorted([(s, "missed") for s in sure] + [(s, "interrupted") for s in unsure])
    rows = []
    for span, outcome in parts:
        if measured := _measure(account.task.trigger, *span):
            first, last, count = measured
            missed = outcome == "missed"
            reason = by.cause.words(account.task.zone, last) if missed else _UNRECORDED
            rows.append((id := tx.new_id(), account.key, first, last, count, outcome, reason))
            tx.unrun[id] = account
            tx.lost[outcome] += count
            tx.judge(account.key, "missed", reason)
    return rows


@lru_cache(maxsize=256)
def _measure(trigger: Trigger, after: int, through: int) -> tuple[int, int, int] | None:
    first, last = trigger.after(after), trigger.latest(after, through)
    return None if first is None or last is None else (first, last, trigger.count(after, through))
