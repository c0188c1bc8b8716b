from concurrent.futures import ThreadPoolExecutor

from nexrun.ledger import queries
from nexrun.ledger.database import connect
from nexrun.ledger.models import MANUAL, NOBODY, Claim, MissReason, RunRecord
from tests.ledger.books import DAY, HOUR, SECOND, YEAR, Books, seconds, slots_in


def statements_of(books, fn):
    """How many statements `fn` sends, with `execute_with_rows` as one."""
    sent, db = [], books.db
    query, execute_with_rows = db.query, db.execute_with_rows
    db.query = lambda *args: sent.append(args) or query(*args)
    db.execute_with_rows = lambda *args: sent.append(args) or execute_with_rows(*args)
    fn()
    del db.query, db.execute_with_rows
    return len(sent)


def test_a_slot_is_won_once(books, rival, t0):
    mine, theirs = books.enrol(t0), rival.enrol(t0 + HOUR)
    assert (theirs.key, theirs.cursor) == (mine.key, t0)
    assert books.claim(mine, t0 + SECOND)
    assert not books.claim(mine, t0 + SECOND)
    assert not rival.claim(theirs, t0 + SECOND)
    assert rival.claim(theirs, t0 + 2 * SECOND)
    assert [(r.outcome, r.host) for r in books.lines()] == [("running", "one"), ("running", "two")]


def test_rivals_that_start_together_share_the_slots(connections):
    def serve(db):
        books = Books(db)
        account = books.enrol(0)
        return [slot for slot in seconds(0, 1, 41) if books.claim(account, slot)]

    dbs = [connections() for _ in range(4)]
    if not dbs[0].shared:  # only one daemon ever makes the file
        dbs[0].has_tables()
    with ThreadPoolExecutor(4) as pool:
        won = [slot for slots in pool.map(serve, dbs) for slot in slots]
    assert sorted(won) == seconds(0, 1, 41)


def test_one_batch_may_hold_a_slot_twice_and_slots_out_of_order(books, t0):
    account = books.enrol(t0)
    claims = [books.asking(account, t0 + second * SECOND) for second in (1, 1, 2, 5, 4, 6)]
    books.write(claims=claims)
    assert [bool(claim.records[0].id) for claim in claims] == [1, 0, 1, 1, 0, 1]
    assert books.summary(t0) == [
        *(("running", 1, 1), ("running", 2, 1), ("missed", 3, 2)),
        *(("running", 5, 1), ("running", 6, 1)),
    ]
    assert not books.claim(account, t0 + 6 * SECOND)


def test_a_backlog_takes_no_more_statements_than_a_few_slots(books, t0):
    """After an outage it must be written within one turn, however long the outage was."""
    account = books.enrol(t0)
    few = statements_of(books, lambda: books.run(account, seconds(t0, 1, 4), "skipped", "paused"))
    execute_with_rows = statements_of(
        books, lambda: books.run(account, seconds(t0, 4, 999), "skipped", "paused")
    )
    assert execute_with_rows == few
    assert books.summary(t0) == [("skipped", 1, 998)]


def test_many_tasks_in_one_claim(books, t0):
    def words(index):
        return lambda task: task.every_second().keep(days=0.5 if index % 2 else None, runs=5)

    accounts = [books.account(t0, words(index), f"task {index}") for index in range(70)]
    books.write(enrolling=accounts)
    books.claim(accounts[3], t0 + SECOND)
    records = [RunRecord(account, t0 + SECOND) for account in accounts]
    books.write(claims=[Claim(records, t0, NOBODY, None)])
    assert [record.account for record in records if not record.id] == [accounts[3]]
    assert len({line.task for line in books.lines()}) == len(books.lines()) == 70


def test_many_gaps_in_one_claim_leave_every_cursor_at_its_slot(books, t0):
    accounts = [books.account(t0, name=f"task {index}") for index in range(250)]
    books.write(enrolling=accounts)
    records = [RunRecord(account, t0 + 5 * SECOND) for account in accounts]
    books.write(claims=[Claim(records, t0 + 4 * SECOND, NOBODY, None)])
    assert sorted(books.summary(t0)) == [("missed", 1, 4)] * 250 + [("running", 5, 1)] * 250
    assert {cursor for _, cursor, _ in books.write(enrolling=accounts).enrolled} == {
        t0 + 5 * SECOND
    }


def test_a_gap_of_a_year_is_one_row(books):
    start = books.now - YEAR
    books.claim(books.enrol(start), books.now, MissReason("a holiday"))
    missed, run = books.lines()
    assert (missed.slot, missed.last_slot) == (start + SECOND, books.now - SECOND)
    assert (missed.count, missed.reason, missed.attempt) == (365 * 86400 - 1, "a holiday", 0)
    assert run.slot == books.now


def test_a_gap_is_recorded_while_the_fleet_has_two_schedules(books, rival, t0):
    old = books.enrol(t0)
    rival.enrol(t0, lambda task: task.yearly())
    books.claim(old, t0 + 4 * SECOND)
    assert books.summary(t0) == [("missed", 1, 3), ("running", 4, 1)]


