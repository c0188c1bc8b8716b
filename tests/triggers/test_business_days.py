import random
import sys
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from nexrun import App, Schedule, ScheduleError
from nexrun.protocol.codec import HEADER, decode, encode
from nexrun.protocol.messages import AddTasks
from nexrun.tasks import calendars
from nexrun.tasks.spec import specs_of
from nexrun.testing import simulate
from nexrun.triggers.describe import describe
from nexrun.triggers.fingerprint import fingerprint, from_json, to_json
from nexrun.triggers.zones import to_instant
from tests.scheduler.rig import Rig

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
DAY = timedelta(days=1)
FREQUENCIES = [
    (lambda task: task.daily(), lambda day: True),
    (lambda task: task.weekly_on("sat"), lambda day: day.weekday() == 5),
    (lambda task: task.weekly().mondays().fridays(), lambda day: day.weekday() in (0, 4)),
    (lambda task: task.monthly(), lambda day: day.day == 1),
    (lambda task: task.twice_monthly(25, 26), lambda day: day.day in (25, 26)),
    (lambda task: task.last_day_of_month(), lambda day: (day + DAY).day == 1),
]


def job():
    return Schedule().call(print).timezone("UTC")


def dates(task, after, count):
    return [str(slot.date()) for slot in task.upcoming(datetime.fromisoformat(after), count)]


def working_days(name):
    import holidays

    if name is None:
        return lambda day: day.weekday() < 5
    code, _, part = name.partition("-")
    make = holidays.financial_holidays if code == "NYSE" else holidays.country_holidays
    return make(code, subdiv=part or None).is_working_day


@pytest.mark.parametrize("roll", [None, "forward", "backward"])
@pytest.mark.parametrize("name", [None, "US", "DE-BY", "NYSE", "IL", "CN", "AE", "JP"])
def test_slots_agree_with_a_walk_from_day_to_day(name, roll):
    """Israel's weekend is Friday and Saturday; China works on some; the Emirates moved theirs."""
    chance, works = random.Random(f"{name} {roll}"), working_days(name)
    for frequency, matches in FREQUENCIES:
        zone = ZoneInfo(chance.choice(["Europe/Berlin", "America/New_York", "Pacific/Auckland"]))
        first = date(chance.randrange(2019, 2031), 1, 1) + chance.randrange(365) * DAY
        days = [first + n * DAY for n in range(-60, 460)]
        closed = {days[n] + k * DAY for n in chance.sample(range(500), 6) for k in range(n % 9)}
        at, expected = time(chance.choice([0, 9, 23]), 30), set()
        for day in filter(matches, days):
            while roll and (day in closed or not works(day)):
                day += DAY if roll == "forward" else -DAY
            if day not in closed and works(day) and first <= day < first + 400 * DAY:
                expected.add(to_instant(datetime.combine(day, at), zone))
        task = frequency(Schedule().call(print)).at(at).timezone(zone)
        try:
            trigger = task.business_days(name, closed=closed, roll=roll)._build().trigger
        except ScheduleError as error:
            assert "would never run" in str(error) and not expected
            continue
        after, through = (
            to_instant(datetime.combine(day, time()), zone) - 1
            for day in (first, first + 400 * DAY)
        )
        assert list(trigger.slots(after, through)) == sorted(expected)
        assert trigger.count(after, through) == len(expected)
        assert trigger.latest(after, through) == max(expected, default=None)
        for probe in (chance.randrange(after, through) for _ in range(10)):
            found = trigger.after(probe)
            assert found == min((slot for slot in expected if slot > probe), default=found)


def test_some_known_dates():
    payroll = job().last_day_of_month("18:00").business_days("US", roll="backward")
    assert dates(payroll, "2027-05-01", 3) == ["2027-05-28", "2027-06-30", "2027-07-30"]
    assert dates(job().daily().business_days("DE-BY"), "2027-01-04", 2) == [
        "2027-01-05",
        "2027-01-07",
    ]
    assert dates(job().daily().business_days("DE"), "2027-01-05", 1) == ["2027-01-06"]
    assert dates(job().daily().business_days("NYSE"), "2027-03-25", 1) == ["2027-03-29"]
    hourly = job().every("12h").business_days(closed="2027-01-11", roll="forward")
    assert dates(hourly, "2027-01-08 13:00", 3) == ["2027-01-12", "2027-01-12", "2027-01-13"]
    for roll, day in (("forward", "2027-12-27"), ("backward", "2027-12-23")):
        once = job().once_at("2027-12-25 09:00").business_days("US", roll=roll)
        assert dates(once, "2027-01-01", 2) == [day]


