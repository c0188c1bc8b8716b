"""Runs that wait, and runs whose daemon is gone. docs/architecture.md has the states.

A row in `waits` is a promise that the run's next attempt has not begun: its daemon must delete the
row before it begins one. So whatever becomes of that daemon, another can go on with the run.
A *released* run belongs to no daemon, until one that has its task *adopts* it.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nexrun.ledger import definitions, locks
from nexrun.ledger.database import Database
from nexrun.ledger.models import (
    CANCEL_LOCKS,
    ENTRY,
    NOBODY,
    STEP,
    EntryRef,
    Progress,
    RunRecord,
    Span,
    TaskState,
    past_attempt,
)
from nexrun.ledger.transaction import WriteTransaction
from nexrun.text import storable
from nexrun.triggers.zones import DAY

TASK_GONE = "its task is no longer defined"
CANCELLED, REPLACED = "its entry was cancelled", "its entry was replaced"
UNDECIDED = "for a transaction that cancels it to end"
AT_ITS_SLOT = 0
"""In the place of the time of a release: its catch-up window counts from its slot."""
_MAX_ADOPTED = 2000  # at a time
_RESTART_MS = 60_000  # for which a host that has a run's task may be away

_PROGRESS = """
    UPDATE runs SET attempt = v.attempt,
        started = CASE WHEN v.waits = 1 THEN v.started ELSE coalesce(v.started, runs.started, ?) END
    FROM v WHERE runs.id = v.id AND daemon = ? AND outcome || '' = 'running' RETURNING runs.id"""
_WAIT = """
    INSERT INTO waits (run, reason, due) SELECT * FROM v WHERE true
    ON CONFLICT (run) DO UPDATE SET reason = excluded.reason, due = excluded.due"""
_OF_NODE = """
    SELECT runs.id, task, slot, attempt, started, retries, scope, waits.run IS NOT NULL, kind
    FROM runs CROSS JOIN tasks LEFT JOIN waits ON waits.run = runs.id
    WHERE outcome = 'running' AND tasks.id = task AND daemon = ?
    AND runs.id + 0 > ? AND runs.id + 0 <= ?"""
_RELEASED = """
    SELECT runs.id, task, name, scope, slot, kind, attempt, started, waits.reason, due, released
    FROM waits CROSS JOIN runs CROSS JOIN tasks
    WHERE released IS NOT NULL AND runs.id = run AND tasks.id = task ORDER BY run"""
_REPLACED = """
    SELECT run FROM v CROSS JOIN entry_runs r WHERE run = v.id AND (
        EXISTS (SELECT 1 FROM entries WHERE task = r.task AND key = r.key AND version <> r.version)
        OR EXISTS (SELECT 1 FROM entry_runs
                   WHERE task = r.task AND key = r.key AND run > r.run AND version <> r.version))"""
_CUT = """
    INSERT INTO details SELECT run, 0, attempts, '', '' FROM v WHERE true
    ON CONFLICT (run) DO UPDATE SET attempts = excluded.attempts, traceback = ''"""


class Adopted(NamedTuple):
    record: RunRecord
    kind: int
    released: int
    output: str


def save(tx: WriteTransaction, progress: Mapping[RunRecord, Progress]) -> set[int]:
    """Write how far these runs have got. Returns those that this node still had."""
    db = tx.db
    if starting := [r for r, p in progress.items() if r.entry and p.starting]:
        tx.refused = refusals(db, starting)
        progress = {r: p for r, p in progress.items() if r.id not in tx.refused}
    rows = [(r.id, r.started, p.attempt, int(p.waiting is not None)) for r, p in progress.items()]
    found = db.execute_with_rows("id started attempt waits", _PROGRESS, rows, tx.now, tx.me.id)
    ours = {id for (id,) in found}
    states = [(record, state) for record, state in progress.items() if record.id in ours]
    waiting = [(r.id, storable(p.waiting), p.due) for r, p in states if p.waiting is not None]
    db.execute_with_rows("run reason due", _WAIT, waiting)
    forget(db, [r.id for r, p in states if p.waiting is None and r.has_waited])
    if not db.shared:  # so that they hold against `schedule:run` while there is no daemon
        locks.keep(tx, [(name, r.id) for r, p in states if p.due for name in p.locks])
    return ours


def refusals(db: Database, records: Sequence[RunRecord]) -> dict[int, str]:
    """Why these waiting runs of entries may not begin an attempt, for those that may not.

    A cancel holds its run's lock from before it reads whether the run waits, until its commit.
    So either it finds the run active, or this finds the lock or the cancel.
    """
    rows, found = _rows([r.id for r in records]), {}
    if db.postgres:
        sql = f"SELECT id FROM v WHERE NOT pg_try_advisory_xact_lock({CANCEL_LOCKS} + id)"
        found = {id: UNDECIDED for (id,) in db.execute_with_rows("id", sql, rows)}
    found |= replaced(db, [r.id for r in records if not r.started])
    sql = "SELECT run FROM v CROSS JOIN cancels WHERE run = v.id"
    return found | {id: CANCELLED for (id,) in db.execute_with_rows("id", sql, rows)}


def replaced(db: Database, ids: Sequence[int]) -> dict[int, str]:
    """Those of these runs whose entry has been stored anew since they were claimed."""
    return {id: REPLACED for (id,) in db.execute_with_rows("id", _REPLACED, _rows(ids))}


def forget(db: Database, ids: Sequence[int]) -> None:
    db.execute_with_rows("id", "DELETE FROM waits WHERE run IN (SELECT id FROM v)", _rows(ids))


def release(db: Database, ids: Sequence[int], when: int) -> None:
    """These wait already. One that has started keeps its locks."""
    rows, among = _rows(ids), "IN (SELECT id FROM v)"
    db.execute_with_rows("id", f"UPDATE runs SET daemon = {NOBODY} WHERE id {among}", rows)
    db.execute_with_rows("id", f"UPDATE waits SET released = ? WHERE run {among}", rows, when)
    db.execute_with_rows("id", f"UPDATE locks SET daemon = {NOBODY} WHERE run {among}", rows)
    unstarted = "SELECT v.id FROM v CROSS JOIN runs WHERE runs.id = v.id AND started IS NULL"
    db.execute_with_rows("id", f"DELETE FROM locks WHERE run IN ({unstarted})", rows)


def release_unstarted(db: Database, ids: Sequence[int], reason: str, when: int) -> None:
    db.execute_with_rows("run reason due", _WAIT, [(id, reason, None) for id in ids])
    sql = "UPDATE runs SET started = NULL WHERE id IN (SELECT id FROM v)"
    db.execute_with_rows("id", sql, _rows(ids))
    release(db, ids, when)


def recover(tx: WriteTransaction, node: int, reason: str, last_seen: int) -> None:
    """Deal with the runs of a node that is gone. Each goes on elsewhere, or is a failure.

    A host that is only cut off goes on with its `on_every_server` runs. So those that could go on
    are left to that host for a day: see `nodes.recover_leftovers`.
    """
    waiting, early, retried, failed = [], [], [], []
    for id, key, slot, attempt, started, retries, scope, waits, _ in tx.db.query(
        _OF_NODE, node, 0, 2**62
    ):
        if not waits and attempt > retries and not last_seen <= tx.now < slot == started:
            failed.append((id, key))
        elif scope not in ("", tx.me.host) and tx.now - last_seen < DAY:
            continue
        elif waits:
            waiting.append(id)
        elif last_seen <= tx.now < slot == started:  # it was claimed ahead
            early.append(id)
        else:
            retried.append((id, past_attempt(attempt, "interrupted", reason, None, None, "")))
    for id, cut in retried:
        before = json.loads(tx.db.value("SELECT attempts FROM details WHERE run = ?", id) or "[]")
        tx.db.execute_with_rows("run attempts", _CUT, [(id, json.dumps([*before, cut]))])
    retry = [(id, f"for attempt {cut['attempt'] + 1}", tx.now) for id, cut in retried]
    tx.db.execute_with_rows("run reason due", _WAIT, retry)
    release(tx.db, waiting + [id for id, _ in retried], last_seen)
    release_unstarted(tx.db, early, "its daemon died before it could start", tx.now)
    _fail(tx, failed, "interrupted", reason)


def recover_unconfirmed(tx: WriteTransaction, ids: Span) -> None:
    """This node claimed or adopted these runs, but never heard that it had."""
    reason = "the ledger's answer to the claim was lost"
    waiting, unstarted, unknown = [], [], []
    for id, key, *_, scope, waits, kind in tx.db.query(_OF_NODE, tx.me.id, *ids):
        if waits:
            waiting.append(id)
        elif kind in (ENTRY, STEP) or (tx.db.shared and not scope):
            unstarted.append(id)
        else:  # it may have been granted offline instead
            unknown.append((id, key))
    release(tx.db, waiting, tx.now)
    release_unstarted(tx.db, unstarted, reason, AT_ITS_SLOT)
    _fail(tx, unknown, "interrupted", reason)


def distrust(tx: WriteTransaction, through: int) -> None:
    """This host's last daemon ended offline. Until then it may have begun runs that waited."""
    sql = f"""SELECT run, CASE WHEN due IS NULL THEN 0 ELSE 1 END
        FROM waits CROSS JOIN runs CROSS JOIN tasks WHERE runs.id = run AND tasks.id = task
        AND daemon NOT IN ({NOBODY}, ?) AND coalesce(due, 0) <= ? AND scope = ?
        AND kind NOT IN ({ENTRY}, {STEP})"""
    rows = tx.db.query(sql, tx.me.id, through + 1, tx.me.host if tx.db.shared else "")
    forget(tx.db, [id for id, _ in rows])
    sql = """UPDATE runs SET started = coalesce(started, ?), attempt = attempt + v.retry
        FROM v WHERE runs.id = v.id"""
    tx.db.execute_with_rows("id retry", sql, rows, tx.now)


