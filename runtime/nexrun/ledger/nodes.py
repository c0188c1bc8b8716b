"""The schedulers that share a ledger: which are alive, and what the dead left behind."""

import os

from nexrun.config import environment
from nexrun.ledger import definitions, models, waits
from nexrun.ledger.database import Database, LedgerAccessError
from nexrun.ledger.models import NOBODY, Node
from nexrun.ledger.queries import last_served
from nexrun.ledger.transaction import WriteTransaction
from nexrun.system.hostlocks import HostLocks
from nexrun.system.state import StateFolder, boot_id
from nexrun.triggers.zones import DAY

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
    return now - node.seen < models.LEASE_SECONDS * 1000


def not_stopped(db: Database) -> list[Node]:
    return list(
        map(Node._make, db.query("SELECT * FROM daemons WHERE stopped IS NULL ORDER BY id"))
    )


def join(tx: WriteTransaction) -> int | None:
    """Returns the last moment at which a daemon is known to have been serving."""
    db, me = tx.db, tx.me
    if db.shared and me.role == "serve":
        db.query("UPDATE meta SET environment = ? WHERE environment = ''", environment())
        definitions.rejoin(tx)
    check_environment(db, even_by_default=me.role == "serve")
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


def recover_dead_node(tx: WriteTransaction, node: Node) -> None:
    _remove(tx, node.id, DIED, node.seen)


def recover_leftovers(tx: WriteTransaction) -> None:
    """Runs that other hosts left with a dead node of this host, or a day ago with any."""
    sql = """SELECT id, host, stopped FROM daemons WHERE stopped IS NOT NULL
        AND id IN (SELECT daemon FROM runs WHERE outcome = 'running')"""
    for node, host, stopped in tx.db.query(sql):
        if host == tx.me.host or tx.now - stopped >= DAY:
            waits.recover(tx, node, DIED, stopped)


def leave(tx: WriteTransaction) -> None:
    _remove(tx, tx.me.id, "the daemon stopped before the run could be ended", tx.now)


def _remove(tx: WriteTransaction, node: int, reason: str, when: int) -> None:
    waits.recover(tx, node, reason, when)
    tx.db.query("DELETE FROM locks WHERE daemon = ?", node)
    tx.db.query(f"UPDATE alerts SET daemon = {NOBODY} WHERE daemon = ?", node)
    tx.db.query("UPDATE daemons SET stopped = ? WHERE id = ?", when, node)


def check_environment(db: Database, even_by_default: bool = False) -> None:
    """Staging would take production's slots. An operator's shell often has no NEXRUN_ENV."""
    if not (db.shared and db.format != 1 and (even_by_default or os.environ.get("NEXRUN_ENV"))):
        return
    if (owner := db.value("SELECT environment FROM meta")) not in ("", mine := environment()):
        schema = db.value("SELECT quote_ident(current_schema())")
        raise LedgerAccessError(
            f"the ledger {db.name} belongs to the environment {owner!r}, and NEXRUN_ENV is "
            f"{mine!r} here; give this one a NEXRUN_NAME or a database of its own, correct "
            f"NEXRUN_ENV, or hand the ledger over with: UPDATE {schema}.meta SET environment = ''"
        )
