"""`nexrun.testing.simulate`, as users meet it: under plain pytest, with nothing patched."""

import asyncio
import os
from datetime import timedelta

import gevent
import pytest
from gevent.event import Event

from nexrun import App, NexrunError, after, clear, current_run, tick, timers
from nexrun.testing import simulate

START = "2027-06-01 00:00"


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEXRUN_STATE_DIR", str(tmp_path / "state"))
    return App(timezone="Europe/Berlin")


def story(sim, task="job"):
    return [(f"{run.scheduled_for:%H:%M}", run.outcome) for run in sim.runs(task)]


def took(run):
    return (run.finished_at - run.started_at).total_seconds()


def test_a_nightly_task_runs_once_on_the_day_that_repeats_its_hour(app):
    called = []
    app.schedule(lambda s: s.call(called.append, 1).daily_at("02:00").name("reports.nightly"))
    app.on_start(lambda: called.append("start"))
    with simulate(app, start="2027-10-31 00:00") as sim:
        sim.advance("24h")
        [run] = sim.runs("reports.nightly")
        assert sim.now.isoformat() == "2027-10-31T23:00:00+01:00"
    assert run.scheduled_for.isoformat() == "2027-10-31T02:00:00+02:00"
    assert (run.outcome, run.attempt, run.count, called) == ("succeeded", 1, 1, [])


def test_the_start_is_left_out_and_the_end_is_not(app):
    app.schedule(lambda s: s.call(print).hourly().name("job"))
    with simulate(app, START) as sim:
        sim.advance(timedelta(hours=2))
    assert story(sim) == [("01:00", "succeeded"), ("02:00", "succeeded")]


def test_filters_are_asked_even_when_no_job_runs(app):
    def even(run):
        return run.scheduled_for.hour % 2 == 0

    app.schedule(lambda s: s.call(print).hourly().when(even).name("job"))
    with simulate(app, START) as sim:
        sim.advance("2h")
        assert story(sim) == [("01:00", "skipped"), ("02:00", "succeeded")]
        assert len(sim.runs(outcome="skipped")) == 1


def test_a_slow_fake_overlaps_and_holds_its_lock_against_a_plain_task(app):
    @app.schedule
    def tasks(schedule):
        schedule.call(print).hourly().without_overlapping().lock("disk").name("job")
        schedule.call(print).hourly_at(45).lock("disk", wait="2h").name("other")

    with simulate(app, START) as sim:
        sim.fake("job", takes="90m")
        sim.advance("3h")
        assert story(sim) == [("01:00", "succeeded"), ("02:00", "skipped"), ("03:00", "running")]
        starts = [f"{run.started_at:%H:%M}" for run in sim.runs("other")]
        assert starts == ["00:45", "02:30", "02:45"]


@pytest.mark.parametrize(
    ("fake", "outcome", "attempt", "reason"),
    [
        ({"fails": True}, "failed", 3, "a simulated failure"),
        ({"fails": 2}, "succeeded", 3, ""),
        ({"fails": KeyError}, "failed", 3, "KeyError"),
        ({"fails": OSError("disk full")}, "failed", 3, "disk full"),
        ({"takes": "2m"}, "timed_out", 3, "deadline"),
        ({}, "succeeded", 1, ""),
    ],
)
def test_fakes_meet_retries_and_deadlines(app, fake, outcome, attempt, reason):
    app.schedule(lambda s: s.call(print).at_start().retry(2).timeout("1m").name("job"))
    with simulate(app, START) as sim:
        sim.fake("job", **fake)
        sim.advance("1h")
    [run] = sim.runs()
    assert (run.outcome, run.attempt) == (outcome, attempt) and reason in (run.reason or "")


def test_downtime_interrupts_misses_and_catches_up(app):
    @app.schedule
    def tasks(schedule):
        schedule.call(print).hourly().name("job")
        schedule.call(print).hourly().catch_up("6h", every=True).name("eager")

    with simulate(app, START) as sim:
        sim.fake("job", takes="30m")
        sim.advance("1h10m")
        sim.downtime("3h")
        sim.advance("90m")
    assert story(sim) == [("01:00", "interrupted"), ("02:00", "missed"), ("05:00", "succeeded")]
    assert sim.runs("job", "missed")[0].count == 3
    assert story(sim, "eager") == [(f"0{hour}:00", "succeeded") for hour in range(1, 6)]


def test_changing_a_schedule_keeps_the_runs_so_far(app):
    app.schedule(lambda s: s.call(print).hourly().name("job"))
    with simulate(app, START) as sim:
        sim.advance("2h")
        app.schedule(lambda s: s.call(print).hourly_at(30).name("job"))
        sim.advance("1h")
    assert story(sim) == [(time, "succeeded") for time in ("01:00", "02:00", "02:30")]


def test_execute_runs_every_kind_of_work_while_time_stands_still(app, tmp_path):
    seen = []

    async def fetch():
        await asyncio.sleep(0.01)
        seen.append(("async", current_run().scheduled_for.hour))

    @app.command("greet")
    def greet():
        seen.append("command")

    @app.schedule
    def tasks(schedule):
        with schedule.group().hourly():
            schedule.call(seen.append, "plain").isolated().name("plain")
            schedule.call(fetch).on_success(lambda: seen.append("hook"))
            schedule.command("greet")
            schedule.shell("echo made > file; exit 3").name("shell")

    with simulate(app, START, execute=True) as sim:
        sim.advance("1h")
    assert seen == ["plain", "command", ("async", 1), "hook"]
    assert (tmp_path / "file").read_text() == "made\n"
    assert [(run.task, run.reason) for run in sim.runs(outcome="failed")] == [
        ("shell", "exit code 3")
    ]
    assert [took(run) for run in sim.runs()] == [0] * 4


