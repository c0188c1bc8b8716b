"""Why a task is in trouble, and since when."""

from nexrun.ledger import queries, retention
from nexrun.operations import troubles
from nexrun.scheduler.run import Run
from tests.scheduler.rig import START, Rig


def explain(rig):
    with rig.ledger() as ledger:
        return troubles.explain(ledger, ["task"])["task"]


def test_a_failing_task_keeps_its_error_and_times_through_pruning_and_downtime(tmp_path):
    def fails(run):
        return run.scheduled_for.timestamp() * 1000 > START + 3000

    rig = Rig(
        tmp_path,
        lambda task: task("task", fails=fails).every_second().keep(1, days=0.001).catch_up(0),
    )
    daemon = rig.serve()
    rig.advance(440)
    daemon.stop()
    with rig.ledger() as ledger:
        (key,) = queries.keys_of(ledger.db, "task")
        retention.summarize(ledger.db, retention.expired(ledger.db, key, ledger.now))
    rig.advance(600.4)
    rig.serve()
    trouble, rows = explain(rig), {row.id: row for row in rig.rows("task")}
    assert len(rows) < 400 and rows[max(rows)].outcome != "failed"
    assert (trouble.kind, rows[trouble.run].outcome) == ("failing", "failed")
    assert trouble.cause.startswith("AssertionError")
    assert (trouble.last_success - START) // 1000 == 3
    assert (trouble.since - START) // 1000 == 4


def test_an_overdue_task_names_the_run_that_has_not_ended(tmp_path):
    def define(task):
        task("task", takes=9000).every("10m").expect_success_every("15m")

    rig = Rig(tmp_path, define)
    rig.serve()
    rig.advance(17 * 60)
    trouble, (run,) = explain(rig), rig.rows("task")
    assert (trouble.kind, trouble.last_success, trouble.run) == ("overdue", None, run.id)
    assert trouble.cause.endswith(f"; run {run.id} has not ended")


def test_an_overdue_task_names_its_skipped_slots_after_a_run_by_hand(tmp_path):
    rig = Rig(
        tmp_path, lambda task: task("task").every("10s").when(bool).expect_success_every("1m")
    )
    scheduler = rig.serve().scheduler
    rig.advance(25)
    run = Run(scheduler.tasks["task"], int(rig.clock.wall()))
    rig.clock.spawn(scheduler.run_manually, run, None)
    rig.advance(90)
    assert "succeeded" in [row.outcome for row in rig.rows("task")]
    assert "its latest slot was skipped" in explain(rig).cause
