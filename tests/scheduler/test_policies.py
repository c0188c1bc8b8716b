"""The "how" words, on the virtual clock."""

import contextvars
import sys
from contextlib import contextmanager

import click
import gevent
import pytest

from nexrun import App, Job, NexrunError, ScheduleError, current_run
from nexrun.testing import simulate
from nexrun.worker.deadlines import cancel


@contextmanager
def running(define, **settings):
    app = App(timezone="UTC", **settings)
    app.schedule(define)
    with simulate(app, start="2027-01-01 00:00", execute=True) as sim:
        yield sim


def sleep(seconds):
    current_run().sleep(seconds)


def story(sim, task):
    """(slot, start, outcome, count), in seconds from the beginning."""
    return [
        (seconds(run.scheduled_for), seconds(run.started_at), run.outcome, run.count)
        for run in sim.runs(task)
    ]


def seconds(moment):
    return moment and moment.minute * 60 + moment.second + round(moment.microsecond / 1e6, 2)


def test_runs_overlap_by_default_up_to_the_cap():
    with running(lambda s: s.call(sleep, 35).name("t").every(10).max_copies(3)) as sim:
        sim.advance(51)
        assert [run.outcome for run in sim.runs("t")] == [
            *("succeeded", "running", "running", "skipped", "running")
        ]
        assert sim.runs("t")[3].reason == "3 copies were still running"


def test_the_default_cap_is_100_copies():
    with running(lambda s: s.call(sleep, 9999).name("t").every(1)) as sim:
        sim.advance(150)
        assert len(sim.runs("t", "running")) == 100
        assert [run.count for run in sim.runs("t", "skipped")] == [50]


def test_skip_names_the_run_in_the_way_and_shares_a_row():
    with running(lambda s: s.call(sleep, 35).name("t").every(10).without_overlapping()) as sim:
        sim.advance(55)
        assert story(sim, "t") == [
            (10, 10, "succeeded", 1),
            (20, None, "skipped", 3),
            (50, 50, "running", 1),
        ]
        assert sim.runs("t")[1].reason == f"run {sim.runs('t')[0].id} was still running"


def test_queue_keeps_one_waiting_run():
    with running(
        lambda s: s.call(sleep, 35).name("t").every(10).without_overlapping("queue")
    ) as sim:
        sim.advance(46)
        assert story(sim, "t") == [
            (10, 10, "succeeded", 1),
            (20, 45, "running", 1),
            (30, None, "skipped", 2),
        ]


def test_replace_cancels_the_old_run_and_waits_for_its_clean_up():
    def work():
        try:
            sleep(100)
        finally:
            sleep(1)

    with running(lambda s: s.call(work).name("t").every(10).without_overlapping("replace")) as sim:
        sim.advance(25)
        assert story(sim, "t") == [(10, 10, "cancelled", 1), (20, 21, "running", 1)]
        assert sim.runs("t")[0].reason == "replaced by run 2"


def test_a_named_lock_is_shared_between_tasks():
    def define(s):
        s.call(sleep, 20).name("holder").every(60).lock("db")
        s.call(int).name("hasty").daily_at("00:01:01").lock("db")
        s.call(int).name("brief").daily_at("00:01:02").lock("db", wait=5)
        s.call(int).name("patient").daily_at("00:01:03").lock("db", wait="1m")

    with running(define) as sim:
        sim.advance(100)
        assert sim.runs("hasty")[0].reason == "run 1 held the lock 'db'"
        assert sim.runs("brief")[0].reason == "run 1 held the lock 'db', after waiting 5s"
        assert story(sim, "patient") == [(63, 80, "succeeded", 1)]


def test_a_timed_out_run_cleans_up_frees_its_lock_and_runs_again():
    seen = []

    def work():
        try:
            sleep(100)
        except Exception:
            seen.append("caught")
        finally:
            seen.append((type(sys.exception()).__mro__[1], seconds(current_run().deadline)))

    with running(
        lambda s: s.call(work).name("t").every(10).timeout(2).without_overlapping()
    ) as sim:
        sim.advance(25)
        assert [run.outcome for run in sim.runs("t")] == ["timed_out"] * 2
        assert seen == [(gevent.Timeout, 12), (gevent.Timeout, 22)]


