"""One writing transaction, and what its steps share."""

from collections import Counter
from typing import TYPE_CHECKING

from nexrun.ledger.database import Database
from nexrun.ledger.models import HEALTH, MANUAL, SCHEDULED, HealthChange, Node, RunRecord, Span
from nexrun.ledger.schema import NEWEST_FIRST, known_format

if TYPE_CHECKING:  # commands that only read the ledger need no triggers
    from nexrun.triggers.trigger import Trigger


class WriteTransaction:
    def __init__(self, db: Database, me: Node, now: float) -> None:
        self.db = db
        self.me = me
        self.now = int(now)
        self.next_id: int
        [(found, self.next_id, self.pauses_version)] = db.query(_META)
        known_format(db, found)  # a newer node may have migrated it
        self.first_id = self.next_id
        self.size = 0  # roughly, the bytes that it adds
        self.health_changes: list[HealthChange] = []
        self.lost: Counter[str] = Counter()  # slots found missed or interrupted
        self.taken_over: list[Span] = []
        self.not_started: dict[int, Trigger] = {}  # new skipped and missed rows
        self._reports: list[tuple[int, int, str, RunRecord | None]] = []

    def new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def report_health(
        self, task: int, health: str, reason: str, record: RunRecord | None = None
    ) -> None:
        """It takes effect at the end, if it is worse than the task's health or a recovery."""
        self._reports.append((task, HEALTH.index(health), reason, record))

    def any_unhealthy(self) -> bool:
        return bool(self._reports or self.db.query("SELECT 1 FROM tasks WHERE trouble > 0 LIMIT 1"))

    def close(self) -> None:
        self._merge_not_started()
        self._update_health()
        if self.next_id != self.first_id:
            self.db.query("UPDATE meta SET next_run = ?", self.next_id)

    def _merge_not_started(self) -> None:
        """A skipped or missed row joins the row of the slot before, if that has the same reason."""
        pairs = self.db.execute_with_rows("id", _MERGEABLE, [(id,) for id in self.not_started])
        joined: dict[int, int] = {}
        wider: dict[int, tuple[int, int, int, float]] = {}
        for id, slot, last_slot, count, finished, old, old_last_slot in sorted(pairs):
            # Once the clock has gone back, slots that ran earlier may lie between the two.
            if self.not_started[id].after(old_last_slot) == slot:
                first = joined[id] = joined.get(old) or old
                gained = wider[first][2] if first in wider else 0
                wider[first] = (first, last_slot, gained + count, finished)
        self.db.execute_with_rows("id last_slot count finished", _WIDEN, list(wider.values()))
        self.db.execute_with_rows("id", _DELETE, [(id,) for id in joined])

    def _update_health(self) -> None:
        keys = [(task,) for task in {report[0] for report in self._reports}]
        sql = "SELECT tasks.id, name, trouble FROM v CROSS JOIN tasks WHERE tasks.id = v.id"
        risen = {task for task, rank, _, _ in self._reports if rank}
        rows = self.db.execute_with_rows(
            "id", sql + " AND trouble > 0", [k for k in keys if k[0] not in risen]
        )
        rows += self.db.execute_with_rows("id", sql, [(task,) for task in risen])
        names, ranks = {row[0]: row[1] for row in rows}, {row[0]: row[2] for row in rows}
        changed = {}
        for task, rank, reason, record in self._reports:
            before = ranks.get(task, 0)
            if rank > before or (before and not rank):
                ranks[task] = changed[task] = rank
                self.health_changes.append(HealthChange(HEALTH[rank], names[task], reason, record))
        sql = "UPDATE tasks SET trouble = v.trouble FROM v WHERE tasks.id = v.id"
        self.db.execute_with_rows("id trouble", sql, list(changed.items()))


_META = "SELECT format, next_run, pauses FROM meta"
_MERGEABLE = f"""
    SELECT new.id, new.slot, new.last_slot, new.count, new.finished, old.id, old.last_slot
    FROM v CROSS JOIN runs new CROSS JOIN runs old
    WHERE new.id = v.id AND new.kind = {SCHEDULED} AND old.id = (
        SELECT id FROM runs WHERE task = new.task AND id < new.id AND kind <> {MANUAL}
        {NEWEST_FIRST} LIMIT 1)
    AND old.kind = {SCHEDULED} AND old.outcome = new.outcome AND old.reason = new.reason
    AND NOT EXISTS (SELECT 1 FROM details WHERE run = new.id)"""
_WIDEN = """
    UPDATE runs SET last_slot = v.last_slot, count = runs.count + v.count, finished = v.finished
    FROM v WHERE runs.id = v.id"""
_DELETE = "DELETE FROM runs WHERE id IN (SELECT id FROM v)"
