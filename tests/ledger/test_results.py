import pytest

from nexrun.ledger import controls, nodes, queries, results
from nexrun.ledger.models import MANUAL, Pause, RunRecord
from nexrun.operations.ledger_api import LedgerAPI, NotFound
from nexrun.operations.why import why
from tests.ledger.books import DAY, HOUR, SECOND, seconds


def news(batch):
    return [trouble.kind for trouble in batch.troubles]


def test_a_result_is_stored_with_any_text(books, t0):
    past = [{"attempt": 1, "outcome": "failed", "reason": "first"}]
    odd = "NUL \0 half \udc80 emoji 🕒 '%s?' \\ {a,b} NULL"
    fields = {"attempt": 2, "attempts": past, "traceback": "NULL", "output": odd}
    books.run(books.enrol(t0), [t0 + SECOND], "failed", odd, **fields)
    [line] = books.lines()
    stored = "NUL \\x00 half \\udc80 emoji 🕒 '%s?' \\ {a,b} NULL"
    assert (line.outcome, line.reason, line.attempt) == ("failed", stored, 2)
    assert (line.started - line.slot, line.finished - line.slot) == (0.5, 5.5)
    assert books.read(queries.details, line.id) == (past, "NULL", stored)


def test_output_shows_while_the_run_goes_on(books, t0):
    record = books.claim(books.enrol(t0), t0 + SECOND)
    record.output = "half way"
    books.write(progress={record: None})
    assert [line.id for line in books.read(queries.running)] == [record.id]
    assert books.read(queries.details, record.id).output == "half way"


def test_trouble_is_news_once_for_the_whole_fleet(books, rival, t0):
    mine, theirs = books.enrol(t0), rival.enrol(t0)
    assert news(books.run(mine, [t0 + SECOND])) == []
    assert news(books.write(claims=[books.asking(mine, t0 + 2 * SECOND, missed=True)])) == [
        "missed"
    ]
    assert news(books.run(mine, [t0 + 3 * SECOND], "failed", "boom")) == ["failing"]
    assert news(rival.run(theirs, [t0 + 4 * SECOND], "timed_out", "slow")) == []
    assert books.read(queries.troubles) == {"task": "failing"}
    assert news(rival.run(theirs, seconds(t0, 5, 7))) == ["recovered"]
    assert books.read(queries.troubles) == {}


def test_a_task_is_overdue_once_its_last_success_is_too_old(books, t0):
    def enrol(name, limit):
        account = books.enrol(t0, lambda t: t.every_second().expect_success_every(limit), name)
        books.run(account, [t0 + SECOND])
        return account

    accounts = [enrol("late", "23h"), enrol("fine", "25h")]
    batch = books.write(calls=[lambda tx: results.check_overdue(tx, accounts)])
    assert [(trouble.kind, trouble.task) for trouble in batch.troubles] == [("overdue", "late")]
    assert 3000 < batch.answers[0] <= 3602


def test_a_lock_lasts_until_its_run_is_recorded(books, rival, t0):
    first = books.claim(books.enrol(t0), t0 + SECOND)
    second = rival.claim(rival.enrol(t0), t0 + 2 * SECOND)
    first.holds_fleet_lock = True
    assert books.write(locks=[("db", first.id)]).holders == {"db": first.id}
    assert rival.write(locks=[("db", second.id)]).holders == {"db": first.id}
    books.write(results=[books.end(first)])
    if not books.db.shared:  # where host locks do the work, a result costs no such statement
        books.call(nodes.release_lock, "db", first.id)
    assert rival.write(locks=[("db", second.id)]).holders == {"db": second.id}


def test_burying_frees_locks_and_interrupts_runs(books, rival, t0):
    record = books.claim(books.enrol(t0), t0 + SECOND)
    books.write(locks=[("db", record.id)])
    assert rival.call(nodes.recover_dead_node, books.me, lambda *_: None) == []
    assert [(r.outcome, r.reason) for r in books.lines()] == [("interrupted", nodes.DIED)]
    assert rival.write(locks=[("db", 99)]).holders == {"db": 99}
    assert [peer.host for peer in rival.read(nodes.not_stopped)] == ["two"]

    assert books.write(results=[books.end(record)]).taken_for_dead  # it was only frozen
    assert [(r.outcome, r.reason) for r in books.lines()] == [("succeeded", None)]
    assert not books.write().taken_for_dead


