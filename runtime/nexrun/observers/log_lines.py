"""One log line for each finished run, and for each change in a task's or the daemon's health."""

from collections.abc import Collection

from nexrun.ledger.models import FAILURES
from nexrun.scheduler.events import Event, Events
from nexrun.scheduler.run import Run
from nexrun.system.logs import LEVELS, Fields, log
from nexrun.text import plural
from nexrun.triggers.times import iso

_INFO = LEVELS["info"]
_LEVEL_OF = {**dict.fromkeys(FAILURES, "error"), "cancelled": "warning", "missed": "warning"}
_CHANGES = {
    "task_failing": ("warning", "task is failing"),
    "task_missed": ("warning", "task missed a slot"),
    "task_overdue": ("warning", "task is overdue"),
    "task_recovered": ("info", "task recovered"),
    "ledger_down": ("error", "the ledger is down: only this host's own tasks run, unrecorded"),
    "ledger_up": ("warning", "the ledger is back: recording has resumed"),
    "worker_held": ("error", "the worker is held"),
}


def attach(events: Events) -> None:
    events.listen(_run_finished, "run_finished")
    events.listen(_changed, *_CHANGES)


def note_waiting(runs: Collection[Run]) -> None:
    if runs:
        names = sorted({run.spec.name for run in runs})
        log.info(f"waiting for {plural(len(runs), 'run')}", tasks=", ".join(names[:20]))


def _run_finished(event: Event) -> None:
    run = event.run
    if run is None or (log.level > _INFO and run.outcome not in _LEVEL_OF):
        return
    fields: Fields = {"task": event.task, "run": run.id, "outcome": run.outcome}
    fields["scheduled_for"] = iso(run.slot, run.zone)
    if run.entry is not None and run.entry.key is not None:
        fields["key"] = run.entry.key
    if run.started and run.finished:
        fields["duration_ms"] = round(run.finished - run.started, 1)
    if run.attempt > 1:
        fields["attempt"] = run.attempt
    if run.reason:
        fields["reason"] = run.reason
    if run.traceback:
        fields["exception"] = run.traceback
    log.write(_LEVEL_OF.get(run.outcome, "info"), "run finished", fields)


def _changed(event: Event) -> None:
    fields = {"task": event.task, "reason": event.reason}
    log.write(*_CHANGES[event.kind], {key: value for key, value in fields.items() if value})
