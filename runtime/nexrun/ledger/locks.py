"""Locks in the ledger: a fleet's, and on one host those of runs that wait for a retry.

One goes when its run ends, or is released before it has started.
"""

from nexrun.ledger.transaction import WriteTransaction


def keep(tx: WriteTransaction, wanted: list[tuple[str, int]]) -> None:
    """Not for a run that has ended or passed to another node, as nothing would free it."""
    sql = """INSERT INTO locks SELECT name, run, daemon FROM v CROSS JOIN runs
        WHERE id = run AND daemon = ? AND outcome || '' = 'running' ON CONFLICT DO NOTHING"""
    tx.db.execute_with_rows("name run", sql, wanted, tx.me.id)


def take(tx: WriteTransaction, wanted: list[tuple[str, int]]) -> dict[str, int]:
    """Ask for each lock on behalf of a run. Returns the run that holds each, if any does."""
    if tx.db.shared:
        keep(tx, wanted)
    sql = "SELECT locks.name, locks.run FROM v CROSS JOIN locks WHERE locks.name = v.name"
    return dict(tx.db.execute_with_rows("name run", sql, wanted))


def release(tx: WriteTransaction, name: str, run: int) -> None:
    tx.db.query("DELETE FROM locks WHERE name = ? AND run = ?", name, run)
