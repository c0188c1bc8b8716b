"""Daemons that share a ledger: who is alive, what the dead left behind, and fleet-wide locks."""

import json
from collections.abc import Callable

from nexrun.ledger.database import Database
from nexrun.ledger.models import LEASE, Node, RunRecord
from nexrun.ledger.queries import last_served
from nexrun.ledger.transaction import WriteTransaction
from nexrun.system.hostlocks import HostLocks
from nexrun.system.state import StateFolder, boot_id

DIED = "the daemon died during the run"
_KEEP = 1000


def place_of(state: StateFolder) -> str:
    return f"{boot_id()}:{state.host()}:{state.locks.identity()}"


def life_lock(peer: int) -> str:
    """The host lock that a daemon holds for as long as it lives."""
    return f"daemon:{peer}"


def is_alive(db: Database, peer: Node, place: str, locks: HostLocks, now: float) -> bool:
    if peer.place == place or not db.shared:
        return locks.holder(life_lock(peer.id)) is not None
    return now - peer.seen < LEASE * 1000


def not_stopped(db: Database) -> list[Node]:
    return [
        Node(*row) for row in db.query("SELECT * FROM daemons WHERE stopped IS NULL ORDER BY id")
    ]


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
        _KEEP,
    )
    return last


def renew(db: Database, peer: int, now: float) -> bool:
    """False if the others have already taken that daemon for dead."""
    sql = "UPDATE daemons SET seen = ? WHERE id = ? AND stopped IS NULL RETURNING id"
    return bool(db.query(sql, int(now), peer))


def set_role(tx: WriteTransaction, role: str) -> None:
    tx.db.query("UPDATE daemons SET role = ? WHERE id = ?", role, tx.me.id)


def recover_dead_node(
    tx: WriteTransaction, peer: Node, retry: Callable[[int, int, int], RunRecord | None]
) -> list[RunRecord]:
    """Settle a dead daemon's runs. `retry(task, slot, attempt)` may offer to take one over."""
    db, me = tx.db, tx.me
    sql = """
        SELECT id, task, slot, attempt, started, attempts
        FROM runs LEFT JOIN details ON run = id WHERE outcome = 'running' AND daemon = ?"""
    taken = []
    for id, task, slot, attempt, started, attempts in db.query(sql, peer.id):
        if (record := retry(task, slot, attempt)) is None:
            tx.judge(task, "failing", DIED)
            continue
        cut = {"attempt": attempt, "outcome": "interrupted", "reason": DIED}
        record.id, record.attempt, record.started = id, attempt + 1, started
        record.attempts = [*json.loads(attempts or "[]"), cut]
        taken.append(record)
        tx.taken_over.append((id - 1, id))
    sql = "UPDATE runs SET attempt = v.attempt, daemon = ?, host = ? FROM v WHERE runs.id = v.id"
    db.execute_with_rows(
        "id attempt", sql, [(record.id, record.attempt) for record in taken], me.id, me.host
    )
    interrupt(tx, DIED, "daemon = ?", peer.id)
    _mark_stopped(db, peer.id, peer.seen)
    return taken


def interrupt(tx: WriteTransaction, reason: str, where: str, *values: object) -> None:
    sql = "UPDATE runs SET outcome = 'interrupted', reason = ? WHERE outcome = 'running' AND "
    tx.lost["interrupted"] += len(tx.db.query(f"{sql}{where} RETURNING 1", reason, *values))


def leave(tx: WriteTransaction) -> None:
    interrupt(tx, "the daemon stopped before the run could be ended", "daemon = ?", tx.me.id)
    _mark_stopped(tx.db, tx.me.id, tx.now)


def _mark_stopped(db: Database, peer: int, when: int) -> None:
    db.query("DELETE FROM locks WHERE daemon = ?", peer)
    db.query("UPDATE daemons SET stopped = ? WHERE id = ?", when, peer)


def release_lock(tx: WriteTransaction, name: str, run: int) -> None:
    tx.db.query("DELETE FROM locks WHERE name = ? AND run = ?", name, run)


def take_locks(tx: WriteTransaction, wanted: list[tuple[str, int]]) -> dict[str, int]:
    """Ask for each lock on behalf of a run. Returns the run that holds each."""
    sql = "INSERT INTO locks SELECT name, run, ? FROM v WHERE true ON CONFLICT DO NOTHING"
    tx.db.execute_with_rows("name run", sql, wanted, tx.me.id)
    sql = "SELECT locks.name, locks.run FROM v CROSS JOIN locks WHERE locks.name = v.name"
    return dict(tx.db.execute_with_rows("name run", sql, wanted))
