"""The scheduler's parts, put together; the tasks in force; and its life from start to stop."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from nexrun.config import Limits, environment
from nexrun.errors import NexrunError
from nexrun.ledger import definitions, ended_tasks, nodes, registration
from nexrun.ledger.batch import WriteRequest, WriteResult
from nexrun.ledger.models import MANUAL, NO_DAEMON, SCHEDULED, EntryRef, MissReason, TaskState
from nexrun.ledger.transaction import WriteTransaction
from nexrun.protocol import messages
from nexrun.scheduler.claimer import BUSY, Claimer
from nexrun.scheduler.clock_monitor import ClockMonitor
from nexrun.scheduler.entry_claimer import EntryClaimer
from nexrun.scheduler.events import Event, Events
from nexrun.scheduler.executor import Executor
from nexrun.scheduler.lease import Lease
from nexrun.scheduler.membership import Membership
from nexrun.scheduler.open_ledger import OpenLedger
from nexrun.scheduler.overdue import OverdueCheck
from nexrun.scheduler.pruner import Pruner
from nexrun.scheduler.run import Run, Source
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.scheduler.writer import LedgerWriter
from nexrun.system.hostlocks import HostLocks
from nexrun.system.logs import log
from nexrun.tasks.spec import TaskSpec
from nexrun.timers.clock import Clock, Waiter
from nexrun.triggers.trigger import AtStart, Follows

_JUMP = MissReason("the clock jumped forward, or the machine was suspended")
_OUTAGE = MissReason("the ledger could not be reached")
_REWIND_MS = 5000


class Scheduler:
    """Without `host`'s locks it is alone in the world, as in a simulation."""

    def __init__(
        self,
        clock: Clock,
        ledger: OpenLedger,
        host: HostLocks | None,
        limits: Limits,
        state_dir: str = "",
        writer_class: type[LedgerWriter] = LedgerWriter,
    ) -> None:
        self.clock = clock
        self.events = Events()
        self.specs: dict[str, TaskSpec] = {}
        """Every task of the app, in the order of the code."""
        self.tasks: dict[str, TaskState] = {}
        """Those that run in this environment."""
        self.scheduling = self.draining = False
        self.lost = Counter(missed=0, interrupted=0)
        """Slots that this node recorded so, and that never became runs of its own."""
        self.writer = writer = writer_class(clock, ledger, self)
        self.lease = Lease(clock, ledger.db.shared)
        self.executor = executor = Executor(
            clock, writer, self.events, self.tasks, host, self.lease, limits, state_dir
        )
        self.dispatcher = executor.dispatcher
        self.clock_monitor = monitor = ClockMonitor(clock, self._on_clock_jump)
        self.entries = entries = EntryClaimer(clock, writer, executor, self.tasks, host is not None)
        self.membership = Membership(
            clock, writer, executor, self.lease, monitor, host, self._introduce, entries.poll_fully
        )
        self.claimer = Claimer(clock, writer, executor, self.membership, monitor, host is not None)
        self.pruner = Pruner(clock, writer, self.tasks, limits.ledger_size)
        self.overdue_check = OverdueCheck(clock, writer, self.tasks)
        self.dropped_tasks: list[str] = []
        """Those that the last worker had added as it ran, and that the newest lacks."""
        self.on_alerts_stored: Callable[[], object] = lambda: None
        self._added_later: set[str] = set()
        self._unscheduled: set[tuple[str, str]] = set()  # until the ledger knows
        self._downtime = NO_DAEMON
        self._offline_since = 0.0
        self._pending_at_start: set[str] = set()  # `at_start` tasks that wait for the ledger

    @property
    def busy(self) -> bool:
        """Whether any run is running, or claimed and about to."""
        return bool(self.executor.runs or self.claimer.in_flight or self.entries.polling)

    def set_limits(self, limits: Limits) -> None:
        self.executor.admission.set_limits(limits)
        self.pruner.max_bytes = limits.ledger_size

    def use_worker(
        self, worker: WorkerHandle, specs: Sequence[TaskSpec], run_at_start: bool
    ) -> None:
        """Put that worker's tasks in force. The first call starts the schedule."""
        first = not self.scheduling and not self.draining and self.writer.me.role == "serve"
        if first:
            self.scheduling = True
            if self.writer.offline is not None:
                self.writer.offline.inherit()
            self.membership.recover_for(self.tasks)
        gone = self.specs.keys() - {spec.name for spec in specs}
        self.dropped_tasks, self._added_later = sorted(gone & self._added_later), set()
        for name in gone:
            self.remove(name)
        self.specs.clear()
        self.executor.isolated.use_worker(worker)
        self.add(specs, run_at_start)
        if first:
            self.writer.register([], self._on_started)
        self._withdraw_tasks()
        self.dispatcher.use(worker)
        self.executor.on_reload()

    def add(self, specs: Sequence[TaskSpec], run_at_start: bool = True) -> None:
        """Put tasks in force, replacing those of the same names."""
        now, here, new = int(self.clock.wall()), environment(), []
        self.entries.on_tasks_added([spec.name for spec in specs if spec.name not in self.tasks])
        for spec in specs:
            old, enabled = self.tasks.get(spec.name), spec.policy.runs_in(here)
            if old is not None and enabled and _same_slots(old.spec, spec):
                old.spec = spec  # so a reload leaves its claims as they are
            else:
                through = self.claimer.claimed_through(old) if old else 0
                self.remove(spec.name)
                if enabled:
                    new.append(self.tasks.setdefault(spec.name, self._new_task(spec, now, through)))
            self.specs[spec.name] = spec
            if enabled and self.scheduling:
                self.executor.isolated.expect(spec)
        self._register(new, None, run_at_start)

    def unschedule(self, name: str) -> None:
        """Unlike a task that is merely gone from the code, it misses no slot until it is back."""
        if (task := self.tasks.get(name)) is not None and self.scheduling:
            self._unscheduled.add((name, task.scope))
            self.writer.submit(self._unregister_in_txn, self._unscheduled.difference_update)
        self.remove(name)
        if task is not None and isinstance(task.spec.trigger, Follows):
            self._withdraw_tasks()

    def remove(self, name: str) -> None:
        self.specs.pop(name, None)
        if (task := self.tasks.pop(name, None)) is not None:
            self.claimer.remove(task)
            self.executor.isolated.forget(name)

    def run_manually(self, run: Run, step: EntryRef | None = None) -> None:
        """Start a run that uses up no slot, and return once it has its id.

        With `step`, it counts for its slot in a pipeline.
        """
        run.source, waiter = Source.MANUAL, Waiter(self.clock)
        if step is not None and step.key is not None:
            run.entry = step
            self.executor.entry_runs.add(run.spec.name, [run])
        self.claimer.start_now(run, MANUAL, waiter.wake, step)
        waiter.wait()
        if not run.id:
            if run.entry is not None:
                self.executor.entry_runs.remove(run)
            raise NexrunError(f"the run was not started, since {self.writer.error}")

    def receive(self, worker: WorkerHandle, message: messages.ToScheduler) -> None:
        """Handle what a worker says of runs and tasks."""
        match message:
            case messages.Progress():
                self.dispatcher.on_progress(worker, message)
            case messages.StepDone():
                self.executor.on_step_done(worker, message)
            case messages.Printed():
                self.executor.on_printed(worker, message)
            case messages.Started():
                self.executor.on_started(worker, message)
            case messages.Answer() | messages.CommandOutput():
                worker.on_reply(message)
            case messages.Environment():
                worker.environment = message
            case messages.Unfit():
                self.dispatcher.on_unfit(worker, message)
            case messages.AddTasks() if worker is self.dispatcher.current:
                self._added_later.update(spec.name for spec in message.tasks)
                self.add(message.tasks)
            case messages.RemoveTask() if worker is self.dispatcher.current:
                self.unschedule(message.name)

    def drain(self) -> None:
        """Claim no more slots."""
        self.draining = self.executor.draining = True
        if self.scheduling:
            self.scheduling = False
            self.membership.recover_for(None)
            self.claimer.clear()
            self.entries.stop()
            self.executor.isolated.stop_planning()
            self.pruner.stop()
            self.overdue_check.stop()
            self.writer.submit(partial(nodes.set_role, role="retiring"))

    def interrupt_runs(self, reason: str, waiting_past: float | None = None) -> None:
        """All of them, or only those that would do nothing but wait until that moment."""
        for run in list(self.executor.runs):
            if waiting_past is None or run.waits_until > waiting_past:
                self.executor.interrupt(run, reason)

    def close(self) -> None:
        self.drain()
        self.membership.stop()
        self.writer.close(nodes.leave)

    def on_written(self, request: WriteRequest, result: WriteResult, began: float) -> None:
        if request.join and result.last_served is not None:
            self._downtime = NO_DAEMON._replace(down=(result.last_served, int(self.clock.wall())))
            self.entries.note_outage(result.last_served, self._downtime)
        self.membership.on_written(result, began)
        self.pruner.on_written(request.results, result.added_bytes)
        self.lost.update(result.lost)
        for kind, task, reason, record in result.health_changes:
            run = record if isinstance(record, Run) else None
            self.events.emit(Event(f"task_{kind}", task, reason, run))
        if self.scheduling and any(state.released for state in request.progress.values()):
            self.membership.poll()
        if result.has_alerts:
            self.on_alerts_stored()
        if result.has_new_steps:
            self.entries.on_steps_queued()
        if result.pauses is not None:
            self.entries.on_pauses_changed()
        if result.pauses and self.dispatcher.current is not None:  # they are admitted anew
            self.dispatcher.recall_unstarted(self.dispatcher.current)

    def on_offline(self, error: Exception) -> None:
        self.membership.on_offline()
        self._offline_since = self.clock.wall()
        self.events.emit(Event("ledger_down", None, str(error)))

    def on_online(self) -> None:
        self.events.emit(Event("ledger_up"))
        self.entries.note_outage(self._offline_since, _OUTAGE)
        self._register_again(_OUTAGE)
        self._withdraw_tasks()

    def _new_task(self, spec: TaskSpec, now: int, claimed_through: int) -> TaskState:
        """Its cursor is where it begins if the ledger does not know its schedule."""
        cursor = first_seen = max(now, claimed_through)
        once_a_boot = isinstance(spec.trigger, AtStart) and spec.trigger.boot
        if spec.timing.frequency.once is not None:  # it is caught up, or recorded as missed
            cursor = max(min(now, (spec.trigger.after(0) or now) - 1), claimed_through)
        elif once_a_boot:
            cursor = 0
        per_host = self.writer.db.shared and (spec.policy.on_every_server or once_a_boot)
        scope = self.writer.me.host if per_host else ""
        if not self.scheduling:
            return TaskState(spec, scope, "", 0, first_seen)
        return TaskState(spec, scope, spec.fingerprint, cursor, first_seen)

    def _register(self, tasks: list[TaskState], why: MissReason | None, run_at_start: bool) -> None:
        """The poll is in the same write, so runs that it adopts get their locks before any slot."""
        self.writer.register(tasks, partial(self._schedule, tasks, why, run_at_start))
        self.membership.poll()

    def _introduce(self, names: list[str]) -> None:
        """The hosts with a later schedule for these tasks are gone."""
        tasks = [self.tasks[name] for name in names if name in self.tasks]
        for task in tasks:
            self.claimer.remove(task)
            task.cursor = int(self.clock.wall())
        self._register(tasks, None, False)

    def _withdraw_tasks(self) -> None:
        """Tell the ledger which tasks this host no longer has."""
        if self.scheduling:
            kept = {(name, task.scope) for name, task in self.tasks.items()}
            self.writer.submit(partial(self._keep_only_in_txn, kept))
        if self._unscheduled:
            self.writer.submit(self._unregister_in_txn, self._unscheduled.difference_update)

    def _keep_only_in_txn(self, kept: set[tuple[str, str]], tx: WriteTransaction) -> None:
        kept.update([(task.spec.name, task.scope) for task in tx.new_keys])
        if tx.db.shared:
            definitions.keep_only(tx, kept)
        ended_tasks.keep_only(tx, kept)

    def _unregister_in_txn(self, tx: WriteTransaction) -> list[tuple[str, str]]:
        names = list(self._unscheduled)
        registration.unregister(tx, [one for one in names if one[0] not in self.tasks])
        return names

    def _on_started(self) -> None:
        self._downtime = NO_DAEMON
        if self.scheduling:
            self.pruner.start()
            self.entries.start()

    def _schedule(self, tasks: list[TaskState], why: MissReason | None, run_at_start: bool) -> None:
        """Hand registered tasks to the claimer, and start those that run at a start or a boot."""
        if not self.scheduling:
            return
        current = [task for task in tasks if self.tasks.get(task.spec.name) is task]
        for task in current:
            self.claimer.remove(task)
        self.claimer.add(current, why or self._downtime)
        for task in current:
            if isinstance(trigger := task.spec.trigger, AtStart):
                run, name = Run(task, int(self.clock.wall())), task.spec.name
                run.source = Source.AT_START
                if trigger.boot and not task.cursor and self.writer.error is None:
                    self.claimer.start_now(run, SCHEDULED)
                elif not trigger.boot and (run_at_start or name in self._pending_at_start):
                    self._pending_at_start.discard(name)
                    self.claimer.start_now(run, MANUAL, partial(self._keep_if_denied, run))
        if any(task.spec.policy.expect_success for task in current):
            self.overdue_check.check_after(0)
        self.entries.poll_fully()

    def _keep_if_denied(self, run: Run) -> None:
        if not run.id:
            self._pending_at_start.add(run.spec.name)

    def _register_again(self, why: MissReason) -> None:
        """Go on from the cursors in the ledger."""
        if self.scheduling:
            tasks = list(self.tasks.values())
            for task in tasks:
                task.cursor = max(task.cursor, self.claimer.claimed_through(task))
                self.claimer.remove(task)
            self._register(tasks, why, False)

    def _on_clock_jump(self, ms: float) -> None:
        if abs(ms) > _REWIND_MS:
            log.warning("the clock was set, or the machine was suspended", seconds=round(ms / 1000))
        self.executor.isolated.replan()
        if ms < -_REWIND_MS:
            self._register_again(BUSY)
        else:
            self.claimer.replan(_JUMP)
            self.entries.note_outage(self.clock.wall() - ms, _JUMP)
            self.entries.poll_fully()


def _same_slots(old: TaskSpec, new: TaskSpec) -> bool:
    """Whether the ledger and the claimer can go on as they are."""

    def registered(spec: TaskSpec) -> tuple[object, ...]:
        policy = spec.policy
        stored = policy.keep_runs, policy.keep_days, policy.retries_after_cut
        others = policy.on_every_server, policy.expect_success, spec.starts_in_worker
        return spec.trigger, spec.fingerprint, spec.zone, stored, others

    return registered(old) == registered(new) and not isinstance(new.trigger, AtStart)