@pytest.mark.parametrize(
    "work",
    [
        lambda s: s.shell(["sleep", "600"]),
        lambda s: s.call(asyncio.sleep, 600),
        lambda s: s.call(Event().wait),
    ],
    ids=["shell", "async", "event"],
)
def test_a_deadline_ends_work_that_really_waits(app, work):
    app.schedule(lambda s: work(s).hourly().timeout("50ms").name("job"))
    with simulate(app, START, execute=True) as sim:
        sim.advance("90m")
    assert story(sim) == [("01:00", "timed_out")]


def test_a_run_and_its_children_sleep_on_the_virtual_clock(app):
    woke = []

    def nap(duration):
        current_run().sleep(duration)
        woke.append(f"{sim.now:%H:%M}")

    def job():
        run = current_run()
        run.spawn(nap, "1m")
        run.spawn(nap, "9h")
        nap("5m")
        run.spawn(nap, "10m").join()

    app.schedule(lambda s: s.call(job).at_start())
    with simulate(app, START, execute=True) as sim:
        sim.advance("10h")
    assert woke == ["00:01", "00:05", "00:15"]
    assert took(sim.runs()[0]) == 900


def test_timers_follow_the_virtual_clock_and_start_again_after_downtime(app):
    calls = []

    async def poll():
        await asyncio.sleep(0.005)
        calls.append(f"{sim.now:%H:%M}")

    @app.on_start
    def set_timers():
        after(60_000, calls.append, "once")
        tick(3_600_000, poll)

    app.on_stop(lambda: calls.append("stop"))
    with simulate(app, START, execute=True) as sim:
        sim.advance("2h")
        sim.downtime("90m")
        sim.advance("1h")
    assert calls == ["once", "01:00", "02:00", "once", "04:30", "stop"]


def test_event_hooks_hear_of_trouble_as_it_happens(app):
    heard = []
    app.on_event(lambda event: heard.append((event.kind, sim.now.hour)))
    app.schedule(lambda s: s.call(int).hourly().name("job"))
    with simulate(app, START, execute=True) as sim:
        sim.fake("job", fails=2)
        sim.advance("4h")
    news = [event for event in heard if event[0].startswith("task_")]
    assert news == [("task_failing", 1), ("task_recovered", 3)]


def test_the_cache_expires_on_the_virtual_clock(app):
    computed = []

    def job():
        app.cache.remember("rate", lambda: computed.append(sim.now.hour) or 1, ttl="150m")

    app.schedule(lambda s: s.call(job).hourly())
    with simulate(app, START, execute=True) as sim:
        sim.advance("7h")
    assert computed == [1, 4, 7]


@pytest.mark.parametrize("execute", [False, True])
def test_it_writes_no_file(app, tmp_path, execute):
    app.schedule(lambda s: s.call(app.cache.set, "key", 1).every_minute().without_overlapping())
    with simulate(app, START, execute) as sim:
        sim.advance("10m")
        sim.downtime("1h")
    assert sim.runs() and os.listdir(tmp_path) == []


def test_the_app_and_real_timers_are_as_before_even_after_an_error(app):
    def meddle():
        app.cache.clear()
        app.unschedule("job")
        app.schedule(lambda s: s.call(gevent.sleep, 0.01).hourly().name("added"))
        tick(3_600_000, int)

    app.schedule(lambda s: s.call(meddle).hourly().name("job"))
    app.cache.set("key", "kept")
    fired = []
    timer = after(1, fired.append, "real")
    tasks, ids = dict(app.tasks), timers.ids()
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), simulate(app, START, execute=True) as sim:
            sim.advance("2h")
            raise ZeroDivisionError
        assert [run.task for run in sim.runs()] == ["job", "added"]
    assert (app.tasks, app.cache.get("key"), timers.ids(), fired) == (tasks, "kept", ids, [])
    assert clear(timer)


def test_a_program_that_is_still_going_ends_with_the_simulation(app, tmp_path):
    def watch():
        tick(20, lambda: None)  # its rounds let time pass while the program runs

    app.on_start(watch)
    app.schedule(lambda s: s.shell("echo $$ > pid; exec sleep 600").at_start().name("job"))
    pid = tmp_path / "pid"
    with simulate(app, START, execute=True) as sim:
        while not (pid.exists() and pid.read_text()):
            sim.advance("20ms")
    assert story(sim) == [("00:00", "running")]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_misuse_is_named(app):
    started = []
    app.on_start(lambda: started.append(1))
    app.schedule(lambda s: s.call(print).hourly().name("reports.nightly"))
    with simulate(app, START, execute=True) as sim:
        with pytest.raises(NexrunError, match=r"Did you mean 'reports\.nightly'"):
            sim.fake("reports.nighty")
        with pytest.raises(NexrunError, match="running"), simulate(app):
            pass
        with pytest.raises(ValueError, match="soon"):
            sim.downtime("soon")
    with pytest.raises(NexrunError, match="is over"):
        sim.advance("1h")
    assert sim.runs() == started == []
