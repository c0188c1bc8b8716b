"""What happened to a task's slots, in plain words."""

from datetime import tzinfo

from nexrun.ledger import backfills, queries, steps
from nexrun.ledger.models import MANUAL, STEP, SUMMARY, pause_of
from nexrun.ledger.queries import RunRow
from nexrun.operations import backfill
from nexrun.operations.ledger_api import Json, LedgerAPI, row_as_json
from nexrun.text import join_words, plural, quoted
from nexrun.triggers.durations import format_duration
from nexrun.triggers.times import moment_text, zone_text
from nexrun.triggers.zones import stored_zone

_RECENT = 10


def why(ledger: LedgerAPI, task: str, at: int | None = None) -> Json:
    db, zone, now = ledger.db, ledger.zone(task), ledger.now
    notes = []
    if pause := pause_of(ledger.pauses(), task, now):
        notes.append(f"It is {pause.describe(zone)}.")
    if not any(node.role == "serve" for node in ledger.daemons()):
        last = queries.last_served(db)
        since = "" if last is None else f" since {moment_text(last // 1000 * 1000, zone, now)}"
        notes.append(
            f"The daemon is not running{since}. What it misses is recorded when it starts."
        )
    keys = queries.keys_of(db, task)
    for one in backfills.latest(db, keys, 1):
        notes.append(f"The {backfill.describe(backfill.as_json(one))}.")
    pending = steps.pending(db, keys, _RECENT, at)
    notes += [_pending_text(step, zone, now, bool(pause)) for step in pending]
    if at is None:
        rows = ledger.history(task, _RECENT)
        if not rows and not pending:
            notes.append("No slot has come due yet.")
    else:
        near = [row for key in keys for row in queries.around(db, key, at)]
        pruned = [row for key in keys for row in queries.summaries(db, key)]
        rows = _holding(at, [row for row in near if row.kind != SUMMARY]) or _holding(at, pruned)
        last = at + (59_999 if not at % 60_000 else 999 if not at % 1000 else 0)  # as it was given
        rows = [row for key in keys for row in queries.others_at(db, key, at, last)] + rows
        if not rows and not pending:
            rows = sorted(near, reverse=True)
            nearest = " The nearest:" if rows else ""
            notes.append(f"No slot is recorded at {moment_text(at, zone, now)}.{nearest}")
        rows = ledger.with_states(rows)
    slots = [row_as_json(row) | {"text": sentence(row, now, str(zone))} for row in rows]
    return {
        "task": task,
        "timezone": str(zone),
        "notes": notes,
        "pending": bool(pending),
        "slots": slots,
    }


def _pending_text(step: steps.PendingStep, zone: tzinfo, now: int, paused: bool) -> str:
    when = moment_text(step.slot, zone, now) + (f" for {quoted(step.key)}" if step.key else "")
    if step.awaits:
        return f"{when} waits for {join_words(map(quoted, step.awaits))} to succeed."
    return f"{when} is queued, until {'the pause ends' if paused else 'there is room to start it'}."


def _holding(instant: int, rows: list[RunRow]) -> list[RunRow]:
    return [row for row in rows if row.slot <= instant <= row.last_slot]


def sentence(row: RunRow, now: int, task_zone: str) -> str:
    zone = stored_zone(row.zone)
    when = moment_text(row.slot, zone, now)
    if row.count > 1:
        when += f" to {moment_text(row.last_slot, zone, row.slot)} ({plural(row.count, 'slot')})"
    entry = "" if row.key is None else f" for {quoted(row.key)}"
    text = f"{when}{entry} {row.state.replace('_', ' ')}"
    if row.zone != task_zone:
        text = text.replace(when, f"{when} {zone_text(row.slot, zone)}", 1)
    if row.started is not None:
        facts = [f"run {row.id}"]
        if row.finished is not None:
            facts.append(f"took {format_duration((row.finished - row.started) / 1000)}")
        if row.attempt > 1:
            facts.append(f"attempt {row.attempt}")
        if row.kind == MANUAL:
            facts.append("outside the schedule")
        elif row.kind != STEP and row.started - row.slot >= 1000:
            facts.append(f"started {format_duration((row.started - row.slot) / 1000)} late")
        text += f" ({', '.join(facts)})"
    return f"{text}: {reason}" if (reason := row.waiting or row.reason) else text
