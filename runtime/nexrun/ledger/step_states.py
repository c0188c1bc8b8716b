"""Where the tasks of a pipeline stand for some slots, read in a few statements for any number."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nexrun.ledger.database import Database
from nexrun.ledger.follows import Graph
from nexrun.ledger.models import SCHEDULED
from nexrun.ledger.schema import NEWEST_FIRST

Step = tuple[int, int]
"""A task's key, and one of its slots."""
Slots = tuple[int, int, int]
"""A task's key, with a first and a last slot."""

# A row of `steps` that has outlasted its run stands for a success: see `retention.delete_details`.
# Single slots are found by theirs. Only the few rows of several need a search with an open end.
_STEPS = " UNION ALL ".join(
    f"""SELECT s.task, run, s.slot, s.last_slot, coalesce(outcome, 'succeeded'),
        coalesce(reason, '')
    FROM v CROSS JOIN steps s LEFT JOIN runs ON runs.id = run
    WHERE s.task = v.task AND s.last_slot >= v.slot AND {condition}"""
    for condition in (
        "is_range = 0 AND s.last_slot <= v.last_slot",
        "is_range = 1 AND s.slot <= v.last_slot",
    )
)
_OWN_SLOTS = f"""
    SELECT r.task, r.id, r.slot, r.last_slot, outcome, coalesce(reason, '') FROM v CROSS JOIN runs r
    WHERE r.task = v.task AND kind = {SCHEDULED} AND r.last_slot >= v.slot AND r.slot <= v.last_slot
    AND r.id >= coalesce((SELECT id FROM runs WHERE task = v.task AND slot <= v.slot
                          AND kind = {SCHEDULED} {NEWEST_FIRST} LIMIT 1), 0)"""
_WITHIN = "WHERE t.task = v.task AND t.slot BETWEEN v.slot AND v.last_slot"
_QUEUED = f"SELECT t.task, t.slot FROM v CROSS JOIN queued_steps t {_WITHIN}"
_JOINS = f"SELECT t.task, t.slot, succeeded, waits FROM v CROSS JOIN joins t {_WITHIN}"


class StepRow(NamedTuple):
    id: int
    first: int
    last: int
    outcome: str
    reason: str = ""


class Join(NamedTuple):
    """For a follower of several tasks: those that have succeeded for a slot."""

    succeeded: frozenset[int] = frozenset()
    waits: bool = True
    """False once the step has been skipped."""


class StepStates:
    """A transaction keeps it up to date with what it is about to write."""

    def __init__(self, db: Database, graph: Graph, wanted: Collection[Slots]) -> None:
        self._single: dict[Step, dict[int, StepRow]] = defaultdict(dict)
        self._ranges: dict[int, dict[int, StepRow]] = defaultdict(dict)
        columns, spans = "task slot last_slot", list(wanted)
        roots = [span for span in spans if span[0] not in graph.parents]
        joins = [span for span in spans if len(graph.parents.get(span[0], ())) > 1]
        for sql, rows in ((_STEPS, spans), (_OWN_SLOTS, roots)):
            for task, *row in db.execute_with_rows(columns, sql, rows):
                self.add(task, StepRow(*row))
        self.queued: set[Step] = set(db.execute_with_rows(columns, _QUEUED, spans))
        self.joins: dict[Step, Join] = {
            (task, slot): Join(frozenset(json.loads(succeeded)), bool(waits))
            for task, slot, succeeded, waits in db.execute_with_rows(columns, _JOINS, joins)
        }

    def add(self, task: int, row: StepRow) -> None:
        (self._single[task, row.first] if row.first == row.last else self._ranges[task])[row.id] = (
            row
        )

    def rows(self, task: int, first: int, last: int) -> list[StepRow]:
        """Those with a slot from `first` through `last`."""
        singles: Iterable[dict[int, StepRow]] = [self._single.get((task, first), {})]
        if first < last:
            singles = (rows for (key, _), rows in self._single.items() if key == task)
        return [
            row
            for rows in (*singles, self._ranges.get(task, {}))
            for row in rows.values()
            if row.first <= last and row.last >= first
        ]

    def is_under_way(self, task: int, slot: int) -> bool:
        running = any(row.outcome == "running" for row in self.rows(task, slot, slot))
        return running or (task, slot) in self.queued
