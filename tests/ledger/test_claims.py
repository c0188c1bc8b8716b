from concurrent.futures import ThreadPoolExecutor

import pytest

from nexrun.ledger import definitions, queries
from nexrun.ledger.database import connect
from nexrun.ledger.models import MANUAL, Claim, MissReason
from tests.ledger.writing import DAY, HOUR, SECOND, YEAR, LedgerNode, seconds, slots_in


def statements_of(node, fn):
    """How many statements `fn` sends, with `execute_with_rows` as one."""
    sent, db = [], node.db
    query, execute_with_rows = db.query, db.execute_with_rows

    def as_one(*args):
        before, rows = len(sent), execute_with_rows(*args)
        sent[before:] = [args]
        return rows

    db.query = lambda *args: sent.append(args) or query(*args)
    db.execute_with_rows = as_one
    fn()
    del db.query, db.execute_with_rows
    return len(sent)


def test_a_slot_is_won_once(node, rival, t0):
    mine, theirs = node.register(t0), rival.register(t0 + HOUR)
    assert (theirs.key, theirs.cursor) == (mine.key, t0)
    assert node.claim(mine, t0 + SECOND)
    assert not node.claim(mine, t0 + SECOND)
    assert not rival.claim(theirs, t0 + SECOND)
    assert rival.claim(theirs, t0 + 2 * SECOND)
    assert [(r.outcome, r.host) for r in node.rows()] == [("running", "one"), ("running", "two")]


def test_rivals_that_start_together_share_the_slots(connections):
    def serve(db):
        node = LedgerNode(db)
        task = node.register(0)
        return [slot for slot in seconds(0, 1, 41) if node.claim(task, slot)]

    dbs = [connections() for _ in range(4)]
    if not dbs[0].shared:  # only one daemon ever makes the file
        dbs[0].has_tables()
    with ThreadPoolExecutor(4) as pool:
        won = [slot for slots in pool.map(serve, dbs) for slot in slots]
    assert sorted(won) == seconds(0, 1, 41)


def test_one_batch_may_hold_a_slot_twice_and_slots_out_of_order(node, t0):
    task = node.register(t0)
    claims = [node.request(task, t0 + second * SECOND) for second in (1, 1, 2, 5, 4, 6)]
    assert [bool(id) for [id] in node.write(claims=claims).run_ids] == [1, 0, 1, 1, 0, 1]
    assert node.summary(t0) == [
        *(("running", 1, 1), ("running", 2, 1), ("missed", 3, 2)),
        *(("running", 5, 1), ("running", 6, 1)),
    ]
    assert not node.claim(task, t0 + 6 * SECOND)


def test_a_backlog_takes_no_more_statements_than_a_few_slots(node, t0):
    """After an outage it must be written within one turn, however long the outage was."""
    task = node.register(t0)
    few = statements_of(node, lambda: node.run(task, seconds(t0, 1, 4), "skipped", "paused"))
    execute_with_rows = statements_of(
        node, lambda: node.run(task, seconds(t0, 4, 999), "skipped", "paused")
    )
    assert execute_with_rows == few
    assert node.summary(t0) == [("skipped", 1, 998)]


def test_many_tasks_in_one_claim(node, t0):
    def words(index):
        return lambda task: task.every_second().keep(days=0.5 if index % 2 else None, runs=5)

    tasks = [node.task(t0, words(index), f"task {index}") for index in range(70)]
    node.write(register=tasks)
    node.claim(tasks[3], t0 + SECOND)
    [ids] = node.write(claims=[Claim(tasks, t0 + SECOND, t0)]).run_ids
    assert [index for index, id in enumerate(ids) if not id] == [3]
    assert len({row.task for row in node.rows()}) == len(node.rows()) == 70


def test_many_gaps_in_one_claim_leave_every_cursor_at_its_slot(node, t0):
    tasks = [node.task(t0, name=f"task {index}") for index in range(250)]
    node.write(register=tasks)
    node.write(claims=[Claim(tasks, t0 + 5 * SECOND, t0 + 4 * SECOND)])
    assert sorted(node.summary(t0)) == [("missed", 1, 4)] * 250 + [("running", 5, 1)] * 250
    assert {cursor for _, cursor, _ in node.write(register=tasks).registered} == {t0 + 5 * SECOND}


def test_a_gap_of_a_year_is_one_row(node):
    start = node.now - YEAR
    node.claim(node.register(start), node.now, MissReason("a holiday"))
    missed, run = node.rows()
    assert (missed.slot, missed.last_slot) == (start + SECOND, node.now - SECOND)
    assert (missed.count, missed.reason, missed.attempt) == (365 * 86400 - 1, "a holiday", 0)
    assert run.slot == node.now


@pytest.mark.parametrize("connections", ["postgres"], indirect=True)
def test_only_the_schedule_that_is_in_force_claims_slots(node, rival, t0):
    old = node.register(t0)
    new = rival.register(t0, lambda task: task.every("2s"))
    assert node.claim(old, t0 + SECOND) is None and rival.claim(new, t0 + SECOND)
    assert node.read(definitions.disagreements) == ({"task": ["one"]}, {})
    rival.register(t0, name="extra")
    assert node.read(definitions.disagreements).missing == {"extra": ["one"]}


