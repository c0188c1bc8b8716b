"""Edits of a schedule, on one host and in a fleet that disagrees. The clock starts at 08:00."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nexrun.ledger.schedule_changes import _shared
from nexrun.triggers.fingerprint import fingerprint, from_json, to_json
from tests.ledger.writing import DAY, spec_of
from tests.scheduler.rig import START, Rig

WORDS = [
    lambda task: task.every("90s").weekdays().between("9:00", "17:00"),
    lambda task: task.every("7m"),
    lambda task: task.hourly().spread("10m"),
    lambda task: task.daily_at("02:30").timezone("Europe/Berlin"),
    lambda task: task.daily_at("01:30").until("2030-01-01"),
    lambda task: task.cron("*/15 9-17 1,15,L * 1-5"),
    lambda task: task.once_at("2027-01-15 09:00"),
]


def at(*times):
    return lambda task: task("job").daily().at(*times)


def minutes(rig):
    return [((row.slot - START) // 60_000, row.outcome) for row in rig.rows("job")]


@pytest.mark.parametrize("words", WORDS)
def test_a_stored_schedule_comes_back_the_same(words):
    trigger = spec_of(words).trigger
    assert from_json(to_json(trigger), fingerprint(trigger)) == trigger


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(WORDS), st.sampled_from(WORDS), st.integers(0, 2 * DAY))
def test_shared_slots_are_those_that_both_schedules_have(old, new, length):
    old, new, gap = spec_of(old).trigger, spec_of(new).trigger, (START, START + length)
    found = [slot for span in _shared(old, new, *gap) for slot in new.slots(*span)]
    assert found == sorted(set(old.slots(*gap)) & set(new.slots(*gap)))


@pytest.mark.parametrize(("downtime", "outcome"), [(4, "succeeded"), (30, "missed")])
def test_a_slot_that_both_schedules_have_is_caught_up_or_missed(tmp_path, downtime, outcome):
    rig = Rig(tmp_path, at("08:01"))
    rig.serve().stop()
    rig.advance(60 * downtime)
    rig.define = at("08:01", "08:02")
    rig.serve()
    rig.advance(2)
    assert minutes(rig) == [(1, outcome)]


def test_shared_slots_are_caught_up_one_at_a_time(tmp_path):
    def every(period):
        return lambda task: task("job", takes=0.1).every(period).catch_up("1h", every=True)

    rig = Rig(tmp_path, every("1m"))
    rig.serve().stop()
    rig.advance(21 * 60 + 5)
    rig.define = every("2m")
    rig.serve()
    rig.advance(5)
    assert minutes(rig) == [(minute, "succeeded") for minute in range(2, 21, 2)]
    assert rig.most_inside["job", ""] == 1


def test_a_task_that_was_unscheduled_has_missed_nothing(tmp_path):
    define = lambda task: task("job").every("1m")  # noqa: E731
    rig = Rig(tmp_path, define)
    daemon = rig.serve()
    daemon.app.unschedule("job")
    rig.advance(630)
    daemon.add(define)
    rig.advance(60)
    assert minutes(rig) == [(11, "succeeded")]


def test_the_schedule_that_was_introduced_last_is_in_force_while_a_host_has_it(tmp_path):
    rig = Rig(tmp_path, None, shared=True)

    def serve(host, minute):
        rig.define = partial(lambda task: task("job").cron(f"{minute}-59/4 * * * *"))
        return rig.serve(host)

    serve("old", 1).stop()
    serve("old", 1)
    new = serve("new", 2)
    rig.advance(240)
    serve("old code on a new host", 1)
    rig.advance(240)
    new.stop()
    rig.advance(240)
    serve("new", 2)  # unchanged since its last start, and still the later one
    rig.advance(240)
    assert minutes(rig) == [(minute, "succeeded") for minute in (2, 6, 9, 14)]


def test_a_host_that_goes_back_to_an_earlier_schedule_introduces_it_again(tmp_path):
    rig = Rig(tmp_path, at("08:01"), shared=True)
    first = rig.serve("one")
    rig.define = at("08:02")
    first.start_worker(), rig.serve("two")
    rig.define = at("08:01")
    first.start_worker()
    rig.advance(180)
    assert minutes(rig) == [(1, "succeeded")]


@pytest.mark.parametrize(
    ("mine", "expected"),
    [("08:01:10", "succeeded"), ("08:00:50", "succeeded"), ("09:00", "missed")],
)
def test_a_slot_of_a_dead_hosts_schedule_is_made_up_for_or_missed(tmp_path, mine, expected):
    rig = Rig(tmp_path, at(mine), shared=True)
    rig.serve("one")
    rig.define = at("08:01")
    doomed = rig.serve("two")
    rig.advance(45)
    doomed.kill()
    rig.advance(120)
    assert [row.outcome for row in rig.rows("job")] == [expected]
