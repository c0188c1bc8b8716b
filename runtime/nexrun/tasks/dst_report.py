"""What the next change of the clocks does to each task."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import NamedTuple

from nexrun.tasks.task import Task
from nexrun.text import plural
from nexrun.triggers.times import clock_text, iso, moment_text
from nexrun.triggers.trigger import Bounded, Calendar, LocalInterval, Trigger
from nexrun.triggers.zones import DAY, OffsetPeriod, next_change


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
            effects = {t.name: e for t in members if (e := _effect(t.trigger.effective, change))}
            changes.append(Change(str(zone), iso(change.start, zone), text, effects))
    return changes


@lru_cache(maxsize=4096)
def _effect(trigger: Trigger, change: OffsetPeriod) -> str | None:
    shift = 0
    if isinstance(trigger, Bounded):
        if not trigger.first <= change.start <= trigger.last:
            return None
        shift, trigger = trigger.shift, trigger.inner
    # An interval follows elapsed time, and notices only if it is kept to certain hours.
    all_day = isinstance(trigger, LocalInterval) and trigger.windows == ((0, DAY - 1),)
    if all_day or not isinstance(trigger, Calendar | LocalInterval):
        return None
    # The wall times that are skipped or repeated, found by running the trigger in UTC.
    low, high = sorted((change.start + change.offset_before, change.start + change.offset))
    on_the_wall = replace(trigger, zone=UTC, fixed=False)
    if (first := on_the_wall.after(low - 1)) is None or first >= high:
        return None
    count = on_the_wall.count(low - 1, high - 1)
    which, s = (clock_text(first % DAY), "s") if count == 1 else (plural(count, "slot"), "")
    if change.offset < change.offset_before:
        then = "the first time only" if trigger.fixed else "both times"
        return f"{which} come{s} twice; it runs {then}"
    late = f"it runs once, at {clock_text((high + shift) % DAY)}"
    then = late if trigger.fixed else "it goes on after the gap"
    return f"{which} fall{s} in the gap; {then}"
