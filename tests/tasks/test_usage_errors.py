"""Each mistake names the task, the user's file and line, the value and the mend."""

import sys
from datetime import UTC, time
from functools import partial
from itertools import count

import pytest

from nexrun import Job, Schedule, ScheduleError


def plain():
    pass


def two(a, b):
    pass


def generator():
    yield


async def async_generator():
    yield


class Fine(Job):
    def handle(self):
        pass


class Yields(Job):
    def handle(self):
        yield

    __call__ = handle


CHAINS = [
    (lambda t: t, "no frequency", ".daily()"),
    (lambda t: t.at("13:00").mondays(), "no frequency", ".daily()"),
    (lambda t: t.daily().hourly(), "daily() and hourly()", "keep one"),
    (lambda t: t.every_second().every_two_minutes(), "every_second() and every_two_min", "keep"),
    (lambda t: t.daily_at("25:00"), "'25:00'", '"13:00"'),
    (lambda t: t.daily_at(2), "2 is not a time", '"13:00"'),
    (lambda t: t.daily_at(time(2, tzinfo=UTC)), "carries a zone", ".timezone()"),
    (lambda t: t.daily_at("2:00").at("3:00"), "daily_at()", "drop .at()"),
    (lambda t: t.hourly().at("3:00"), "hourly()", "drop .at()"),
    (lambda t: t.daily().timezone("Europe/Berln"), "'Europe/Berln'", "'Europe/Berlin'?"),
    (lambda t: t.daily().timezone(2), "2 is not a time zone", "Europe/Berlin"),
    (lambda t: t.cron("0 0 30 2 *"), "'0 0 30 2 *'", "correct the day"),
    (lambda t: t.cron("61 * * * *"), "'61'", "minute must be from 0 to 59"),
    (lambda t: t.cron("*/0 * * * *"), "'0'", "1 or more"),
    (lambda t: t.cron("* * * * * *"), "6 fields", ".every("),
    (lambda t: t.cron("@dayly"), "'@dayly'", "'@daily'?"),
    (lambda t: t.cron("@reboot"), "@reboot", ".at_start()"),
    (lambda t: t.yearly_on(2, 30), "30 February", "choose a day"),
    (lambda t: t.monthly_on(32), "32", "from 1 to 31"),
    (lambda t: t.hourly_at(60), "60", "from 0 to 59"),
    (lambda t: t.hourly_at(count()), "10,000 values", "shorten"),
    (lambda t: t.daily().days("funday"), "'funday'", '"mon"'),
    (lambda t: t.daily().days("0 1"), "'0 1'", '"mon"'),
    (lambda t: t.daily().days([]), "empty list", "at least one"),
    (lambda t: t.weekly_on("mon").fridays(), "only Friday", "change a limit"),
    (lambda t: t.every("7d").mondays(), "only Monday", "change a limit"),
    (lambda t: t.daily().between("9am", "5pm"), "between 09:00 and 17:00", "change a limit"),
    (lambda t: t.once_at("2027-01-04").sundays(), "only Sunday", "change a limit"),
    (lambda t: t.yearly().starting("2027-02-01").until("2027-03-01"), "2027-03-01", "change"),
    (lambda t: t.daily().starting("2028-01-01").until("2027-01-01"), "2028-01-01", "swap"),
    (lambda t: t.once_at("01/02/2027"), "'01/02/2027'", "year first"),
    (lambda t: t.at_start().mondays(), "at_start()", ".when()"),
    (lambda t: t.every(0), "duration 0", "1 millisecond"),
    (lambda t: t.daily().timeout("5 parsecs"), "'5 parsecs'", '"5m"'),
    (lambda t: t.daily().timeout(1).timeout(2), "timeout is given twice", "keep one"),
    (lambda t: t.daily().without_overlapping("que"), "'que'", "'queue'?"),
    (lambda t: t.daily().retry(-1), "-1", "whole number"),
    (lambda t: t.daily().retry(1, on="OSError"), "'OSError'", "exception classes"),
    (lambda t: t.daily().keep(days=0), "not 0", "above 0"),
    (lambda t: t.daily().ping("a.test/x"), "URL", "https://"),
    (lambda t: t.daily().when(True), "True is not callable", "without calling it"),
    (lambda t: t.daily().after(two), "two", "no arguments, or one"),
    (lambda t: t.daily().name(" "), "' ' is not a name", "1 to 200"),
    (lambda t: t.daily().name("12"), "'12'", "add a word"),
    (lambda t: t.dayly(), ".dayly()", "'daily'?"),
    (lambda t: t.every_5_minutes(), ".every_5_minutes()", '.every("5m")'),
    (lambda t: t.every_twenty_minutes(), ".every_twenty_minutes()", '.every("20m")'),
    (lambda t: t.every_forty_five_seconds(), ".every_forty_five_seconds()", '.every("45s")'),
    (lambda t: t.every_fiv_minutes(), ".every_fiv_minutes()", "'every_five_minutes'?"),
    (lambda t: t.daily().timezone("CEST"), "'CEST'", 'a place, such as "Europe/Berlin"'),
    (lambda t: t.daily().timezone("UTC+2"), "'UTC+2'", 'a place, such as "Europe/Berlin"'),
    (lambda t: t.daily().timezone("Tokyo"), "'Tokyo'", "'Asia/Tokyo'?"),
]


