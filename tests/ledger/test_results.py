from contextlib import closing
from functools import partial

import pytest

from nexrun.errors import NotFound
from nexrun.ledger import alerts, controls, health, locks, nodes, queries, results, waits
from nexrun.ledger.database import connect
from nexrun.ledger.models import MANUAL, Alert, Claim, Pause
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.operations.why import why
from tests.ledger.writing import DAY, HOUR, SECOND, LedgerNode, record_of, seconds


def news(batch):
    return [change.kind for change in batch.health_changes]


def retried(task):
    return task.every_second().retry(1)


def test_a_result_is_stored_with_any_text(node, t0):
    past = [{"attempt": 1, "outcome": "failed", "reason": "first"}]
    odd = "NUL \0 half \udc80 emoji 🕒 '%s?' \\ {a,b} NULL"
    fields = {"attempt": 2, "attempts": past, "traceback": "NULL", "output": odd}
    node.run(node.register(t0), [t0 + SECOND], "failed", odd, **fields)
    [row] = node.rows()
    stored = "NUL \\x00 half \\udc80 emoji 🕒 '%s?' \\ {a,b} NULL"
    assert (row.outcome, row.reason, row.attempt) == ("failed", stored, 2)
    assert (row.started - row.slot, row.finished - row.slot) == (0.5, 5.5)
    assert node.read(queries.details, row.id) == (past, "NULL", stored)


def test_output_shows_while_the_run_goes_on(node, t0):
    record = node.claim(node.register(t0), t0 + SECOND)
    record.output = "half way"
    node.write(progress={record: record.progress()})
    assert [row.id for row in node.read(queries.running)] == [record.id]
    assert node.read(queries.details, record.id).output == "half way"


def test_trouble_is_news_once_for_the_whole_fleet(node, rival, t0):
    mine, theirs = node.register(t0), rival.register(t0)
    assert news(node.run(mine, [t0 + SECOND])) == []
    assert news(node.write(claims=[node.request(mine, t0 + 2 * SECOND, missed=True)])) == ["missed"]
    assert news(node.run(mine, [t0 + 3 * SECOND], "failed", "boom")) == ["failing"]
    assert news(rival.run(theirs, [t0 + 4 * SECOND], "timed_out", "slow")) == []
    assert node.read(queries.troubles) == {"task": "failing"}
    assert news(rival.run(theirs, seconds(t0, 5, 7))) == ["recovered"]
    assert node.read(queries.troubles) == {}


def test_alerts_for_a_url_that_is_gone_go_to_the_others(node, t0):
    node.write(alerts=[Alert("worker_failed")], receivers=["typo"])
    node.write(queries=[alerts.readdress], receivers=["mail", "chat"])
    assert set(node.read(alerts.undelivered)) == {"mail", "chat"}
    assert node.call(alerts.take, "mail", False).alerts == [Alert("worker_failed")]


def test_a_task_is_overdue_once_its_last_success_is_too_old(node, t0):
    def register(name, limit):
        task = node.register(t0, lambda t: t.every_second().expect_success_every(limit), name)
        node.run(task, [t0 + SECOND])
        return task

    tasks = [register("late", "23h"), register("fine", "25h")]
    batch = node.write(queries=[lambda tx: results.check_overdue(tx, tasks)])
    assert [(trouble.kind, trouble.task) for trouble in batch.health_changes] == [
        ("overdue", "late")
    ]
    assert 3000 < batch.answers[0] <= 3602


@pytest.mark.parametrize("connections", ["postgres"], indirect=True)
def test_a_lock_lasts_until_its_run_is_recorded(node, rival, t0):
    first = node.claim(node.register(t0), t0 + SECOND)
    second = rival.claim(rival.register(t0), t0 + 2 * SECOND)
    first.holds_fleet_lock = True
    assert node.write(locks=[("db", first.id)]).lock_holders == {"db": first.id}
    assert rival.write(locks=[("db", second.id)]).lock_holders == {"db": first.id}
    node.write(results=[node.end(first)])
    assert node.write(locks=[("db", first.id), ("db", second.id)]).lock_holders == {}
    assert rival.write(locks=[("db", second.id)]).lock_holders == {"db": second.id}


