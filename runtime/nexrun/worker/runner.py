"""Doing the steps that the scheduler sends. Each run has one greenlet for all of its steps."""

from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

from nexrun.output import Excerpt
from nexrun.protocol.messages import (
    SUCCEEDED,
    Action,
    Printed,
    Progress,
    Result,
    Started,
    StartRuns,
    Step,
    StepDone,
    ToScheduler,
    Unfit,
)
from nexrun.protocol.status_page import IN_HOOKS, STEPS_REACHED, StatusPage
from nexrun.registry import Registry
from nexrun.system.tracebacks import full_text
from nexrun.tasks.task import LAST_HOOKS, Hook, Task
from nexrun.tasks.work import Shell
from nexrun.timers.clock import Clock, Waiter
from nexrun.timers.user_timers import name_of
from nexrun.triggers.zones import stored_zone
from nexrun.worker import capture
from nexrun.worker.abandoned import AbandonedCode
from nexrun.worker.attempt import call_for
from nexrun.worker.deadlines import call_in_scope, cancel
from nexrun.worker.environment import SharedEnvironment
from nexrun.worker.event_hooks import EventHooks
from nexrun.worker.garbage import Collector, clear_frames
from nexrun.worker.outcome import error_for, result_of
from nexrun.worker.run import RunContext, active_run, after_each_step
from nexrun.worker.watchdog import Watchdog

_SEND_OUTPUT_SECONDS = 0.25
_REPORT_EVERY_STEPS, _REPORT_GAP_SECONDS = 128, 0.002


class WorkerRun(RunContext):
    task: Task
    action: Action | None = "attempt"
    """Its next step. None once the scheduler has detached it."""
    result: Result | None = None
    started = followed = False
    epoch = 0
    """The collector's, when its code was first called."""
    waiter: Waiter | None = None


