"""Backfills: a task's past slots, run one at a time with their followers.

`backfill_slots` has those that are left. Any daemon moves a backfill on, by handing its next slot
to `pipelines.py` once nothing of the last is under way.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nexrun.ledger import definitions, follows, pipelines, steps
from nexrun.ledger.database import Database
from nexrun.ledger.models import BEHIND_BACKFILL, ENTRY, SUMMARY
from nexrun.ledger.schema import FAILED
from nexrun.ledger.step_states import StepStates
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.zones import DAY

_MAX_SLOTS_A_WRITE = 50
_POLL_SECONDS = 1.0  # for what announces no end, such as a live run of the same slot
_KEEP_MS = 30 * DAY

_READ = """
    SELECT backfills.id, task, name, zone, first_slot, last_slot, everything, total, done, failed,
        skipped, slot, outcome
    FROM backfills CROSS JOIN tasks WHERE tasks.id = task AND {} ORDER BY backfills.id"""
_NEXT = "SELECT slot FROM backfill_slots WHERE backfill = ? ORDER BY backfill, slot LIMIT 1"
_ROWS = f"""
    SELECT slot, last_slot, outcome FROM runs WHERE task = ? AND slot <= ? AND last_slot >= ?
    AND kind NOT IN ({SUMMARY}, {ENTRY})
    UNION ALL
    SELECT slot, slot, 'succeeded' FROM steps WHERE task = ? AND slot <= ? AND last_slot >= ?
    AND NOT EXISTS (SELECT 1 FROM runs WHERE id = run)"""
_PRUNED = f"""
    SELECT slot, last_slot, since FROM runs CROSS JOIN tasks
    WHERE task = ? AND kind = {SUMMARY} AND outcome = 'succeeded' AND tasks.id = task"""
_RUNS = "SELECT id FROM runs CROSS JOIN steps WHERE {} AND id > ? AND run = id AND backfill = ?"


class Backfill(NamedTuple):
    id: int
    """From the same count as runs' ids, so `schedule:kill` takes either."""
    task_key: int
    task: str
    zone: str
    first_slot: int
    last_slot: int
    everything: int
    total: int
    """The slots that had a step to run."""
    done: int
    failed: int
    skipped: int
    """Steps that neither succeeded nor failed."""
    slot: int | None
    """The last that it has begun."""
    outcome: str


class History(NamedTuple):
    succeeded: set[int]
    others: list[tuple[int, int]]
    """The first and last slots of its other rows."""
    pruned: tuple[int, int]
    """The same for the time in which successes may have been pruned without a trace."""


def running(db: Database) -> list[Backfill]:
    rows = db.query(_READ.format("outcome = 'running'")) if db.format != 1 else []
    return list(map(Backfill._make, rows))


def latest(db: Database, tasks: Collection[int] | None, limit: int) -> list[Backfill]:
    """Of these tasks or of any, newest first. One is kept for 30 days after its end."""
    of_tasks = "true" if tasks is None else f"task IN ({', '.join(map(str, tasks)) or 0})"
    rows = db.query(f"{_READ.format(of_tasks)} DESC LIMIT ?", limit) if db.format != 1 else []
    return list(map(Backfill._make, rows))


def get(db: Database, id: int) -> Backfill | None:
    rows = db.query(_READ.format("backfills.id = ?"), id) if db.format != 1 and id < 2**62 else []
    return next(map(Backfill._make, rows), None)


def history(db: Database, task: int, first: int, last: int) -> History:
    rows = db.query_as_json("slot, last_slot, outcome", f"({_ROWS}) r", *(task, last, first) * 2)
    # A slot from before the task was known can only have been run again, which leaves a trace.
    pruned = next(((max(a, since), b) for a, b, since in db.query(_PRUNED, task)), (0, -1))
    succeeded = {slot for slot, _, outcome in rows if outcome == "succeeded"}
    return History(succeeded, [(a, b) for a, b, outcome in rows if outcome != "succeeded"], pruned)


