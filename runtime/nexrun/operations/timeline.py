"""The past and the coming day of some tasks, in few enough segments to draw."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nexrun.ledger import overview
from nexrun.ledger.models import pause_of
from nexrun.operations.dashboard import Dashboard, TaskPage, TaskView
from nexrun.triggers.zones import DAY

ROWS = 25
_STEP_MS = 30 * 60_000
# Segments that are nearer than this would touch on any screen.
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


def tracks(dashboard: Dashboard, task_page: TaskPage) -> Iterator[tuple[TaskView, list[Segment]]]:
    now = dashboard.now()
    past: dict[str, list[Segment]] = {view.task.name: [] for view in task_page.views}
    rows = dashboard.read(lambda ledger: overview.activity(ledger.db, past, now - DAY, _STEP_MS))
    for name, start, end, outcome, slots, run in dashboard.operations.yielding(rows):
        end = now if outcome == "running" else int(end)
        start = max(start, now - DAY)
        past[name].append(Segment(start, max(start, end), outcome, slots, run))
    for view in task_page.views:
        yield view, _merged([*past[view.task.name], *_coming(view, now)])


def _coming(view: TaskView, now: int) -> Iterator[Segment]:
    task, trigger, after = view.task, view.task.trigger.effective, now
    pauses = {view.pause.task: view.pause} if view.pause else {}
    while view.row["next"] and (slot := trigger.after(after)) and slot <= now + DAY:
        after = min(slot + _STEP_MS - 1, now + DAY)
        count = trigger.count(slot - 1, after)
        end = trigger.latest(slot, after) if 1 < count < 4 else after
        outcome = "paused" if pause_of(pauses, task.name, slot) else "due"
        yield Segment(slot, end if end and count > 1 else slot, outcome, count)


def _merged(segments: Iterable[Segment]) -> list[Segment]:
    merged: list[Segment] = []
    for segment in sorted(
        segments, key=lambda segment: (_LAYERS.index(segment.outcome), segment.start)
    ):
        last = merged[-1] if merged else None
        if last and last.outcome == segment.outcome and segment.start - last.end <= _MIN_GAP_MS:
            end, slots = max(last.end, segment.end), last.slots + segment.slots
            merged[-1] = segment._replace(start=last.start, end=end, slots=slots)
        else:
            merged.append(segment)
    return merged
