"""Fleet-wide locks. One goes when its run's result is written, or its node is marked stopped."""

from nexrun.ledger.transaction import WriteTransaction


def take(tx: WriteTransaction, wanted: list[tuple[str, int]]) -> dict[str, int]:
    """Ask for each lock on behalf of a run. Returns the run that holds each."""
    sql = "INSERT INTO locks SELECT name, run, ? FROM v WHERE true ON CONFLICT DO NOTHING"
    tx.db.execute_with_rows("name run", sql, wanted, tx.me.id)
    sql = "SELECT locks.name, locks.run FROM v CROSS JOIN locks WHERE locks.name = v.name"
    return dict(tx.db.execute_with_rows("name run", sql, wanted))


def release(tx: WriteTransaction, name: str, run: int) -> None:
    tx.db.query("DELETE FROM locks WHERE name = ? AND run = ?", name, run)
