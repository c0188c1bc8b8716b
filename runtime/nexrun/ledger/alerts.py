"""Alerts that are yet to be delivered: a row for each receiver, which is known by a digest.

Any node with that receiver may deliver them. It takes the oldest, and the others wait for it.
"""

import json
from typing import NamedTuple

from nexrun.ledger.database import Database
from nexrun.ledger.models import NOBODY, Alert, RunFacts, RunRecord
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.zones import DAY, to_datetime

MAX_AGE_MS = DAY
# More than this at once, as after downtime, become one message.
_MAX_SENT_SINGLY, _MAX_IN_ONE_MESSAGE = 10, 5000
_PAUSES_SECONDS = (1, 5, 15, 30, 60, 120)
_OTHER_NODE_SECONDS = 5.0


class Parcel(NamedTuple):
    """What one message is to tell. The host and the time are those of the first alert."""

    alerts: list[Alert]
    last_id: int
    host: str
    created: int


class Undelivered(NamedTuple):
    count: int  # type: ignore[assignment]
    since: int
    tries: int


def run_facts(record: RunRecord) -> RunFacts:
    slot = to_datetime(record.slot, record.task.spec.zone)
    return RunFacts(record.id, f"{slot:%Y-%m-%d %H:%M:%S %Z}", record.outcome, record.key)


def pause_seconds(tries: int) -> int:
    return _PAUSES_SECONDS[min(tries, len(_PAUSES_SECONDS)) - 1]


def store(tx: WriteTransaction) -> None:
    pairs = [(json.dumps(alert), receiver) for alert in tx.alerts for receiver in tx.receivers]
    if pairs:
        sql = "UPDATE meta SET next_alert = next_alert + ? RETURNING next_alert"
        rows = [
            (id, *pair) for id, pair in enumerate(pairs, tx.db.value(sql, len(pairs)) - len(pairs))
        ]
        sql = f"""INSERT INTO alerts (id, content, receiver, host, created, daemon)
            SELECT v.*, ?, ?, {NOBODY} FROM v"""
        tx.db.execute_with_rows("id content receiver", sql, rows, tx.me.host, tx.now)


def readdress(tx: WriteTransaction) -> None:
    """What this host has for a URL that it no longer has, as after a typo, goes to its others."""
    marks = ", ".join("?" * len(tx.receivers))
    orphans, values = (
        f"alerts WHERE host = ? AND receiver NOT IN ({marks})",
        (tx.me.host, *tx.receivers),
    )
    for receiver in tx.receivers:
        sql = f"""INSERT INTO alerts (receiver, id, content, host, created, daemon)
            SELECT ?, id, content, host, created, {NOBODY} FROM {orphans} ON CONFLICT DO NOTHING"""
        tx.db.query(sql, receiver, *values)
    if tx.receivers:
        tx.db.query(f"DELETE FROM {orphans}", *values)


def take(tx: WriteTransaction, receiver: str, at_once: bool) -> Parcel | float | None:
    """The next message; or the seconds until there may be one; or None if nothing is stored."""
    db, me = tx.db, tx.me.id
    sql = "SELECT id, content, host, created, daemon, due FROM alerts WHERE receiver = ?"
    sql += " ORDER BY receiver, id LIMIT ?"
    if not (rows := db.query(sql, receiver, _MAX_SENT_SINGLY + 1)):
        return None
    _, _, host, created, daemon, due = rows[0]
    if daemon not in (NOBODY, me):
        return _OTHER_NODE_SECONDS
    if 0 < (left := (due - tx.now) / 1000) <= _PAUSES_SECONDS[-1] and not at_once:
        return float(left)
    rows = db.query(sql, receiver, _MAX_IN_ONE_MESSAGE) if rows[_MAX_SENT_SINGLY:] else rows[:1]
    last_id = rows[-1][0]
    db.query("UPDATE alerts SET daemon = ? WHERE receiver = ? AND id <= ?", me, receiver, last_id)
    return Parcel([_parse(row[1]) for row in rows], last_id, host, created)


def settle(tx: WriteTransaction, receiver: str, last_id: int, delivered: bool) -> None:
    """After a try. What was not delivered is left to whichever node asks when it is due again."""
    where, values = "WHERE receiver = ? AND id <= ?", (receiver, last_id)
    if delivered:
        tx.db.query(f"DELETE FROM alerts {where}", *values)
    elif (tries := tx.db.value(f"SELECT max(tries) FROM alerts {where}", *values)) is not None:
        due = tx.now + 1000 * pause_seconds(tries + 1)
        sql = f"UPDATE alerts SET daemon = {NOBODY}, tries = ?, due = ? {where} AND daemon = ?"
        tx.db.query(sql, tries + 1, due, *values, tx.me.id)


def expire(tx: WriteTransaction) -> int:
    sql = "DELETE FROM alerts WHERE created < ? RETURNING 1"
    return len(tx.db.query(sql, tx.now - MAX_AGE_MS))


def undelivered(db: Database) -> dict[str, Undelivered]:
    sql = "SELECT receiver, count(*), min(created), max(tries) FROM alerts GROUP BY receiver"
    return {receiver: Undelivered(*rest) for receiver, *rest in db.query(sql)}


def _parse(content: str) -> Alert:
    alert = Alert(*json.loads(content))
    return alert._replace(run=alert.run and RunFacts(*alert.run))