def test_slots_in_a_row_with_one_reason_share_a_row(node, t0):
    task = node.register(t0)
    node.run(task, seconds(t0, 1, 3), "skipped", "paused")
    node.run(task, seconds(t0, 3, 4), "skipped", "paused")
    node.run(task, seconds(t0, 4, 6), "skipped", "busy")
    node.run(task, seconds(t0, 6, 7))
    node.run(task, seconds(t0, 7, 8), "skipped", "busy")
    node.claim(task, t0 + 9 * SECOND, missed=True)
    node.claim(task, t0 + 12 * SECOND, missed=True)
    assert node.summary(t0) == [
        *(("skipped", 1, 3), ("skipped", 4, 2), ("succeeded", 6, 1)),
        *(("skipped", 7, 1), ("missed", 8, 5)),
    ]


def test_a_skipped_run_that_printed_keeps_its_row(node, t0):
    node.run(node.register(t0), seconds(t0, 1, 3), "skipped", "filter", output="not today")
    assert node.summary(t0) == [("skipped", 1, 1), ("skipped", 2, 1)]


def test_a_manual_run_uses_up_no_slot_and_joins_no_row(node, t0):
    task = node.register(t0)
    node.run(task, [t0 + SECOND], "skipped", "busy")
    manual = node.claim(task, t0 + 2 * SECOND, kind=MANUAL)
    node.write(results=[node.end(manual, "skipped", "busy")])
    assert node.claim(task, t0 + 2 * SECOND)
    assert node.summary(t0) == [("skipped", 1, 1), ("skipped", 2, 1), ("running", 2, 1)]


def test_slots_that_may_have_run_unrecorded_are_interrupted(node, t0):
    task = node.register(t0, scope="one")
    settling = [node.request(task, t0 + 6 * SECOND, missed=True)]
    node.write(claims=settling, unrecorded=(t0 + 3 * SECOND - 1, t0 + 6 * SECOND))
    assert node.summary(t0) == [("missed", 1, 2), ("interrupted", 3, 4)]
    assert not node.claim(task, t0 + 6 * SECOND)


def test_a_changed_schedule_has_nothing_to_catch_up(node, t0):
    node.register(t0)
    assert node.register(t0 + HOUR).cursor == t0
    assert node.register(t0 + HOUR, lambda task: task.every_minute()).cursor == t0 + HOUR


def test_hosts_have_their_own_slots_of_a_task_on_every_server(node, rival, t0):
    assert node.claim(node.register(t0, scope="one"), t0 + SECOND)
    assert rival.claim(rival.register(t0, scope="two"), t0 + SECOND)
    assert len(node.read(queries.keys_of, "task")) == 2


def test_taking_on_every_server_away_repeats_no_slot(postgres_url):
    node = LedgerNode(connect(postgres_url, None))
    t0 = node.now - DAY
    node.register(t0)
    node.run(node.register(t0, scope="one"), seconds(t0, 1, 4))
    assert not node.claim(node.register(t0 + 4 * SECOND), t0 + 3 * SECOND)
    node.db.close()


def test_after_a_step_back_only_missed_slots_are_due_again(node):
    ahead = node.now + YEAR
    task = node.register(node.now - 10 * SECOND)
    node.run(task, seconds(ahead, 0, 3))
    task = node.register(node.now)
    missed, *runs = node.rows()
    assert missed.last_slot <= task.cursor < node.now + HOUR and len(runs) == 3
    assert node.claim(task, node.now + HOUR)
    won = [slot for slot in seconds(ahead, -1, 5) if node.claim(task, slot)]
    assert won == [ahead - SECOND, ahead + 3 * SECOND, ahead + 4 * SECOND]
    assert sum(row.count for row in node.rows()) == 10 + 365 * 86400 + 4


def test_a_task_first_seen_while_the_clock_was_ahead_is_not_silenced(node):
    ahead = node.now + YEAR
    node.run(node.register(ahead), seconds(ahead, 1, 3))
    task = node.register(node.now)
    assert node.claim(task, node.now + HOUR)
    assert not node.claim(task, ahead + SECOND)


def test_a_schedule_that_changed_while_the_clock_was_ahead_is_not_silenced(node):
    node.register(node.now)
    task = node.register(node.now + YEAR, lambda task: task.every("500ms"))
    assert node.claim(task, node.now + HOUR)


def test_rows_do_not_merge_over_slots_that_ran_before_the_clock_went_back(node):
    ahead = node.now + HOUR
    node.run(node.register(node.now), seconds(ahead, 0, 3))
    task = node.register(node.now)
    node.claim(task, ahead + 9 * SECOND, missed=True)
    assert set(slots_in(node.rows(), task.spec.trigger).values()) == {1}
    assert not node.claim(node.register(node.now), ahead + SECOND)
