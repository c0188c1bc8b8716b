"""What happened to a task's slots, in plain words."""

from nexrun.ledger import queries
from nexrun.ledger.queries import Line
from nexrun.ledger.values import FOLDED, MANUAL, pause_of
from nexrun.operations.reports import Json, Reports, line_as_json
from nexrun.schedule.durations import brief
from nexrun.schedule.times import moment_text
from nexrun.schedule.zones import stored_zone
from nexrun.text import plural

_RECENT = 10


def why(reports: Reports, task: str, at: int | None = None) -> Json:
    db, zone, now = reports.db, reports.zone(task), reports.now
    notes = []
    if pause := pause_of(reports.pauses(), task, now):
        notes.append(f"It is {pause.words(zone)}.")
    if not any(peer.role == "serve" for peer in reports.daemons()):
        last = queries.last_served(db)
        since = "" if last is None else f" since {moment_text(last // 1000 * 1000, zone, now)}"
        notes.append(
            f"The daemon is not running{since}. What it misses is recorded when it starts."
        )
    if at is None:
        lines = reports.history(task, _RECENT)
        if not lines:
            notes.append("No slot has come due yet.")
    else:
        keys = queries.keys_of(db, task)
        near = [line for key in keys for line in queries.around(db, key, at)]
        pruned = [line for key in keys for line in queries.folded(db, key)]
        lines = _holding(at, [line for line in near if line.kind != FOLDED]) or _holding(at, pruned)
        if not lines:
            lines = sorted(near, reverse=True)
            nearest = " The nearest:" if lines else ""
            notes.append(f"No slot is recorded at {moment_text(at, zone, now)}.{nearest}")
        lines = reports.settled(lines)
    slots = [line_as_json(line) | {"text": sentence(line, now)} for line in lines]
    return {"task": task, "notes": notes, "slots": slots}


def _holding(instant: int, lines: list[Line]) -> list[Line]:
    return [line for line in lines if line.slot <= instant <= line.last_slot]


def sentence(line: Line, now: int) -> str:
    zone = stored_zone(line.zone)
    when = moment_text(line.slot, zone, now)
    if line.count > 1:
        when += f" to {moment_text(line.last_slot, zone, line.slot)} ({plural(line.count, 'slot')})"
    text = f"{when} {line.outcome.replace('_', ' ')}"
    if line.started is not None:
        facts = [f"run {line.id}"]
        if line.finished is not None:
            facts.append(f"took {brief((line.finished - line.started) / 1000)}")
        if line.attempt > 1:
            facts.append(f"attempt {line.attempt}")
        if line.kind == MANUAL:
            facts.append("outside the schedule")
        elif line.started - line.slot >= 1000:
            facts.append(f"started {brief((line.started - line.slot) / 1000)} late")
        text += f" ({', '.join(facts)})"
    return f"{text}: {line.reason}" if line.reason else text
