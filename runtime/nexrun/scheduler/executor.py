"""The life of a run, from its claim to its record: admission, attempts, retries and hooks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf

from nexrun.config import Limits
from nexrun.ledger import controls
from nexrun.ledger.models import TaskState
from nexrun.output import RunOutput
from nexrun.protocol.messages import (
    Action,
    Printed,
    Result,
    Started,
    StepDone,
)
from nexrun.scheduler.admission import Admission
from nexrun.scheduler.dispatcher import Dispatcher
from nexrun.scheduler.events import Event, Events
from nexrun.scheduler.isolated_pool import IsolatedPool
from nexrun.scheduler.lease import Lease
from nexrun.scheduler.process_runs import ProcessRuns
from nexrun.scheduler.run import Coroutine, Run, RunEnded, Source, wait
from nexrun.scheduler.run_queue import RunQueue
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.scheduler.writer import LedgerWriter
from nexrun.system.hostlocks import HostLocks
from nexrun.system.tracebacks import full_text, summary
from nexrun.tasks.task import LAST_HOOKS
from nexrun.text import storable
from nexrun.timers.clock import Clock
from nexrun.triggers.durations import format_duration

MAX_LATENESS_MS = 250
"""A slot that is later than this falls under the catch-up rule."""
_SAVE_OUTPUT_SECONDS = 0.25
_MAX_ATTEMPTS_KEPT = 50


class Executor:
    """`app` is what an isolated run loads, and `state_dir` where it finds the cache."""

    def __init__(
        self,
        clock: Clock,
        writer: LedgerWriter,
        events: Events,
        tasks: Mapping[str, TaskState],
        host: HostLocks | None,
        lease: Lease,
        limits: Limits,
        app: str | None,
        state_dir: str,
    ) -> None:
        self.runs: dict[Run, None] = {}
        self.admission = Admission(clock, writer, host, lease, limits, self._wake, self.kill)
        self.dispatcher = Dispatcher(
            clock, events, tasks, self._resume, self._wake, lambda: self.queue.advance()
        )
        self.queue = RunQueue(clock, self.admission, self.dispatcher, self._begin)
        self.isolated = IsolatedPool(clock, self.admission, app, state_dir)
        self._processes = ProcessRuns(clock, self.isolated, self._wake, self._note_start)
        self._clock = clock
        self._writer = writer
        self._events = events
        self._tasks = tasks
        self._unsaved: dict[Run, None] = {}

    def submit(self, runs: Sequence[Run], at: float = 0.0) -> None:
        """Take claimed runs, which are due at that monotonic time."""
        self.runs.update(dict.fromkeys(runs))
        if at > self._clock.monotonic():
            self.queue.send_ahead(runs, at)
            if rest := [run for run in runs if run.life is None]:
                self._clock.call_at(at, self._on_due, rest)
        else:
            self._on_due(runs)

    def find(self, id: int) -> Run | None:
        return next((run for run in self.runs if run.id == id), None)

    def kill(self, id: int, reason: str) -> None:
        """Cancel a run, on whichever node it is."""
        if (run := self.find(id)) is not None:
            self.cancel(run, reason)
        else:
            self._writer.submit(lambda tx: controls.request_kill(tx.db, id, reason))

    def cancel(self, run: Run, reason: str) -> None:
        if run.cancel_reason is None and run in self.runs:
            run.cancel_reason, run.cancelled_at = reason, self._clock.monotonic()
            if run.life is None:
                self._clock.soon(self._begin, run)
            elif run.action is not None:
                self.dispatcher.cancel(run, reason)
            else:
                self._wake(run)

    def on_started(self, worker: WorkerHandle, message: Started) -> None:
        if (run := worker.runs[message.ticket]) is not None:
            self._note_start(run, worker.page.started[message.ticket])

    def on_printed(self, worker: WorkerHandle, message: Printed) -> None:
        if (run := worker.runs[message.ticket]) is not None:
            self._output_of(run).extend(message.stream, message.text)

    def on_step_done(self, worker: WorkerHandle, reply: StepDone) -> None:
        if (run := worker.runs[reply.ticket]) is not None:
            if reply.output is not None:
                self._output_of(run).extend("stdout", reply.output)
            if not run.started and (started := worker.page.started[reply.ticket]):
                self._note_start(run, started)
        self.dispatcher.on_step_done(worker, reply)

    def _on_due(self, runs: Sequence[Run]) -> None:
        if runs[0].spec.starts_in_worker:  # as do the others, since they were claimed together
            self.queue.add(runs)
        else:
            for run in runs:
                self._clock.soon(self._begin, run)

    def _begin(self, run: Run) -> None:
        if run.life is None:
            run.life = self._live(run)
            self._resume(run)

    def _wake(self, run: Run) -> None:
        self._clock.soon(self._resume, run)

    def _resume(self, run: Run) -> None:
        """Take the run on to its next wait."""
        if run.timer:
            self._clock.cancel(run.timer)
            run.timer = 0
        if run.life is not None and (seconds := next(run.life, inf)) < inf:
            run.timer = self._clock.call_later(seconds, self._resume, run)

    def _live(self, run: Run) -> Coroutine[None]:
        """All that happens to a run, in order. docs/architecture.md has it as a table of states."""
        try:
            reply = yield from self._admit_and_attempt(run)
            result, hooks_called = reply.result, reply.hooks_called
            assert result is not None
        except RunEnded as ended:
            result, hooks_called = ended.result, False
        except Exception as bug:  # or the run would keep its locks for good
            result = Result("failed", f"a bug in nexrun: {summary(bug)}", full_text(bug))
            hooks_called = False
        if not hooks_called:
            kinds = LAST_HOOKS.get(result.outcome, ()) if run.started else ()
            if not run.spec.hooks.isdisjoint(kinds):
                self.admission.leave_places(run)  # the worker may be held, or away
                with suppress(RunEnded):  # no worker has those hooks any more
                    yield from self._step(run, "last hooks", result)
            if run.worker is not None:
                run.worker.detach(run)
        self._finish(run, result)

    def _admit_and_attempt(self, run: Run) -> Coroutine[StepDone]:
        admission = self.admission
        if (task := self._tasks.get(run.spec.name)) is not None:
            run.spec = task.spec  # a reload may have come since the claim
        elif run.cancel_reason is None:
            raise RunEnded("skipped", "its task is no longer defined")
        self._check_still_wanted(run)
        admission.admit(run)
        if "filters" in run.spec.hooks and run.source is not Source.MANUAL:
            reply = yield from self._step(run, "filters")
            if reply.result is not None:
                return reply
        if run.spec.policy.overlap or run.spec.policy.locks:
            yield from admission.take_locks(run)
        while True:
            yield from admission.take_places(run)
            if run.spec.program is None:
                reply = yield from self._step(run, "attempt")
            else:
                reply = yield from self._attempt_in_child(run)
            if run.spec.policy.retry is None or not _can_retry(run, reply):
                return reply
            assert reply.result is not None
            yield from self._wait_to_retry(run, reply.result)

    def _step(self, run: Run, action: Action, result: Result | None = None) -> Coroutine[StepDone]:
        """Have a worker do one step, however many workers that takes."""
        while True:
            if result is None and run.cancel_reason is not None:
                raise RunEnded("cancelled", run.cancel_reason)
            self.dispatcher.send(run, action, result)
            while run.action is not None:
                yield inf
            if run.reply is not None:
                return run.reply
            if not run.started:
                self._check_still_wanted(run)
                if reason := self.admission.skip_reason(run):
                    raise RunEnded("skipped", reason)

    def _check_still_wanted(self, run: Run) -> None:
        """A slot that has waited for a worker falls under its task's catch-up rule."""
        if run.cancel_reason is not None:
            raise RunEnded("cancelled", run.cancel_reason)
        outage = self.dispatcher.outage
        if outage.end > run.slot and run.source is Source.SCHEDULE and run.spec.starts_in_worker:
            waited_ms = min(outage.end, self._clock.wall()) - max(outage.start, run.slot)
            if waited_ms > max(run.spec.policy.catch_up * 1000, MAX_LATENESS_MS):
                raise RunEnded("missed", outage.reason)

    def _attempt_in_child(self, run: Run) -> Coroutine[StepDone]:
        """A shell or isolated run needs a worker only for its hooks."""
        if "before" in run.spec.hooks and (not run.started or run.worker is None):
            reply = yield from self._step(run, "before")
            if reply.result is not None:
                return reply
        elif run.spec.hooks - {"filters"} and not run.started:
            self.dispatcher.pin_hooks(run)
        if run.cancel_reason is not None:
            raise RunEnded("cancelled", run.cancel_reason)
        environment = self.isolated.environment if run.worker is None else run.worker.environment
        result = yield from self._processes.attempt(run, environment, partial(self._output_of, run))
        return StepDone(0, result)

    def _wait_to_retry(self, run: Run, failure: Result) -> Coroutine[None]:
        """The run keeps its locks, and gives up its places."""
        retry, clock = run.spec.policy.retry, self._clock
        assert retry is not None
        past = {"attempt": run.attempt, "outcome": failure.outcome}
        past["reason"] = storable(failure.reason or "")
        run.attempts = [*run.attempts[1 - _MAX_ATTEMPTS_KEPT :], past]
        run.traceback = failure.traceback
        delay = 0.0 if failure.outcome == "interrupted" else retry.delay(run.attempt)
        if backoff := self.admission.backoffs.get(run.spec.name):
            delay = max(delay, backoff.until - clock.monotonic())
        fields = {"attempt": run.attempt, "reason": failure.reason}
        fields["retry_in"] = format_duration(delay)
        self._output_of(run).logged("warning", "attempt failed", fields)
        self._writer.save_progress(run)
        self.admission.leave_places(run)
        due = clock.monotonic() + delay
        try:
            while (left := due - clock.monotonic()) > 1e-6:
                yield from wait(run, left, until=due)
        except RunEnded as ended:
            why = f"{ended.result.reason}; attempt {run.attempt} {failure.outcome}"
            raise RunEnded("cancelled", f"{why}: {failure.reason}") from None
        run.attempt += 1
        run.traceback = ""
        self._writer.save_progress(run)

    def _note_start(self, run: Run, monotonic: float) -> None:
        run.started = run.started or monotonic * 1000 + self._clock.wall_offset_ms()
        if not run.start_reported:  # each worker that it meets says so anew
            run.start_reported = True
            self._events.emit(Event("run_started", run.spec.name, None, run))

    def _finish(self, run: Run, result: Result) -> None:
        run.result, run.outcome, run.reason = result, result.outcome, result.reason
        if result.traceback:
            run.traceback = result.traceback
        if run.output is not None:
            run.output.flush()
        run.finished = run.finished or self._clock.wall()
        self._writer.finish(run)
        self.admission.release(run)
        del self.runs[run]
        self._events.emit(Event("run_finished", run.spec.name, run.reason, run))
        for fn in run.on_finish:
            fn()

    def _output_of(self, run: Run) -> RunOutput:
        if run.output is None:
            run.output = RunOutput(partial(_tags, run), partial(self._on_output, run))
        return run.output

    def _on_output(self, run: Run, stream: str, text: str) -> None:
        if run.on_output is not None:
            run.on_output(stream, text)
        if not self._unsaved:
            self._clock.call_later(_SAVE_OUTPUT_SECONDS, self._save_output)
        self._unsaved[run] = None

    def _save_output(self) -> None:
        runs, self._unsaved = self._unsaved, {}
        for run in runs:
            if run.finished is None:
                self._writer.save_progress(run)


def _can_retry(run: Run, reply: StepDone) -> bool:
    retry, result = run.spec.policy.retry, reply.result
    if not (retry and result and run.started) or run.attempt > retry.times or run.cancel_reason:
        return False
    if result.outcome == "interrupted":
        return True
    failed = result.outcome in ("failed", "timed_out") and not reply.hooks_called
    return failed and not set(retry.on).isdisjoint(result.error_types)


def _tags(run: Run) -> dict[str, object]:
    return {"task": run.spec.name, "run": run.id}
