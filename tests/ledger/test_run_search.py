"""Every kept row can be reached, page by page, whatever the filter."""

import random

import pytest

from nexrun.ledger import run_search
from nexrun.ledger.models import FAILURES
from nexrun.ledger.run_search import NO_LIMIT, RunFilter
from tests.ledger.writing import HOUR, SECOND, seconds

OUTCOMES = ["succeeded"] * 8 + ["failed", "timed_out", "skipped"]


@pytest.mark.parametrize("max_scanned", [7, 30_000])
def test_pages_hold_what_a_plain_filter_finds(node, monkeypatch, max_scanned):
    monkeypatch.setattr(run_search, "_MAX_SCANNED", max_scanned)
    choose = random.Random(1).choice
    start = node.now - HOUR
    tasks = [node.register(start, lambda task: task.every("10s"), name) for name in "abc"]
    slots = range(start - start % (10 * SECOND) + 10 * SECOND, start + HOUR // 4, 10 * SECOND)
    for slot in slots:
        for task in tasks:
            node.run(task, [slot], choose(OUTCOMES))
    rows = node.rows()[::-1]
    matched = 0
    for _ in range(40):
        keys = choose([None, [tasks[0].key], [tasks[1].key, tasks[2].key]])
        names = {task.spec.name for task in tasks if keys is None or task.key in keys}
        outcome = choose(["all", "failed", "timed_out", "skipped", "succeeded"])
        outcomes = {"all": OUTCOMES, "failed": FAILURES}.get(outcome, [outcome])
        since, until = choose([0, choose(slots[:50])]), choose([NO_LIMIT, choose(slots[40:])])
        found, before = [], NO_LIMIT
        while before:
            page, before = node.read(
                run_search.page, keys, RunFilter(outcome, since, until, before), 20
            )
            found += page
        wanted = [r for r in rows if r.task in names and r.outcome in outcomes]
        assert found == [row for row in wanted if since <= row.slot <= until]
        matched += len(found)
    assert matched > 1000


def test_rows_that_were_recorded_late_neither_hide_others_nor_are_lost(node):
    start = node.now - 5 * HOUR
    task, other = (node.register(start, name=name) for name in "ab")
    node.run(task, seconds(start, 1, 200))
    node.run(task, seconds(start, 3 * 3600, 3 * 3600 + 200))  # after an outage
    node.claim(other, start + SECOND)  # it has not begun, and is for an old slot

    def outcomes(since, until):
        wanted = RunFilter("all", start + since, start + until)
        return [row.outcome for row in node.read(run_search.page, None, wanted, 400).rows]

    assert outcomes(HOUR, 2 * HOUR) == ["missed"]
    assert outcomes(3 * HOUR, 4 * HOUR) == ["succeeded"] * 200
