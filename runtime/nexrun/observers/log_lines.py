"""One log line for each finished run, and for each change in a task's or the ledger's state."""

from nexrun.engine.events import KINDS, Event, Events
from nexrun.ledger.models import FAILURES
from nexrun.system.logs import LEVELS, Fields, log
from nexrun.triggers.times import iso

_INFO = LEVELS["info"]
_CHANGES = {
    "task_failing": ("warning", "task is failing"),
    "task_missed": ("warning", "task missed a slot"),
    "task_overdue": ("warning", "task is overdue"),
    "task_recovered": ("info", "task recovered"),
    "ledger_down": ("error", "the ledger is down: only this host's own tasks run, unrecorded"),
    "ledger_up": ("warning", "the ledger is back: recording has resumed"),
}


def attach(events: Events) -> None:
    events.listen(_run_finished, "run_finished")
    events.listen(_changed, *(kind for kind in KINDS if kind in _CHANGES))


def _run_finished(event: Event) -> None:
    run = event.run
    if run is None or (log.level > _INFO and run.outcome in ("succeeded", "skipped")):
        return
    fields: Fields = {"task": event.task, "run": run.id, "outcome": run.outcome}
    fields["scheduled_for"] = iso(run.slot, run.account.task.zone)
    if run.started and run.finished:
        fields["duration_ms"] = round(run.finished - run.started, 1)
    if run.attempt > 1:
        fields["attempt"] = run.attempt
    if run.reason:
        fields["reason"] = run.reason
    if run.traceback:
        fields["exception"] = run.traceback
    bad = "error" if run.outcome in FAILURES else "warning" if run.outcome == "cancelled" else ""
    log.write(bad or "info", "run finished", fields)


def _changed(event: Event) -> None:
    fields = {"task": event.task, "reason": event.reason}
    log.write(*_CHANGES[event.kind], {key: value for key, value in fields.items() if value})
