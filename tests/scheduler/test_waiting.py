"""Runs that wait are stored, and runs that are cut are retried or fail."""

from datetime import UTC, datetime
from functools import partial

import pytest

from nexrun.ledger import controls, queries, waits
from nexrun.ledger.models import Pause
from nexrun.operations import kills
from nexrun.scheduler.run import Run
from tests.scheduler.rig import START, Rig

SOON = datetime.fromtimestamp(START / 1000 + 1, UTC)
ENDS = pytest.mark.parametrize("end", ["stop", "kill", "reload"])
LEDGERS = pytest.mark.parametrize("shared", [False, True], ids=["one host", "fleet"])


@pytest.fixture
def rigs(tmp_path):
    return partial(Rig, tmp_path)


def at_first(run):
    return run.attempt == 1


def restart(rig, daemon, end, downtime=1):
    if end == "reload":
        daemon.start_worker()
        return daemon
    getattr(daemon, end)()
    rig.advance(downtime)
    return rig.serve()


def story(rig, task):
    return [(row.outcome, row.attempt) for row in rig.rows(task)]


@ENDS
@LEDGERS
def test_a_retry_keeps_its_time_and_its_locks(rigs, end, shared):
    calls = []

    def define(task):
        job = task("job", fails=at_first).once_at(SOON).retry(3, backoff="2m").lock("l")
        job.when(lambda: calls.append("filter") or True).before(lambda: calls.append("before"))
        task("rival").every_second().lock("l").starting(SOON.replace(second=2))

    rig = rigs(define, shared)
    daemon = rig.serve()
    rig.advance(10)
    [(due, reason)] = rig.db.query("SELECT due, reason FROM waits")
    assert reason.startswith("for attempt 2, due ")
    restart(rig, daemon, end)
    rig.advance((due - rig.clock.wall()) / 1000 - 0.1)
    assert story(rig, "job") == [("running", 1)] and not rig.slots("rival")
    rig.advance(2)
    assert story(rig, "job") == [("succeeded", 2)] and rig.slots("rival")
    assert calls == ["filter", "before", "before"]
    [past], _, output = queries.details(rig.db, rig.rows("job")[0].id)
    assert past["started"] <= past["finished"] < START + 2000
    assert "AssertionError" in past["traceback"] and "attempt failed" in output


@ENDS
def test_a_retry_whose_task_is_gone_fails_and_frees_its_locks(rigs, end):
    rig = rigs(lambda task: task("job", fails=at_first).once_at(SOON).retry(1, "1h").lock("l"))
    daemon = rig.serve()
    rig.advance(2)
    rig.define = lambda task: task("other").every_second().lock("l")
    restart(rig, daemon, end)
    rig.advance(3)
    assert story(rig, "job") == [("failed", 1)] and waits.TASK_GONE in rig.rows("job")[0].reason
    assert len(rig.slots("other")) >= 2


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_cut_run_is_retried_even_if_paused_or_else_is_a_failure(rigs, end):
    def define(task):
        task("plain", takes=9).once_at(SOON)
        task("picky", takes=9).once_at(SOON).retry(1, on=ConnectionError)
        task("retried", takes=9).once_at(SOON).retry(1)

    rig = rigs(define)
    rig.receivers = {"mail": []}
    daemon = rig.serve()
    rig.advance(2)
    with rig.db.transaction():
        controls.pause(rig.db, Pause("*", START, None, ""))
    restart(rig, daemon, end)
    rig.advance(12)
    assert story(rig, "plain") == story(rig, "picky") == [("interrupted", 1)]
    assert story(rig, "retried") == [("succeeded", 2)]
    assert sorted(rig.titles()) == ["picky is failing", "plain is failing"]


@pytest.mark.parametrize("end", ["stop", "kill"])
@pytest.mark.parametrize(("downtime", "outcome"), [(10, "succeeded"), (400, "missed")])
def test_a_slot_that_only_waited_falls_under_the_catch_up_rule(rigs, end, downtime, outcome):
    def define(task):
        task("holder", takes=99).once_at(SOON).lock("l")
        task("waiter").once_at(SOON).lock("l", wait="1h")

    rig = rigs(define)
    daemon = rig.serve()
    rig.advance(3)
    assert list(waits.reasons(daemon.db, range(100)).values()) == ["for the lock 'l', behind run 1"]
    restart(rig, daemon, end, downtime)
    rig.advance(1)
    assert [row.outcome for row in rig.rows("waiter")] == [outcome]


def test_a_waiting_run_that_began_without_the_ledger_is_not_begun_again(rigs):
    def define(task):
        task("holder", takes=3).once_at(SOON).lock("l")
        task("waiter", takes=99).once_at(SOON).lock("l", wait="1h")

    rig = rigs(define)
    daemon = rig.serve()
    rig.advance(2)
    daemon.db.fault = "down"
    rig.advance(4)
    restart(rig, daemon, "kill")
    rig.advance(3)
    assert len(rig.slots("waiter")) == 1 and story(rig, "waiter") == [("interrupted", 1)]


def test_an_outage_of_30_seconds_cuts_no_run_and_loses_no_slot(rigs):
    def define(task):
        task("long", takes=60).once_at(SOON).retry(1).lock("a")
        task("retries", fails=at_first).once_at(SOON).retry(1, backoff=10).lock("b")
        task("during").once_at(SOON.replace(second=15)).retry(1).lock("c")

    rig = rigs(define, shared=True)
    daemons = [rig.serve("one"), rig.serve("two")]
    for fault, seconds in ((None, 3), ("down", 30), (None, 40)):
        for daemon in daemons:
            daemon.db.fault = fault
        rig.advance(seconds)
    assert story(rig, "long") == story(rig, "during") == [("succeeded", 1)]
    assert story(rig, "retries") == [("succeeded", 2)]


