"""Downtime, stalls and steps of the clock, in the real engine on the virtual clock."""

import random
from collections import Counter
from contextlib import contextmanager

import pytest

from nexrun import App, current_run
from nexrun.testing import simulate
from tests.ledger.writing import DAY, HOUR, SECOND, YEAR, slots_in

DOWN = "the daemon was down from"


@contextmanager
def running(words, start="2027-03-01 00:00", takes=0):
    """A simulation of one task. `sim.started` lists the slots that its code saw."""
    app, started = App(timezone="UTC"), []

    def work():
        started.append(round((run := current_run()).scheduled_for.timestamp() * 1000))
        if takes:
            run.sleep(takes)

    app.schedule(lambda schedule: words(schedule.call(work).name("task")))
    with simulate(app, start, execute=True) as sim:
        sim.started, sim.trigger = started, app.tasks["task"].trigger
        sim.advance(0.5)
        yield sim


def story(sim):
    return [(f"{run.scheduled_for:%H:%M}", run.outcome, run.count) for run in sim.runs()]


@pytest.mark.parametrize(
    ("downtime", "expected"),
    [
        ("59m", []),
        ("1h4m", [("01:00", "succeeded", 1)]),
        ("1h6m", [("01:00", "missed", 1)]),
        ("3h4m", [("01:00", "missed", 2), ("03:00", "succeeded", 1)]),
        ("3h6m", [("01:00", "missed", 3)]),
    ],
)
def test_the_latest_slot_runs_if_it_is_at_most_five_minutes_old(downtime, expected):
    with running(lambda task: task.hourly()) as sim:
        sim.downtime(downtime)
        assert story(sim) == expected


def test_a_missed_slot_says_when_the_daemon_was_down():
    with running(lambda task: task.daily_at("02:30"), "2027-03-01 01:58") as sim:
        sim.downtime("7h12m")
        assert sim.runs()[0].reason == f"{DOWN} 01:58 to 09:10"


def test_catch_up_widens_the_window():
    with running(lambda task: task.hourly().catch_up("6h")) as sim:
        sim.downtime("3h50m")
        assert story(sim) == [("01:00", "missed", 2), ("03:00", "succeeded", 1)]


def test_every_runs_each_slot_in_the_window_oldest_first_and_one_at_a_time():
    with running(lambda task: task.hourly().catch_up("3h", every=True), takes=1200) as sim:
        sim.downtime("5h30m")
        sim.advance("2h")
        runs = sim.runs()
        assert story(sim)[0] == ("01:00", "missed", 2)
        assert [(run.scheduled_for.hour, f"{run.started_at:%H:%M}") for run in runs[1:]] == [
            *((3, "05:30"), (4, "05:50"), (5, "06:10"), (6, "06:30"), (7, "07:00"))
        ]


def test_a_crash_while_catching_up_goes_on_from_the_next_slot():
    with running(lambda task: task.hourly().catch_up("9h", every=True), takes=60) as sim:
        sim.downtime("3h30m")
        sim.advance(90)
        sim.downtime(1)
        sim.advance("10m")
        assert [outcome for _, outcome, _ in story(sim)] == [
            "succeeded",
            "interrupted",
            "succeeded",
        ]


@pytest.mark.parametrize(
    ("start", "downtime", "expected"),
    [
        ("00:00", "1m", [("01:00", "succeeded", 1)]),
        ("00:00", "62m", [("01:00", "succeeded", 1)]),
        ("00:00", "2h", [("01:00", "missed", 1)]),
        ("01:02", "1s", [("01:00", "succeeded", 1)]),
        ("01:06", "1s", [("01:00", "missed", 1)]),
    ],
)
def test_once_at_runs_once_across_restarts(start, downtime, expected):
    with running(lambda task: task.once_at("2027-03-01 01:00"), f"2027-03-01 {start}") as sim:
        for _ in range(3):
            sim.downtime(downtime)
            sim.advance("30m")
        assert story(sim) == expected and len(sim.started) == len(sim.runs(outcome="succeeded"))


def test_a_new_task_has_nothing_to_catch_up():
    with running(lambda task: task.hourly().catch_up("6h"), "2027-03-01 01:01") as sim:
        assert story(sim) == []


