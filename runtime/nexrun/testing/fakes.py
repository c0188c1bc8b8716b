"""The parts that a simulation swaps: the channel, what a run does, the writer, and timers."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from nexrun.ledger.batch import WriteResult
from nexrun.ledger.models import SCHEDULED, RunRecord, TaskState
from nexrun.protocol.messages import Environment, RunInfo, ToScheduler
from nexrun.protocol.status_page import StatusPage
from nexrun.registry import Registry
from nexrun.scheduler.processes import CannotStart, run_to_end
from nexrun.scheduler.writer import Batch, LedgerWriter, PendingClaim
from nexrun.system.spawn import exit_text
from nexrun.tasks.spec import TaskSpec, specs_of
from nexrun.tasks.task import Hook, Task
from nexrun.tasks.work import Shell
from nexrun.testing.hybrid_clock import on_the_clock
from nexrun.timers.clock import Clock
from nexrun.timers.user_timers import Timers
from nexrun.worker.deadlines import call_in_scope
from nexrun.worker.outcome import RunFailed
from nexrun.worker.runner import Runner, WorkerRun
from nexrun.worker.worker import Worker

_MAX_UNWRITTEN = 10_000


class DirectLink:
    """A channel within one process: a message is a call, once the sender has finished."""

    def __init__(self, clock: Clock, receive: Callable[[Any], object]) -> None:
        self._clock, self._receive = clock, receive
        self.cut = False

    def send(self, message: object) -> None:
        self._clock.soon(self._deliver, message)

    def _deliver(self, message: object) -> None:
        if not self.cut:
            self._receive(message)


class Fake(NamedTuple):
    takes: float
    error: Callable[[], BaseException | None]

    def perform(self, run: WorkerRun) -> None:
        if self.takes:
            run.owner.clock.sleep(self.takes)
        if (error := self.error()) is not None:
            raise error


class FakeRunner(Runner):
    """It does every kind of work itself. Without `execute`, only filters and fakes are called."""

    def __init__(
        self,
        app: Registry,
        clock: Clock,
        send: Callable[[ToScheduler], object],
        page: StatusPage,
        fakes: Mapping[str, Fake],
        execute: bool,
    ) -> None:
        super().__init__(app, clock, send, page, watched=False)
        self.execute = execute
        self._fakes = fakes

    def working(self) -> bool:
        """Whether some run waits for the real world."""
        return any(
            run.scope is not None
            and not any(map(on_the_clock, (run.scope.target_greenlet(), *run.children)))
            for run in self.runs.values()
        )

    def spawn(self, run: WorkerRun) -> None:
        if self.execute or run.task.hooks.filters or run.name in self._fakes:
            super().spawn(run)
        else:  # it has nothing to wait for, and a greenlet would be a third of its cost
            Context().run(self._live, run)

    def can_attempt(self, task: Task) -> bool:
        return True

    def attempt(self, run: WorkerRun) -> None:
        work, timeout = run.task.work, run.task.policy.timeout
        if (fake := self._fakes.get(run.name)) is not None:
            call_in_scope(run, timeout, fake.perform, (run,))
        elif self.execute and isinstance(work, Shell):
            call_in_scope(run, timeout, _run_shell, (run, work, self.environment.current()))
        elif self.execute:
            super().attempt(run)

    def call_hook(self, run: WorkerRun, hook: Hook) -> Any:
        return super().call_hook(run, hook) if self.execute or run.action == "filters" else None


def _run_shell(run: WorkerRun, program: Shell, environment: Environment) -> None:
    info = RunInfo(run.id, run.name, run.slot, run.zone, run.attempt, run.key, run.arguments)
    program = info.told_to(program)
    try:
        code = run_to_end(
            program, environment, lambda text: run.own_output().printed("stdout", text)
        )
    except CannotStart as error:
        raise RunFailed(str(error), code=127) from None
    if code:
        raise RunFailed(exit_text(code), code=code)


class FakeWorker(Worker):
    def check(self, tasks: Sequence[Task]) -> None:
        """A simulation runs as no other user, and in no other process."""

    def specs_of(self, tasks: Sequence[Task]) -> list[TaskSpec]:
        """The scheduler starts no program. Shell tasks count as isolated, for `max_processes`."""
        in_worker = [
            task._replace(policy=task.policy._replace(isolated=True))
            if isinstance(task.work, Shell)
            else task
            for task in tasks
        ]
        return specs_of(in_worker, lambda _: None)


class VirtualTimers(Timers):
    def __init__(self, clock: Clock) -> None:
        super().__init__(lambda: clock, clock.monotonic)
        self._callers: set[greenlet] = set()

    def working(self) -> bool:
        """Whether some callback waits for the real world."""
        resting = self._dispatcher if self._idle else None
        return not all(caller is resting or on_the_clock(caller) for caller in self._callers)

    def _dispatch(self) -> None:
        self._callers.add(me := getcurrent())
        super()._dispatch()
        self._callers.remove(me)


class SimulatedWriter(LedgerWriter):
    """With no rival, a claim that leaves no gap is sure to win, and its ids are the next ones.

    Such claims are granted at once, and written later, thousands together.
    """

    dead = False
    _next_id = 0

    def register(self, tasks: Sequence[TaskState], on_done: Callable[[], object]) -> None:
        if self._next.claims:  # a changed schedule moves the cursor, and they would lose
            self.flush()
        super().register(tasks, on_done)

    def claim(self, pending: PendingClaim) -> None:
        claim, on_done = pending.claim, pending.on_done
        certain = claim.kind == SCHEDULED and not claim.missed and not self._next.request.register
        for task in claim.tasks:
            certain = certain and claim.after <= task.cursor < claim.slot and not task.already_run
        if certain and on_done is not None:
            for record in pending.records:
                record.id, record.task.cursor = self._next_id, claim.slot
                self._next_id += 1
            self._next.claims.append(PendingClaim(claim, (), None))
            self._clock.soon(on_done, pending.records)
            if len(self._next.request.results) > _MAX_UNWRITTEN:
                self.flush()
        else:
            if self._next.claims:
                self.flush()
            self._next.claims.append(pending)
            self.flush()

    def finish(self, record: RunRecord) -> None:
        self._next.request.progress.pop(record, None)
        self._next.request.results.append(record)
        if record.task.spec.name in self.followed:
            self.on_step_ended()

    def save_progress(self, record: RunRecord) -> None:
        self._next.request.progress[record] = record.progress()

    def flush(self) -> None:
        if not self.dead:
            super().flush()

    def _on_written(self, batch: Batch, result: WriteResult, began: float) -> None:
        self._next_id = result.next_id
        super()._on_written(batch, result, began)
