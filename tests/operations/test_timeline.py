"""The timeline draws the history for the past, and `upcoming` for the future."""

import random
from datetime import UTC, datetime
from itertools import takewhile

import pytest

from nexrun import Schedule
from nexrun.operations import timeline
from nexrun.operations.timeline import Outlook, Window
from tests.ledger.writing import DAY, HOUR
from tests.scheduler.rig import START, Rig

MINUTE = 60_000
CLOCK_CHANGES = {
    "Europe/Berlin": datetime(2027, 3, 28, 1, tzinfo=UTC),
    "America/New_York": datetime(2027, 11, 7, 6, tzinfo=UTC),
    "Australia/Lord_Howe": datetime(2027, 4, 3, 15, tzinfo=UTC),
}
FREQUENCIES = [
    *(f"every('{span}')" for span in ("45s", "2m", "7m", "50m")),
    *(
        f"cron('{line}')"
        for line in ("0-4 1,2,22 * * *", "*/5 * * * *", "30 1,2 * * *", "* 1 * * *")
    ),
]
WINDOWS = ["", "", ".between('01:10', '02:40')", ".unless_between('01:50', '03:05')"]


def random_schedule(choose):
    """What to do to a builder, and the instant of a clock change in its zone."""
    zone = choose(list(CLOCK_CHANGES))
    chain = f"task.timezone({zone!r}).{choose(FREQUENCIES)}{choose(WINDOWS)}"
    return lambda task: eval(chain, {"task": task}), int(CLOCK_CHANGES[zone].timestamp()) * 1000


def joined(spans, step):
    """The first, last and count of each stretch of (start, end, count) with no gap over `step`."""
    stretches = []
    for start, end, count in sorted(spans):
        if stretches and start - stretches[-1][1] <= step:
            first, last, so_far = stretches.pop()
            start, end, count = first, max(last, end), so_far + count
        stretches.append((start, end, count))
    return stretches


def drawn(marks, outcome):
    return [(mark.start, mark.end, mark.slots) for mark in marks if mark.outcome == outcome]


@pytest.mark.parametrize("seed", range(60))
def test_the_future_is_what_upcoming_says(seed):
    choose = random.Random(seed).choice
    define, change = random_schedule(choose)
    builder, now = define(Schedule(UTC).call(int)), change - choose(range(0, 3 * HOUR, 500))
    half, lasts = choose([HOUR, 6 * HOUR, DAY]), choose([0, 45 * MINUTE])
    window, resumes = (
        Window(now - half, now + half),
        now + choose([0, 0, 5 * MINUTE, HOUR, 9 * DAY]),
    )
    after, count = datetime.fromtimestamp(now / 1000, UTC), half // 45_000 + 1
    upcoming = (int(slot.timestamp() * 1000) for slot in builder.upcoming(after, count))
    slots = list(takewhile(lambda slot: slot <= window.end, upcoming))

    marks = timeline.coming(Outlook(builder._build().trigger, resumes, lasts), window, now)
    assert sum(mark.slots for mark in marks) == len(slots)
    assert drawn(marks, "paused") == joined([(s, s, 1) for s in slots if s < resumes], window.step)
    due = joined([(slot, slot, 1) for slot in slots if slot >= resumes], window.step)
    assert drawn(marks, "due") == [(a, min(b + lasts, window.end), n) for a, b, n in due]


@pytest.mark.parametrize("seed", range(6))
def test_the_past_is_what_the_history_says(tmp_path, seed):
    choose = random.Random(seed).choice
    schedules = {f"task{n}": random_schedule(choose) for n in range(12)}
    began = schedules["task0"][1] - 40 * MINUTE

    def define(task):
        for name, (words, _) in schedules.items():
            words(
                task(name, choose([0, 100]), lambda _: choose("...x") == "x").without_overlapping()
            )

    rig = Rig(tmp_path, define, seed=seed)
    rig.advance((began - START) / 1000)
    daemon = rig.serve()
    rig.advance(choose(range(600, 1200)))
    daemon.stop()
    stopped = rig.clock.wall()
    rig.advance(choose(range(900, 2400)))
    restarted = rig.clock.wall()
    with rig.ledger() as ledger:
        ledger.pause(choose(list(schedules)), choose(range(200, 900)), "")
    rig.serve()
    rig.advance(1200)

    window = Window(began - 1, began + choose([2 * HOUR, 2 * DAY]))
    with rig.ledger() as ledger:
        marks, now = timeline.past(ledger, schedules, window), ledger.now
        (outage,) = timeline.outages(ledger, window)
        assert stopped - 100 <= outage.start <= stopped and outage.end == int(restarted)
        seen = set()
        for name in schedules:
            spans = {}
            for row in rig.rows(name):
                start = int(row.started or row.slot)
                end = now if row.outcome == "running" else row.started and row.finished
                if start <= now:
                    span = start, int(end or row.last_slot), row.count
                    spans.setdefault(row.outcome, []).append(span)
                    assert row.id in [r.id for r in timeline.runs_near(ledger, name, start, 1)]
            assert {mark.outcome for mark in marks[name]} == set(spans)
            for outcome, alike in spans.items():
                assert drawn(marks[name], outcome) == joined(alike, window.step)
            seen |= set(spans)
    assert {"succeeded", "failed", "missed"} <= seen