@pytest.mark.parametrize("name", ["de-by", " DE_BY ", "DEU/BY", "DE-Bayern"])
def test_other_spellings_are_the_same_schedule(name):
    closed = ["2027/12/24", datetime(2027, 12, 31)]
    task = job().daily().business_days(name, closed=closed, roll=" Forwards")._build()
    assert fingerprint(task.trigger) == "8b7180ef5eff430e"
    assert describe(task.timing) == (
        "Every day at 00:00, or the next business day (DE-BY, 2 closed days)"
    )


def test_new_holidays_are_no_new_schedule_and_reach_the_scheduler():
    task = job().daily().business_days("US", closed=["2027-03-01"])._build()
    rule = task.trigger.days.rule
    newer = replace(rule, calendar=replace(rule.calendar, flags=b"\1" * 40_000))
    changed = replace(task.trigger, days=replace(task.trigger.days, rule=newer))
    assert changed != task.trigger and fingerprint(changed) == fingerprint(task.trigger)
    assert from_json(to_json(changed), fingerprint(changed), rule.calendar) == task.trigger
    message = encode(AddTasks(specs_of([task], lambda _: None)))
    [spec] = decode(HEADER.unpack_from(message)[1], message[HEADER.size :]).tasks
    assert spec.trigger == task.trigger


@pytest.mark.parametrize(
    ("name", "after", "count", "known"),
    [
        ("US", "2101-03-01", 1, "to 2100-12-31"),
        ("US", "2100-12-01", 40, "to 2100-12-31"),
        ("DE", "1985-01-01", 1, "from 1991-01-01"),
        ("IN", "2036-01-05", 1, "from 2001-01-01 to 2035-12-31"),
    ],
)
def test_a_date_beyond_the_calendar_is_an_error(name, after, count, known):
    with pytest.raises(ScheduleError, match=f"calendar '{name}' knows working days only.*{known}"):
        dates(job().daily().business_days(name), after, count)


def test_a_schedule_that_ends_within_its_calendar_just_ends():
    assert dates(job().daily().business_days("US").until("2027-01-05"), "2027-01-04", 5) == [
        "2027-01-05"
    ]


def test_a_simulation_does_not_go_beyond_the_calendar():
    app = App(timezone="UTC")
    app.schedule(lambda schedule: schedule.call(int).daily().business_days("US"))
    with simulate(app, "2100-12-20") as sim:
        sim.advance("5d")
        assert len(sim.runs()) == 3
        with pytest.raises(ScheduleError, match="knows working days only"):
            sim.advance("30d")


def test_a_daemon_whose_calendar_runs_out_says_so(tmp_path, monkeypatch):
    known = calendars._calendar("US")
    short = replace(known, flags=known.flags[: date(2027, 1, 16).toordinal() - 719_163])
    monkeypatch.setattr(calendars, "_calendar", lambda _: short)
    rig = Rig(tmp_path, lambda task: task("job").hourly().business_days("US"))
    rig.receivers["mail"] = []
    daemon = rig.serve()
    rig.advance(1)
    daemon.stop()
    rig.clock.stall(4 * 86_400)
    rig.serve()
    rig.advance(3700)
    assert not rig.slots("job") and rig.titles()[-1] == "job is failing"
    assert "only from 1970-01-01 to 2027-01-15" in rig.receivers["mail"][-1][1].body


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda t: t.daily().business_days("Germany"), 'unknown calendar.*country ."US"'),
        (lambda t: t.daily().business_days("NYS"), "Did you mean '(NYSE|XNYS)'"),
        (lambda t: t.daily().business_days(""), "unknown calendar"),
        (lambda t: t.daily().business_days("DE-XX"), "no subdivision 'XX'; it has BB, BE"),
        (lambda t: t.daily().business_days(["US"]), "the calendar is a country"),
        (lambda t: t.daily().business_days(roll="next"), "roll= is 'forward'"),
        (lambda t: t.daily().business_days(closed=["24.12.2027"]), "write the year first"),
        (lambda t: t.daily().business_days(closed=["2027-12-24 12:00"]), "takes whole days"),
        (lambda t: t.daily().sundays().business_days("US"), "would never run.*business_days"),
        (lambda t: t.once_at("2027-12-25").business_days(), "would never run"),
        (lambda t: t.once_at("2200-01-01").business_days("US"), "knows working days only"),
        (lambda t: t.daily().starting("2200-01-01").business_days("US"), "knows working days only"),
        (lambda t: t.every("7d").business_days(roll="forward"), "divides 24 hours"),
        (lambda t: t.daily().business_days("US").business_days("DE"), "given twice"),
    ],
)
def test_mistakes(define, message):
    with pytest.raises(ScheduleError, match=message):
        define(job())._build()


def test_without_the_extra_only_a_calendar_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "holidays", None)
    assert dates(job().daily().business_days(), "2027-01-08", 1) == ["2027-01-11"]
    with pytest.raises(ScheduleError, match="needs the 'holidays' extra"):
        job().daily().business_days("FR")._build()
