"""What tasks did in a window of time, and will do, as few enough marks to draw.

A mark is exact at both ends. Runs that fared alike are one mark only where no gap between them is
wider than the window's `step`, which is about two pixels.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from statistics import median
from typing import NamedTuple

from nexrun.ledger import overview, queries
from nexrun.ledger.queries import RunRow
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.triggers.trigger import Trigger

ROWS = 25
LAYERS = (
    *("older", "paused", "due", "succeeded", "skipped", "missed", "cancelled"),
    *("waiting", "running", "interrupted", "timed_out", "failed"),
)
"""Later ones are drawn over earlier ones."""
_STEPS = 480
_MAX_NEAR = 8


class Window(NamedTuple):
    start: int
    end: int

    @property
    def step(self) -> int:
        return (self.end - self.start) // _STEPS


class Mark(NamedTuple):
    """`slots` slots that fared alike. `run` is the newest of them, if they are past."""

    start: int
    end: int
    outcome: str
    slots: int
    run: int | None = None


class Outlook(NamedTuple):
    """What is known of a task's coming slots."""

    trigger: Trigger
    paused_until: float
    duration_ms: int


def usual_duration_ms(rows: Iterable[RunRow]) -> int:
    took = [
        r.finished - r.started
        for r in rows
        if r.outcome == "succeeded" and r.started and r.finished
    ]
    return max(0, int(median(took))) if took else 0


def past(ledger: LedgerAPI, names: Collection[str], window: Window) -> dict[str, list[Mark]]:
    found: dict[str, list[Mark]] = {name: [] for name in names}
    if window.start <= ledger.now:
        for name, start, end, *rest in overview.activity(
            ledger.db, names, *window, window.step, ledger.now
        ):
            found[name].append(
                Mark(max(start, window.start), min(max(start, end), window.end), *rest)
            )
    return {name: _merged(marks, window.step) for name, marks in found.items()}


def coming(outlook: Outlook, window: Window, now: int) -> list[Mark]:
    """Each mark goes on for as long as the task's runs usually do."""
    trigger, paused_until, duration_ms = outlook
    after = max(now, window.start - duration_ms - 1)
    resumes = int(min(max(after, paused_until - 1), window.end))
    return [
        Mark(max(first, window.start), min(last + lasts, window.end), outcome, count)
        for outcome, span, lasts in (
            ("paused", (max(after, window.start - 1), resumes), 0),
            ("due", (resumes, window.end), duration_ms),
        )
        for first, last, count in _bands(trigger, *span, window.step)
    ]


def outages(ledger: LedgerAPI, window: Window) -> list[Window]:
    """The times in which no daemon served."""
    alive = {node.id for node in ledger.daemons()}
    found, up_until = [], None
    for id, started, ended in overview.serving_times(ledger.db):
        if up_until is not None and window.start < started > up_until < window.end:
            found.append(Window(max(up_until, window.start), min(started, window.end)))
        up_until = max(up_until or 0, ledger.now if id in alive else ended)
    return found


def runs_near(ledger: LedgerAPI, name: str, at: int, within: int) -> list[RunRow]:
    """The nearest in order of time. Where there are many, those that did not succeed come first."""
    ids = overview.nearest(ledger.db, name, at, within, ledger.now, _MAX_NEAR)
    rows = queries.rows_by_id(ledger.db, ids)
    return ledger.with_states(rows[::-1])


def slots_near(outlook: Outlook, at: int, within: int, now: int) -> list[tuple[int, str]]:
    """The coming slots whose marks are there, each as "due" or "paused"."""
    trigger, after, through = (
        outlook.trigger,
        max(now, at - within - outlook.duration_ms),
        at + within,
    )
    if trigger.count(after, through) > _MAX_NEAR:
        after = max(after, (trigger.latest(after, at) or after) - 1)
    slots = islice(trigger.slots(after, through), _MAX_NEAR)
    return [(slot, "paused" if slot < outlook.paused_until else "due") for slot in slots]


@lru_cache(maxsize=64)
def _bands(trigger: Trigger, after: int, through: int, step: int) -> list[tuple[int, int, int]]:
    """The first slot, the last and the count of each stretch with no gap wider than `step`."""

    def last_of_stretch(slot: int) -> int:
        while True:
            reach = min(slot + step, through)
            if (following := trigger.after(slot)) is None or following > reach:
                return slot
            # Leaping half a step spares a visit to each slot of a frequent task.
            leap = trigger.after(slot + step // 2) if following < slot + step // 2 else following
            slot = (
                leap if leap is not None and leap <= reach else trigger.latest(slot, reach) or slot
            )

    def walk(after: int) -> Iterator[tuple[int, int, int]]:
        while (first := trigger.after(after)) is not None and first <= through:
            after = last_of_stretch(first)
            yield first, after, 1 if first == after else trigger.count(first - 1, after)

    return list(walk(after))


def _merged(marks: Sequence[Mark], step: int) -> list[Mark]:
    merged: list[Mark] = []
    for mark in sorted(marks, key=lambda mark: (LAYERS.index(mark.outcome), mark.start)):
        last = merged[-1] if merged else None
        if last and last.outcome == mark.outcome and mark.start - last.end <= step:
            end, slots = max(last.end, mark.end), last.slots + mark.slots
            merged[-1] = Mark(
                last.start, end, last.outcome, slots, max(last.run or 0, mark.run or 0)
            )
        else:
            merged.append(mark)
    return merged
