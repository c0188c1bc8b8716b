"""Why a task is in trouble, and since when."""

from collections.abc import Collection
from typing import NamedTuple

from nexrun.ledger import overview, queries
from nexrun.ledger.models import HEALTH
from nexrun.operations.ledger_api import Json, LedgerAPI
from nexrun.triggers.times import iso
from nexrun.triggers.zones import stored_zone


class Trouble(NamedTuple):
    kind: str
    since: int | None
    last_success: float | None
    cause: str
    run: int | None
    """The row that shows the cause."""
    zone: str

    def as_json(self) -> Json:
        zone = stored_zone(self.zone)
        times = {"since": iso(self.since, zone), "last_success": iso(self.last_success, zone)}
        return {"kind": self.kind, **times, "cause": self.cause, "run": self.run}


def explain(ledger: LedgerAPI, names: Collection[str]) -> dict[str, Trouble]:
    """Of those that are in trouble; for a task on every server, on the host where it is worst."""
    facts = overview.trouble_facts(ledger.db, names)
    ids = [fact.row for fact in facts if fact.row]
    rows = {row.id: row for row in queries.rows_by_id(ledger.db, ids)}
    found = {}
    for name, rank, since, reason, last_success, id, zone in sorted(facts, key=lambda f: f.rank):
        kind, row = HEALTH[rank], rows.get(id or 0)
        if row is not None and kind != "overdue":
            reason = row.reason or row.outcome
        elif row is not None and row.outcome == "running":
            reason += f"; run {row.id} has not ended"
        elif row is not None and row.outcome != "succeeded":
            reason += f"; its latest slot was {row.outcome}: {row.reason}"
        found[name] = Trouble(kind, since, last_success, reason, row and row.id, zone)
    return found
