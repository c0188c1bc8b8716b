import os

from nexrun.ledger import queries, retention
from nexrun.ledger.models import SUMMARY
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.operations.why import why
from nexrun.scheduler.io_thread import InlineThread
from nexrun.scheduler.open_ledger import OpenLedger
from nexrun.scheduler.pruner import Pruner
from nexrun.scheduler.writer import LedgerWriter
from tests.ledger.writing import DAY, HOUR, SECOND, YEAR, seconds


def keeping(**limits):
    return lambda task: task.every_second().keep(**limits)


class Unheard:
    def on_written(self, request, result, began):
        pass


def tidy(node, size=2**30):
    """One round of pruning."""
    ledger = OpenLedger(node.me, node.db, InlineThread(), node.db, InlineThread())
    pruner = Pruner(node.clock, LedgerWriter(node.clock, ledger, Unheard()), {}, size)
    pruner.start()
    node.clock.advance(2)
    pruner.stop()


def test_a_poller_pushes_out_neither_its_failures_nor_another_task(node, t0):
    report, poller = node.register(t0, name="report"), node.register(t0)
    node.run(report, [t0 + SECOND])
    node.run(poller, [t0 + SECOND], "failed", "boom")
    node.run(poller, seconds(t0, 2, 3502))
    tidy(node)
    assert node.summary(t0, report) == [("succeeded", 1, 1)]
    failure, folded, *kept = node.summary(t0, poller)
    assert (failure, folded) == (("failed", 1, 1), ("succeeded", 2, 2500))
    assert kept == [("succeeded", second, 1) for second in range(2502, 3502)]


def test_pruned_runs_gather_in_one_row_and_never_run_again(node, t0):
    task = node.register(t0, keeping(runs=2))
    for start in (1, 11):
        node.run(task, seconds(t0, start, start + 10), output="hello")
        first = node.rows()[-10]
        tidy(node)
        assert node.read(queries.details, first.id).output == ""
    assert node.summary(t0) == [("succeeded", 1, 18), ("succeeded", 19, 1), ("succeeded", 20, 1)]
    assert not node.claim(node.register(t0, keeping(runs=2)), t0 + 5 * SECOND)


def test_a_long_run_is_pruned_only_once_it_has_ended(node, t0):
    task = node.register(t0, keeping(runs=1))
    long = node.claim(task, t0 + SECOND)
    node.run(task, seconds(t0, 2, 6))
    tidy(node)
    assert node.summary(t0) == [("running", 1, 1), ("succeeded", 2, 3), ("succeeded", 5, 1)]
    node.write(results=[node.end(long)])
    tidy(node)
    assert node.summary(t0) == [("succeeded", 1, 4), ("succeeded", 5, 1)]


def test_other_outcomes_go_by_age(node):
    t0 = node.now - 3 * DAY
    old, young = node.register(t0, keeping(days=2)), node.register(t0, keeping(days=4), "young")
    for task in (old, young):
        node.run(task, seconds(t0, 1, 4), "failed", "boom")
        node.run(task, seconds(t0, 4, 5))
    tidy(node)
    assert node.summary(t0, old) == [("failed", 1, 3), ("succeeded", 4, 1)]
    assert len(node.rows(young)) == 4


def test_two_hosts_that_prune_the_same_runs_count_them_once(node, t0):
    task = node.register(t0, keeping(runs=1))
    node.run(task, seconds(t0, 1, 6))
    ids = node.read(retention.expired, task.key, node.now)
    node.change(retention.summarize, ids)
    node.change(retention.summarize, ids)
    assert node.summary(t0) == [("succeeded", 1, 4), ("succeeded", 5, 1)]


def test_at_the_cap_the_largest_task_gives_way(node, t0):
    small, large = node.register(t0, name="small"), node.register(t0, name="large")
    node.run(small, seconds(t0, 1, 21))
    for slot in seconds(t0, 1, 41):
        node.run(large, [slot], "failed", "boom", output=os.urandom(25_000).hex())
    tidy(node, size=1_200_000)
    assert len(node.rows(small)) == 20
    folded, *kept = node.rows(large)
    assert folded.kind == SUMMARY and folded.count + len(kept) == 40 and 10 < len(kept) < 24
    assert node.db.shared or node.read(lambda db: db.size()) < 1_200_000


def test_pruning_while_the_clock_is_ahead_does_not_silence_the_schedule(node):
    task = node.register(node.now - 3 * SECOND, keeping(runs=1))
    node.run(task, seconds(node.now, -2, 0))
    node.run(task, seconds(node.now + YEAR, 0, 3))
    node.change(retention.summarize, node.read(retention.expired, task.key, node.now + 2 * YEAR))
    task = node.register(node.now, keeping(runs=1))
    assert node.claim(task, node.now + HOUR)
    assert not node.claim(task, node.now + YEAR)


def test_why_says_that_a_slot_was_pruned(node, state, t0):
    task = node.register(t0, keeping(runs=1))
    for second, outcome in enumerate(["succeeded", "failed", "succeeded", "succeeded"], 1):
        node.run(task, [t0 + second * SECOND], outcome)
    tidy(node)
    for second, words in ((2, "failed"), (3, "(2 slots) succeeded: older runs, pruned")):
        at = t0 + second * SECOND
        [slot] = node.read(lambda db, at=at: why(LedgerAPI(db, state), "task", at))["slots"]
        assert words in slot["text"]