def test_recovering_a_dead_node_frees_locks_and_interrupts_runs(node, rival, t0):
    record = node.claim(node.register(t0), t0 + SECOND)
    node.call(locks.keep, [("db", record.id)])
    rival.call(nodes.recover_dead_node, node.me)
    assert [(r.outcome, r.reason) for r in node.rows()] == [("interrupted", nodes.DIED)]
    assert node.read(lambda db: db.query("SELECT * FROM locks")) == []
    assert [peer.host for peer in rival.read(nodes.not_stopped)] == ["two"]

    assert node.write(results=[node.end(record)]).taken_for_dead  # it was only frozen
    assert [(r.outcome, r.reason) for r in node.rows()] == [("succeeded", None)]
    assert not node.write().taken_for_dead


def test_a_run_that_was_taken_over_ignores_its_first_host(node, rival, t0):
    record, task = node.claim(node.register(t0), t0 + SECOND), rival.register(t0, retried)
    rival.call(nodes.recover_dead_node, node.me)
    [(taken, *_)] = rival.call(waits.adopt, {"task": task}, ())
    assert (taken.id, taken.attempt, taken.attempts[0]["outcome"]) == (record.id, 1, "interrupted")
    assert not node.write(progress={record: record.progress()}).still_ours
    node.write(results=[node.end(record, "failed", "late", output="stale")])
    assert [(r.outcome, r.host) for r in node.rows()] == [("running", "two")]
    assert node.read(queries.details, record.id).output == ""


def test_runs_from_a_commit_whose_answer_was_lost_are_released(node, rival, t0):
    theirs, mine = rival.register(t0, retried), node.register(t0, retried)
    rival.claim(theirs, t0 + SECOND)
    node.claim(mine, t0 + 2 * SECOND)
    node.call(nodes.recover_dead_node, rival.me)
    adopt = partial(waits.adopt, tasks={"task": mine}, in_memory=())
    lost = node.write(claims=[node.request(mine, t0 + 3 * SECOND)], queries=[adopt])
    node.write(unconfirmed_ids=lost.claimed_ids + lost.taken_over_ids)
    # On SQLite, the claim may have been granted offline as well.
    assert [one.record.id for one in node.call(adopt)] == ([1, 3] if node.db.shared else [1])
    assert node.rows()[2].outcome == ("running" if node.db.shared else "interrupted")


def test_a_pause_reaches_every_daemon_with_its_next_write(node, rival):
    version = rival.write().pauses_version
    assert rival.write(pauses_version=version).pauses is None
    node.change(controls.pause, order := Pause("task", node.now, None, "vendor down"))
    assert rival.write(pauses_version=version).pauses == {"task": order}
    assert node.change(controls.resume, "task") and not node.change(controls.resume, "task")
    assert rival.write(pauses_version=version).pauses == {}


def test_a_kill_reaches_only_the_daemon_of_the_run(node, rival, t0):
    record = node.claim(node.register(t0), t0 + SECOND)
    rival.change(controls.request_kill, record.id, "enough")
    assert rival.read(controls.kills_for, rival.me.id) == []
    assert node.read(controls.kills_for, node.me.id) == [(record.id, "enough")]
    node.write(results=[node.end(record, "cancelled")])
    assert node.read(controls.kills_for, node.me.id) == []


