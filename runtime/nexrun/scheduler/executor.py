"""The life of a run, from its claim to its record: admission, attempts, retries and hooks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf

from nexrun.config import Limits
from nexrun.ledger import controls
from nexrun.ledger.models import MANUAL, TaskState
from nexrun.ledger.waits import TASK_GONE, Adopted
from nexrun.output import RunOutput
from nexrun.protocol.messages import (
    Action,
    Printed,
    Result,
    Started,
    StepDone,
)
from nexrun.scheduler import retries
from nexrun.scheduler.admission import Admission
from nexrun.scheduler.dispatcher import Dispatcher
from nexrun.scheduler.entry_runs import EntryRuns
from nexrun.scheduler.events import Event, Events
from nexrun.scheduler.isolated_pool import IsolatedPool
from nexrun.scheduler.lease import Lease
from nexrun.scheduler.process_runs import ProcessRuns
from nexrun.scheduler.run import (
    Coroutine,
    Run,
    RunEnded,
    RunReleased,
    Source,
    raise_if_cancelled,
    task_gone,
    wait,
)
from nexrun.scheduler.run_queue import RunQueue
from nexrun.scheduler.waits import Waits
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.scheduler.writer import LedgerWriter
from nexrun.system.hostlocks import HostLocks
from nexrun.system.logs import log
from nexrun.system.tracebacks import full_text, summary
from nexrun.tasks.task import LAST_HOOKS
from nexrun.timers.clock import Clock
from nexrun.triggers.durations import format_duration

MAX_LATENESS_MS = 250
"""A slot that is later than this falls under the catch-up rule."""
_SAVE_OUTPUT_SECONDS = 0.25


class Executor:
    """`state_dir` is where an isolated run finds the cache."""

    def __init__(
        self,
        clock: Clock,
        writer: LedgerWriter,
        events: Events,
        tasks: Mapping[str, TaskState],
        host: HostLocks | None,
        lease: Lease,
        limits: Limits,
        state_dir: str,
    ) -> None:
        self.runs: dict[Run, None] = {}
        self.admission = Admission(clock, writer, host, lease, limits, self._wake, self.kill)
        self.dispatcher = Dispatcher(
            clock, events, tasks, self._resume, self._wake, lambda: self.queue.advance()
        )
        self._waits = Waits(clock, writer, self.dispatcher, self.runs, self._wake)
        self.queue = RunQueue(
            clock, self.admission, self.dispatcher, self._begin, self._waits.confirming
        )
        self.entry_runs = EntryRuns(clock, self.admission, self.dispatcher, self.cancel)
        self.draining = False
        self._reloads = 0
        self._catching_up: dict[str, Run] = {}  # by task, the last adopted slot of `every=True`
        self.isolated = IsolatedPool(clock, self.admission, state_dir)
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

    def adopt(self, adopted: Adopted) -> None:
        """Go on with a released run. One that has started takes its locks again at once."""
        record, policy = adopted.record, adopted.record.task.spec.policy
        vars(run := Run(record.task, record.slot)).update(vars(record))
        if adopted.output:
            self._output_of(run).add("stdout", adopted.output)
        self.runs[run], now = None, self._clock.wall()
        if run.entry is not None:
            self.entry_runs.add(run.spec.name, [run])
        if run.started:
            run.source, run.start_reported = Source.RECOVERY, True
            self._begin(run)
        elif run.entry is not None and not run.entry.schedule:
            run.source = Source.QUEUED
            self._clock.call_later((run.slot + 1 - now) / 1000, self._on_due, [run])
        elif now - max(run.slot, adopted.released) > max(policy.catch_up * 1000, MAX_LATENESS_MS):
            self._finish(run, Result("missed", run.waiting))
        elif adopted.kind == MANUAL:
            run.source = Source.MANUAL
            self._on_due([run])
        else:
            self._start_adopted_slot(run)

    def on_reload(self) -> None:
        """Runs that wait for a retry go on under the new code."""
        self._reloads += 1
        for run in self.runs:
            if run.due is not None:
                self._wake(run)

    def find(self, id: int) -> Run | None:
        return next((run for run in self.runs if run.id == id), None)

    def kill(self, id: int, reason: str) -> None:
        """Cancel a run, on whichever node it is."""
        if (run := self.find(id)) is not None:
            self.cancel(run, reason)
        else:
            self._writer.submit(lambda tx: controls.kill(tx, id, reason))

    def interrupt(self, run: Run, reason: str) -> None:
        """Cancel a run that nobody wants ended: it goes on later if it can, and else has failed."""
        if run.cancel_reason is None:
            self.cancel(run, reason)
            run.interrupted = True

    def cancel(self, run: Run, reason: str) -> None:
        if run.interrupted:  # an operator's kill has the last word
            run.interrupted, run.cancel_reason = False, reason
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

    def _start_adopted_slot(self, run: Run) -> None:
        early, before = max(0.0, (run.slot - self._clock.wall()) / 1000), None
        start = partial(self._clock.call_later, early, self._on_due, [run])
        if run.entry is not None:
            run.source = Source.ENTRY
        elif run.spec.policy.catch_up_every:  # one at a time
            run.source, before = Source.CATCH_UP, self._catching_up.get(run.spec.name)
            self._catching_up[run.spec.name] = run
        if before is not None and before in self.runs:
            before.on_finish += (start,)
        else:
            start()

    def _on_due(self, runs: Sequence[Run]) -> None:
        if runs[0].spec.starts_in_worker:  # as do the others, since they were claimed together
            self.queue.add(runs)
            if self.dispatcher.available is None:
                self._waits.store_soon()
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
        if run.waits_for is not None and run.waits_for != run.waiting:
            self._waits.store_soon()

    def _live(self, run: Run) -> Coroutine[None]:
        """All that happens to a run, in order. docs/architecture.md has it as a table of states."""
        try:
            reply = yield from self._admit_and_attempt(run)
            result, hooks_called = reply.result, reply.hooks_called
            assert result is not None
        except RunReleased as released:
            return self._release(run, str(released))
        except RunEnded as ended:
            result, hooks_called = ended.result, False
        except Exception as bug:  # or the run would keep its locks for good
            result = Result("failed", f"a bug in nexrun: {summary(bug)}", full_text(bug))
            hooks_called = False
        if not hooks_called:
            kinds = LAST_HOOKS.get(result.outcome, ()) if run.started else ()
            if not run.spec.hooks.isdisjoint(kinds):
                self.admission.leave_places(run)  # the worker may be held, or away
                with suppress(RunEnded, RunReleased):  # no worker has those hooks any more
                    yield from self._step(run, "last hooks", result)
            if run.worker is not None:
                run.worker.detach(run)
        return self._finish(run, result)

    def _admit_and_attempt(self, run: Run) -> Coroutine[StepDone]:
        admission = self.admission
        if (task := self._tasks.get(run.spec.name)) is not None:
            run.spec, run.reloads = task.spec, self._reloads  # one may have come since the claim
        elif run.cancel_reason is None:
            raise task_gone(run)
        self._check_still_wanted(run)
        if run.entry is None:
            admission.admit(run)
        else:
            yield from admission.admit_entry(run)
        if "filters" in run.spec.hooks and run.source is not Source.MANUAL and not run.started:
            reply = yield from self._step(run, "filters")
            if reply.result is not None:
                return _as_cut(run, reply)
        if run.spec.policy.overlap or run.spec.policy.locks:
            yield from admission.take_locks(run)
        while True:
            if run.due is not None:
                yield from self._wait_to_retry(run)
            if not run.counted:
                yield from admission.take_copy(run)
            yield from admission.take_places(run)
            if run.spec.program is None:
                reply = yield from self._step(run, "attempt")
            else:
                reply = yield from self._attempt_in_child(run)
            if run.cancel_reason is not None:
                reply = _as_cut(run, reply)
            if run.spec.policy.retry is None or not retries.is_due(run, reply):
                return reply
            assert reply.result is not None
            self._plan_retry(run, reply.result)

    def _step(self, run: Run, action: Action, result: Result | None = None) -> Coroutine[StepDone]:
        """Have a worker do one step, however many workers that takes."""
        while True:
            if run.waiting is not None and action in ("before", "attempt"):
                try:
                    yield from self._waits.confirm_start(run)
                finally:
                    self._clock.soon(self.queue.advance)
            if result is None:
                raise_if_cancelled(run)
            self.dispatcher.send(run, action, result)
            while run.action is not None:
                if run.worker is None and result is None:
                    run.waits_for = self._waits.for_worker()
                yield inf
            run.waits_for = None
            # A filter that died with its worker has started nothing, and is asked again.
            if (reply := run.reply) and (run.started or not _is_interrupted(reply.result)):
                return reply
            if not run.started:
                self._check_still_wanted(run)
                if reason := self.admission.skip_reason(run):
                    queued = run.source is Source.QUEUED  # it waits once it is adopted again
                    raise RunReleased(reason) if queued else RunEnded("skipped", reason)

    def _check_still_wanted(self, run: Run) -> None:
        """A slot that has waited for a worker falls under its task's catch-up rule."""
        raise_if_cancelled(run)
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
        if run.waiting is not None:
            yield from self._waits.confirm_start(run)
        raise_if_cancelled(run)
        environment = self.isolated.environment if run.worker is None else run.worker.environment
        result = yield from self._processes.attempt(run, environment, partial(self._output_of, run))
        return StepDone(0, result)

    def _plan_retry(self, run: Run, failure: Result) -> None:
        """The run keeps its locks, and gives up its places."""
        backoff, now = self.admission.backoffs.get(run.spec.name), self._clock.monotonic()
        delay = retries.plan(
            run, failure, self._clock.wall(), backoff.until - now if backoff else 0
        )
        fields = {"attempt": run.attempt, "reason": failure.reason}
        fields["retry_in"] = format_duration(delay)
        self._output_of(run).logged("warning", "attempt failed", fields)
        self._writer.save_progress(run)
        self.admission.leave_places(run)
        if run.entry is not None:  # or a few that fail would hold up all the others
            self.admission.leave_copy(run)
            if run.worker is not None and "before" not in run.spec.hooks:
                run.worker.detach(run)
        if run.interrupted and not self.draining:  # it can go on here, in another worker
            run.interrupted, run.cancel_reason, run.cancelled_at = False, None, inf
            if run.worker is not None:
                run.worker.detach(run)

    def _wait_to_retry(self, run: Run) -> Coroutine[None]:
        clock = self._clock
        due = clock.monotonic() + retries.seconds_left(run, clock.wall())
        try:
            while True:
                if run.reloads != self._reloads:
                    self._move_to_new_code(run)
                if (left := due - clock.monotonic()) < 1e-6:
                    return
                yield from wait(run, run.waiting, left, until=due)
        except RunEnded as ended:
            raise retries.with_last_failure(run, ended.result) from None

    def _move_to_new_code(self, run: Run) -> None:
        if (task := self._tasks.get(run.spec.name)) is None:
            raise RunEnded("failed", TASK_GONE)
        if task.spec.lock_names(run.key) != run.spec.lock_names(run.key):
            raise RunReleased("its locks have changed")  # adopting it takes the new ones
        run.spec, run.reloads = task.spec, self._reloads
        if run.worker is not None:
            run.worker.detach(run)

    def _note_start(self, run: Run, monotonic: float) -> None:
        run.started = run.started or monotonic * 1000 + self._clock.wall_offset_ms()
        run.attempt_begun = run.attempt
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
        run.waiting = None
        self._writer.finish(run)
        self._let_go(run)
        self._events.emit(Event("run_finished", run.spec.name, run.reason, run))

    def _release(self, run: Run, reason: str) -> None:
        if run.worker is not None:
            run.worker.detach(run)
        if run.due is None:
            run.waiting = f"{reason} before it could start"
        run.released = run.has_waited = True
        self._writer.save_progress(run)
        self._let_go(run)
        log.info("run stored, to go on later", task=run.spec.name, run=run.id, reason=reason)

    def _let_go(self, run: Run) -> None:
        self.admission.release(run)
        del self.runs[run]
        if run.entry is not None:
            self.entry_runs.remove(run)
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
            if run in self.runs:
                self._writer.save_progress(run)


def _is_interrupted(result: Result | None) -> bool:
    return result is not None and result.outcome == "interrupted"


def _as_cut(run: Run, reply: StepDone) -> StepDone:
    """Where the code ran, a stop or an entry's expiry looks like a kill."""
    if not (reply.result and reply.result.outcome == "cancelled"):
        return reply
    if not run.interrupted:
        return reply._replace(result=reply.result._replace(outcome=run.cancel_outcome))
    if not run.started:
        raise RunReleased(run.cancel_reason)
    return reply._replace(result=reply.result._replace(outcome="interrupted"))


def _tags(run: Run) -> dict[str, object]:
    return {"task": run.spec.name, "run": run.id}
