"""The "when" and "narrowed by" words. Each chain is written as a user would write it."""

import os
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from enum import IntEnum
from itertools import permutations
from zoneinfo import ZoneInfo

import pytest

from nexrun import Schedule
from nexrun.tasks.builder import collect
from nexrun.tasks.frequencies import FrequencyOptions
from nexrun.triggers.describe import describe
from nexrun.triggers.trigger import AtStart

MONDAY = datetime(2027, 1, 4, tzinfo=UTC)
PythonDay = IntEnum("PythonDay", {"MONDAY": 0})
STEPS = {
    "every_second": 1,
    "every_two_seconds": 2,
    "every_five_seconds": 5,
    "every_ten_seconds": 10,
    "every_fifteen_seconds": 15,
    "every_twenty_seconds": 20,
    "every_thirty_seconds": 30,
    "every_minute": 60,
    "every_two_minutes": 120,
    "every_three_minutes": 180,
    "every_four_minutes": 240,
    "every_five_minutes": 300,
    "every_ten_minutes": 600,
    "every_fifteen_minutes": 900,
    "every_thirty_minutes": 1800,
    "hourly": 3600,
    "every_two_hours": 2 * 3600,
    "every_three_hours": 3 * 3600,
    "every_four_hours": 4 * 3600,
    "every_six_hours": 6 * 3600,
    "daily": 24 * 3600,
}
# The first slots after Monday 4 January 2027, 00:00. A | follows the last slot of all.
SLOTS = {
    'every("7d")': "01-07 00:00, 01-14 00:00",
    "every(timedelta(minutes=90))": "01-04 01:30, 01-04 03:00",
    "hourly_at(17)": "01-04 00:17, 01-04 01:17",
    "hourly_at([45, 15])": "01-04 00:15, 01-04 00:45, 01-04 01:15",
    "every_six_hours(5)": "01-04 00:05, 01-04 06:05",
    "every_odd_hour()": "01-04 01:00, 01-04 03:00",
    'daily_at("2:30 PM")': "01-04 14:30, 01-05 14:30",
    'daily_at(time(9), "8am")': "01-04 08:00, 01-04 09:00",
    "twice_daily()": "01-04 01:00, 01-04 13:00, 01-05 01:00",
    'twice_daily(6, "18:30")': "01-04 06:00, 01-04 18:30",
    "weekly()": "01-10 00:00, 01-17 00:00",
    'weekly_on(2, "8:00")': "01-05 08:00, 01-12 08:00",
    'weekly_on(["Fri", "tuesday"]).at("6pm")': "01-05 18:00, 01-08 18:00",
    "monthly()": "02-01 00:00, 03-01 00:00",
    'monthly_on(31, "15:00")': "01-31 15:00, 02-28 15:00, 03-31 15:00, 04-30 15:00",
    "twice_monthly()": "01-16 00:00, 02-01 00:00",
    'twice_monthly(29, 30, "1:00")': "01-29 01:00, 01-30 01:00, 02-28 01:00, 03-29 01:00",
    'last_day_of_month("23:00")': "01-31 23:00, 02-28 23:00",
    "quarterly()": "04-01 00:00, 07-01 00:00, 10-01 00:00",
    'quarterly_on(31, "14:00")': "01-31 14:00, 04-30 14:00, 07-31 14:00",
    "yearly()": "2028-01-01 00:00, 2029-01-01 00:00",
    'yearly_on("feb", 29, "17:00")': "02-28 17:00, 2028-02-29 17:00",
    'cron("5 4 * * sun")': "01-10 04:05",
    'once_at("2027-03-01 14:30")': "03-01 14:30|",
    'once_at(datetime(2027, 3, 1, tzinfo=ZoneInfo("Asia/Tokyo")))': "02-28 15:00|",
    'once_at("2027-03-28 02:30").timezone("Europe/Berlin")': "03-28 03:00|",
    'once_at("2020-01-01")': "|",
    "at_start()": "|",
    "on_demand()": "|",
    'follows("other")': "|",
    'weekly().mondays().at("13:00")': "01-04 13:00, 01-11 13:00",
    'monthly().at("9:00").at("8:00")': "02-01 08:00, 02-01 09:00",
    "daily().mondays().fridays()": "01-08 00:00, 01-11 00:00",
    "daily().tuesdays().thursdays()": "01-05 00:00, 01-07 00:00, 01-12 00:00",
    "daily().wednesdays().saturdays()": "01-06 00:00, 01-09 00:00, 01-13 00:00",
    "daily().sundays()": "01-10 00:00, 01-17 00:00",
    "daily().weekdays()": "01-05 00:00, 01-06 00:00, 01-07 00:00, 01-08 00:00, 01-11 00:00",
    "daily().weekends()": "01-09 00:00, 01-10 00:00, 01-16 00:00",
    'daily().days(7, "WED")': "01-06 00:00, 01-10 00:00",
    'daily().days("sat - mon")': "01-09 00:00, 01-10 00:00, 01-11 00:00, 01-16 00:00",
    "daily().days(iter([2]))": "01-05 00:00, 01-12 00:00",
    "daily().days(PythonDay.MONDAY)": "01-11 00:00",
    "monthly().mondays()": "02-01 00:00, 03-01 00:00, 11-01 00:00",
    'cron("0 0 13 * *").fridays()': "08-13 00:00",
    'hourly().between("9:00", "10:00")': "01-04 09:00, 01-04 10:00, 01-05 09:00",
    'hourly().between("23:00", "1:00")': "01-04 01:00, 01-04 23:00, 01-05 00:00",
    'hourly().between("3am", "3am").between("5am", "5am")': "01-04 03:00, 01-04 05:00",
    'hourly().unless_between("1:00", "22:00")': "01-04 23:00, 01-05 00:00, 01-05 23:00",
    'every("1h").unless_between("23:00", "4:00")': "01-04 05:00",
    'hourly().between("1am", "4am").unless_between("2am", "3am")': "01-04 01:00, 01-04 04:00",
    'daily().starting("2027-02-01")': "02-01 00:00, 02-02 00:00",
    'daily_at("noon").until(date(2027, 1, 5))': "01-04 12:00, 01-05 12:00|",
    'hourly().until("2027-01-04 02:00")': "01-04 01:00, 01-04 02:00|",
    'daily().starting("2020-01-01").until("2020-02-01")': "|",
    'hourly().timezone("Asia/Kathmandu")': "01-04 06:00",
    'every("1h").timezone("Asia/Kathmandu")': "01-04 06:45",
    'daily().timezone("america/new york")': "01-04 00:00",
}
NAMES = {"date": date, "datetime": datetime, "time": time, "timedelta": timedelta}