class Runner:
    """`watched` turns on the watchdog, which needs the main thread and a real clock."""

    def __init__(
        self,
        app: Registry,
        clock: Clock,
        send: Callable[[ToScheduler], object],
        page: StatusPage,
        watched: bool,
    ) -> None:
        self.clock = clock
        self.runs: dict[int, WorkerRun] = {}
        self.watchdog = Watchdog(page, self.runs) if watched else None
        self.exits_after_run = self.threads_left = False
        self.collector = Collector(clock)
        self.environment = SharedEnvironment(send)
        self.event_hooks = EventHooks(app, self)
        self._app = app
        self._send = send
        self._page = page
        self._steps_reached, self._next_report_at = 0, 0.0
        self._succeeded: list[int] = []
        self._returned: list[int] = []
        self._report_due = self._orphaned = False
        self._unsent_output: dict[WorkerRun, None] = {}
        self._abandoned_code = AbandonedCode(clock, self.runs, send)

    def on_start_runs(self, message: StartRuns) -> None:
        found = [self._run_for(*fields, "attempt") for fields in message.runs]
        runs = [run for run in found if run is not None]
        for run in runs if message.entries else ():
            if (entry := message.entries.get(run.ticket)) is not None:
                run.key, run.arguments, zone = entry
                run.zone = stored_zone(zone) if zone else run.zone
        if message.at > self.clock.monotonic():
            self.clock.call_at(message.at, self._proceed, *runs)
        else:
            self._proceed(*runs)

    def on_step(self, step: Step) -> None:
        info = step.run
        if (run := self._run_for(step.ticket, info.task, info.id, info.slot, step.action)) is None:
            return
        run.update(info)
        run.followed = step.followed
        if step.result is not None and step.result != run.result:
            run.result, run.error = step.result, error_for(step.result, run.task.policy.timeout)
        if step.action != "attach":
            self._proceed(run)

    def on_cancel(self, ticket: int, reason: str) -> None:
        if (run := self.runs.get(ticket)) is not None:
            cancel(run, reason)

    def on_detach(self, ticket: int) -> None:
        if (run := self.runs.get(ticket)) is not None and run.waiter is not None:
            run.action = None
            run.waiter.wake()
        else:
            self._give_back(ticket)

    def cancel_all(self, reason: str) -> None:
        """The scheduler is gone: end the steps that have begun, and begin no other."""
        for ticket, run in list(self.runs.items()):
            if run.waiter is not None or run.action == "attach":
                self.on_detach(ticket)
            elif not self._page.take_mark(ticket):
                cancel(run, reason)
        self._orphaned = True

    def on_output(self, run: WorkerRun, stream: str, text: str) -> None:
        if run.ended or run.output is None:
            return
        if run.followed:
            run.output.take()
            self._send(Printed(run.ticket, stream, Excerpt(text)))
            return
        if not self._unsent_output:
            self.clock.call_later(_SEND_OUTPUT_SECONDS, self._send_output)
        self._unsent_output[run] = None

    def abandon(self, run: WorkerRun, error: BaseException, stack: str) -> None:
        def conclude() -> None:
            active_run.set(run)
            if run.outcome == "running":
                result, run.error = result_of(error), error
                reason = f"{result.reason}; its code could not be ended, and was abandoned"
                self._call_last_hooks(run, result._replace(reason=reason, traceback=stack))
            self._finish(run)
            self._after_failure(run)

        self.clock.spawn(conclude)

    def on_threads_left(self, run: WorkerRun, error: BaseException) -> bool:
        reason = f"threads of run {run.id} of {run.name!r} go on, though it was cut"
        in_last_hooks, self.threads_left = run.outcome != "running", True
        reply = StepDone(
            run.ticket, run.result if in_last_hooks else result_of(error), in_last_hooks
        )
        self._send(Unfit(reason, reply))
        return not self.exits_after_run

    def can_attempt(self, task: Task) -> bool:
        return not (task.policy.isolated or isinstance(task.work, Shell))

    def attempt(self, run: WorkerRun) -> None:
        fn, args, kwargs = call_for(self._app, run, run.task.work)
        call_in_scope(run, run.task.policy.timeout, fn, args, kwargs)

    def call_hook(self, run: WorkerRun, hook: Hook) -> Any:
        before = self.environment.snapshot()
        try:
            args = (run.public(),) if hook.takes_run else ()
            return call_in_scope(run, run.task.policy.timeout, hook.fn, args)
        finally:
            self.environment.share_changes(before)

    def spawn(self, run: WorkerRun) -> None:
        self.clock.spawn(self._live, run)

    def _run_for(
        self, ticket: int, name: str, id: int, slot: int, action: Action
    ) -> WorkerRun | None:
        """None if the task has just been removed or changed, of which the scheduler will hear."""
        if (run := self.runs.get(ticket)) is not None:
            run.action = action
            return run
        task = self._app.tasks.get(name)
        if task is None or (action == "attempt" and not self.can_attempt(task)):
            if action != "attach":
                self._steps_reached += 1
                self._give_back(ticket)
            return None
        run = self.runs[ticket] = WorkerRun(self, name, task.timing.zone, id, slot)
        run.ticket, run.task, run.action = ticket, task, action
        return run

    def _proceed(self, *runs: WorkerRun) -> None:
        for run in runs:
            if run.waiter is None:
                self.spawn(run)
            else:
                run.waiter.wake()

    def _live(self, run: WorkerRun) -> None:
        active_run.set(run)
        run.epoch = run.epoch or self.collector.epoch
        while run.action is not None and self._take_step(run):
            over = self._do_step(run)
            if self.watchdog is not None:
                for clean_up in after_each_step:
                    clean_up(run)
                if run.error is not None:
                    self._after_failure(run)
            if over:
                return self._finish(run)
            if self._orphaned:
                break
            self._send(StepDone(run.ticket, run.result, False, self._take_output(run)))
            run.waiter = waiter = Waiter(self.clock)
            with suppress(BaseException):  # such as a `gevent.Timeout` that the job left running
                waiter.wait()
            run.waiter = None
            if not waiter.woken:
                return None  # and its next step gets a new greenlet
        return self._give_back(run.ticket)

    def _take_step(self, run: WorkerRun) -> bool:
        """Take the run's mark, before any of its code. False if the scheduler has recalled it."""
        if not self._steps_reached % _REPORT_EVERY_STEPS:
            self._report()  # so that more is sent before these run out
        self._steps_reached = self._page.numbers[STEPS_REACHED] = self._steps_reached + 1
        if not self._report_due:
            self._report_soon()
        return self._page.take_mark(run.ticket)

    def _do_step(self, run: WorkerRun) -> bool:
        """Returns whether the run is over. If not, `run.result` is an attempt's failure, or None.

        The scheduler must be able to tell how an attempt ended before any last hook is called,
        or a death during the hooks would have finished work done again. A failure goes to it as
        a message. A success is only noted on the page, which saves the round trip.
        """
        task, action, attempted = run.task, run.action, False
        try:
            if action == "last hooks":
                assert run.result is not None
                run.started, result = True, run.result
            elif action == "filters":
                if (reason := self._ask_filters(run)) is None:
                    return False
                result = Result("skipped", reason)
            else:
                if not run.started:
                    self._note_start(run)
                    for hook in task.hooks.before:
                        self.call_hook(run, hook)
                if action == "before":
                    return False
                attempted, run.error = True, None
                self.attempt(run)
                result = SUCCEEDED
        except BaseException as error:
            result = run.result = result_of(error)
            run.error = None if result is SUCCEEDED else error
            if result.outcome in ("failed", "timed_out"):
                self._tell_app(run, f"task {run.name!r} failed", error)
            if self.watchdog is not None:
                clear_frames(error)
            if result is SUCCEEDED and not run.started:
                result = Result("skipped", "a filter called sys.exit()")
            if result.outcome in ("failed", "timed_out") and not run.started:
                self._note_start(run)  # a filter's failure is one like any other
            # Only the scheduler knows whether a cancelled run was killed, or cut by a stop.
            failed = attempted and result.outcome in ("failed", "timed_out")
            if (failed or result.outcome == "cancelled") and (
                task.policy.retry or task.hooks.on_failure or task.hooks.after
            ):
                return False
        self._call_last_hooks(run, result)
        return True

    def _tell_app(self, run: WorkerRun, event: str, error: BaseException) -> None:
        """A handler may wait, as one that sends mail does, so it has a deadline as a hook has."""
        if self.watchdog is not None:
            with suppress(BaseException):
                call_in_scope(run, run.task.policy.timeout, capture.tell_app, (event, error))

    def _after_failure(self, run: WorkerRun) -> None:
        """At once, since a retry or the next run may need the lock that it has left."""
        if self.watchdog is not None:
            self.collector.oldest_ended = min(self.collector.oldest_ended, run.epoch)
            self.collector.collect(after_failure=True)
            self._abandoned_code.check()

    def _ask_filters(self, run: WorkerRun) -> str | None:
        for hook, wanted in run.task.hooks.filters:
            if bool(self.call_hook(run, hook)) != wanted:
                return f"{'when' if wanted else 'skip'}({name_of(hook.fn)}) returned {not wanted}"
        return None

    def _note_start(self, run: WorkerRun) -> None:
        run.started, self._page.started[run.ticket] = True, self.clock.monotonic()
        if run.task.policy.pings or self._app.event_hooks:
            self._send(Started(run.ticket))

    def _call_last_hooks(self, run: WorkerRun, result: Result) -> None:
        run.result, run.outcome, run.reason = result, result.outcome, result.reason
        hooks = run.task.hooks
        if not (run.started and (hooks.after or hooks.on_success or hooks.on_failure)):
            return
        if self._orphaned:  # it counts as interrupted, and may be tried again
            return
        if result is SUCCEEDED:
            self._page.succeeded[run.ticket] = IN_HOOKS
        for kind in LAST_HOOKS.get(result.outcome, ()):
            for hook in getattr(hooks, kind):
                try:
                    self.call_hook(run, hook)
                except BaseException as error:
                    fields = {"hook": name_of(hook.fn), "exception": full_text(error)}
                    run.own_output().logged("error", "hook failed", fields)
                    self._tell_app(run, f"a hook of task {run.name!r} failed", error)

    def _finish(self, run: WorkerRun) -> None:
        """Its result leaves the process before any other code runs, which may hold or crash it."""
        ticket = run.ticket
        if run.output is None and run.result is SUCCEEDED:
            self._page.succeeded[ticket] = self.clock.monotonic()
            self._succeeded.append(ticket)
            if not self._report_due:
                self._report_soon()
        else:
            if run.output is not None:
                run.output.flush()
            self._send(StepDone(ticket, run.result, True, self._take_output(run)))
            self.event_hooks.keep_error(run)
        del self.runs[ticket]
        self._let_go(run)

    def _let_go(self, run: WorkerRun) -> None:
        run.ended, collector = True, self.collector
        if run.epoch < collector.oldest_ended and self.watchdog is not None:
            if collector.oldest_ended == inf:
                self.clock.spawn(collector.collect)  # after the runs that are ready to start
            collector.oldest_ended = run.epoch

    def _give_back(self, ticket: int) -> None:
        if (run := self.runs.pop(ticket, None)) is not None:
            if run.output is not None:
                run.output.flush()
            if run.epoch:
                self._let_go(run)
            run.ended = True
        self._returned.append(ticket)
        if not self._report_due:
            self._report_soon()

    def _report_soon(self) -> None:
        """Runs that end one by one share a message, since each wakes the scheduler."""
        self._report_due = True
        if self.watchdog is not None and self.clock.monotonic() < self._next_report_at:
            self.clock.call_at(self._next_report_at, self._report)
        else:
            self.clock.soon(self._report)

    def _report(self) -> None:
        if self._report_due:
            progress = Progress(self._steps_reached, self._succeeded, self._returned)
            self._report_due, self._succeeded, self._returned = False, [], []
            self._next_report_at = self.clock.monotonic() + _REPORT_GAP_SECONDS
            self._send(progress)

    def _take_output(self, run: WorkerRun) -> Excerpt | None:
        self._unsent_output.pop(run, None)
        return run.output.take() if run.output else None

    def _send_output(self) -> None:
        for run in list(self._unsent_output):
            if (text := self._take_output(run)) is not None and not run.ended:
                self._send(Printed(run.ticket, "stdout", text))