def create(
    tx: WriteTransaction,
    task: int,
    span: tuple[int, int],
    everything: bool,
    slots: Mapping[int, Collection[int]],
) -> int:
    """`slots` has, for each, the tasks that count as having succeeded for it."""
    db, id = tx.db, tx.new_id()
    db.query("DELETE FROM backfills WHERE finished < ?", tx.now - _KEEP_MS)
    sql = """INSERT INTO backfills (id, task, first_slot, last_slot, everything, total)
        VALUES (?, ?, ?, ?, ?, ?)"""
    db.query(sql, id, task, *span, int(everything), len(slots))
    rows = [(slot, json.dumps(sorted(succeeded))) for slot, succeeded in slots.items()]
    db.execute_with_rows(
        "slot content", "INSERT INTO backfill_slots SELECT ?, v.* FROM v", rows, id
    )
    follows.new_version(tx)
    tx.has_new_steps = True
    return id


def advance(tx: WriteTransaction, queues: Collection[steps.Queue]) -> float:
    """Move each on as far as it can go. Returns the seconds until the next try."""
    per_host = follows.graph(tx).hosts
    busy = {queue.oldest.backfill for queue in queues if queue.task_key not in per_host}
    waits = (_POLL_SECONDS if one.id in busy else _advance(tx, one) for one in running(tx.db))
    return min(waits, default=float("inf"))


def cancel(tx: WriteTransaction, id: int, reason: str) -> list[int]:
    """Returns its runs that are still to be killed."""
    _finish(tx, id, "'cancelled'")
    tx.db.query("DELETE FROM backfill_slots WHERE backfill = ?", id)
    steps.drop_backfill(tx, id, reason)
    return running_runs(tx.db, id)


def running_runs(db: Database, id: int) -> list[int]:
    return [run for (run,) in db.query(_RUNS.format("outcome = 'running'"), id, id)]


def failed_runs(db: Database, id: int, limit: int) -> list[int]:
    return [
        run for (run,) in db.query(f"{_RUNS.format(FAILED)} ORDER BY id LIMIT ?", id, id, limit)
    ]


def among(db: Database, runs: Sequence[int]) -> set[int]:
    """Those of these runs that belong to a backfill."""
    sql = "SELECT run FROM v CROSS JOIN steps WHERE run = v.id AND backfill > 0"
    return {id for (id,) in db.execute_with_rows("id", sql, [(id,) for id in runs])}


def _advance(tx: WriteTransaction, backfill: Backfill) -> float:
    db, graph, (id, root, *_), begun = tx.db, follows.graph(tx), backfill, backfill.slot
    tasks = graph.with_parents(own := graph.downstream(root))
    if graph.hosts:  # a host that is down gets its own steps when it is back
        up = definitions.serving_hosts(db)
        tasks -= {task for task, host in graph.hosts.items() if host not in up}
    for _ in range(_MAX_SLOTS_A_WRITE):
        if (slot := db.value(_NEXT, id)) is None:
            _finish(tx, id, "CASE WHEN failed > 0 THEN 'failed' ELSE 'succeeded' END")
            return float("inf")
        slots = {task: slot + graph.offset(root, task) for task in graph.with_parents(own)}
        states = StepStates(db, graph, [(task, at, at) for task, at in slots.items()])
        if any(states.is_under_way(task, slots[task]) for task in tasks):
            return _POLL_SECONDS
        if slot == begun:
            db.query("DELETE FROM backfill_slots WHERE backfill = ? AND slot = ?", id, slot)
            db.query("UPDATE backfills SET done = done + 1 WHERE id = ?", id)
        elif _gives_way(tx, root, slot):
            return _POLL_SECONDS
        else:
            db.query("UPDATE backfills SET slot = ? WHERE id = ?", begun := slot, id)
            decisions = pipelines.Pipelines(tx, states, {id})
            for task in own if backfill.everything else ():  # their parents are to run again
                states.joins.pop((task, slots[task]), None)
            if decisions.begin(root, [slot], id):
                return _POLL_SECONDS
    return 0.0


def _gives_way(tx: WriteTransaction, task: int, slot: int) -> bool:
    """To the live schedule: it has yet to get to that slot, or waits for a backfill's lock."""
    if tx.db.query("SELECT 1 FROM waits WHERE reason = ? AND released IS NULL", BEHIND_BACKFILL):
        return True
    is_root = task not in follows.graph(tx).parents
    return is_root and tx.db.value("SELECT cursor FROM tasks WHERE id = ?", task) < slot


def _finish(tx: WriteTransaction, id: int, outcome_sql: str) -> None:
    sql = f"UPDATE backfills SET outcome = {outcome_sql}, finished = ? WHERE id = ?"
    tx.db.query(sql, tx.now, id)
