"""When a task's schedule has changed: the slots since its cursor that both schedules have.

Those are caught up or missed, as if nothing had changed. The new schedule's other slots were never
due. To tell them apart, the ledger keeps each schedule that is in force.

In a fleet, the old schedule may have been that of a host that died. If it had slots that nobody
ran, the new schedule's slots of that time stand in for them; or else they are missed.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from nexrun.ledger import claims, waits
from nexrun.ledger.database import Database
from nexrun.ledger.models import NO_DAEMON, MissReason, Span, TaskState
from nexrun.ledger.spans import within, without
from nexrun.ledger.transaction import WriteTransaction
from nexrun.triggers.fingerprint import from_json, to_json
from nexrun.triggers.timing import calendar_of
from nexrun.triggers.trigger import Trigger

_MAX_STEPS = 2000
_UNCLAIMED_MS = 1000  # after which no live host would still be about to claim a slot
_WINDOW_MARGIN_MS = 1000  # at the edge of the catch-up window, a run's adopter decides
_HOST_GONE = MissReason("the hosts that had this schedule were down")


def remember(db: Database, tasks: Iterable[TaskState]) -> None:
    triggers = {task.fingerprint: task.spec.trigger for task in tasks if task.fingerprint}
    sql = "SELECT fingerprint FROM v WHERE NOT EXISTS "
    sql += "(SELECT 1 FROM schedules s WHERE s.fingerprint = v.fingerprint)"
    new = db.execute_with_rows("fingerprint", sql, [(one,) for one in triggers])
    rows = [(one, to_json(triggers[one])) for (one,) in new]
    db.execute_with_rows("fingerprint content", "INSERT INTO schedules SELECT * FROM v", rows)


def forget_unused(db: Database) -> None:
    db.query("DELETE FROM schedules WHERE fingerprint NOT IN (SELECT fingerprint FROM tasks)")


def account_for(
    tx: WriteTransaction,
    task: TaskState,
    key: int,
    old: str,
    gap: Span,
    ran: Sequence[Span],
    was_contested: bool,
) -> None:
    """Those that may still run become released runs, to which their adopter applies the window."""
    spec, unrecorded = task.spec, claims.unrecorded_for(tx, task)
    if spec.trigger.latest(*gap) is None and not was_contested:
        return
    content = tx.db.value("SELECT content FROM schedules WHERE fingerprint = ?", old)
    calendar = found[0].calendar if (found := calendar_of(spec.trigger)) else None
    if content is None or (before := from_json(content, old, calendar)) is None:
        return
    shared = _shared(before, spec.trigger, *gap)
    if was_contested and before.latest(gap[0], min(gap[1], tx.now - _UNCLAIMED_MS)) is not None:
        shared = [gap]
        if spec.trigger.latest(*gap) is None:
            theirs = TaskState(spec._replace(trigger=before), task.scope, old, 0)
            claims.record_gaps(tx, theirs, key, shared, _HOST_GONE)
            return
    spans = [part for span in shared for part in without(span, ran)]
    oldest = tx.now - int(spec.policy.catch_up * 1000) - _WINDOW_MARGIN_MS
    due = _to_catch_up(task, spans, max(oldest, unrecorded[1] if unrecorded else 0))
    lost = [part for span in spans for part in without(span, [(due[0] - 1, gap[1])] if due else [])]
    claims.record_gaps(tx, task, key, lost, NO_DAEMON)
    ids = claims.open_runs(tx, key, due)
    waits.release_unstarted(tx.db, ids, NO_DAEMON.text, waits.AT_ITS_SLOT)


def _to_catch_up(task: TaskState, spans: Sequence[Span], oldest: int) -> list[int]:
    trigger = task.spec.trigger
    recent = [(max(after, oldest), through) for after, through in spans]
    if task.spec.policy.catch_up_every:
        return [slot for span in recent for slot in trigger.slots(*span)][-_MAX_STEPS:]
    latest = trigger.latest(*recent[-1]) if recent else None
    return [] if latest is None else [latest]


@lru_cache(maxsize=256)
def _shared(old: Trigger, new: Trigger, after: int, through: int) -> list[Span]:
    """Spans in which each slot of the new schedule is one of the old.

    After very many steps, both are so frequent that the rest is taken to be shared.
    """
    spans: list[Span] = []
    for _ in range(_MAX_STEPS):
        if (slot := new.after(after)) is None or slot > through:
            return spans
        if (theirs := old.after(slot - 1)) is None:
            return spans
        if theirs == slot:
            joins = bool(spans) and within(spans[-1:], after)
            spans[len(spans) - joins :] = [(spans[-1][0] if joins else slot - 1, slot)]
        after = slot if theirs == slot else theirs - 1
    return [*spans, (after, through)] if after < through else spans
