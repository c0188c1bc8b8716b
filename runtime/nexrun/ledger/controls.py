"""What operators ask of every daemon: pauses and kills."""

from nexrun.ledger import waits
from nexrun.ledger.database import Database
from nexrun.ledger.models import NOBODY, Pause
from nexrun.ledger.transaction import WriteTransaction
from nexrun.text import storable

KILLED = "killed by an operator"
_RELEASED = f"daemon = {NOBODY} AND outcome = 'running'"


def pauses(db: Database) -> dict[str, Pause]:
    return {row[0]: Pause(*row) for row in db.query_as_json(", ".join(Pause._fields), "pauses")}


def pause(db: Database, new: Pause) -> None:
    resume(db, new.task)
    db.query("INSERT INTO pauses VALUES (?, ?, ?, ?)", *new[:3], storable(new.reason))


def resume(db: Database, task: str) -> bool:
    db.query("UPDATE meta SET pauses = pauses + 1")
    return bool(db.query("DELETE FROM pauses WHERE task = ? RETURNING 1", task))


def kill(tx: WriteTransaction, run: int, reason: str) -> None:
    if tx.db.query(f"SELECT 1 FROM runs WHERE id = ? AND {_RELEASED}", run):
        waits.end(tx, [run], "cancelled", reason, tx.now)
    else:
        request_kill(tx.db, run, reason)


def request_kill(db: Database, run: int, reason: str) -> None:
    """For a run of another process, which finds the request within a second."""
    db.query(
        """DELETE FROM kills WHERE run = ?
            OR NOT EXISTS (SELECT 1 FROM runs WHERE id = run AND finished IS NULL)""",
        run,
    )
    db.query("INSERT INTO kills VALUES (?, ?, NULL)", run, reason)


def kills_for(db: Database, daemon: int) -> list[tuple[int, str]]:
    """A request stands until its run has ended, so a lost answer cannot lose it."""
    return db.query(
        """SELECT run, kills.reason FROM kills CROSS JOIN runs
            WHERE id = run AND daemon = ? AND outcome = 'running'""",
        daemon,
    )


def pauses_version(db: Database) -> int:
    """It goes up with each pause and resume."""
    return int(db.value("SELECT pauses FROM meta"))
