"""What becomes of entries, in a simulation."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from nexrun import App, ScheduleError, current_run
from nexrun.ledger import controls
from nexrun.ledger.models import Pause
from nexrun.testing import simulate

START = datetime(2027, 3, 1, 8, tzinfo=UTC)  # a Monday


@contextmanager
def running(options=lambda task: task, work=lambda *_: None, **settings):
    """The simulation has `calls`: each attempt's key, arguments and seconds since the start."""
    app, calls = App(timezone="UTC", **settings), []

    def job(*args, **kwargs):
        calls.append(
            (current_run().key, *args, *kwargs.values(), (sim.now - START).total_seconds())
        )
        work(current_run(), *args)

    app.schedule(lambda schedule: options(schedule.call(job).name("job").on_demand()))
    with simulate(app, START, execute=True) as sim:
        sim.calls, sim.app = calls, app
        yield sim


def sleeps(run, seconds=10):
    run.sleep(seconds)


def fails(run, *_):
    raise OSError("no")


def outcomes(sim):
    return [(run.key, run.outcome, run.count) for run in sim.runs("job")]


def pause(sim, seconds):
    now = int(sim.clock.wall())
    sim.scheduler.writer.submit(
        lambda tx: controls.pause(tx.db, Pause("job", now, now + seconds * 1000, ""))
    )
    sim.advance(0)


def test_an_entry_runs_once_at_its_time_with_its_arguments():
    with running() as sim:
        sim.client.schedule("job", key="a", args=[1], kwargs={"x": "é"}, delay="3d")
        sim.client.schedule("job", key="b", at=START + timedelta(seconds=1.5))
        made_up = sim.app.client.schedule("job")
        assert sim.client.get("job", "a").next == START + timedelta(days=3)
        sim.advance("10d")
        assert sim.calls == [(made_up, 0), ("b", 1.5), ("a", 1, "é", 3 * 86400)]
        entry = sim.client.get("job", "a")
        assert (entry.args, entry.kwargs, entry.next) == ([1], {"x": "é"}, None)
        assert entry.last.outcome == "succeeded" and not list(sim.client.list())


def test_its_arguments_follow_those_of_the_task_and_a_misfit_fails_alone():
    app, calls = App(), []

    def job(first, second, third=3):
        calls.append((first, second, third))

    app.schedule(lambda schedule: schedule.call(job, 1).name("job").on_demand())
    with simulate(app, execute=True) as sim:
        sim.client.schedule_many("job", [{"key": "a"}, {"key": "b", "args": [2]}])
        sim.advance(1)
        assert calls == [(1, 2, 3)]
        assert "missing 1 required" in sim.client.get("job", "a").last.reason
    with pytest.raises(ScheduleError, match="do not fit"):
        App().schedule(lambda schedule: schedule.call(job, 1).daily())
    with pytest.raises(ScheduleError, match="do not fit"):
        App().schedule(lambda schedule: schedule.call(job, fourth=1).on_demand())


def test_a_cron_entry_runs_in_its_own_zone_and_storing_it_again_keeps_its_slots():
    slots = []
    with running(work=lambda run: slots.append(run.scheduled_for.isoformat())) as sim:
        sim.client.schedule("job", key="c", cron="0 9 * * MON", timezone="Asia/Tokyo")
        for _ in range(20):
            sim.client.schedule("job", key="e", every="7d")
            sim.advance("1d")
        assert slots == [
            *("2027-03-08T09:00:00+09:00", "2027-03-08T08:00:00+00:00"),
            *("2027-03-15T09:00:00+09:00", "2027-03-15T08:00:00+00:00"),
        ]
        assert [entry.schedule for entry in sim.client.list()] == [
            "At 09:00, only on Monday (Asia/Tokyo)",
            "Every week",
        ]
        sim.client.schedule("job", key="e", every="1h")
        assert sim.client.get("job", "e").next == sim.now + timedelta(hours=1)


