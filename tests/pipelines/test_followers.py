"""What the end of a run means for its followers, on the virtual clock."""

from datetime import UTC, datetime
from functools import partial

import pytest

from nexrun import App, ScheduleError, current_run
from nexrun.ledger import controls, retention
from nexrun.ledger.models import Pause
from nexrun.operations import kills, why
from nexrun.testing import simulate
from tests.pipelines.helpers import diamond, run_for, story
from tests.scheduler.rig import START, Rig

MINUTE = 60_000


@pytest.fixture
def rigs(tmp_path):
    return partial(Rig, tmp_path)


def app_of(define, zone="UTC"):
    app = App(timezone=zone)
    app.schedule(lambda schedule: define(lambda name: schedule.call(int).name(name)))
    return app


def pause(rig, task):
    with rig.db.transaction():
        controls.pause(rig.db, Pause(task, int(rig.clock.wall()), None, ""))


def resume(rig, daemon, task):
    with rig.db.transaction():
        controls.resume(rig.db, task)
    daemon.scheduler.writer.flush()


def test_followers_get_the_slot_and_zone_of_their_root():
    def define(task):
        task("report").follows("load", "rates")
        task("load").follows("extract").timezone("UTC")
        task("rates").follows("extract")
        task("extract").daily_at("02:30").timezone("Europe/Berlin")

    with simulate(app_of(define), "2027-03-27") as sim:
        sim.fake("load", takes="10m")
        sim.advance("2d")
    slots = ["2027-03-27T02:30:00+01:00", "2027-03-28T03:00:00+02:00"]
    for name in ("extract", "load", "rates", "report"):
        assert [run.scheduled_for.isoformat() for run in sim.runs(name, "succeeded")] == slots
    for load, report in zip(sim.runs("load"), sim.runs("report"), strict=True):
        assert report.started_at == load.finished_at


def test_roots_that_differ_only_in_spread_are_matched_by_their_slot():
    def define(task):
        task("north").hourly().spread("50m")
        task("south").hourly().spread("50m")
        task("sum").follows("north", "south")
        task("mail").follows("sum", "north")

    with simulate(app_of(define), "2027-01-01 00:55") as sim:
        sim.advance("3h")
    north, south, total, mail = (
        [run.scheduled_for for run in sim.runs(name, "succeeded")]
        for name in ("north", "south", "sum", "mail")
    )
    assert north != south and len(mail) == 3
    assert total == mail == max(north, south)


def test_a_failure_skips_all_below_it_and_alerts_once(rigs):
    broken = {"extract"}
    rig = rigs(partial(diamond, fails=lambda run: run.task in broken))
    rig.receivers["mail"] = []
    daemon = rig.serve()
    rig.advance(70)
    slot = START + MINUTE
    assert (
        story(rig, "load") == story(rig, "rates") == [(slot, "skipped", "'extract' failed (run 1)")]
    )
    assert story(rig, "report") == [
        (slot, "skipped", "'load' was skipped: 'extract' failed (run 1)")
    ]
    assert rig.titles() == ["extract is failing"]

    broken = {"load"}
    run_for(rig, daemon, "extract", slot)
    [(_, _, reason)] = story(rig, "report")
    assert reason == f"'load' failed (run {rig.rows('load')[-1].id})"

    broken = set()
    run_for(rig, daemon, "extract", slot)
    assert story(rig, "report")[-1] == (slot, "succeeded", None)
    assert [len(rig.slots(name)) for name in ("extract", "load", "rates", "report")] == [3, 2, 1, 1]


def test_running_a_step_again_passes_through_followers_that_have_succeeded(rigs):
    broken = {"report"}
    rig = rigs(partial(diamond, fails=lambda run: run.task in broken))
    daemon = rig.serve()
    rig.advance(70)
    broken.clear()
    for _ in range(2):
        run_for(rig, daemon, "extract", START + MINUTE)
    assert [len(rig.slots(name)) for name in ("extract", "load", "rates", "report")] == [3, 1, 1, 2]


