"""`nexrun check` and `nexrun init`."""

from datetime import UTC, datetime

import pytest

from nexrun import App
from nexrun.tasks.dst_report import next_changes


def change_after(month, chain, zone="Europe/Berlin"):
    app = App(timezone=zone)
    app.schedule(lambda schedule: chain(schedule.call(print).name("job")))
    now = int(datetime(2027, month, 1, tzinfo=UTC).timestamp() * 1000)
    [change] = next_changes(app.tasks.values(), now)
    return change


@pytest.mark.parametrize(
    ("chain", "spring", "autumn"),
    [
        (
            lambda t: t.daily_at("02:00"),
            "02:00 falls in the gap; it runs once, at 03:00",
            "02:00 comes twice; it runs the first time only",
        ),
        (
            lambda t: t.cron("10,40 2 * * *"),
            "2 slots fall in the gap; it runs once, at 03:00",
            "2 slots come twice; it runs the first time only",
        ),
        (
            lambda t: t.hourly_at(30),
            "02:30 falls in the gap; it goes on after the gap",
            "02:30 comes twice; it runs both times",
        ),
        (
            lambda t: t.every("10m").between("2:00", "2:30"),
            "4 slots fall in the gap; it goes on after the gap",
            "4 slots come twice; it runs both times",
        ),
        (
            lambda t: t.daily_at("02:30").starting("2027-06-01"),
            None,
            "02:30 comes twice; it runs the first time only",
        ),
        (lambda t: t.daily_at("01:59", "03:00"), None, None),
        (lambda t: t.daily_at("02:30").weekdays(), None, None),
        (lambda t: t.every("10m"), None, None),
        (lambda t: t.every("10m").weekends(), None, None),
    ],
)
def test_what_a_clock_change_does_to_a_task(chain, spring, autumn):
    effects = [change_after(month, chain).effects.get("job") for month in (1, 6)]
    assert effects == [spring, autumn]


def test_the_time_given_for_a_spread_task_is_when_it_runs():
    chains = []

    def chain(task):
        chains.append(task.daily_at("02:30").spread("50m").timezone("Europe/Berlin"))

    effect = change_after(1, chain).effects["job"]
    [slot] = chains[0].upcoming(datetime(2027, 3, 28), 1)
    assert slot.minute > 0 and f"at {slot:%H:%M}" in effect


def test_a_change_is_given_in_wall_time_even_at_midnight():
    change = change_after(6, lambda task: task.daily(), "America/Santiago")
    assert change.at == "2027-09-05T01:00:00-03:00"
    assert "go forward on 2027-09-05 00:00" in change.text and change.text.endswith("to 01:00")
    assert change.effects == {"job": "00:00 falls in the gap; it runs once, at 01:00"}


@pytest.mark.slow
def test_check_reports_each_zone_and_starts_nothing(site):
    site.write(
        """
        after(1, note, "timer")
        app.on_start(lambda: note("hook"))

        @app.schedule
        def tasks(schedule):
            schedule.call(note, "job").at_start().name("first")
            schedule.call(print).daily_at("02:30").name("nightly")
            schedule.call(print).daily_at("12:00").timezone("America/New_York").name("noon")
            schedule.call(print).daily_at("02:30").timezone("Asia/Tokyo").name("tokyo")
        """,
        'App(timezone="Europe/Berlin")',
    )
    text = site.run("check").stdout
    assert text.startswith("OK: 4 tasks") and "\n  nightly: 02:30 " in text
    assert "No task is affected" in text and "Tokyo" not in text
    changes = site.json("check")["clock_changes"]
    assert {change["timezone"]: list(change["effects"]) for change in changes} == {
        "Europe/Berlin": ["nightly"],
        "America/New_York": [],
    }
    assert site.notes() == [] and not site.state.exists()


def test_check_reports_every_mistake_with_its_line(site):
    site.write("""
        @app.schedule
        def tasks(schedule):
            schedule.call(print).daily_at("25:00").name("late")
            schedule.call(print).name("never")
    """)
    lines = (site.folder / "app.py").read_text().split("\n")
    number = next(n for n, line in enumerate(lines, 1) if "25:00" in line)
    message = site.refuses("check")
    assert f"app.py:{number}: task 'late'" in message
    assert f"app.py:{number + 1}: task 'never'" in message


@pytest.mark.slow
def test_check_warns_of_a_paused_task_that_vanished(site):
    site.write('app.schedule(lambda s: s.call(print).daily().name("old"))')
    site.run("schedule:pause", "old")
    site.write('app.schedule(lambda s: s.call(print).daily().name("new"))')
    text = site.run("check").stdout
    assert "Warning:" in text and "old" in text and "No clock change" in text


def test_init_writes_a_valid_app_and_never_overwrites_one(site):
    assert "nexrun serve" in site.run("init").stdout
    assert site.json("check")["tasks"] == 3
    (site.folder / "app.py").write_text("mine")
    assert "exists" in site.refuses("init")
    assert (site.folder / "app.py").read_text() == "mine"


def test_init_takes_a_folder_and_says_how_to_start_from_here(site):
    (site.folder / "my jobs").mkdir()
    assert "nexrun --app 'my jobs/app.py' serve" in site.run("init", "my jobs").stdout
    assert site.run("--app", "my jobs/app.py", "greet", "you").stdout == "Hello, you!\n"


@pytest.mark.parametrize(
    ("file", "cause"),
    [("jobs", "end in .py"), ("sched.py", "would hide"), ("nowhere/app.py", "cannot write")],
)
def test_init_refuses_a_file_that_could_not_be_served(site, file, cause):
    assert cause in site.refuses("init", file)
    assert list(site.folder.iterdir()) == []