def test_slots_in_a_row_with_one_reason_share_a_row(books, t0):
    account = books.enrol(t0)
    books.run(account, seconds(t0, 1, 3), "skipped", "paused")
    books.run(account, seconds(t0, 3, 4), "skipped", "paused")
    books.run(account, seconds(t0, 4, 6), "skipped", "busy")
    books.run(account, seconds(t0, 6, 7))
    books.run(account, seconds(t0, 7, 8), "skipped", "busy")
    books.claim(account, t0 + 9 * SECOND, missed=True)
    books.claim(account, t0 + 12 * SECOND, missed=True)
    assert books.summary(t0) == [
        *(("skipped", 1, 3), ("skipped", 4, 2), ("succeeded", 6, 1)),
        *(("skipped", 7, 1), ("missed", 8, 5)),
    ]


def test_a_skipped_run_that_printed_keeps_its_row(books, t0):
    books.run(books.enrol(t0), seconds(t0, 1, 3), "skipped", "filter", output="not today")
    assert books.summary(t0) == [("skipped", 1, 1), ("skipped", 2, 1)]


def test_a_manual_run_uses_up_no_slot_and_joins_no_row(books, t0):
    account = books.enrol(t0)
    books.run(account, [t0 + SECOND], "skipped", "busy")
    manual = books.claim(account, t0 + 2 * SECOND, kind=MANUAL)
    books.write(results=[books.end(manual, "skipped", "busy")])
    assert books.claim(account, t0 + 2 * SECOND)
    assert books.summary(t0) == [("skipped", 1, 1), ("skipped", 2, 1), ("running", 2, 1)]


def test_slots_that_may_have_run_unrecorded_are_interrupted(books, t0):
    account = books.enrol(t0, scope="one")
    settling = [books.asking(account, t0 + 6 * SECOND, missed=True)]
    books.write(settling=settling, unrecorded=(t0 + 3 * SECOND - 1, t0 + 6 * SECOND))
    assert books.summary(t0) == [("missed", 1, 2), ("interrupted", 3, 4)]
    assert not books.claim(account, t0 + 6 * SECOND)


def test_a_changed_schedule_has_nothing_to_catch_up(books, t0):
    books.enrol(t0)
    assert books.enrol(t0 + HOUR).cursor == t0
    assert books.enrol(t0 + HOUR, lambda task: task.every_minute()).cursor == t0 + HOUR


def test_hosts_have_their_own_slots_of_a_task_on_every_server(books, rival, t0):
    assert books.claim(books.enrol(t0, scope="one"), t0 + SECOND)
    assert rival.claim(rival.enrol(t0, scope="two"), t0 + SECOND)
    assert len(books.read(queries.keys_of, "task")) == 2


def test_taking_on_every_server_away_repeats_no_slot(postgres_url):
    books = Books(connect(postgres_url, None))
    t0 = books.now - DAY
    books.enrol(t0)
    books.run(books.enrol(t0, scope="one"), seconds(t0, 1, 4))
    assert not books.claim(books.enrol(t0 + 4 * SECOND), t0 + 3 * SECOND)
    books.db.close()


def test_after_a_step_back_only_missed_slots_are_due_again(books):
    ahead = books.now + YEAR
    account = books.enrol(books.now - 10 * SECOND)
    books.run(account, seconds(ahead, 0, 3))
    account = books.enrol(books.now)
    missed, *runs = books.lines()
    assert missed.last_slot <= account.cursor < books.now + HOUR and len(runs) == 3
    assert books.claim(account, books.now + HOUR)
    won = [slot for slot in seconds(ahead, -1, 5) if books.claim(account, slot)]
    assert won == [ahead - SECOND, ahead + 3 * SECOND, ahead + 4 * SECOND]
    assert sum(line.count for line in books.lines()) == 10 + 365 * 86400 + 4


def test_a_task_first_seen_while_the_clock_was_ahead_is_not_silenced(books):
    ahead = books.now + YEAR
    books.run(books.enrol(ahead), seconds(ahead, 1, 3))
    account = books.enrol(books.now)
    assert books.claim(account, books.now + HOUR)
    assert not books.claim(account, ahead + SECOND)


def test_a_schedule_that_changed_while_the_clock_was_ahead_is_not_silenced(books):
    books.enrol(books.now)
    account = books.enrol(books.now + YEAR, lambda task: task.every("500ms"))
    assert books.claim(account, books.now + HOUR)


def test_rows_do_not_merge_over_slots_that_ran_before_the_clock_went_back(books):
    ahead = books.now + HOUR
    books.run(books.enrol(books.now), seconds(ahead, 0, 3))
    account = books.enrol(books.now)
    books.claim(account, ahead + 9 * SECOND, missed=True)
    assert set(slots_in(books.lines(), account.task.trigger).values()) == {1}
    assert not books.claim(books.enrol(books.now), ahead + SECOND)