def test_retries_back_off_to_a_cap_and_keep_the_lock():
    tries = []

    def fail():
        tries.append((current_run().attempt, sim.clock.monotonic()))
        raise OSError("no")

    def define(s):
        s.call(fail).name("t").every(60).retry(4, backoff=10, cap=30).without_overlapping()

    with running(define) as sim:
        sim.advance(155)
        first, skipped = sim.runs("t")
    assert (first.outcome, first.attempt, first.reason) == ("failed", 5, "OSError: no")
    assert skipped.outcome == "skipped"
    assert [attempt for attempt, _ in tries] == [1, 2, 3, 4, 5]
    for (_, before), (_, then), full in zip(tries, tries[1:], (10, 20, 30, 30), strict=False):
        assert 0.75 * full <= then - before <= full


def test_retry_on_limits_which_errors_are_retried():
    def define(s):
        s.call(int, "x").name("value").every(60).retry(2, on=ValueError)
        s.call(int, None).name("type").every(60).retry(2, on=ValueError)
        s.call(sleep, 9).name("slow").every(60).retry(1).timeout(1)

    with running(define) as sim:
        sim.advance(110)
        assert [(run.attempt, run.outcome) for run in sim.runs()] == [
            *((3, "failed"), (1, "failed"), (2, "timed_out"))
        ]


@pytest.mark.parametrize(
    ("body", "expected"),
    [(int, ["before", "on_success", "after"]), (lambda: 1 / 0, ["before", "on_failure", "after"])],
)
def test_hooks_run_once_in_order_and_a_failing_one_changes_nothing(body, expected):
    calls = []

    def define(s):
        task = s.call(body).name("t").every(60).retry(1).after(lambda: [][0])
        for word in ("after", "on_failure", "on_success", "before"):
            getattr(task, word)(lambda word=word: calls.append(word))
        task.after(lambda run: calls.append((run.outcome, type(run.error))))

    with running(define) as sim:
        sim.advance(90)
        outcome = sim.runs("t")[0].outcome
    assert calls == [*expected, (outcome, type(None) if body is int else ZeroDivisionError)]


def test_a_failing_before_hook_or_filter_fails_the_run():
    def define(s):
        s.call(pytest.fail).name("before").every(60).before(lambda: 1 / 0)
        s.call(pytest.fail).name("filter").every(60).when(lambda: 1 / 0)

    with running(define) as sim:
        sim.advance(60)
        assert [run.reason for run in sim.runs()] == ["ZeroDivisionError: division by zero"] * 2


def test_filters_and_environments(monkeypatch):
    def holiday():
        return True

    def define(s):
        s.call(int).name("when").every(10).when(holiday)
        s.call(int).name("skip").every(10).skip(holiday)
        s.call(int).name("staging").every(10).environments("staging")
        s.call(int).name("production").every(10).environments("production")

    monkeypatch.setenv("NEXRUN_ENV", "Staging")
    with running(define) as sim:
        sim.advance(10)
        assert {run.task: run.outcome for run in sim.runs()} == {
            "when": "succeeded",
            "skip": "skipped",
            "staging": "succeeded",
        }
        assert "holiday) returned True" in sim.runs("skip")[0].reason


@pytest.mark.parametrize(
    ("code", "outcome"), [(0, "succeeded"), (None, "succeeded"), (3, "failed"), ("why", "failed")]
)
def test_sys_exit_ends_only_the_run(code, outcome):
    with running(lambda s: s.call(sys.exit, code).name("t").every(10).retry(1)) as sim:
        sim.advance(25)
        assert [(r.outcome, r.attempt) for r in sim.runs()] == [(outcome, 2 if code else 1)] * 2


def test_sys_exit_in_a_filter_skips_the_slot():
    with running(lambda s: s.call(int).every(10).when(lambda: sys.exit())) as sim:
        sim.advance(10)
    assert [(run.outcome, run.started_at) for run in sim.runs()] == [("skipped", None)]


def test_each_run_has_a_fresh_greenlet_and_context():
    variable, seen = contextvars.ContextVar("v", default=0), []

    class Count(Job):
        def handle(self):
            variable.set(variable.get() + 1)
            seen.append((variable.get(), gevent.getcurrent()))

    with running(lambda s: s.job(Count()).every(10)) as sim:
        sim.advance(30)
    assert [value for value, _ in seen] == [1, 1, 1] and len({g for _, g in seen}) == 3
    with pytest.raises(RuntimeError, match="inside a run"):
        current_run()


def test_a_stuck_poller_never_crowds_out_the_report():
    def define(s):
        s.call(sleep, 9999).name("poller").every(1)
        s.call(int).name("report").every(100)

    with running(define, max_runs=10) as sim:
        sim.advance(101)
        assert story(sim, "report") == [(100, 100, "succeeded", 1)]
        assert len(sim.runs("poller", "running")) == 10  # nine inside, and one waiting
        assert "limit of 10 runs" in sim.runs("poller", "skipped")[0].reason