def test_a_year_of_downtime_is_two_rows():
    with running(lambda task: task.every_second()) as sim:
        sim.downtime("365d")
        assert [(r.outcome, r.count) for r in sim.runs()] == [
            ("missed", 31_535_999),
            ("succeeded", 1),
        ]


@pytest.mark.parametrize(
    ("leap", "reason"),
    [
        (lambda clock: clock.stall(86400), "too busy"),
        (lambda clock: clock.step(DAY), "clock jumped"),
    ],
    ids=["stall", "step"],
)
def test_a_day_lost_in_a_running_daemon_is_two_rows(leap, reason):
    with running(lambda task: task.every_second()) as sim:
        leap(sim.clock)
        sim.advance(0)
        missed, run = sim.runs()
        assert (missed.count, run.outcome) == (86399, "succeeded") and reason in missed.reason


@pytest.mark.parametrize("restart", [False, True])
def test_after_a_step_back_slots_that_ran_do_not_repeat(restart):
    with running(lambda task: task.hourly()) as sim:
        sim.advance("48h")
        sim.clock.step(-DAY)
        if restart:
            sim.downtime(1)
        sim.advance("26h")
        assert len(sim.started) == len(set(sim.started)) == len(sim.runs()) == 50


@pytest.mark.parametrize("restart", [False, True])
def test_a_clock_that_was_years_ahead_does_not_silence_the_schedule(restart):
    with running(lambda task: task.every_minute()) as sim:
        sim.clock.step(10 * YEAR)
        sim.advance("2m")
        sim.clock.step(-10 * YEAR)
        if restart:
            sim.downtime(1)
        sim.advance("3m")
        runs = [run for run in sim.runs() if run.scheduled_for.year == 2027]
        assert [(run.scheduled_for.minute, run.outcome, run.count) for run in runs] == [
            *((1, "missed", 2), (3, "succeeded", 1), (4, "succeeded", 1), (5, "succeeded", 1))
        ]


def test_an_interrupted_run_is_not_run_again():
    with running(lambda task: task.hourly(), takes=600) as sim:
        sim.advance("61m")
        sim.downtime("1m")
        sim.advance("30m")
        assert story(sim) == [("01:00", "interrupted", 1)] and len(sim.started) == 1


@pytest.mark.parametrize(("crashes", "outcome"), [(2, "succeeded"), (3, "interrupted")])
def test_with_retry_each_crash_costs_an_attempt(crashes, outcome):
    with running(lambda task: task.hourly().retry(2), takes=600) as sim:
        sim.advance("1h")
        for _ in range(crashes):
            sim.advance("1m")
            sim.downtime("1m")
        sim.advance("30m")
        assert [(run.outcome, run.attempt) for run in sim.runs()] == [(outcome, 3)]
        assert len(sim.started) == 3


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "words",
    [
        lambda task: task.every("10s"),
        lambda task: task.every("10s").without_overlapping().catch_up(0),
        lambda task: task.cron("*/2 * * * *").catch_up("10m", every=True),
    ],
    ids=["plain", "skipping", "every"],
)
def test_each_slot_is_accounted_for_once_under_stalls_steps_and_outages(words, seed):
    chance = random.Random(seed)
    with running(words, takes=25) as sim:
        first = furthest = int(sim.clock.wall())
        for _ in range(30):
            length = chance.choice([0.2, 3, 7, 40, 400, 4000]) * chance.uniform(0.5, 1.5)
            back = min(length * SECOND, sim.clock.wall() - first)
            chance.choice(
                [
                    lambda length=length: sim.clock.stall(length),
                    lambda length=length: sim.downtime(length),
                    lambda length=length: sim.clock.step(length * SECOND),
                    lambda back=back: sim.clock.step(-back),
                ]
            )()
            sim.advance(chance.choice([0, 1, 30, 200]))
            furthest = max(furthest, sim.clock.wall())
        sim.clock.step(furthest + HOUR - sim.clock.wall())
        sim.advance("10m")
        lines, now = sim.rows(), int(sim.clock.wall())
        assert slots_in(lines, sim.trigger) == Counter(sim.trigger.slots(first, now))
        ran = [line.slot for line in lines if line.outcome not in ("missed", "skipped")]
        assert sorted(sim.started) == sorted(ran)
