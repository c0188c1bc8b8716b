"""Triggers against a walk through every minute, which shares no code with them."""

import calendar
import random
from datetime import UTC, date, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import pytest

from nexrun import Schedule, ScheduleError
from nexrun.tasks.builder import collect
from nexrun.triggers.zones import next_change

MINUTE = timedelta(minutes=1)
# A day on which the zone's clocks change.
CHANGES = [
    ("Europe/Berlin", "2027-03-28"),
    ("Europe/Berlin", "2027-10-31"),
    ("Australia/Lord_Howe", "2026-10-04"),  # by half an hour
    ("Australia/Lord_Howe", "2027-04-04"),
    ("Pacific/Apia", "2011-12-30"),  # the whole day is missing
    ("Pacific/Kwajalein", "1993-08-21"),
    ("America/Sao_Paulo", "2017-10-15"),  # no midnight
    ("America/Sao_Paulo", "2018-02-18"),
    ("America/Havana", "2026-03-08"),
    ("America/Havana", "2026-11-01"),  # two midnights
    ("America/St_Johns", "2006-10-29"),  # from 00:01 back into yesterday
    ("Asia/Kathmandu", "1986-01-01"),  # by a quarter of an hour
    ("America/Nuuk", "2025-03-30"),  # from 23:00 into tomorrow
    ("Antarctica/Troll", "2026-10-25"),  # by two hours
    ("Pacific/Chatham", "2027-04-04"),
    ("Europe/Dublin", "2027-03-28"),
]
each_change = pytest.mark.parametrize(("zone", "day"), CHANGES)


@cache
def minutes_around(zone, day):
    """Each minute as (instant, wall time, the wall times that are reached for the first time)."""
    start = datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=2)
    walls = [(start + n * MINUTE).astimezone(ZoneInfo(zone)) for n in range(5 * 1440)]
    assert walls[0].utcoffset() != walls[-1].utcoffset()
    minutes, reached = [], walls[0].replace(tzinfo=None) - MINUTE
    for moment in walls:
        wall, new = moment.replace(tzinfo=None), []
        while reached < wall:
            reached += MINUTE
            new.append(reached)
        minutes.append((int(moment.timestamp()) * 1000, wall, new))
    return minutes


def random_field(rng, low, high, near):
    """A field's text and, worked out apart from the text, its values."""
    everything = list(range(low, high + 1))
    if rng.random() < 0.35:
        step = rng.choice([1, 1, 1, 2, 3, 7, 15])
        return "*" if step == 1 else f"*/{step}", set(everything[::step])
    texts, values = [], set()
    for _ in range(rng.randint(1, 3)):
        first, last, step = rng.choice(near), rng.choice(everything), rng.choice([1, 1, 2, 5])
        if rng.random() < 0.5:
            texts.append(str(first))
            values.add(first)
        else:
            ring = (everything * 2)[first - low :]
            texts.append(f"{first}-{last}" + f"/{step}" * (step > 1))
            values.update(ring[: ring.index(last) + 1 : step])
    return ",".join(texts), values


def random_days(rng, near):
    """The three day fields, and a test for a date."""
    date_text, dates = random_field(rng, 1, 31, [day.day for day in near])
    month_text, months = random_field(rng, 1, 12, [day.month for day in near])
    weekday_text, weekdays = random_field(rng, 0, 6, [day.isoweekday() % 7 for day in near])
    if last_date := rng.random() < 0.2:
        date_text += ",L"
    special, week = rng.choice(near).isoweekday() % 7, rng.choice([0, 0, 0, 0, 1, 2, 4, 5, "L"])
    if week:
        weekday_text += f",{special}L" if week == "L" else f",{special}#{week}"

    @cache
    def matches(day):
        left = calendar.monthrange(day.year, day.month)[1] - day.day
        weekday = day.isoweekday() % 7
        in_week = left < 7 if week == "L" else (day.day + 6) // 7 == week
        by_date = day.day in dates or (last_date and left == 0)
        by_weekday = weekday in weekdays or (weekday == special and in_week)
        both = date_text[0] == "*" or weekday_text[0] == "*"
        return day.month in months and (all if both else any)([by_date, by_weekday])

    return f"{date_text} {month_text} {weekday_text}", matches


def trigger_of(chain, zone):
    try:
        return collect(lambda schedule: chain(schedule.call(print)), ZoneInfo(zone))[0].trigger
    except ScheduleError as error:
        assert "never" in str(error)
        return None


def compare(rng, trigger, expected, first, last):
    if trigger is None:
        assert expected == []
        return
    assert list(trigger.slots(first - 1, last)) == expected
    edges = [slot + nudge for slot in expected for nudge in (-1, 0, 1) if first < slot < last]
    for _ in range(6):
        points = [rng.randint(first, last), rng.randint(first, last)]
        after, through = rng.sample(points + rng.sample(edges, min(2, len(edges))), 2)
        inside = [slot for slot in expected if after < slot <= through]
        assert trigger.count(after, through) == len(inside)
        assert trigger.latest(after, through) == max(inside, default=None)
        if inside:
            assert trigger.after(after) == inside[0]
    assert trigger.count(first - 1, last) == len(expected)


def walk_cron(rng, zone, day):
    minutes = minutes_around(zone, day)
    near = [date.fromisoformat(day) + timedelta(days=n) for n in (-1, 0, 0, 1)]
    minute_text, in_minutes = random_field(rng, 0, 59, [0, 0, 1, 14, 15, 30, 45, 59])
    hour_text, in_hours = random_field(rng, 0, 23, [23, 0, 1, 2, 2, 3])
    day_text, in_days = random_days(rng, near)
    fixed = minute_text[0] != "*" and hour_text[0] != "*"
    expected = {
        instant
        for instant, wall, new in minutes
        for time in (new if fixed else (wall,))
        if time.minute in in_minutes and time.hour in in_hours and in_days(time.date())
    }
    trigger = trigger_of(lambda task: task.cron(f"{minute_text} {hour_text} {day_text}"), zone)
    compare(rng, trigger, sorted(expected), minutes[0][0], minutes[-1][0])
    return len(expected)