def test_at_the_limit_tasks_with_nothing_running_go_first():
    def define(s):
        s.call(sleep, 1000).name("long").at_start()
        s.call(sleep, 15).name("busy").every(10)
        s.call(int).name("rare").daily_at("00:00:22")

    with running(define, max_runs=2) as sim:
        sim.advance(26)
        assert story(sim, "rare") == [(22, 25, "succeeded", 1)]
        assert story(sim, "busy") == [(10, 10, "succeeded", 1), (20, 25, "running", 1)]


def test_tasks_are_added_replaced_and_removed_while_running():
    app, calls = App(timezone="UTC"), []
    with simulate(app, start="2027-01-01 00:00", execute=True) as sim:
        for word in ("old", "new"):
            app.schedule(lambda s, word=word: s.call(calls.append, word).name("t").every(10))
            sim.advance(20)
        assert app.unschedule("t") and not app.unschedule("t")
        sim.advance(20)
    assert calls == ["old", "old", "new", "new"]


def test_two_tasks_of_one_name_are_refused():
    app = App()
    app.schedule(lambda s: s.call(int).daily())
    with pytest.raises(ScheduleError, match=r"test_policies.py:\d+.*same name.*\.name\(\)"):
        app.schedule(lambda s: s.call(int).hourly())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mail:sned a", "no command 'mail:sned'. Did you mean 'mail:send'?"),
        ("mail:send", "Missing argument 'TO'"),
        ("mail:send a b", "unexpected arguments: b"),
        ("mail:send a --cuont 3", "No such option"),
        ("mail:send a --count x", "not a valid integer"),
        ("mail:send a --count 2 --loud --file absent.txt", None),
    ],
)
def test_a_commands_arguments_are_checked_at_load(line, message):
    app = App()
    app.schedule(lambda s: s.command(line).daily())

    @app.command("mail:send")
    @click.argument("to")
    @click.option("--count", default=1)
    @click.option("--loud", is_flag=True)
    @click.option("--file", type=click.File())
    def send(**_):
        pytest.fail("checking runs nothing")

    if message is None:
        app.finish_loading()
    else:
        with pytest.raises(ScheduleError) as refusal:
            app.finish_loading()
        assert message in str(refusal.value)


def test_built_in_command_names_are_taken_except_cache_clear():
    from nexrun.cli.root import COMMANDS

    app = App()
    for name in COMMANDS:
        with pytest.raises(NexrunError, match="taken by nexrun"):
            app.command(name)
    assert app.command("cache:clear")(lambda: None) is app.commands["cache:clear"]


def test_settings_come_from_arguments_then_variables(monkeypatch):
    monkeypatch.setenv("NEXRUN_MAX_RUNS", " 7 ")
    assert (App().limits.max_runs, App(max_runs=3).limits.max_runs) == (7, 3)
    assert App(ledger_size="1.5 GiB").limits.ledger_size == 3 * 2**29
    monkeypatch.setenv("NEXRUN_MAX_RUNS", "many")
    with pytest.raises(NexrunError, match="NEXRUN_MAX_RUNS: 'many' is not a whole number"):
        App()


def test_an_exception_that_cannot_be_read_still_ends_its_run():
    class Odd(click.ClickException):
        def format_message(self):
            raise KeyError

    def throw(error):
        raise error

    def define(s):
        with s.group().every(10).without_overlapping():
            s.call(throw, click.ClickException(OSError("no text"))).name("wrapped")
            s.call(throw, Odd("odd")).name("odd")

    with running(define) as sim:
        sim.advance(20)
        assert [run.reason for run in sim.runs()] == ["no text", "Odd: odd"] * 2


def test_waiters_get_a_lock_in_turn_even_if_the_first_gives_up():
    def define(s):
        s.call(sleep, 20).name("holder").daily_at("00:00:01").lock("db")
        for second, wait in ((2, 5), (3, 99), (4, 99)):
            s.call(sleep, 1).name(f"w{second}").daily_at(f"00:00:0{second}").lock("db", wait=wait)

    with running(define) as sim:
        sim.advance(30)
        assert [seconds(run.started_at) for run in sim.runs()] == [1, None, 21, 22]


def test_a_cancel_between_two_steps_is_not_lost():
    def define(s):
        task = s.call(pytest.fail).name("t").every(10)
        task.before(lambda run: cancel(run._context, "killed")).after(lambda: calls.append(1))

    calls = []
    with running(define) as sim:
        sim.advance(10)
        assert ([run.outcome for run in sim.runs()], calls) == (["cancelled"], [1])
