"""What the scheduler tells its observers."""

from collections.abc import Callable
from typing import NamedTuple

from nexrun.scheduler.run import Run
from nexrun.system.logs import log

KINDS = (
    *("run_started", "run_finished"),
    *("task_failing", "task_missed", "task_overdue", "task_recovered"),
    *("ledger_down", "ledger_up", "worker_held", "worker_failed"),
)


class Event(NamedTuple):
    """`run` is set for the run events, and where a run's end changed the task's health."""

    kind: str
    task: str | None = None
    reason: str | None = None
    run: Run | None = None


class Events:
    """Listeners are called at once, in the hub, so they must not wait."""

    def __init__(self) -> None:
        self.listeners: dict[str, list[Callable[[Event], object]]] = {kind: [] for kind in KINDS}

    def listen(self, listener: Callable[[Event], object], *kinds: str) -> None:
        for kind in kinds or KINDS:
            self.listeners[kind].append(listener)

    def emit(self, event: Event) -> None:
        for listener in self.listeners[event.kind]:
            try:
                listener(event)
            except Exception as bug:
                log.bug(f"reporting {event.kind}", bug)
