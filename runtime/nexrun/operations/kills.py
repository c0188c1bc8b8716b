"""`schedule:kill`: what it ends, and how that went."""

import time
from collections.abc import Callable, Iterable

from nexrun.errors import Refused
from nexrun.ledger import backfills, controls, queries, steps, waits
from nexrun.ledger.controls import KILLED
from nexrun.ledger.queries import RunRow
from nexrun.operations import backfill
from nexrun.operations.ledger_api import Json, LedgerAPI
from nexrun.text import quoted

_TIMEOUT_SECONDS = 5.5  # any run that can be ended has ended by then


def find_targets(ledger: LedgerAPI, target: str) -> tuple[list[int], list[RunRow], list[int]]:
    """For a task, a run's id or a backfill's: the keys of the task, the runs, and the backfills."""
    db = ledger.db
    if not (target.isascii() and target.isdigit()):
        keys, rows = queries.keys_of(db, task := ledger.task(target)), ledger.running(task)
        return keys, rows, [one.id for one in backfills.running(db) if one.task_key in keys]
    if (one := backfills.get(db, int(target[:30]))) is not None:
        if one.outcome != "running":
            raise Refused(f"backfill {one.id} is not running: its outcome is {one.outcome}")
        return [], [], [one.id]
    if (row := ledger.run(target)).outcome != "running":
        raise Refused(f"run {row.id} is not running: its outcome is {row.outcome}")
    return [], [row], []


def end_what_has_no_run(ledger: LedgerAPI, target: str) -> tuple[list[int], list[RunRow]]:
    """End the target's backfills and queued steps. Returns their ids, and the runs to be killed.

    It needs a writing transaction.
    """
    db, (keys, rows, filling) = ledger.db, find_targets(ledger, target)
    ended = list(filling)
    if db.format != 1 and (keys or filling):
        with ledger.transaction() as tx:
            ids = {run for id in filling for run in backfills.cancel(tx, id, KILLED)}
            ended += [id for key in keys for id in steps.drop(tx, key, "cancelled", KILLED)]
        rows += [ledger.run(str(id)) for id in sorted(ids - {row.id for row in rows})]
    if not (ended or rows):
        raise Refused(f"no run of {quoted(ledger.task(target))} is running, in {ledger.where}")
    return ended, [row for row in rows if row.outcome == "running"]


def kill_from_outside(ledger: LedgerAPI, target: str) -> list[int]:
    """With no daemon to ask. A run that waits, and has no live one, ends here and now."""
    (ended, rows), alive = end_what_has_no_run(ledger, target), {n.id for n in ledger.daemons()}
    for row in rows:
        if row.daemon in alive:
            controls.request_kill(ledger.db, row.id, KILLED)
    if orphans := [row.id for row in rows if row.daemon not in alive]:
        with ledger.transaction() as tx:
            waits.end(tx, orphans, "cancelled", KILLED, ledger.now)
    return [*ended, *(row.id for row in rows)]


def outcomes(ledger: LedgerAPI, ids: Iterable[int]) -> list[Json]:
    found = []
    for id in ids:
        if (one := backfills.get(ledger.db, id)) is not None:
            found.append(backfill.as_json(one) | {"stack": ""})
        else:
            run = ledger.logs(str(id))
            waited = run["attempts"] and run["attempts"][-1]["attempt"] == run["attempt"]
            found.append(run | {"stack": "" if waited else run["traceback"]})
    return found


def await_end(look: Callable[[], list[Json]]) -> list[Json]:
    """Return what `look` says of killed runs once they have all ended, or at last."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        time.sleep(0.05)
        runs = look()
        if all(run["outcome"] != "running" for run in runs) or time.monotonic() > deadline:
            return runs