def test_a_run_that_was_taken_over_ignores_its_first_host(books, rival, t0):
    record, account = books.claim(books.enrol(t0), t0 + SECOND), rival.enrol(t0)
    [taken] = rival.call(
        nodes.recover_dead_node, books.me, lambda _, slot, __: RunRecord(account, slot)
    )
    assert (taken.id, taken.attempt, taken.attempts[0]["outcome"]) == (record.id, 2, "interrupted")
    books.write(results=[books.end(record, "failed", "late", output="stale")])
    assert [(r.outcome, r.host, r.attempt) for r in books.lines()] == [("running", "two", 2)]
    assert books.read(queries.details, record.id).output == ""


def test_runs_from_a_commit_whose_answer_was_lost_are_interrupted(books, rival, t0):
    mine, theirs = books.enrol(t0), rival.enrol(t0)
    rival.claim(theirs, t0 + SECOND)
    books.claim(mine, t0 + 2 * SECOND)
    lost = books.write(
        claims=[books.asking(mine, t0 + 3 * SECOND)],
        calls=[
            lambda tx: nodes.recover_dead_node(tx, rival.me, lambda _, s, __: RunRecord(mine, s))
        ],
    )
    books.write(doubted=lost.taken)
    assert [line.outcome for line in books.lines()] == ["interrupted", "running", "interrupted"]


def test_a_pause_reaches_every_daemon_with_its_next_write(books, rival):
    version = rival.write().pauses_version
    assert rival.write(pauses_version=version).pauses is None
    books.change(controls.pause, order := Pause("task", books.now, None, "vendor down"))
    assert rival.write(pauses_version=version).pauses == {"task": order}
    assert books.change(controls.resume, "task") and not books.change(controls.resume, "task")
    assert rival.write(pauses_version=version).pauses == {}


def test_a_kill_reaches_only_the_daemon_of_the_run(books, rival, t0):
    record = books.claim(books.enrol(t0), t0 + SECOND)
    rival.change(controls.order_kill, record.id, "enough")
    assert rival.read(controls.kills_for, rival.me.id) == []
    assert books.read(controls.kills_for, books.me.id) == [(record.id, "enough")]
    books.call(controls.confirm_kill, record.id, "line 3")
    assert books.read(controls.kills_for, books.me.id) == []
    assert rival.read(controls.stack_of_killed, record.id) == "line 3"


@pytest.fixture
def ask(books, state, t0):
    """Asks the reports about a small history, in seconds from `t0`."""
    report, other = books.enrol(t0, name="jobs.Report"), books.enrol(t0, name="other")
    books.run(report, seconds(t0, 1, 3))
    books.run(other, [t0 + SECOND], "failed", "other's")
    books.run(report, [t0 + 3 * SECOND], "failed", "boom", output="hello")
    books.run(report, seconds(t0, 7, 9), "skipped", "run 812 was still going")
    return lambda fn: books.read(lambda db: fn(LedgerAPI(db, state, books.me.id)))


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


def test_why_finds_the_row_of_an_instant(ask, books, t0):
    books.claim(books.enrol(t0, name="jobs.Report"), t0 - DAY, kind=MANUAL)

    def at(instant):
        answer = ask(lambda reports: why(reports, "jobs.Report", instant))
        return [slot["outcome"] for slot in answer["slots"]], " ".join(answer["notes"])

    assert at(t0 + 3 * SECOND) == (["failed"], "")
    assert at(t0 + 5 * SECOND) == (["missed"], "")
    between, note = at(t0 + 2500)
    assert between == ["failed", "succeeded"] and "No slot is recorded at" in note
    assert at(t0 - HOUR)[0] == ["succeeded"]
    assert at(t0 + HOUR)[0] == ["skipped"]


def test_the_latest_settled_row_of_each_task(ask, books):
    found = books.read(queries.latest_of_each)
    assert {r.task: r.outcome for r in found} == {"jobs.Report": "skipped", "other": "failed"}
