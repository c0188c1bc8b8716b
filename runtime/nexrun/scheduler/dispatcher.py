"""Getting runs' steps done by workers, which may be held, replaced or dead at any moment.

`send` sets `run.action`. When the step is over, that is cleared and the run is resumed: with a
`reply` if a worker took the step, and with none if it never began and can be sent again.
"""

from collections.abc import Callable, Iterable, Mapping
from math import inf
from typing import NamedTuple

from nexrun.ledger.models import TaskState
from nexrun.protocol import status_page
from nexrun.protocol.messages import (
    SUCCEEDED,
    Action,
    Answer,
    Cancel,
    Progress,
    Result,
    StepDone,
    Unfit,
)
from nexrun.scheduler.events import Event, Events
from nexrun.scheduler.run import Run, RunReleased, task_gone
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.system.logs import log
from nexrun.timers.clock import Clock
from nexrun.triggers.durations import format_duration

LONG_HOLD_SECONDS = 60.0
"""A hold that lasts this long sends an alert, and under `serve` a new worker takes over."""
STOPPED = "the daemon stopped"
# How often workers are looked at: while one is held; while they have new steps; and otherwise,
# as long as they have any run.
_CHECK_HELD_SECONDS, _CHECK_BUSY_SECONDS, _CHECK_QUIET_SECONDS = 0.1, 0.3, 1.0
_PLAIN_SUCCESS = StepDone(0, SUCCEEDED, hooks_called=True)


class Outage(NamedTuple):
    """A time in which no worker took new runs, in wall-clock milliseconds."""

    reason: str
    start: float
    end: float = inf