def chained(schedule, chain):
    names = {"task": schedule.call(print), "ZoneInfo": ZoneInfo, "PythonDay": PythonDay}
    return eval(f"task.{chain}", NAMES | names)


def test_every_frequency_word_is_covered():
    covered = {chain.partition("(")[0] for chain in SLOTS} | set(STEPS)
    assert covered == {word for word in vars(FrequencyOptions) if not word.startswith("_")}


@pytest.mark.parametrize(("word", "seconds"), STEPS.items())
def test_steps(word, seconds):
    slots = chained(Schedule(UTC), f"{word}()").upcoming(MONDAY, 70)
    assert slots == [MONDAY + timedelta(seconds=seconds * n) for n in range(1, 71)]


@pytest.mark.parametrize(("chain", "slots"), SLOTS.items())
def test_slots(chain, slots):
    expected = [slot for slot in slots.rstrip("|").split(", ") if slot]
    found = chained(Schedule(UTC), chain).upcoming(MONDAY, len(expected) + slots.endswith("|"))
    assert [f"{slot:%F %R}".removeprefix("2027-") for slot in found] == expected


def test_milliseconds_count_from_the_epoch():
    slots = Schedule(UTC).call(print).every("250ms").upcoming(MONDAY.replace(microsecond=1), 2)
    assert [slot.microsecond for slot in slots] == [250_000, 500_000]


