import os

from nexrun.engine.upkeep import Upkeep
from nexrun.ledger import queries, retention
from nexrun.ledger.journal import Journal
from nexrun.ledger.lane import InlineLane
from nexrun.ledger.models import SUMMARY
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.operations.why import why
from tests.ledger.books import DAY, HOUR, SECOND, YEAR, seconds


def keeping(**limits):
    return lambda task: task.every_second().keep(**limits)


class Unheard:
    def wrote(self, batch, began):
        pass


def tidy(books, size=2**30):
    """One round of the daemon's chores."""
    ledger = (books.db, InlineLane())
    journal = Journal(books.clock, books.me, ledger, ledger, None)
    journal.listener = Unheard()
    upkeep = Upkeep(books.clock, journal, {}, size)
    upkeep.start()
    books.clock.advance(2)
    upkeep.stop()


def test_a_poller_pushes_out_neither_its_failures_nor_another_task(books, t0):
    report, poller = books.enrol(t0, name="report"), books.enrol(t0)
    books.run(report, [t0 + SECOND])
    books.run(poller, [t0 + SECOND], "failed", "boom")
    books.run(poller, seconds(t0, 2, 3502))
    tidy(books)
    assert books.summary(t0, report) == [("succeeded", 1, 1)]
    failure, folded, *kept = books.summary(t0, poller)
    assert (failure, folded) == (("failed", 1, 1), ("succeeded", 2, 2500))
    assert kept == [("succeeded", second, 1) for second in range(2502, 3502)]


def test_pruned_runs_gather_in_one_row_and_never_run_again(books, t0):
    account = books.enrol(t0, keeping(runs=2))
    for start in (1, 11):
        first = books.run(account, seconds(t0, start, start + 10), output="hello").results[0]
        tidy(books)
        assert books.read(queries.details, first.id).output == ""
    assert books.summary(t0) == [("succeeded", 1, 18), ("succeeded", 19, 1), ("succeeded", 20, 1)]
    assert not books.claim(books.enrol(t0, keeping(runs=2)), t0 + 5 * SECOND)


def test_a_long_run_is_pruned_only_once_it_has_ended(books, t0):
    account = books.enrol(t0, keeping(runs=1))
    long = books.claim(account, t0 + SECOND)
    books.run(account, seconds(t0, 2, 6))
    tidy(books)
    assert books.summary(t0) == [("running", 1, 1), ("succeeded", 2, 3), ("succeeded", 5, 1)]
    books.write(results=[books.end(long)])
    tidy(books)
    assert books.summary(t0) == [("succeeded", 1, 4), ("succeeded", 5, 1)]


def test_other_outcomes_go_by_age(books):
    t0 = books.now - 3 * DAY
    old, young = books.enrol(t0, keeping(days=2)), books.enrol(t0, keeping(days=4), "young")
    for account in (old, young):
        books.run(account, seconds(t0, 1, 4), "failed", "boom")
        books.run(account, seconds(t0, 4, 5))
    tidy(books)
    assert books.summary(t0, old) == [("failed", 1, 3), ("succeeded", 4, 1)]
    assert len(books.lines(young)) == 4


def test_two_hosts_that_prune_the_same_runs_count_them_once(books, t0):
    account = books.enrol(t0, keeping(runs=1))
    books.run(account, seconds(t0, 1, 6))
    ids = books.read(retention.expired, account.key, books.now)
    books.change(retention.summarize, ids)
    books.change(retention.summarize, ids)
    assert books.summary(t0) == [("succeeded", 1, 4), ("succeeded", 5, 1)]


def test_at_the_cap_the_largest_task_gives_way(books, t0):
    small, large = books.enrol(t0, name="small"), books.enrol(t0, name="large")
    books.run(small, seconds(t0, 1, 21))
    for slot in seconds(t0, 1, 41):
        books.run(large, [slot], "failed", "boom", output=os.urandom(25_000).hex())
    tidy(books, size=1_000_000)
    assert len(books.lines(small)) == 20
    folded, *kept = books.lines(large)
    assert folded.kind == SUMMARY and folded.count + len(kept) == 40 and 10 < len(kept) < 20
    assert books.db.shared or books.read(lambda db: db.size()) < 1_000_000


def test_pruning_while_the_clock_is_ahead_does_not_silence_the_schedule(books):
    account = books.enrol(books.now - 3 * SECOND, keeping(runs=1))
    books.run(account, seconds(books.now, -2, 0))
    books.run(account, seconds(books.now + YEAR, 0, 3))
    books.change(
        retention.summarize, books.read(retention.expired, account.key, books.now + 2 * YEAR)
    )
    account = books.enrol(books.now, keeping(runs=1))
    assert books.claim(account, books.now + HOUR)
    assert not books.claim(account, books.now + YEAR)


def test_why_says_that_a_slot_was_pruned(books, state, t0):
    account = books.enrol(t0, keeping(runs=1))
    for second, outcome in enumerate(["succeeded", "failed", "succeeded", "succeeded"], 1):
        books.run(account, [t0 + second * SECOND], outcome)
    tidy(books)
    for second, words in ((2, "failed"), (3, "(2 slots) succeeded: older runs, pruned")):
        at = t0 + second * SECOND
        [slot] = books.read(lambda db, at=at: why(LedgerAPI(db, state), "task", at))["slots"]
        assert words in slot["text"]