class Dispatcher:
    def __init__(
        self,
        clock: Clock,
        events: Events,
        tasks: Mapping[str, TaskState],
        resume: Callable[[Run], object],
        wake: Callable[[Run], object],
        on_room: Callable[[], object],
    ) -> None:
        self.workers: list[WorkerHandle] = []
        self.current: WorkerHandle | None = None
        """The newest, whose tasks are the ones in force."""
        self.available: WorkerHandle | None = None
        """The same, unless it is held."""
        self.on_available: list[Callable[[], object]] = []
        self.outage = Outage("", 0, 0)
        self.closed = False
        self._clock = clock
        self._events = events
        self._tasks = tasks
        self._resume, self._wake = resume, wake  # at once, and after what else is ready
        self._on_room = on_room
        self._parked: dict[Run, float] = {}  # runs that wait for a worker, and since when
        self._long_holds: set[WorkerHandle] = set()
        self._check_timer, self._check_at = 0, inf

    def use(self, worker: WorkerHandle) -> None:
        """New runs go to this worker. The one before finishes those that it has begun."""
        old, self.current = self.current, worker
        self.workers.append(worker)
        self._set_available(worker)
        if old is not None:
            self.recall_unstarted(old)

    def close(self) -> None:
        """No worker will come any more."""
        self.closed = True
        self._retry_parked()

    def parked_since(self) -> float:
        return next(iter(self._parked.values()), inf)

    def send(self, run: Run, action: Action, result: Result | None = None) -> None:
        if (worker := run.worker) is None:
            if (worker := self.available) is None:
                if self.closed:
                    raise RunReleased(STOPPED)
                run.action, run.reply, self._parked[run] = action, None, self._clock.monotonic()
                return
            self._attach(run, worker)
        run.action, run.reply = action, None
        worker.send_step(run, action, result)
        if worker.pid and self._check_at - self._clock.monotonic() > _CHECK_BUSY_SECONDS:
            self.check_within(_CHECK_BUSY_SECONDS)

    def pin_hooks(self, run: Run) -> None:
        """Have a process run end with the hooks that it began with, even after a reload."""
        if run.worker is None and (worker := self.current) is not None:
            self._attach(run, worker)
            worker.send_step(run, "attach", None)

    def cancel(self, run: Run, reason: str) -> None:
        if run.action != "last hooks" and self.recall(run):
            self._wake(run)
        elif (worker := run.worker) is not None:
            worker.link.send(Cancel(run.ticket, reason))
            self.check_within(0)

    def recall_unstarted(self, worker: WorkerHandle) -> None:
        """Take back the runs of which no code has been called."""
        for run in list(worker.runs.values()):
            if run is not None and not run.started and self.recall(run):
                self._wake(run)

    def evacuate(self, worker: WorkerHandle) -> None:
        """Move every run that is not in the middle of a step."""
        for run in list(worker.runs.values()):
            if run is not None and run.action is None:
                worker.detach(run)
            elif run is not None and self.recall(run):
                self._wake(run)

    def on_progress(self, worker: WorkerHandle, progress: Progress) -> None:
        worker.note_steps_reached(progress.steps_reached)
        self._take_successes(worker, filter(None, map(worker.take_back, progress.succeeded)))
        for ticket in progress.returned:
            if (run := worker.take_back(ticket)) is not None and run.action is not None:
                self._reply(run, None)
        if worker is self.current and self.available is None:
            self.check_within(0)
        self._on_room()

    def on_step_done(self, worker: WorkerHandle, reply: StepDone) -> None:
        run = worker.take_back(reply.ticket) if reply.hooks_called else worker.runs[reply.ticket]
        if run is not None:
            worker.last_task = run.spec.name
            self._reply(run, reply)

    def on_unfit(self, worker: WorkerHandle, message: Unfit) -> None:
        worker.unfit = message.reason
        if message.reply and (run := worker.runs.get(message.reply.ticket)) is not None:
            run.reply_at_exit = message.reply

    def on_death(self, worker: WorkerHandle, result_for: Callable[[Run], Result]) -> None:
        """Only runs in the middle of a step are cut. The page tells them from the rest."""
        if worker in self.workers:
            self.workers.remove(worker)
        self._long_holds.discard(worker)
        if worker is self.current:
            self.current = None
            self._set_available(None, "the worker was being replaced")
        self.collect_unreported(worker)
        for run in [run for run in worker.runs.values() if run is not None]:
            worker.leave(run)
            if run.action is None:
                continue
            if run.reply_at_exit is not None:
                run.reply, run.reply_at_exit = run.reply_at_exit, None
            elif not worker.page.take_mark(run.ticket):
                result, in_hooks = result_for(run), worker.page.succeeded[run.ticket] < 0
                if in_hooks or run.action == "last hooks":
                    fields = {"task": run.spec.name, "run": run.id, "reason": result.reason}
                    log.error("the last hooks were cut short", **fields)
                run.reply = StepDone(
                    run.ticket, SUCCEEDED if in_hooks else result, hooks_called=True
                )
            run.action = None
            self._wake(run)
        for id in list(worker.requests):
            worker.on_reply(Answer(id, None, "the worker died before it had answered"))

    def check_within(self, seconds: float) -> None:
        if (due := self._clock.monotonic() + seconds) < self._check_at:
            self._clock.cancel(self._check_timer)
            self._check_at, self._check_timer = due, self._clock.call_at(due, self._check_all)

    def _attach(self, run: Run, worker: WorkerHandle) -> None:
        """A worker knows only its own tasks, so the run goes on under that one's definition."""
        task = self._tasks.get(run.spec.name)
        if task is None or (task.spec.program is None) != (run.spec.program is None):
            raise task_gone(run)
        run.spec = task.spec
        worker.attach(run)

    def recall(self, run: Run) -> bool:
        """Take a step back, unless a worker has begun it."""
        if run.action is None:
            return False
        if (worker := run.worker) is None:
            del self._parked[run]
        elif worker.page.take_mark(run.ticket):
            worker.leave(run)
        else:
            return False
        run.action = None
        return True

    def _reply(self, run: Run, reply: StepDone | None) -> None:
        run.action, run.reply, run.reply_at_exit = None, reply, None
        self._resume(run)

    def _take_successes(self, worker: WorkerHandle, runs: Iterable[Run]) -> None:
        started, succeeded = worker.page.started, worker.page.succeeded
        offset_ms = self._clock.wall_offset_ms()
        for run in runs:
            run.started = run.started or started[run.ticket] * 1000 + offset_ms
            run.finished = succeeded[run.ticket] * 1000 + offset_ms
            run.action, run.reply, worker.last_task = None, _PLAIN_SUCCESS, run.spec.name
            self._resume(run)

    def collect_unreported(self, worker: WorkerHandle) -> None:
        """Read from the page what a held or dead worker has had no chance to send."""
        page, offset_ms = worker.page, self._clock.wall_offset_ms()
        worker.note_steps_reached(int(page.numbers[status_page.STEPS_REACHED]))
        done = [run for run in worker.runs.values() if run and page.succeeded[run.ticket] > 0]
        for finished in done:
            worker.leave(finished)
        self._take_successes(worker, done)
        for ticket, run in worker.runs.items():
            if run is not None and not run.started and page.started[ticket]:
                run.started = page.started[ticket] * 1000 + offset_ms

    def _check_all(self) -> None:
        self._check_at = inf
        for worker in [worker for worker in self.workers if worker.pid]:
            self._check(worker)

    def _check(self, worker: WorkerHandle) -> None:
        self._alert_for_long_hold(worker)
        if (holder := worker.holder()) is not None and holder.cancel_reason is not None:
            worker.interrupt(holder, holder.cancel_reason)
        if worker.held_seconds() <= status_page.HELD_SECONDS:
            if worker is self.current and self.available is None:
                self._set_available(worker)
            if worker.runs:
                worker.probe()
                self.check_within(_CHECK_BUSY_SECONDS if worker.backlog else _CHECK_QUIET_SECONDS)
            return
        self.check_within(_CHECK_HELD_SECONDS)
        if worker is self.available:
            self._set_available(None, f"the worker was held by {worker.describe_holder()}")
        self.collect_unreported(worker)
        self.recall_unstarted(worker)

    def _alert_for_long_hold(self, worker: WorkerHandle) -> None:
        if (hold := worker.hold()).seconds < LONG_HOLD_SECONDS:
            self._long_holds.discard(worker)
        elif worker not in self._long_holds:
            self._long_holds.add(worker)
            reason = f"{hold.holder} has held the {hold.loop} for {format_duration(hold.seconds)}"
            task = hold.run.spec.name if hold.run else None
            self._events.emit(Event("worker_held", task, reason))

    def _set_available(self, worker: WorkerHandle | None, why_not: str = "") -> None:
        now, ongoing = self._clock.wall(), self.outage.end == inf
        self.available = worker
        if worker is None:
            self.outage = Outage(why_not, self.outage.start if ongoing else now)
        else:
            self.outage = self.outage._replace(end=now) if ongoing else self.outage
            self._retry_parked()
            for listener in self.on_available:
                listener()

    def _retry_parked(self) -> None:
        parked, self._parked = self._parked, {}
        for run in parked:
            run.action = None
            self._wake(run)
        self._clock.soon(self._on_room)