@each_change
def test_cron_agrees_with_a_walk(zone, day):
    rng = random.Random(zone + day)
    assert sum(walk_cron(rng, zone, day) for _ in range(25)) > 0


def walk_interval(rng, zone, day):
    minutes = minutes_around(zone, day)
    period = rng.choice([7, 10, 30, 45, 60, 300])
    weekdays = rng.sample(range(7), rng.choice([3, 7]))
    opens, closes = (rng.choice([23, 0, 1, 2, 3, 12]) * 60 + rng.choice([0, 30]) for _ in "ab")
    word = rng.choice(["between", "unless_between"])
    expected = [
        instant
        for instant, wall, _ in minutes
        if instant % (period * 60_000) == 0
        and wall.isoweekday() % 7 in weekdays
        and ((wall.hour * 60 + wall.minute - opens) % 1440 <= (closes - opens) % 1440)
        == (word == "between")
    ]
    window = [f"{time // 60}:{time % 60:02}" for time in (opens, closes)]
    trigger = trigger_of(
        lambda task: getattr(task.every(period * 60).days(weekdays), word)(*window), zone
    )
    compare(rng, trigger, expected, minutes[0][0], minutes[-1][0])
    return len(expected)


@each_change
def test_narrowed_interval_agrees_with_a_walk(zone, day):
    rng = random.Random(zone + day)
    assert sum(walk_interval(rng, zone, day) for _ in range(8)) > 0


def walk_days(rng):
    days = [date(2027, 1, 1) + timedelta(days=n) for n in range(500)]
    noons = [calendar.timegm(day.timetuple()) * 1000 + 12 * 3_600_000 for day in days]
    text, matches = random_days(rng, rng.sample(days, 3))
    weekdays = rng.sample(range(7), rng.choice([1, 2, 7]))
    expected = [
        noon
        for noon, day in zip(noons, days, strict=True)
        if matches(day) and day.isoweekday() % 7 in weekdays
    ]
    trigger = trigger_of(lambda task: task.cron(f"0 12 {text}").days(weekdays), "UTC")
    compare(rng, trigger, expected, noons[0], noons[-1])
    return len(expected)


def test_days_agree_with_a_walk_through_the_calendar():
    rng = random.Random(1)
    assert sum(walk_days(rng) for _ in range(60)) > 0


@pytest.mark.parametrize(
    "chain",
    [
        lambda task: task.every("7m"),
        lambda task: task.hourly().spread("50m"),
        lambda task: task.every("1h").starting("2027-10-30 12:00").until("2027-10-31"),
        lambda task: task.daily_at("2:30").spread("3h").until("2027-11-01"),
        lambda task: task.once_at("2027-10-31 02:30"),
    ],
)
def test_count_and_latest_agree_with_enumeration(chain):
    minutes = minutes_around("Europe/Berlin", "2027-10-31")
    first, last = minutes[0][0], minutes[-1][0]
    trigger = trigger_of(chain, "Europe/Berlin")
    slots = list(trigger.slots(first - 1, last))
    assert slots
    for seed in range(10):
        compare(random.Random(seed), trigger, slots, first, last)


def test_a_long_outage_is_counted_without_visiting_each_slot():
    trigger = trigger_of(lambda task: task.every("1ms").weekdays(), "UTC")
    monday, week = 4 * 86_400_000, 7 * 86_400_000
    assert trigger.count(monday - 1, monday + 52 * week - 1) == 52 * 5 * 86_400_000
    assert trigger.latest(0, monday + 52 * week - 1) == monday + 52 * week - 2 * 86_400_000 - 1


@pytest.mark.parametrize(
    ("after", "slots"),
    [
        ("2027-03-27", ["03-27T02:00:00+01:00", "03-28T03:00:00+02:00", "03-29T02:00:00+02:00"]),
        ("2027-10-30", ["10-30T02:00:00+02:00", "10-31T02:00:00+02:00", "11-01T02:00:00+01:00"]),
        ("2027-10-31T02:00+02:00", ["11-01T02:00:00+01:00"]),
        ("2027-10-31T02:59:59+02:00", ["11-01T02:00:00+01:00"]),
    ],
)
def test_two_in_berlin_runs_once_on_both_days(after, slots):
    task = Schedule().call(print).daily_at("02:00").timezone("Europe/Berlin")
    found = task.upcoming(datetime.fromisoformat(after), len(slots))
    assert [slot.isoformat()[5:] for slot in found] == slots


def test_a_day_that_comes_back_after_midnight_is_not_passed_over():
    task = Schedule().call(print).cron("*/30 23 28 10 *").timezone("America/St_Johns")
    (slot,) = task.upcoming(datetime.fromisoformat("2006-10-29T00:00:30-02:30"))
    assert slot.isoformat() == "2006-10-28T23:30:00-03:30"


def test_next_change():
    january = int(datetime(2027, 1, 1, tzinfo=UTC).timestamp()) * 1000
    change = next_change(ZoneInfo("Europe/Berlin"), january)
    assert datetime.fromtimestamp(change.start / 1000, UTC) == datetime(2027, 3, 28, 1, tzinfo=UTC)
    assert (change.offset_before, change.offset) == (3_600_000, 7_200_000)
    assert next_change(ZoneInfo("Asia/Tokyo"), january) is None
