"""One writing transaction, and what its steps share."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nexrun.ledger.database import Database
from nexrun.ledger.models import (
    HEALTH,
    IN_SLOT_ORDER,
    SCHEDULED,
    STEP,
    Alert,
    HealthChange,
    Node,
    RunRecord,
    Span,
    TaskState,
)
from nexrun.ledger.schema import NEWEST_FIRST, known_format

if TYPE_CHECKING:  # commands that only read the ledger need no triggers
    from nexrun.triggers.trigger import Trigger


class HealthReport(NamedTuple):
    task: int
    rank: int
    reason: str
    record: RunRecord | None


class WriteTransaction:
    """`receivers` are the digests of this node's alert URLs."""

    def __init__(self, db: Database, me: Node, now: float, receivers: Sequence[str] = ()) -> None:
        self.receivers = receivers
        self.db = db
        self.me = me
        self.now = int(now)
        self.next_id: int
        self.pipelines_version: int  # 0 until there has been a follower or a backfill
        [(found, self.next_id, self.pauses_version, self.pipelines_version)] = db.query(_META)
        known_format(db, found)  # a newer node may have migrated it
        self.first_id = self.next_id
        self.size = 0  # roughly, the bytes that it adds
        self.health_changes: list[HealthChange] = []
        self.lost: Counter[str] = Counter()  # slots found missed or interrupted
        self.taken_over: list[Span] = []  # runs that it has adopted, or claimed for entries
        self.refused: dict[int, str] = {}  # see `waits.refusals`
        self.not_started: dict[int, Trigger] = {}  # new skipped and missed rows
        self.health_reports: list[HealthReport] = []
        self.alerts: list[Alert] = []
        self.new_keys: dict[TaskState, int] = {}  # of the tasks that it has registered
        self.in_force: dict[int, Trigger] = {}  # those of them that may bear on `follows`
        self.ended: list[int] = []  # rows whose followers `pipelines.settle` has yet to see to
        self.has_new_steps = False

    def new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def report_health(
        self, task: int, health: str, reason: str, record: RunRecord | None = None
    ) -> None:
        """It takes effect at the end, if it is worse than the task's health or a recovery."""
        self.health_reports.append(HealthReport(task, HEALTH.index(health), reason, record))

    def any_unhealthy(self) -> bool:
        sql = "SELECT 1 FROM tasks WHERE trouble > 0 LIMIT 1"
        return bool(self.health_reports or self.db.query(sql))

    def close(self) -> None:
        self._merge_not_started()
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
        self.db.execute_with_rows("id", _DELETE, gone := [(id,) for id in joined])
        if self.pipelines_version:
            self.db.execute_with_rows("id last_slot", _WIDEN_STEP, [w[:2] for w in wider.values()])
            self.db.execute_with_rows("id", _DELETE_STEP, gone)


_META = "SELECT format, next_run, pauses, pipelines FROM meta"
_MERGEABLE = f"""
    SELECT new.id, new.slot, new.last_slot, new.count, new.finished, old.id, old.last_slot
    FROM v CROSS JOIN runs new CROSS JOIN runs old
    WHERE new.id = v.id AND new.kind IN ({SCHEDULED}, {STEP}) AND old.id = (
        SELECT id FROM runs WHERE task = new.task AND id < new.id
        AND ({IN_SLOT_ORDER} OR new.kind = {STEP}) {NEWEST_FIRST} LIMIT 1)
    AND old.kind = new.kind AND old.outcome = new.outcome AND old.reason = new.reason
    AND NOT EXISTS (SELECT 1 FROM details WHERE run = new.id)"""
_WIDEN = """
    UPDATE runs SET last_slot = v.last_slot, count = runs.count + v.count, finished = v.finished
    FROM v WHERE runs.id = v.id"""
_DELETE = "DELETE FROM runs WHERE id IN (SELECT id FROM v)"
_WIDEN_STEP = "UPDATE steps SET last_slot = v.last_slot, is_range = 1 FROM v WHERE run = v.id"
_DELETE_STEP = "DELETE FROM steps WHERE run IN (SELECT id FROM v)"