@pytest.fixture
def ask(node, state, t0):
    """Asks the reports about a small history, in seconds from `t0`."""
    report, other = node.register(t0, name="jobs.Report"), node.register(t0, name="other")
    node.run(report, seconds(t0, 1, 3))
    node.run(other, [t0 + SECOND], "failed", "other's")
    node.run(report, [t0 + 3 * SECOND], "failed", "boom", output="hello")
    node.run(report, seconds(t0, 7, 9), "skipped", "run 812 was still running")
    return lambda fn: node.read(lambda db: fn(LedgerAPI(db, state, node.me.id)))


def test_history_filters(ask, t0):
    def slots(*args, **options):
        return [(r.slot - t0) // SECOND for r in ask(lambda r: r.history(*args, **options))]

    assert slots(None, 4) == [7, 4, 3, 1]
    assert slots("jobs.Report", 9) == [7, 4, 3, 2, 1]
    assert slots(None, 9, failed=True) == [3, 1]
    assert slots("jobs.Report", 9, failed=True) == [3]
    assert slots("jobs.Report", 9, since=t0 + 5 * SECOND) == [7, 4]


def test_logs_are_of_the_latest_run_that_started(ask):
    found = ask(lambda reports: reports.logs("report"))
    assert (found["outcome"], found["output"]) == ("failed", "hello")
    assert ask(lambda reports: reports.logs(str(found["id"]))) == found
    for target, words in (("9" * 40, "there is no run"), ("repot", "Did you mean")):
        with pytest.raises(NotFound, match=words):
            ask(lambda reports, target=target: reports.logs(target))


def test_why_finds_the_row_of_an_instant(ask, node, t0):
    node.claim(node.register(t0, name="jobs.Report"), t0 - DAY, kind=MANUAL)

    def at(instant):
        answer = ask(lambda reports: why(reports, "jobs.Report", instant))
        return [slot["outcome"] for slot in answer["slots"]], " ".join(answer["notes"])

    assert at(t0 + 3 * SECOND) == (["failed"], "")
    assert at(t0 + 5 * SECOND) == (["missed"], "")
    between, note = at(t0 + 2500)
    assert between == ["failed", "succeeded"] and "No slot is recorded at" in note
    assert at(t0 - HOUR)[0] == ["succeeded"]
    assert at(t0 + HOUR)[0] == ["skipped"]
    again = node.claim(node.register(t0, name="jobs.Report"), t0 + 3 * SECOND, kind=MANUAL)
    node.write(results=[node.end(again)])
    assert at(t0 + 3 * SECOND) == (["succeeded", "failed"], "")


def test_the_latest_settled_row_of_each_task(ask, node):
    found = node.read(queries.latest_of_each)
    assert {r.task: r.outcome for r in found} == {"jobs.Report": "skipped", "other": "failed"}


def test_stale_statistics_do_not_make_a_write_read_its_rows_for_each_row_of_an_index(
    postgres_url, state
):
    with closing(connect(postgres_url, state, timeout=30)) as db:
        node = LedgerNode(db)
        tasks = [node.task(node.now - DAY, name=f"task-{number}") for number in range(2000)]
        node.write(register=tasks)

        def claim(slot):
            [ids] = node.write(claims=[Claim(tasks, slot, slot - SECOND)]).run_ids
            return [record_of(task, slot, id) for task, id in zip(tasks, ids, strict=True)]

        node.write(results=[node.end(record) for record in claim(node.now - DAY + SECOND)])
        node.change(lambda db: db.query("ANALYZE tasks, runs"))  # none in trouble, none running
        running = claim(node.now - DAY + 2 * SECOND)

        def scans(tx):
            sql = "SELECT pg_stat_get_xact_numscans(?::regclass)"
            return [tx.db.value(sql, index) for index in ("tasks_in_trouble", "runs_going")]

        def write(tx):
            before = scans(tx)
            results.save_progress(tx, {record: record.progress() for record in running})
            locks.keep(tx, [(record.task.spec.name, record.id) for record in running])
            for task in tasks:
                tx.report_health(task.key, "recovered", "")
            health.update(tx)
            return before, scans(tx)

        before, after = node.call(write)
        assert after == before