def test_a_join_names_the_parent_that_it_still_lacks(rigs):
    broken = {"load", "rates"}
    rig = rigs(partial(diamond, fails=lambda run: run.task in broken))
    daemon = rig.serve()
    rig.advance(70)
    broken.clear()
    [(_, _, reason)] = story(rig, "report")
    blamed, other = ("load", "rates") if "load" in reason else ("rates", "load")
    run_for(rig, daemon, blamed, START + MINUTE)
    [(_, _, reason)] = story(rig, "report")
    assert reason.startswith(f"'{other}' failed")
    run_for(rig, daemon, other, START + MINUTE)
    assert rig.slots("report") == [START + MINUTE]


def test_a_retry_skips_nothing():
    def define(task):
        task("extract").hourly().retry(2)
        task("load").follows("extract")

    with simulate(app_of(define), "2027-01-01") as sim:
        sim.fake("extract", fails=2)
        sim.advance("90m")
    assert [run.outcome for run in sim.runs("load")] == ["succeeded"]


def test_slots_that_are_missed_or_paused_in_a_row_share_a_row(rigs):
    def define(task):
        task("north").every_second().catch_up(0)
        task("south").every_second().catch_up(0)
        task("sum").follows("north", "south")
        task("mail").follows("sum")

    rig = rigs(define)
    daemon = rig.serve()
    rig.advance(1.5)
    daemon.stop()
    rig.advance(10_000)
    pause(rig, "*")
    rig.serve()
    rig.advance(100)
    for name in ("sum", "mail"):
        rows = rig.rows(name)
        assert [(row.outcome, row.count) for row in rows] == [
            *(("succeeded", 1), ("skipped", 10_000), ("skipped", 100))
        ]
        assert "was missed: the daemon was down" in rows[1].reason and "paused" in rows[2].reason


def test_a_paused_follower_waits_and_goes_on_oldest_first(rigs):
    def define(task):
        task("extract").every_second()
        task("load", takes=0.1).follows("extract").without_overlapping("replace").max_copies(2)

    rig = rigs(define)
    daemon = rig.serve()
    pause(rig, "load")
    rig.advance(150)
    assert not rig.rows("load") and not daemon.scheduler.executor.runs
    with rig.ledger() as ledger:
        assert "08:00:01 is queued, until the pause ends." in why.why(ledger, "load")["notes"]
    resume(rig, daemon, "load")
    rig.advance(30.5)
    assert rig.slots("load") == rig.slots("extract") and rig.most_inside["load", ""] == 1
    assert {row.outcome for row in rig.rows("load")} == {"succeeded"}


def test_a_join_outlasts_the_pruning_of_a_parents_success(rigs):
    def define(task):
        task("fast").every_second().keep(runs=1)
        task("slow").follows("fast")
        task("both").follows("fast", "slow")

    rig = rigs(define)
    daemon = rig.serve()
    pause(rig, "slow")
    rig.advance(200)
    assert len(rig.rows("fast")) < 100
    with rig.ledger() as ledger:
        assert "08:00:01 waits for 'slow' to succeed." in why.why(ledger, "both")["notes"]
    resume(rig, daemon, "slow")
    rig.advance(5.5)
    assert sorted(rig.slots("both")) == rig.slots("fast")
    assert not rig.db.query("SELECT 1 FROM joins")


def test_a_failed_step_is_mended_though_its_siblings_success_was_pruned(rigs):
    broken = {"load"}
    rig = rigs(partial(diamond, fails=lambda run: run.task in broken))
    daemon = rig.serve()
    rig.advance(70)
    with rig.db.transaction():
        retention.summarize(rig.db, [rig.rows("rates")[0].id])
    broken.clear()
    run_for(rig, daemon, "load", START + MINUTE)
    assert rig.slots("report") == [START + MINUTE]


def test_a_join_that_was_killed_stays_so(rigs):
    rig = rigs(diamond)
    daemon = rig.serve()
    pause(rig, "load")
    rig.advance(70)
    with rig.ledger() as ledger:
        kills.kill_from_outside(ledger, "report")
    resume(rig, daemon, "load")
    rig.advance(10)
    assert rig.slots("load") and [row.outcome for row in rig.rows("report")] == ["cancelled"]


def test_a_join_goes_on_when_a_reload_drops_the_parent_that_it_waits_for(rigs):
    rig = rigs(diamond)
    daemon = rig.serve()
    pause(rig, "load")
    rig.advance(70)
    daemon.add(lambda task: task("report").follows("rates"))
    rig.advance(1)
    assert rig.slots("report") == [START + MINUTE]