def test_the_same_key_replaces_what_waits_but_not_what_has_started():
    with running(lambda task: task.without_overlapping(), sleeps) as sim:
        sim.client.schedule("job", key="k", args=[5], delay=1)
        sim.client.schedule("job", key="k", args=[10], delay=2)
        sim.advance(3)
        for seconds in (20, 30):  # each is claimed, and waits for the run that has its key
            sim.client.schedule("job", key="k", args=[seconds])
            sim.client.schedule("job", key="other", args=[0.1])
            sim.advance(1)
        assert sim.client.get("job", "k").next is not None
        sim.advance(60)
        assert sim.calls == [("k", 10, 2), ("other", 0.1, 3), ("other", 0.1, 4), ("k", 30, 12)]
        assert [run.reason for run in sim.runs(outcome="cancelled")] == ["its entry was replaced"]


def test_a_cancel_says_whether_anything_was_to_come():
    with running(work=sleeps) as sim:
        client = sim.client
        client.schedule_many("job", [{"key": "begun"}, {"key": "later", "delay": 5}])
        sim.advance(1)
        answers = [client.cancel("job", key) for key in ("later", "later", "begun", "unknown")]
        assert answers == [True, False, False, False]
        sim.advance(60)
        assert outcomes(sim) == [("begun", "succeeded", 1)]


@pytest.mark.parametrize("crash", [False, True])
def test_a_cancel_removes_a_waiting_retry(crash):
    with running(lambda task: task.retry(3, backoff="1m"), fails) as sim:
        sim.client.schedule("job", key="k")
        sim.advance(1)
        if crash:
            sim.downtime(1)
        assert sim.client.cancel("job", "k") and not sim.client.cancel("job", "k")
        sim.advance(1)
        assert outcomes(sim) == [("k", "cancelled", 1)]
        sim.advance("1h")
        assert len(sim.calls) == 1


def test_an_attempt_that_is_under_way_at_a_cancel_goes_on_and_gets_no_retry():
    with running(lambda task: task.retry(3), lambda run: (sleeps(run), fails(run))) as sim:
        sim.client.schedule("job", key="k", every="1m")
        sim.advance(65)
        assert sim.client.cancel("job", "k")
        sim.advance("1h")
        assert len(sim.calls) == 1 and outcomes(sim) == [("k", "failed", 1)]


def test_a_retry_outlasts_a_crash_with_its_arguments_and_a_replacement():
    with running(lambda task: task.retry(1, backoff="1m"), fails) as sim:
        sim.client.schedule("job", key="k", args=["old"])
        sim.advance(1)
        sim.client.schedule("job", key="k", args=["new"], delay="1d")
        sim.downtime(5)
        sim.advance("1h")
        assert [call[:2] for call in sim.calls] == [("k", "old")] * 2


