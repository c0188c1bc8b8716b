"""Durations, times, moments and zones; and that no input gives anything but a clean refusal."""

import random
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nexrun import ScheduleError
from nexrun.tasks.builder import collect
from nexrun.triggers.cron import parse_cron
from nexrun.triggers.describe import describe
from nexrun.triggers.durations import format_duration, parse_duration
from nexrun.triggers.times import clock_text, iso, parse_moment, parse_relative, parse_time
from nexrun.triggers.zones import parse_zone, stored_zone

BERLIN = ZoneInfo("Europe/Berlin")
NOW = int(datetime(2027, 1, 4, 12, tzinfo=BERLIN).timestamp()) * 1000


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (0.25, [0.25, "250ms", ".25", "0.25 s"]),
        (300, [300, "300", "5m", " 5 Min ", timedelta(minutes=5)]),
        (5400, ["1h30m", "1.5h", "1 hour, 30 minutes", "1 hour and 30 mins"]),
        (1209600, ["2w", "14 days"]),
    ],
)
def test_durations(seconds, spellings):
    assert {parse_duration(spelling) for spelling in spellings} == {seconds}


@pytest.mark.parametrize(
    "value",
    [0, -1, True, None, float("nan"), 1e99, 10**400, "", "m", "-5m", "1h30", "1 month", "1,5h"],
    ids=lambda value: repr(value)[:12],
)
def test_not_durations(value):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(value)


def test_brief():
    found = [
        format_duration(seconds) for seconds in (0.0004, 0.25, 0.9999, 1.5, 59.99, 7500, 90000)
    ]
    assert found == ["0.4ms", "250ms", "1s", "1.5s", "1m", "2h5m", "1d1h"]


@pytest.mark.parametrize(
    ("clock", "spellings"),
    [
        ("02:00", ["2:00", "02:00", "2am", time(2)]),
        ("02:00:30", ["02:00:30"]),
        ("14:30", ["14:30", "2:30 PM", "2:30\u202fp.m.", "14h30"]),
        ("00:00", ["12am", "midnight"]),
        ("12:00", ["12pm", "Noon"]),
    ],
)
def test_times(clock, spellings):
    assert {clock_text(parse_time(spelling)) for spelling in spellings} == {clock}


@pytest.mark.parametrize("value", ["24:00", "2:60", "13pm", "0am", "2", "2:5", "", 2, None])
def test_not_times(value):
    with pytest.raises(ValueError, match="not a time of day"):
        parse_time(value)


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2027-03-01", date(2027, 3, 1)),
        ("2027/3/1 2pm", datetime(2027, 3, 1, 14)),
        ("2027-03-01T14:30+01:00", datetime(2027, 3, 1, 13, 30, tzinfo=UTC)),
        ("2027-03-01 14:30 utc", datetime(2027, 3, 1, 14, 30, tzinfo=UTC)),
    ],
)
def test_moments(text, moment):
    assert parse_moment(text) == moment


@pytest.mark.parametrize(
    ("text", "past", "moment"),
    [
        ("now", True, "01-04T12:00"),
        ("2h", True, "01-04T10:00"),
        ("1.5h", False, "01-04T13:30"),
        ("1h30m ago", False, "01-04T10:30"),
        ("14:00", True, "01-03T14:00"),
        ("9am", False, "01-05T09:00"),
        ("yesterday", True, "01-03T00:00"),
        ("tomorrow 2pm", False, "01-05T14:00"),
        ("2027-02-01 03:00", True, "02-01T03:00"),
        ("Yesterday at 2pm", True, "01-03T14:00"),
        ("14:09 UTC", True, "01-03T15:09"),
        ("2027-02-01 03:00 cet", True, "02-01T03:00"),
        ("2027-02-01 03:00 CEST", True, "02-01T02:00"),
        ("today 9:00 Asia/Tokyo", True, "01-04T01:00"),
    ],
)
def test_relative_moments(text, past, moment):
    assert iso(parse_relative(text, BERLIN, NOW, past=past), BERLIN) == f"2027-{moment}:00+01:00"