def test_a_stopped_hosts_idea_of_a_root_does_not_disturb_the_others(rigs):
    rig = rigs(lambda t: (t("extract").on_demand(), t("old").follows("extract")), shared=True)
    rig.serve("old").stop()
    rig.define = diamond
    daemon = rig.serve("new")
    rig.advance(70)
    run_for(rig, daemon, "extract", START + MINUTE)
    assert rig.slots("load") == rig.slots("report") == [START + MINUTE]


def test_a_backlog_of_steps_that_take_turns_leaves_room_for_others():
    app = App(timezone="UTC", max_runs=8)

    @app.schedule
    def tasks(schedule):
        schedule.call(int).name("root").every_minute()
        schedule.call(int).name("slow").follows("root").without_overlapping()
        schedule.call(int).name("mail").on_demand()

    with simulate(app, "2027-01-01") as sim:
        sim.fake("slow", takes="1h")
        sim.advance("30m")
        sim.client.schedule("mail")
        sim.advance(1)
        assert sim.runs("mail", "succeeded") and len(sim.runs("slow")) == 1


def test_a_step_that_was_run_by_hand_does_not_run_again_in_its_turn(rigs):
    rig = rigs(diamond)
    daemon = rig.serve()
    pause(rig, "load")
    rig.advance(70)
    run_for(rig, daemon, "load", START + MINUTE)
    resume(rig, daemon, "load")
    rig.advance(10)
    assert rig.slots("load") == rig.slots("report") == [START + MINUTE]


@pytest.mark.parametrize(("seconds", "rows"), [(3, 3), (1100, 1)])
def test_killing_a_follower_ends_its_queued_steps(rigs, seconds, rows):
    def define(task):
        task("extract").every_second()
        task("load").follows("extract")
        task("report").follows("load")

    rig = rigs(define)
    daemon = rig.serve()
    pause(rig, "load")
    rig.advance(seconds + 0.2)
    daemon.stop()
    with rig.ledger() as ledger:
        assert len(kills.kill_from_outside(ledger, "load")) == rows
    for name, outcome in (("load", "cancelled"), ("report", "skipped")):
        assert {row.outcome for row in rig.rows(name)} == {outcome}
        assert sum(row.count for row in rig.rows(name)) == seconds


def test_a_follower_that_leaves_the_code_gets_no_more_steps(rigs):
    rig = rigs(diamond)
    daemon = rig.serve()
    pause(rig, "load")
    rig.advance(70)
    rig.define = lambda task: task("extract").every_minute()
    daemon.start_worker()
    rig.advance(120)
    for name in ("load", "report"):
        assert story(rig, name) == [(START + MINUTE, "skipped", "its task is no longer defined")]
    assert not any(rig.db.query(f"SELECT 1 FROM {t}") for t in ("follows", "queued_steps", "joins"))


def test_a_step_goes_to_a_host_that_has_its_task(rigs):
    rig = rigs(lambda task: task("extract").every_minute(), shared=True)
    rig.serve("old")
    rig.define = diamond
    new = rig.serve("new")
    rig.advance(5)
    new.stop()
    rig.advance(120)
    assert {host for *_, host in rig.started["extract", ""]} == {"old"} and not rig.slots("load")
    rig.serve("new")
    rig.advance(5)
    assert sorted(rig.slots("report")) == rig.slots("extract")


def test_a_follower_for_every_server_runs_on_each(rigs):
    def define(task):
        task("load").every_minute()
        task("flush").follows("load").on_every_server()

    rig = rigs(define, shared=True)
    rig.serve("one"), rig.serve("two")
    rig.advance(125)
    assert rig.slots("flush", "one") == rig.slots("flush", "two") == rig.slots("load") != []