def adopt(
    tx: WriteTransaction, tasks: Mapping[str, TaskState], in_memory: Collection[int]
) -> list[Adopted]:
    """Take the released runs of these tasks, and fail those of tasks that no host has."""
    db, me = tx.db, tx.me
    adopted: list[Adopted] = []
    foreign, relocked = [], []
    for id, key, name, scope, slot, kind, attempt, started, *wait, released in db.query(_RELEASED):
        if (task := tasks.get(name)) is None or task.scope != scope:
            if started or kind != ENTRY:  # an entry waits for its task for as long as it takes
                foreign.append((id, key, scope, max(released, wait[1] or slot)))
        elif (task.key or task in tx.new_keys) and id not in in_memory:
            record = RunRecord(task, slot)
            record.id, record.attempt, record.started = id, attempt, started
            (record.waiting, record.due), record.has_waited = wait, True
            sql = "SELECT attempts, traceback, output FROM details WHERE run = ?"
            attempts, record.traceback, output = next(iter(db.query(sql, id)), ("[]", "", ""))
            record.attempts, record.holds_fleet_lock = json.loads(attempts), db.shared
            record.entry = _entry_of(db, id, kind)
            adopted.append(Adopted(record, kind, released, output))
            tx.taken_over.append((id - 1, id))
            held = {lock for (lock,) in db.query("SELECT name FROM locks WHERE run = ?", id)}
            if held != task.spec.lock_names(record.key):  # with some, it could not keep the order
                relocked.append(id)
            if len(adopted) == _MAX_ADOPTED:
                break
    rows, among = _rows([one.record.id for one in adopted]), "IN (SELECT id FROM v)"
    db.execute_with_rows(
        "id", f"UPDATE runs SET daemon = ?, host = ? WHERE id {among}", rows, me.id, me.host
    )
    db.execute_with_rows("id", f"UPDATE waits SET released = NULL WHERE run {among}", rows)
    db.execute_with_rows("id", f"UPDATE locks SET daemon = ? WHERE run {among}", rows, me.id)
    db.execute_with_rows("id", f"DELETE FROM locks WHERE run {among}", _rows(relocked))
    _fail_if_task_is_gone(tx, foreign)
    return adopted