@pytest.mark.parametrize(("chain", "value", "mend"), CHAINS, ids=[row[1] for row in CHAINS])
def test_in_a_chain(refusal, chain, value, mend):
    line = sys._getframe().f_lineno + 1
    message = refusal(lambda schedule: chain(schedule.call(plain)))
    assert message.startswith(f"{__file__}:{line}: task 'plain': ")
    assert value in message
    assert mend in message


@pytest.mark.parametrize(
    ("what", "words"),
    [
        (lambda s: s.call(plain()), "None is not callable"),
        (lambda s: s.call(generator), "remove its yield"),
        (lambda s: s.call(async_generator), "remove its yield"),
        (lambda s: s.call(partial(generator)), "remove its yield"),
        (lambda s: s.call(Yields()), "remove its yield"),
        (lambda s: s.job(Yields()), "remove its yield"),
        (lambda s: s.call(two, 1), "missing a required argument: 'b'"),
        (lambda s: s.call(Fine().handle, 1), "too many positional"),
        (lambda s: s.call(two, 1, 2, c=3), "'c'"),
        (lambda s: s.job(Fine), "write Fine()"),
        (lambda s: s.job(plain), "use call()"),
        (lambda s: s.command("a 'b"), "check its quotes"),
        (lambda s: s.command(" "), "not a command line"),
        (lambda s: s.shell([]), "not a command line"),
        (lambda s: s.shell([""]), "not a command line"),
        (lambda s: s.shell("a\0"), "not a command line"),
        (lambda s: s.shell("a", cwd=1), "cwd= takes the path"),
        (lambda s: s.shell("a", env=["A=1"]), "env= takes a dict"),
        (lambda s: s.shell("a", env={"A=": "1"}), "'A='"),
        (lambda s: s.shell("a", env={"A": None}), "None for 'A'"),
    ],
)
def test_in_what_a_task_does(refusal, what, words):
    message = refusal(lambda schedule: what(schedule).daily().name("late name"))
    assert message.startswith(f"{__file__}:{what.__code__.co_firstlineno}: task 'late name': ")
    assert words in message


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda s: s.call(plain).daily("2:00"), "'plain': .daily() takes no arguments; for a time"),
        (lambda s: s.call(plain).weekdays(True), ".weekdays() takes no arguments; drop them"),
        (lambda s: s.call(plain).retry(), "argument: 'times'; write .retry(times, "),
        (
            lambda s: s.call(plain).timeout(1, 2),
            "too many positional arguments; write .timeout(duration)",
        ),
        (lambda s: s.call(plain).keep(weeks=2), "'weeks'; write .keep(runs=None, days=None)"),
        (lambda s: s.call(plain).daily.at("2:00"), "write .daily().at(...)"),
        (lambda s: s.group().lock(), "write .lock(name, wait=None)"),
        (lambda s: s.shell(), "write .shell(line, "),
        (lambda s: s.daily().call(plain), "write schedule.call(fn).daily(...)"),
        (lambda s: s.comand("a"), "Did you mean 'command'?"),
        (lambda s: s.group().dayly(), "Did you mean 'daily'?"),
    ],
)
def test_in_calling_a_method(refusal, define, words):
    message = refusal(define)
    assert message.startswith(f"{__file__}:{define.__code__.co_firstlineno}: ")
    assert words in message


@pytest.mark.parametrize("define", [lambda s: two(1), lambda s: plain.daily, lambda s: 1 + s])
def test_the_users_own_errors_stay_as_they_are(build, define):
    with pytest.raises((TypeError, AttributeError)) as caught:
        build(define)
    assert not isinstance(caught.value, ScheduleError)


@pytest.mark.parametrize(
    "start", ["PGPASSWORD=SECRET4", 'PGPASSWORD="SECRET4 b"', "TOKEN=a/SECRET4", "x://u:SECRET4@h"]
)
def test_a_crontab_line_with_a_field_too_few_keeps_its_password(refusal, tmp_path, start):
    (path := tmp_path / "crontab").write_text(f"* * * * {start} x\n")
    message = refusal(lambda schedule: schedule.crontab(path))
    assert "***" in message and "secret4" not in message.lower()


def test_two_tasks_of_one_name(refusal):
    def define(schedule):
        schedule.call(plain).daily()
        schedule.call(plain).hourly()

    line = define.__code__.co_firstlineno
    message = refusal(define)
    assert message.startswith(f"{__file__}:{line + 2}: task 'plain': ")
    assert f"{__file__}:{line + 1} has the same name" in message
    assert ".name()" in message


def test_all_mistakes_come_at_once_up_to_a_limit(refusal):
    lines = refusal(lambda s: [s.shell(f"job {n}") for n in range(250)]).splitlines()
    assert "'job 0'" in lines[0]
    assert "'job 199'" in lines[199]
    assert lines[200:] == ["... and 50 more"]


def test_it_is_a_value_error_and_introspection_still_works():
    assert issubclass(ScheduleError, ValueError)
    assert not hasattr(Schedule().call(plain), "dayly")