def test_each_run_of_an_on_demand_task_has_followers_of_its_own():
    seen, app = [], App(timezone="UTC")

    def work(*arguments):
        run = current_run()
        seen.append((run.task, run.key, arguments, str(run.scheduled_for.tzinfo)))
        assert (run.task, run.key) != ("sync", "bad")

    @app.schedule
    def tasks(schedule):
        schedule.call(work).name("sync").on_demand()
        schedule.call(work).name("index").follows("sync")

    with simulate(app, "2027-01-01", execute=True) as sim:
        for key in ("a", "b", "bad"):
            sim.client.schedule("sync", key=key, args=[1], delay="1m", timezone="Asia/Tokyo")
        sim.client.schedule("sync", key="late", delay="1h", expires="1m")
        sim.advance("2m")
        sim.downtime("2h")
        sim.advance("1m")
    assert [one for one in seen if one[0] == "index"] == [
        ("index", key, (), "Asia/Tokyo") for key in "ab"
    ]
    assert {run.key: run.reason for run in sim.runs("index", "skipped")} == {
        "bad": "'sync' failed (run 3)",
        "late": "'sync' was missed: it expired, 1m after it was due",
    }


def test_an_entry_of_a_task_with_slots_has_no_followers():
    with simulate(app_of(diamond), "2027-01-01") as sim:
        sim.client.schedule("extract")
        sim.advance("10s")
    assert [run.task for run in sim.runs()] == ["extract"]


def test_followers_can_be_added_and_removed_as_the_daemon_runs():
    app = app_of(lambda task: task("extract").hourly())
    with simulate(app, "2027-01-01") as sim:
        sim.advance("90m")
        app.schedule(lambda schedule: schedule.call(int).name("load").follows("extract"))
        app.schedule(lambda schedule: schedule.call(int).name("extract").hourly_at(45))
        sim.advance("1h")
        with pytest.raises(
            ScheduleError, match="'load': it follows 'extract'; unschedule it first"
        ):
            app.unschedule("extract")
        app.unschedule("load")
        sim.advance("2h")
        assert not sim._db.query("SELECT 1 FROM queued_steps")
    assert [run.scheduled_for for run in sim.runs("load")] == [
        datetime(2027, 1, 1, 1, 45, tzinfo=UTC)
    ]


def test_a_long_chain_needs_no_recursion():
    def define(task):
        task("step 0").daily()
        for n in range(1, 1200):
            task(f"step {n}").follows(f"step {n - 1}")

    with simulate(app_of(define), "2027-01-01") as sim:
        sim.fake("step 0", fails=True)
        sim.advance("25h")
    [last] = sim.runs("step 1199")
    assert last.reason.startswith("'step 1198' was skipped: …") and len(last.reason) < 500
    assert last.reason.endswith("'step 0' failed (run 1)")


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda t: t("b").follows("extrct"), "follows 'extrct', and there is no such.*'extract'"),
        (lambda t: t("b").follows("b"), "'b': it follows 'b', so none could ever start"),
        (lambda t: (t("b").follows("c"), t("c").follows("b")), "'c', which follows 'b', so"),
        (lambda t: (t("a").daily().on_every_server(), t("b").follows("a")), "on_every_server"),
        (
            lambda t: (t("a").on_demand(), t("b").follows("a", "extract")),
            "'a' has none, being on_d",
        ),
        (lambda t: (t("a").hourly(), t("b").follows("a", "extract")), "need the same slots"),
        (
            lambda t: (t("a").daily().timezone("Asia/Tokyo"), t("b").follows("a", "extract")),
            "00:00 in Asia/Tokyo.*00:00 in UTC",
        ),
        (
            lambda t: (t("a").daily().environments("x"), t("b").follows("a").environments("y")),
            "no environment in common",
        ),
        (lambda t: t("b").follows("extract").daily(), "more than one frequency"),
        (lambda t: t("b").follows("extract").business_days(), "follows.. has no time to narrow"),
        (lambda t: t("b").follows(print), "takes the names of tasks, as text"),
        (lambda t: t("b").follows([]), "give at least one"),
    ],
)
def test_mistakes_are_refused_at_load(define, message):
    with pytest.raises(ScheduleError, match=message):
        app_of(lambda task: (task("extract").daily(), define(task))).finish_loading()


def test_a_follower_runs_only_where_its_parents_do():
    app = app_of(lambda task: (task("a").daily().environments("staging"), task("b").follows("a")))
    app.finish_loading()
    assert not app.tasks["b"].policy.runs_in("production")
