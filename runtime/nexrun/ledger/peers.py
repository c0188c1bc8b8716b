"""Daemons that share a ledger: who is alive, what the dead left behind, and fleet-wide locks."""

import json
from collections.abc import Callable

from nexrun.ledger.database import Database
from nexrun.ledger.posting import Posting
from nexrun.ledger.queries import last_served
from nexrun.ledger.values import LEASE, Peer, Record
from nexrun.system.hostlocks import HostLocks
from nexrun.system.state import StateFolder, boot_id

DIED = "the daemon died during the run"
_KEEP = 1000


def place_of(state: StateFolder) -> str:
    return f"{boot_id()}:{state.host()}:{state.locks.identity()}"


def life_lock(peer: int) -> str:
    """The host lock that a daemon holds for as long as it lives."""
    return f"daemon:{peer}"


def is_alive(db: Database, peer: Peer, place: str, locks: HostLocks, now: float) -> bool:
    if peer.place == place or not db.shared:
        return locks.holder(life_lock(peer.id)) is not None
    return now - peer.seen < LEASE * 1000


def listed_as_up(db: Database) -> list[Peer]:
    return [
        Peer(*row) for row in db.query("SELECT * FROM daemons WHERE stopped IS NULL ORDER BY id")
    ]


def join(posting: Posting) -> int | None:
    """Returns the last moment at which a daemon is known to have been serving."""
    db, me = posting.db, posting.me
    db.query("DELETE FROM daemons WHERE id = ?", me.id)
    last = last_served(db)
    db.query("INSERT INTO daemons VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", *me[:6], posting.now)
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


def set_role(posting: Posting, role: str) -> None:
    posting.db.query("UPDATE daemons SET role = ? WHERE id = ?", role, posting.me.id)


def bury(
    posting: Posting, peer: Peer, retry: Callable[[int, int, int], Record | None]
) -> list[Record]:
    """Settle a dead daemon's runs. `retry(task, slot, attempt)` may offer to take one over."""
    db, me = posting.db, posting.me
    sql = """
        SELECT id, task, slot, attempt, started, attempts
        FROM runs LEFT JOIN details ON run = id WHERE outcome = 'running' AND daemon = ?"""
    taken = []
    for id, task, slot, attempt, started, attempts in db.query(sql, peer.id):
        if (record := retry(task, slot, attempt)) is None:
            posting.judge(task, "failing", DIED)
            continue
        cut = {"attempt": attempt, "outcome": "interrupted", "reason": DIED}
        record.id, record.attempt, record.started = id, attempt + 1, started
        record.attempts = [*json.loads(attempts or "[]"), cut]
        taken.append(record)
        posting.taken_over.append((id - 1, id))
    sql = "UPDATE runs SET attempt = v.attempt, daemon = ?, host = ? FROM v WHERE runs.id = v.id"
    db.many("id attempt", sql, [(record.id, record.attempt) for record in taken], me.id, me.host)
    interrupt(posting, DIED, "daemon = ?", peer.id)
    _strike_off(db, peer.id, peer.seen)
    return taken


def interrupt(posting: Posting, reason: str, where: str, *values: object) -> None:
    sql = "UPDATE runs SET outcome = 'interrupted', reason = ? WHERE outcome = 'running' AND "
    posting.lost["interrupted"] += len(
        posting.db.query(f"{sql}{where} RETURNING 1", reason, *values)
    )


def leave(posting: Posting) -> None:
    interrupt(
        posting, "the daemon stopped before the run could be ended", "daemon = ?", posting.me.id
    )
    _strike_off(posting.db, posting.me.id, posting.now)


def _strike_off(db: Database, peer: int, when: int) -> None:
    db.query("DELETE FROM locks WHERE daemon = ?", peer)
    db.query("UPDATE daemons SET stopped = ? WHERE id = ?", when, peer)


def release_lock(posting: Posting, name: str, run: int) -> None:
    posting.db.query("DELETE FROM locks WHERE name = ? AND run = ?", name, run)


def take_locks(posting: Posting, wanted: list[tuple[str, int]]) -> dict[str, int]:
    """Ask for each lock on behalf of a run. Returns the run that holds each."""
    sql = "INSERT INTO locks SELECT name, run, ? FROM v WHERE true ON CONFLICT DO NOTHING"
    posting.db.many("name run", sql, wanted, posting.me.id)
    sql = "SELECT locks.name, locks.run FROM v CROSS JOIN locks WHERE locks.name = v.name"
    return dict(posting.db.many("name run", sql, wanted))
