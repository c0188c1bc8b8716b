"""The life of a run, in a greenlet of its own: admission, attempts, hooks, and its record."""

from collections.abc import Callable, Mapping
from functools import partial

import click

from nexrun.engine.admission import UNREACHABLE, Admission, call_hook
from nexrun.engine.events import Event, Events
from nexrun.engine.locks import Locks
from nexrun.engine.settings import Limits
from nexrun.ledger import controls
from nexrun.ledger.journal import Journal
from nexrun.runners import capture
from nexrun.runners.command import invoke
from nexrun.runners.guard import Cancelled, cancel, guarded, wait_for_turn
from nexrun.runners.isolated import Isolation
from nexrun.runners.process import Pipe, run_program
from nexrun.runners.run import Run, active_run
from nexrun.runners.verdict import is_one_of, verdict_on
from nexrun.system.tracebacks import full_text
from nexrun.tasks.task import Hook, Policy
from nexrun.tasks.work import Call, Command, Shell
from nexrun.text import storable
from nexrun.timers.clock import Clock, Waiter
from nexrun.timers.user_timers import name_of
from nexrun.triggers.durations import format_duration

_SAVE_OUTPUT_EVERY = 0.5
_ATTEMPTS_KEPT = 50


class Executor:
    def __init__(
        self,
        clock: Clock,
        journal: Journal,
        events: Events,
        locks: Locks,
        limits: Limits,
        commands: Mapping[str, click.Command],
        isolation: Isolation,
    ) -> None:
        self.clock = clock
        self.runs: dict[Run, None] = {}
        self.admission = Admission(clock, journal, locks, limits, self.kill)
        self.isolation = isolation
        self.may_start: Callable[[Run], bool] | None = None
        self._journal = journal
        self._events = events
        self._commands = commands
        self._unsaved: list[Run] = []

    def start(self, run: Run) -> None:
        self.runs[run] = None
        self.clock.spawn(self._live, run)

    def find(self, id: int) -> Run | None:
        return next((run for run in self.runs if run.id == id), None)

    def kill(self, id: int, reason: str) -> None:
        """Cancel a run, in whichever process it is."""
        if (run := self.find(id)) is not None:
            cancel(run, reason)
        else:
            self._journal.post(lambda tx: controls.order_kill(tx.db, id, reason))

    def has_news(self, run: Run) -> None:
        if not self._unsaved:
            self.clock.call_later(_SAVE_OUTPUT_EVERY, self._save_output)
        self._unsaved.append(run)

    def abandon(self, run: Run, error: BaseException) -> None:
        def conclude() -> None:
            active_run.set(run)
            if run.outcome == "running":
                self._judge(run, error)
                run.reason = f"{run.reason}; its code could not be ended, and was set aside"
                self._call_last_hooks(run, run.account.task.policy)
            self._finish(run)

        self.clock.spawn(conclude)

    def _live(self, run: Run) -> None:
        active_run.set(run)
        policy = run.account.task.policy
        try:
            refusal = self.admission.admit(run)
            if refusal is None and self.may_start is not None and not self.may_start(run):
                refusal = UNREACHABLE
            if refusal is None:
                self._perform(run, policy)
            else:
                run.outcome, run.reason = "skipped", refusal
        except BaseException as error:
            self._judge(run, error)
        if run.started and (policy.after or policy.on_success or policy.on_failure):
            self._call_last_hooks(run, policy)
        self._finish(run)

    def _perform(self, run: Run, policy: Policy) -> None:
        if run.stopping is not None:
            raise Cancelled(run.stopping)
        run.started = run.started or self.clock.wall()
        if self._events.listeners["run_started"]:
            self._events.emit(Event("run_started", run.task, None, run))
        for hook in policy.before:
            self.call_hook(run, hook)
        while True:
            try:
                self.attempt(run, policy.timeout)
            except BaseException as error:
                if not self._retry(run, policy, error):
                    raise
            else:
                run.outcome = "succeeded"
                return

    def call_hook(self, run: Run, hook: Hook) -> None:
        call_hook(run, hook)

    def attempt(self, run: Run, timeout: float | None) -> None:
        task = run.account.task
        if task.policy.isolated and type(task.work) is not Shell:
            guarded(run, timeout, self.isolation.run, (run,))
        else:
            self.work(run, timeout)

    def work(self, run: Run, timeout: float | None) -> None:
        work = run.account.task.work
        if type(work) is Shell:
            take = partial(capture.printed, run, "stdout")
            guarded(run, timeout, lambda: run_program(work, Pipe(take)))
        elif type(work) is Call:
            guarded(run, timeout, work.fn, work.args, work.kwargs)
        elif type(work) is Command:
            guarded(run, timeout, invoke, (self._commands, work.argv))

    def _retry(self, run: Run, policy: Policy, error: BaseException) -> bool:
        """Wait for the next attempt, if there is to be one."""
        retry = policy.retry
        if retry is None or run.attempt > retry.times or not is_one_of(error, retry.on):
            return False
        outcome, reason, traceback = verdict_on(error)
        if outcome not in ("failed", "timed_out") or run.stopping is not None:
            return False
        past = {"attempt": run.attempt, "outcome": outcome, "reason": storable(reason or "")}
        run.attempts = [*run.attempts[1 - _ATTEMPTS_KEPT :], past]
        run.traceback = run.traceback or traceback
        delay = retry.delay(run.attempt)
        fields = {"attempt": run.attempt, "reason": reason, "retry_in": format_duration(delay)}
        capture.logged(run, "warning", "attempt failed", fields)
        self._journal.progress(run)
        self.admission.leave(run)
        try:
            wait_for_turn(run, Waiter(self.clock), delay, self.clock.monotonic() + delay)
        except Cancelled as stop:
            raise Cancelled(f"{stop}; attempt {run.attempt} {outcome}: {reason}") from None
        run.attempt += 1
        run.traceback = ""
        self.admission.enter(run)
        self._journal.progress(run)
        return True

    def _judge(self, run: Run, error: BaseException) -> None:
        run.outcome, run.reason, traceback = verdict_on(error)
        run.traceback = run.traceback or traceback
        run.error = None if run.outcome == "succeeded" else error

    def _call_last_hooks(self, run: Run, policy: Policy) -> None:
        by_outcome = {
            "succeeded": policy.on_success,
            "failed": policy.on_failure,
            "timed_out": policy.on_failure,
        }
        for hook in by_outcome.get(run.outcome, ()) + policy.after:
            try:
                self.call_hook(run, hook)
            except BaseException as error:
                fields = {"hook": name_of(hook.fn), "exception": full_text(error)}
                capture.logged(run, "error", "hook failed", fields)

    def _finish(self, run: Run) -> None:
        if run.output is not None:
            capture.flush(run)
        run.finished = self.clock.wall()
        self._journal.finish(run)
        self.admission.release(run)
        del self.runs[run]
        self._events.emit(Event("run_finished", run.account.task.name, run.reason, run))
        for fn in run.when_done:
            fn()

    def _save_output(self) -> None:
        runs, self._unsaved = self._unsaved, []
        for run in runs:
            if run.finished is None:
                run.unsaved = False
                self._journal.progress(run)
