"""What the next change of the clocks does to each task."""

from collections.abc import Iterable
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import NamedTuple

from nexrun.schedule.task import Task
from nexrun.schedule.times import clock_text, iso, moment_text
from nexrun.schedule.triggers import Bounded, Calendar, Trigger
from nexrun.schedule.zones import DAY, Stretch, next_change
from nexrun.text import plural


class Change(NamedTuple):
    timezone: str
    at: str | None
    text: str
    effects: dict[str, str]


def next_changes(tasks: Iterable[Task], now: int) -> list[Change]:
    by_zone: dict[tzinfo, list[Task]] = {}
    for task in tasks:
        by_zone.setdefault(task.zone, []).append(task)
    changes = []
    for zone, members in by_zone.items():
        if (change := next_change(zone, now)) is not None:
            before, after = change.start + change.offset_before, change.start + change.offset
            way = "forward" if after > before else "back"
            when = f"{moment_text(before, UTC)}, to {clock_text(after % DAY)}"
            text = f"In {zone} the clocks go {way} on {when}"
            effects = {task.name: e for task in members if (e := _effect(task.trigger, change))}
            changes.append(Change(str(zone), iso(change.start, zone), text, effects))
    return changes


@lru_cache(maxsize=4096)
def _effect(trigger: Trigger, change: Stretch) -> str | None:
    calendar = trigger.inner if isinstance(trigger, Bounded) else trigger
    if not isinstance(calendar, Calendar):
        return None  # an interval follows elapsed time, and does not notice
    if isinstance(trigger, Bounded) and not trigger.first <= change.start <= trigger.last:
        return None
    # The wall times that are skipped or repeated, found by running the calendar in UTC.
    low, high = sorted((change.start + change.offset_before, change.start + change.offset))
    walls = list(Calendar(UTC, calendar.days, False, calendar.times).slots(low - 1, high - 1))
    if not walls:
        return None
    which = clock_text(walls[0] % DAY) if len(walls) == 1 else plural(len(walls), "slot")
    if change.offset < change.offset_before:
        return f"{which} comes twice; " + (
            "it runs the first time only" if calendar.fixed else "it runs both times"
        )
    late = f"it runs once, at {clock_text(high % DAY)}"
    return f"{which} does not exist that day; " + (
        late if calendar.fixed else "it goes on after the gap"
    )
