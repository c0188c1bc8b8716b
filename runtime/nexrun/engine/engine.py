"""The parts of the engine, put together, and its life from start to stop."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import click

from nexrun.engine.events import Event, Events
from nexrun.engine.executor import Executor
from nexrun.engine.heartbeat import Heartbeat
from nexrun.engine.locks import Locks
from nexrun.engine.scheduler import BUSY, Scheduler
from nexrun.engine.settings import Limits, environment
from nexrun.engine.upkeep import Upkeep
from nexrun.errors import NexrunError
from nexrun.ledger import nodes
from nexrun.ledger.batch import Batch
from nexrun.ledger.journal import Journal
from nexrun.ledger.models import MANUAL, NOBODY, SCHEDULED, MissReason, TaskState
from nexrun.ledger.registration import fingerprint
from nexrun.runners.guard import cancel
from nexrun.runners.isolated import Isolation
from nexrun.runners.run import Run
from nexrun.system.hostlocks import HostLocks
from nexrun.system.logs import log
from nexrun.system.vitals import Vitals
from nexrun.tasks.task import Task
from nexrun.timers.clock import Clock, Waiter
from nexrun.triggers.trigger import AtStart

_JUMP = MissReason("the clock jumped forward, or the machine was suspended")
_OUTAGE = MissReason("the ledger could not be reached")
_REWIND = 5000


class Engine:
    def __init__(
        self,
        clock: Clock,
        journal: Journal,
        host: HostLocks | None,
        limits: Limits,
        commands: Mapping[str, click.Command],
        isolation: Isolation,
        vitals: Vitals | None = None,
        executor: type[Executor] = Executor,
    ) -> None:
        self.clock = clock
        self.journal = journal
        self.events = Events()
        self.accounts: dict[str, TaskState] = {}
        self.scheduling = False
        self.lost = Counter(missed=0, interrupted=0)
        """Slots that this daemon recorded so, and that no run of its own finished."""
        locks = Locks(clock, journal, host)
        self.executor = executor(clock, journal, self.events, locks, limits, commands, isolation)
        self.scheduler = Scheduler(clock, journal, self.executor, ahead=host is not None)
        self.upkeep = Upkeep(clock, journal, self.accounts, limits.ledger_size)
        self.heartbeat = Heartbeat(
            clock, journal, self.executor, self.scheduler, host, vitals or Vitals(), self._stepped
        )
        journal.listener = self
        journal.accounts = self.accounts
        self._downtime = NOBODY
        self._owed: set[TaskState] = set()  # `at_start` tasks that wait for the ledger

    def start(self, tasks: Iterable[Task], fresh: bool) -> None:
        """Begin to schedule, and return when that is under way. `fresh` runs `at_start` tasks."""
        if self.journal.blind is not None:
            self.journal.blind.step_up()
        self.scheduling = True
        self.add(tasks, fresh)
        self.journal.settle()
        self._downtime = NOBODY
        self.heartbeat.heirs = self.accounts
        self.heartbeat.look_around()
        self.upkeep.start()
        self.upkeep.watch_overdue()

    def add(self, tasks: Iterable[Task], fresh: bool = True) -> None:
        """Enrol tasks, replacing those of the same name."""
        now, host, shared = int(self.clock.wall()), self.journal.me.host, self.journal.db.shared
        here, prints, accounts = environment(), {}, []
        for task in tasks:
            old = self.accounts.get(task.name)
            through = self.scheduler.claimed_through(old) if old else 0
            self.remove(task.name)
            if task.runs_in(here):
                trigger, policy = task.trigger, task.policy
                if id(trigger) not in prints:
                    prints[id(trigger)] = fingerprint(trigger)
                cursor = made = max(now, through)
                once_a_boot = type(trigger) is AtStart and trigger.boot
                if task.timing.frequency.once is not None:
                    cursor = max(now - int(policy.catch_up * 1000) - 1, through)
                elif once_a_boot:
                    cursor = 0
                scope = host if shared and (policy.on_every_server or once_a_boot) else ""
                known = (prints[id(trigger)], cursor) if self.scheduling else ("", 0)
                accounts.append(account := TaskState(task, scope, *known, made))
                self.accounts[task.name] = account
        self.journal.enrol(accounts, partial(self._schedule, accounts, None, fresh))

    def remove(self, name: str) -> None:
        if (account := self.accounts.pop(name, None)) is not None:
            self.scheduler.remove(account)

    def run_by_hand(self, run: Run) -> None:
        """Start a run that uses up no slot, and return once it has its id."""
        run.manual, waiter = True, Waiter(self.clock)
        self.scheduler.start_now(run, MANUAL, waiter.wake)
        waiter.wait()
        if not run.id:
            raise NexrunError(f"the run was not started, since {self.journal.fault}")

    def retire(self) -> None:
        """Claim no more slots."""
        if self.scheduling:
            self.scheduling, self.heartbeat.heirs = False, None
            self.scheduler.clear()
            self.upkeep.stop()
            if self.journal.blind is not None:
                self.journal.blind.step_down()
            self.journal.post(partial(nodes.set_role, role="retiring"))

    @property
    def busy(self) -> bool:
        """Whether any run is going, or claimed and about to."""
        return bool(self.executor.runs or self.scheduler.in_flight)

    def cancel_runs(self, reason: str, waiting_past: float | None = None) -> None:
        """All of them, or only those that would do nothing but wait until that moment."""
        for run in self.executor.runs:
            if run.stopping is None and (waiting_past is None or run.waits_until > waiting_past):
                cancel(run, reason)

    def close(self) -> None:
        self.retire()
        self.heartbeat.stop()
        self.journal.close(nodes.leave)

    def wrote(self, batch: Batch, began: float) -> None:
        if batch.joining and batch.last_served is not None:
            self._downtime = NOBODY._replace(down=(batch.last_served, int(self.clock.wall())))
        self.heartbeat.wrote(batch, began)
        self.upkeep.wrote(batch)
        self.lost.update(batch.lost)
        for kind, task, reason, record in batch.troubles:
            run = record if isinstance(record, Run) else None
            self.events.emit(Event(f"task_{kind}", task, reason, run))

    def ledger_down(self, error: BaseException) -> None:
        self.heartbeat.lost_touch()
        self.events.emit(Event("ledger_down", None, str(error)))

    def ledger_up(self) -> None:
        self.events.emit(Event("ledger_up"))
        self._enrol_again(_OUTAGE)

    def _schedule(
        self, accounts: Sequence[TaskState], cause: MissReason | None, fresh: bool
    ) -> None:
        if not self.scheduling:
            return
        current = [a for a in accounts if self.accounts.get(a.task.name) is a]
        for account in current:
            self.scheduler.remove(account)
        self.scheduler.add(current, cause or self._downtime)
        now = int(self.clock.wall())
        for account in current:
            if type(trigger := account.task.trigger) is AtStart:
                run = Run(account, now, self.executor)
                if trigger.boot and not account.cursor and self.journal.fault is None:
                    self.scheduler.start_now(run, SCHEDULED)
                elif not trigger.boot and (fresh or account in self._owed):
                    self._owed.discard(account)
                    self.scheduler.start_now(run, MANUAL, partial(self._owe_if_denied, run))
        if any(account.task.policy.expect_success for account in current):
            self.upkeep.watch_overdue()

    def _owe_if_denied(self, run: Run) -> None:
        if not run.id:
            self._owed.add(run.account)

    def _enrol_again(self, cause: MissReason) -> None:
        """Go on from the cursors in the ledger."""
        if self.scheduling:
            accounts = list(self.accounts.values())
            for account in accounts:
                account.cursor = max(account.cursor, self.scheduler.claimed_through(account))
                self.scheduler.remove(account)
            self.journal.enrol(accounts, partial(self._schedule, accounts, cause, False))

    def _stepped(self, ms: float) -> None:
        if abs(ms) > _REWIND:
            log.warning("the clock was set, or the machine was suspended", seconds=round(ms / 1000))
        if ms < -_REWIND:
            self._enrol_again(BUSY)
        else:
            self.scheduler.replan(_JUMP)