def _entry_of(db: Database, run: int, kind: int) -> EntryRef | None:
    if kind == ENTRY:
        sql = "SELECT key, arguments, schedule, zone, expires, version FROM entry_runs"
        return EntryRef(*db.query(f"{sql} WHERE run = ?", run)[0])
    for key, *rest in db.query("SELECT key, zone, backfill FROM steps WHERE run = ?", run):
        if key or kind == STEP:
            return EntryRef.of_step(key, *rest)
    return None


def _fail_if_task_is_gone(tx: WriteTransaction, runs: list[tuple[int, int, str, int]]) -> None:
    """Each is an id, its task's key and scope, and when it was due to go on."""
    keys = {key for _, key, _, _ in runs}
    live, known = (definitions.of_other_hosts(tx, keys, live) for live in (True, False))
    gone = [
        (id, key)
        for id, key, scope, due in runs
        if key not in live and (key not in known or tx.now - due > (DAY if scope else _RESTART_MS))
    ]
    _fail(tx, gone, "failed", TASK_GONE)


def end(
    tx: WriteTransaction, ids: Sequence[int], outcome: str, reason: str, now: float | None
) -> None:
    """For runs that no daemon has."""
    db = tx.db
    tx.ended += ids
    sql = "UPDATE runs SET outcome = ?, reason = ?, finished = ? WHERE id IN (SELECT id FROM v)"
    db.execute_with_rows("id", sql, _rows(ids), outcome, reason, now)
    db.execute_with_rows("id", "DELETE FROM locks WHERE run IN (SELECT id FROM v)", _rows(ids))
    forget(db, ids)


def reasons(db: Database, ids: Sequence[int]) -> dict[int, str]:
    """Why they wait, for those that do."""
    source = f"waits WHERE run IN ({', '.join(map(str, ids))})"
    return dict(db.query_as_json("run, reason", source)) if ids and db.format != 1 else {}


def to_be_retried(db: Database) -> set[int]:
    """The running runs that would get another attempt if their daemon were found dead."""
    source = """runs CROSS JOIN tasks
        WHERE outcome = 'running' AND tasks.id = task AND attempt <= retries"""
    return {id for (id,) in db.query_as_json("runs.id", source)} if db.format > 1 else set()


def _fail(tx: WriteTransaction, runs: Sequence[tuple[int, int]], outcome: str, reason: str) -> None:
    finished = None if outcome == "interrupted" else tx.now
    end(tx, [id for id, _ in runs], outcome, reason, finished)
    for id, key in runs:
        tx.lost[outcome] += 1
        tx.report_health(key, "failing", f"run {id} {outcome}: {reason}")


def _rows(ids: Sequence[int]) -> list[tuple[int]]:
    return [(id,) for id in ids]
