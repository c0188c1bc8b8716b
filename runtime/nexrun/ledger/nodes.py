"""The schedulers that share a ledger: which are alive, and what the dead left behind."""

import json
from collections.abc import Mapping

from nexrun.ledger.database import Database
from nexrun.ledger.models import LEASE_SECONDS, Node, RunRecord, Span, TaskState
from nexrun.ledger.queries import last_served
from nexrun.ledger.transaction import WriteTransaction
from nexrun.system.hostlocks import HostLocks
from nexrun.system.state import StateFolder, boot_id

DIED = "the daemon died during the run"
_MAX_STOPPED_KEPT = 1000


def lock_domain_of(state: StateFolder) -> str:
    return f"{boot_id()}:{state.host()}:{state.locks.identity()}"


def life_lock(node: int) -> str:
    """The host lock that a node holds for as long as it lives."""
    return f"daemon:{node}"


def is_alive(db: Database, node: Node, lock_domain: str, locks: HostLocks, now: float) -> bool:
    if node.lock_domain == lock_domain or not db.shared:
        return locks.holder(life_lock(node.id)) is not None
    return now - node.seen < LEASE_SECONDS * 1000


def not_stopped(db: Database) -> list[Node]:
    return list(
        map(Node._make, db.query("SELECT * FROM daemons WHERE stopped IS NULL ORDER BY id"))
    )


def join(tx: WriteTransaction) -> int | None:
    """Returns the last moment at which a daemon is known to have been serving."""
    db, me = tx.db, tx.me
    db.query("DELETE FROM daemons WHERE id = ?", me.id)
    last = last_served(db)
    db.query("INSERT INTO daemons VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", *me[:6], tx.now)
    db.query(
        """DELETE FROM daemons WHERE stopped < (
            SELECT stopped FROM daemons WHERE stopped IS NOT NULL
            ORDER BY stopped DESC LIMIT 1 OFFSET ?)""",
        _MAX_STOPPED_KEPT,
    )
    return last


def renew(db: Database, node: int, now: float) -> bool:
    """False if the others have already taken that node for dead."""
    sql = "UPDATE daemons SET seen = ? WHERE id = ? AND stopped IS NULL RETURNING id"
    return bool(db.query(sql, int(now), node))


def set_role(tx: WriteTransaction, role: str) -> None:
    tx.db.query("UPDATE daemons SET role = ? WHERE id = ?", role, tx.me.id)


def recover_dead_node(
    tx: WriteTransaction, node: Node, tasks: Mapping[int, TaskState]
) -> list[RunRecord]:
    """Mark its runs interrupted, except those of `tasks` with an attempt left: take these over."""
    db, me = tx.db, tx.me
    sql = """
        SELECT id, task, slot, attempt, started, attempts
        FROM runs LEFT JOIN details ON run = id WHERE outcome = 'running' AND daemon = ?"""
    taken = []
    for id, key, slot, attempt, started, attempts in db.query(sql, node.id):
        task = tasks.get(key)
        if task is None or not task.spec.policy.retry or attempt > task.spec.policy.retry.times:
            tx.report_health(key, "failing", DIED)
            continue
        record = RunRecord(task, slot)
        cut = {"attempt": attempt, "outcome": "interrupted", "reason": DIED}
        record.id, record.attempt, record.started = id, attempt + 1, started
        record.attempts = [*json.loads(attempts or "[]"), cut]
        taken.append(record)
        tx.taken_over.append((id - 1, id))
    sql = "UPDATE runs SET attempt = v.attempt, daemon = ?, host = ? FROM v WHERE runs.id = v.id"
    db.execute_with_rows("id attempt", sql, [(r.id, r.attempt) for r in taken], me.id, me.host)
    interrupt(tx, DIED, node.id)
    _mark_stopped(db, node.id, node.seen)
    return taken


def interrupt(tx: WriteTransaction, reason: str, node: int, ids: Span = (0, 2**62)) -> None:
    sql = """
        UPDATE runs SET outcome = 'interrupted', reason = ?
        WHERE outcome = 'running' AND daemon = ? AND id + 0 > ? AND id + 0 <= ? RETURNING 1"""
    tx.lost["interrupted"] += len(tx.db.query(sql, reason, node, *ids))


def leave(tx: WriteTransaction) -> None:
    interrupt(tx, "the daemon stopped before the run could be ended", tx.me.id)
    _mark_stopped(tx.db, tx.me.id, tx.now)


def _mark_stopped(db: Database, node: int, when: int) -> None:
    db.query("DELETE FROM locks WHERE daemon = ?", node)
    db.query("UPDATE daemons SET stopped = ? WHERE id = ?", when, node)