@pytest.mark.parametrize("zone", [BERLIN, UTC, timezone(timedelta(hours=-3, minutes=-30))])
def test_a_stored_zone_is_found_again(zone):
    assert iso(NOW, stored_zone(str(zone))) == iso(NOW, zone)


@pytest.mark.parametrize("name", ["", "Europe", "../UTC", "/UTC", "a\0", "\ud800", "__init__/x"])
def test_not_zones(name):
    with pytest.raises(ValueError, match="unknown time zone"):
        parse_zone(name)


@pytest.mark.parametrize(
    ("parse", "text", "limit"),
    [
        (parse_cron, "* * * * *", 1000),
        (parse_duration, "5m", 100),
        (parse_time, "2:00", 100),
        (parse_zone, "UTC", 100),
    ],
)
def test_size_limits(parse, text, limit):
    assert parse(text.ljust(limit)) == parse(text)
    for size in (limit + 1, 100_000):
        with pytest.raises(ValueError) as caught:
            parse(text.ljust(size))
        assert len(str(caught.value)) < 300


def accepted(chain, value):
    """Load and use a task. Python's own wording in a refusal means that a check is missing."""
    try:
        (task,) = collect(lambda schedule: chain(schedule.call(print), value), BERLIN)
    except ScheduleError as error:
        assert not any(leak in str(error) for leak in ("literal", "convert", "unpack", "range"))
        return False
    assert describe(task.timing)
    slot = task.trigger.after(NOW)
    assert slot is None or slot > NOW
    return True


PIECES = [*"0123456789*,-/#?L:.+TZ hms", "12", "30", "pm", "mon", "feb", "٣", "²", "\0", "\udc80"]
FUZZED = [
    (lambda t, v: t.cron(v), ["*/5 1-3 L,2 jan 1#2", "0 0 29 2 5L", "1,2 * 31 4-6/2 *"]),
    (lambda t, v: t.every(v), ["1h30m", "250ms", "1.5 days"]),
    (lambda t, v: t.daily_at(v), ["02:00:30", "2:30 pm"]),
    (lambda t, v: t.once_at(v), ["2027-03-01T14:30+01:00", "8999-12-31", "1970-01-01 2am"]),
    (lambda t, v: t.daily().days(v), ["mon-fri", "1,3/2"]),
]


def mutated(rng, samples):
    text = list(rng.choice(samples))
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(text))
        text[at : at + rng.randint(0, 2)] = rng.choices(PIECES, k=rng.randint(0, 2))
    return "".join(text)


@pytest.mark.parametrize(("chain", "samples"), FUZZED)
def test_near_misses_load_or_are_refused_cleanly(chain, samples):
    rng = random.Random(0)
    assert {accepted(chain, mutated(rng, samples)) for _ in range(1000)} == {True, False}


def test_near_misses_of_relative_moments():
    rng = random.Random(0)
    shown = []
    for _ in range(2000):
        text = mutated(rng, ["tomorrow 2pm", "90m ago", "14:00", "2027-03-01 14:30+01:00"])
        with suppress(ValueError):
            shown.append(iso(parse_relative(text, BERLIN, NOW, past=True), BERLIN))
    assert 0 < len(shown) < 2000


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.text()


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(SCALARS | st.lists(SCALARS) | st.timedeltas() | st.times() | st.datetimes())
def test_any_value_loads_or_is_refused_cleanly(value):
    for word in ("every", "cron", "daily_at", "hourly_at", "weekly_on", "monthly_on", "once_at"):
        accepted(lambda task, v, word=word: getattr(task, word)(v), value)
    for word in ("at", "until", "spread", "name", "lock", "retry", "keep", "ping", "environments"):
        accepted(lambda task, v, word=word: getattr(task.daily(), word)(v), value)