def test_a_retry_of_a_task_for_every_server_stays_on_its_host(rigs):
    define = lambda task: task("job", fails=at_first).once_at(SOON).retry(1, 20).on_every_server()  # noqa: E731
    rig = rigs(define, shared=True)
    one, _ = rig.serve("one"), rig.serve("two")
    rig.advance(2)
    one.stop()
    rig.advance(200)
    assert len(rig.slots("job", "one")) == 1
    rig.serve("one")
    rig.advance(2)
    assert [host for *_, host in rig.started["job", "one"]] == ["one", "one"]


def test_a_released_run_can_be_killed(rigs):
    rig = rigs(lambda task: task("job", fails=at_first).once_at(SOON).retry(1, 20).lock("l"))
    daemon = rig.serve()
    rig.advance(2)
    daemon.stop()
    with rig.ledger() as ledger:
        kills.kill_from_outside(ledger, "job")
    rig.serve()
    rig.advance(30)
    assert story(rig, "job") == [("cancelled", 1)] and not rig.db.query("SELECT 1 FROM locks")


@pytest.mark.parametrize("crash", [False, True])
def test_a_host_that_is_taken_for_dead_repeats_none_of_its_own_runs(rigs, crash):
    def define(task):
        task("holder", takes=20).once_at(SOON).lock("l").on_every_server()
        task("waiter").once_at(SOON).lock("l", wait="1h").on_every_server()
        task("retries", fails=at_first).once_at(SOON).retry(1, 20).on_every_server()

    rig = rigs(define, shared=True)
    cut, _ = rig.serve("cut"), rig.serve("other")
    rig.advance(3)
    cut.db.fault = "down"
    rig.advance(70)
    cut.db.fault = None
    if crash:
        cut.kill(), rig.serve("cut")
    rig.advance(40)
    assert (len(rig.slots("waiter", "cut")), len(rig.slots("retries", "cut"))) == (1, 2)
    assert not queries.running(rig.db)


def test_a_last_slot_runs_though_the_host_that_it_falls_to_has_died(rigs):
    rig = rigs(lambda task: [task(f"t{n}").once_at(SOON.replace(second=5)) for n in range(8)], True)
    _, doomed = rig.serve("one"), rig.serve("two")
    rig.advance(4)
    doomed.kill()
    rig.advance(2)
    assert [len(rig.slots(f"t{n}")) for n in range(8)] == [1] * 8


def test_a_crash_and_a_clock_that_is_set_back_repeat_nothing(rigs):
    rig = rigs(lambda task: task("job", takes=99).once_at(SOON))
    daemon = rig.serve()
    rig.advance(20)
    daemon.kill()
    rig.clock.step(-60_000)
    rig.serve()
    rig.advance(90)
    assert len(rig.slots("job")) == 1


@ENDS
@LEDGERS
def test_retries_whose_locks_have_changed_take_the_new_ones(rigs, end, shared):
    def define(locks, task):
        for name, its in locks.items():
            job = task(name, takes=1, fails=at_first).once_at(SOON).retry(1, backoff=10, cap=10)
            for lock in its:
                job.lock(lock)

    rig = rigs(partial(define, {"x": "a", "y": "b"}), shared)
    daemon = rig.serve()
    rig.advance(3)
    rig.define = partial(define, {"x": "ab", "y": "ab"})
    restart(rig, daemon, end)
    rig.advance(30)
    assert story(rig, "x") == story(rig, "y") == [("succeeded", 2)]
    first, second = sorted(rig.rows(name)[0].finished for name in "xy")
    assert second - first >= 999


def test_a_run_that_is_cut_while_its_daemon_serves_keeps_its_locks(rigs):
    def define(task):
        task("job", takes=9).once_at(SOON).retry(1).lock("l")
        task("rival").every("10ms").lock("l").starting(SOON.replace(second=2))

    rig = rigs(define)
    executor = rig.serve().scheduler.executor
    rig.advance(3)
    executor.interrupt(executor.find(1), "its worker had grown too large")
    rig.advance(5)
    assert len(rig.slots("job")) == 2 and not rig.slots("rival")


def test_a_retry_waits_for_the_only_host_that_has_its_task(rigs):
    define = lambda task: task("job", fails=at_first).once_at(SOON).retry(1, "10m")  # noqa: E731
    rig = rigs(define, shared=True)
    only = rig.serve("only")
    rig.define = lambda task: task("other").hourly()
    rig.serve("peer")
    rig.advance(3)
    only.stop()
    rig.advance(200)
    rig.define = define
    rig.serve("only")
    rig.advance(420)
    assert story(rig, "job") == [("succeeded", 2)]


def test_an_adopted_retry_does_not_queue_behind_a_run_that_waits_for_its_lock(rigs):
    def define(task):
        task("job", fails=at_first).once_at(SOON).retry(1, backoff=20).lock("l")
        task("rival").on_demand().lock("l", wait="1h")

    rig = rigs(define, shared=True)
    first = rig.serve("one")
    rig.advance(2)
    second = rig.serve("two").scheduler
    rig.clock.spawn(second.run_manually, Run(second.tasks["rival"], START))
    rig.advance(2)
    first.stop()
    rig.advance(30)
    assert story(rig, "job") == [("succeeded", 2)] and story(rig, "rival") == [("succeeded", 1)]
