"""The past and the coming day of some tasks, in few enough marks to draw."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nexrun.ledger import overview
from nexrun.ledger.models import pause_of
from nexrun.operations.dashboard import Dashboard, TaskPage, TaskView
from nexrun.triggers.zones import DAY

ROWS = 25
_STEP_MS = 30 * 60_000
# Marks that are nearer than this would touch on any screen.
_MIN_GAP_MS = 12 * 60_000
# Later ones are drawn over earlier ones.
_LAYERS = (
    *("older", "paused", "due", "succeeded", "skipped", "missed", "cancelled"),
    *("running", "interrupted", "timed_out", "failed"),
)


class Segment(NamedTuple):
    """`slots` slots that fared alike. `run` is the newest of them, if they are past."""

    start: int
    end: int
    outcome: str
    slots: int
    run: int | None = None


def tracks(dashboard: Dashboard, board: TaskPage) -> Iterator[tuple[TaskView, list[Segment]]]:
    now = dashboard.now()
    past: dict[str, list[Segment]] = {entry.task.name: [] for entry in board.entries}
    rows = dashboard.read(lambda ledger: overview.activity(ledger.db, past, now - DAY, _STEP_MS))
    for name, start, end, outcome, slots, run in dashboard.operations.yielding(rows):
        end = now if outcome == "running" else int(end)
        start = max(start, now - DAY)
        past[name].append(Segment(start, max(start, end), outcome, slots, run))
    for entry in board.entries:
        yield entry, _merged([*past[entry.task.name], *_coming(entry, now)])


def _coming(entry: TaskView, now: int) -> Iterator[Segment]:
    task, after = entry.task, now
    pauses = {entry.pause.task: entry.pause} if entry.pause else {}
    while entry.row["next"] and (slot := task.trigger.after(after)) and slot <= now + DAY:
        after = min(slot + _STEP_MS - 1, now + DAY)
        count = task.trigger.count(slot - 1, after)
        end = task.trigger.latest(slot, after) if 1 < count < 4 else after
        outcome = "paused" if pause_of(pauses, task.name, slot) else "due"
        yield Segment(slot, end if end and count > 1 else slot, outcome, count)


def _merged(marks: Iterable[Segment]) -> list[Segment]:
    merged: list[Segment] = []
    for mark in sorted(marks, key=lambda mark: (_LAYERS.index(mark.outcome), mark.start)):
        last = merged[-1] if merged else None
        if last and last.outcome == mark.outcome and mark.start - last.end <= _MIN_GAP_MS:
            end, slots = max(last.end, mark.end), last.slots + mark.slots
            merged[-1] = mark._replace(start=last.start, end=end, slots=slots)
        else:
            merged.append(mark)
    return merged