def test_both_passes_of_a_repeated_hour_can_be_named(build):
    first = datetime(2027, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    early = build(lambda schedule: schedule.call(print).once_at(first))
    late = build(lambda schedule: schedule.call(print).once_at(first.replace(fold=1)))
    assert late.trigger.after(0) - early.trigger.after(0) == 3_600_000


def test_at_start(build):
    assert build(lambda schedule: schedule.call(print).at_start()).trigger == AtStart()


@pytest.mark.parametrize(
    "words",
    [
        ["weekly()", "mondays()", "fridays()", 'at("13:00")', 'timezone("Asia/Tokyo")'],
        ["hourly()", 'spread("9m")', 'name("n")', 'until("2030-01-01")', 'between("1am", "9am")'],
        ["daily()", 'lock("b")', 'lock("a")', 'at("2:00")', 'at("1:00")'],
    ],
)
def test_the_order_of_a_chain_never_matters(build, words):
    chains = [".".join(order) for order in permutations(words)]
    first, *others = [build(lambda s, chain=chain: chained(s, chain)) for chain in chains]
    assert all(task == first for task in others)


def test_spread_is_stable_and_even():
    def define(schedule):
        for number in range(600):
            schedule.call(print).name(f"tenant-{number}").hourly().spread("10m")

    offsets = [task.trigger.after(-1) for task in collect(define, UTC)]
    # Pinned: another formula would move every user's slots at an upgrade.
    assert offsets[:2] == [195_129, 421_366]
    each_minute = [sum(offset // 60_000 == minute for offset in offsets) for minute in range(10)]
    assert sum(each_minute) == 600
    assert min(each_minute) > 35


def test_equal_schedules_share_one_trigger():
    def define(schedule):
        schedule.call(print).name("a").daily_at("2:00")
        schedule.call(print).name("b").daily().at("2am")
        schedule.call(print).name("c").cron("0 2 * * *")
        schedule.call(print).name("d").cron("0 3 * * *")

    assert len({task.trigger for task in collect(define, UTC)}) == 2


def test_the_zone_is_the_tasks_else_the_apps():
    def define(schedule):
        schedule.call(print).name("a").daily()
        schedule.call(print).name("b").daily().timezone("Asia/Tokyo")

    zones = [str(task.zone) for task in collect(define, ZoneInfo("Europe/Berlin"))]
    assert zones == ["Europe/Berlin", "Asia/Tokyo"]


def test_the_machines_zone_works_without_system_zone_files():
    script = """
import sys, zoneinfo
from datetime import datetime
from nexrun import Schedule
assert zoneinfo.TZPATH == ()
task = Schedule().call(print).daily_at("2:00")
print(*task.upcoming(datetime(2027, 3, 28)))
print(*task.timezone("asia/kathmandu").upcoming(datetime(2027, 3, 28)))
assert "gevent" not in sys.modules
"""
    env = os.environ | {"PYTHONTZPATH": "", "TZ": "Europe/Berlin"}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert output.splitlines() == ["2027-03-28 03:00:00+02:00", "2027-03-28 02:00:00+05:45"]


@pytest.mark.parametrize(
    ("chain", "english"),
    [
        ("every(90)", "Every 90 seconds"),
        ("every_minute()", "Every minute"),
        ("hourly_at(5, 35).weekdays()", "Every hour at :05 and :35, on weekdays"),
        ('weekly().fridays().mondays().at("1pm")', "Every Monday and Friday at 13:00"),
        ("monthly_on(31)", "On day 31 of every month at 00:00"),
        ('hourly().unless_between("10pm", "6am")', "Every hour, not between 22:00 and 06:00"),
        ('daily().until("2028-01-01")', "Every day at 00:00, until 2028-01-01"),
        ('once_at("2027-03-01 14:30")', "Once, at 2027-03-01 14:30"),
        ("at_start()", "When the daemon starts"),
        ('cron("0 0 */10 * *")', "At 00:00, on day 1, 11, 21, and 31 of the month"),
        ('cron("*/25 * * * *")', "At 0, 25, and 50 minutes past the hour"),
        ('cron("0 9 * * monday-friday")', "At 09:00, Monday through Friday"),
        ('cron("0 5 1 * mon")', "At 05:00, on day 1 of the month, or on Monday"),
        ('cron("0 5 1 * */7")', "At 05:00, on day 1 of the month, only on Sunday"),
    ],
)
def test_english(build, chain, english):
    assert describe(build(lambda schedule: chained(schedule, chain)).timing) == english