@pytest.mark.parametrize(
    ("options", "settings", "at_once"),
    [
        (lambda task: task.max_copies(3), {}, 3),
        (lambda task: task.lock("printer"), {}, 1),
        (lambda task: task, {"max_runs": 3}, 2),  # one place is kept for other tasks
    ],
)
def test_entries_wait_for_room_oldest_first_and_are_claimed_only_then(options, settings, at_once):
    with running(options, sleeps, **settings) as sim:
        entries = [{"key": f"k{n}", "at": START - timedelta(days=n)} for n in range(9)]
        sim.client.schedule_many("job", entries)
        sim.advance(5)
        assert len(sim.runs()) == at_once and len(list(sim.client.list())) == 9 - at_once
        sim.advance(100)
        assert sim.calls == [(f"k{8 - n}", n // at_once * 10) for n in range(9)]


@pytest.mark.parametrize("locked", [False, True])
def test_entries_that_wait_for_a_retry_hold_up_others_only_by_a_lock(locked):
    def options(task):
        return (task.lock("printer") if locked else task).max_copies(1).retry(1, backoff="1h")

    with running(options, lambda run: run.key == "a" and fails(run)) as sim:
        sim.client.schedule_many("job", [{"key": key} for key in "ab"])
        sim.advance("2h")
        assert [key for key, _ in sim.calls] == list("aab" if locked else "aba")


def test_a_one_off_entry_waits_through_downtime_and_pauses_unless_it_expires():
    with running() as sim:
        sim.client.schedule("job", key="patient", delay="1h")
        sim.client.schedule("job", key="stale", delay="1h", expires="10m")
        pause(sim, 3 * 86400)
        sim.downtime("2d")
        sim.advance("2d")
        assert sim.calls == [("patient", 3 * 86400)]
        assert sim.client.get("job", "stale").last.reason == "it expired, 10m after it was due"
        assert outcomes(sim) == [("patient", "succeeded", 1), ("stale", "missed", 1)]


def test_an_entry_expires_while_it_waits_for_a_lock():
    with running(lambda task: task.without_overlapping(), sleeps) as sim:
        sim.client.schedule("job", key="k", args=[60])
        sim.advance(1)
        sim.client.schedule("job", key="k", expires=5)
        sim.advance(6)
        assert outcomes(sim) == [("k", "running", 1), ("k", "missed", 1)]


def test_a_filter_ends_a_one_off_entry():
    with running(lambda task: task.when(lambda run: run.key == "yes")) as sim:
        sim.client.schedule_many("job", [{"key": "no"}, {"key": "yes"}])
        sim.advance("1h")
        assert outcomes(sim) == [("no", "skipped", 1), ("yes", "succeeded", 1)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (lambda task: task, [("missed", 5)]),
        (lambda task: task.catch_up("1h"), [("missed", 4), ("succeeded", 1)]),
        (lambda task: task.catch_up("2h", every=True), [("missed", 3), *[("succeeded", 1)] * 2]),
    ],
)
def test_a_repeating_entry_follows_the_catch_up_rule_of_its_task(options, expected):
    with running(options) as sim:
        sim.client.schedule("job", key="k", every="1h")
        sim.downtime("5h30m")
        sim.advance(1)
        assert [outcome[1:] for outcome in outcomes(sim)] == expected
        assert "the daemon was down" in sim.runs()[0].reason
        assert sim.client.get("job", "k").next == START + timedelta(hours=6)


def test_repeating_entries_that_only_wait_their_turn_are_not_missed():
    with running(lambda task: task.max_copies(1), sleeps) as sim:
        sim.client.schedule_many("job", [{"args": [200], "every": "1d"}] * 10)
        sim.advance("25h")
        assert [outcome for _, outcome, _ in outcomes(sim)] == ["succeeded"] * 10


def test_a_pause_skips_the_slots_of_a_repeating_entry():
    with running() as sim:
        sim.client.schedule("job", key="k", every="1m")
        pause(sim, 150)
        sim.advance(200)
        assert outcomes(sim) == [("k", "skipped", 2), ("k", "succeeded", 1)]


def test_without_overlapping_holds_for_each_key():
    with running(lambda task: task.without_overlapping(), sleeps) as sim:
        sim.client.schedule_many("job", [{"key": key, "every": 6} for key in "ab"])
        sim.advance(17)
        assert [outcome for _, outcome, _ in outcomes(sim)] == ["succeeded"] * 2 + ["skipped"] * 2


def test_an_entry_for_an_unknown_task_waits_until_it_is_defined():
    with running() as sim:
        sim.client.schedule("jbo", key="k")
        sim.advance("100d")
        assert sim.scheduler.entries.unknown_tasks == {"jbo"}
        sim.app.schedule(lambda schedule: schedule.call(int).name("jbo").on_demand())
        sim.advance(1)
        assert sim.client.get("jbo", "k").last.outcome == "succeeded"
        assert not sim.scheduler.entries.unknown_tasks


def test_a_job_stores_and_cancels_entries_itself():
    def work(run, left):
        if left:
            sim.app.client.schedule("job", key=run.key, args=[left - 1], delay=10)
        sim.app.client.cancel("job", "other")

    with running(work=work) as sim:
        sim.client.schedule("job", key="k", args=[2])
        sim.client.schedule("job", key="other", delay=5)
        sim.advance(60)
        assert sim.calls == [("k", 2, 0), ("k", 1, 10), ("k", 0, 20)]


def test_a_key_that_waits_for_itself_is_listed_and_holds_up_no_other():
    with running(lambda task: task.without_overlapping().max_copies(2), sleeps) as sim:
        for key in "aab":
            sim.client.schedule("job", key=key)
            sim.advance(2)
        assert [call[0] for call in sim.calls] == ["a", "b"]
        assert list(sim.client.list()) == [sim.client.get("job", "a")]
