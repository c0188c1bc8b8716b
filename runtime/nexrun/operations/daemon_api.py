"""What only a running daemon can say or do. Each method is called in a greenlet, and may wait."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import tzinfo
from itertools import islice

from gevent import Timeout, get_hub
from gevent.queue import Queue
from gevent.util import wrap_errors

from nexrun.errors import NexrunError, Refused, Unavailable
from nexrun.ledger import alerts, backfills, definitions, queries
from nexrun.ledger.controls import KILLED
from nexrun.ledger.database import LedgerError
from nexrun.ledger.entry_claims import describe_unknown
from nexrun.ledger.models import HEALTH, EntryRef, TaskState
from nexrun.operations import backfill, kills, listing, manual_runs
from nexrun.operations.entries import DaemonEntries
from nexrun.operations.ledger_api import Json, LedgerAPI, pick
from nexrun.operations.troubles import Trouble, explain
from nexrun.protocol.messages import Answer, CommandOutput, MoreOutput
from nexrun.scheduler.events import Event
from nexrun.scheduler.run import Run
from nexrun.scheduler.scheduler import Scheduler
from nexrun.scheduler.worker_handle import WorkerHandle
from nexrun.system.state import StateFolder
from nexrun.text import join_words, plural, quoted, redact, shorten
from nexrun.timers.clock import Waiter
from nexrun.triggers.durations import format_duration
from nexrun.triggers.times import iso, parse_relative
from nexrun.triggers.trigger import Follows
from nexrun.version import __version__

Send = Callable[[str, str], object]

_NOTABLE_HOLD_SECONDS = 1.0
"""A shorter hold is not worth an operator's notice."""
_LEDGER_TIMEOUT_SECONDS = 1.5
_YIELD_EVERY_SECONDS = 0.003
_MAX_LISTED, _MAX_EXPLAINED = 1000, 50
_MAX_UNSENT_LEN = 16 * 1024 * 1024
_LOST = "\n[... printed faster than it could be sent ...]\n"


class DaemonAPI:
    def __init__(self, scheduler: Scheduler, state: StateFolder, entries: DaemonEntries) -> None:
        self.entries = entries
        self.scheduler = scheduler
        self.state = state
        self.app_zone: tzinfo | None = None
        self._clock = scheduler.clock
        self._writer = scheduler.writer
        self._dispatcher = scheduler.dispatcher
        self._reported_outage = 0.0

    def read[T](self, fn: Callable[[LedgerAPI], T]) -> T:
        """Ask the ledger, in its reading thread."""
        return self._writer.read(lambda db: fn(LedgerAPI(db, self.state, self._writer.me.id)))

    def yielding[T](self, items: Iterable[T]) -> Iterator[T]:
        """Go through many items, giving way to the schedule every few milliseconds."""
        clock = self._clock
        yield_at = clock.monotonic() + _YIELD_EVERY_SECONDS
        for item in items:
            yield item
            if clock.monotonic() > yield_at:
                clock.sleep(0)
                yield_at = clock.monotonic() + _YIELD_EVERY_SECONDS

    def held_worker(self) -> WorkerHandle | None:
        """The worker that should take new runs, if it is held."""
        worker = self._dispatcher.current
        return worker if worker and worker.held_seconds() >= _NOTABLE_HOLD_SECONDS else None

    def probe_worker(self, timeout: float) -> None:
        """Bring what is known of the worker up to date, unless it has been held for that long."""
        if (worker := self._dispatcher.current) is not None:
            worker.probe()
            while worker.probing and worker.held_seconds() < timeout:
                self._clock.sleep(0.0002 + worker.held_seconds() / 10)

    def describe_hold(self) -> str | None:
        worker = self._dispatcher.current
        if worker is None or (hold := worker.hold()).seconds < _NOTABLE_HOLD_SECONDS:
            return None
        span = format_duration(hold.seconds)
        return f"the worker's {hold.loop} has been held for {span} by {hold.holder}"

    def report_no_worker(self, error: str) -> None:
        """Alert once for each time that no worker takes runs."""
        if self._reported_outage != (start := self._dispatcher.outage.start):
            self._reported_outage = start
            reason = f"a new one does not start: {error.strip().splitlines()[-1]}"
            self.scheduler.events.emit(Event("worker_failed", None, reason))

    def task_warnings(self) -> list[str]:
        """After a start or a reload."""
        warnings = []
        if error := self.scheduler.executor.isolated.preload_error:
            warnings.append(f"runs with preload=True will fail: {error}")
        if dropped := self.scheduler.dropped_tasks:
            names = shorten(join_words(map(quoted, dropped[:20])), 500)
            warnings.append(
                f"{plural(len(dropped), 'task')} that the old worker had added as it ran "
                f"ended with it: {names}; add such tasks in on_start"
            )
        if self._writer.error is None:
            with suppress(LedgerError):
                known = list(self.scheduler.specs)
                warnings += self.read(lambda ledger: ledger.missing_tasks(known))
        return warnings

    def sync(self) -> None:
        """Take in what a command has just written to the ledger, such as a pause or a backfill."""
        self.scheduler.entries.poll()
        self._writer.flush_and_wait()

    def status(self) -> Json:
        scheduler, writer, worker = self.scheduler, self._writer, self._dispatcher.current
        troubles: dict[str, str] = {}
        paused, daemons, error = list(writer.pauses), [writer.me], writer.error
        stored: dict[str, alerts.Undelivered] = {}
        differing = definitions.Disagreements({}, {})
        filling: list[backfills.Backfill] = []
        causes: dict[str, Trouble] = {}
        self.probe_worker(_NOTABLE_HOLD_SECONDS)
        try:
            if error is None:
                with Timeout(_LEDGER_TIMEOUT_SECONDS, LedgerError("it does not answer")):
                    troubles, paused, daemons = self.read(
                        lambda r: (queries.troubles(r.db), list(r.pauses()), r.daemons())
                    )
                    stored, differing, filling = self.read(
                        lambda r: (
                            alerts.undelivered(r.db),
                            definitions.disagreements(r.db),
                            backfills.running(r.db),
                        )
                    )
                    troubles = {n: kind for n, kind in troubles.items() if n in scheduler.tasks}
                    worst = sorted(troubles, key=lambda n: -HEALTH.index(troubles[n]))[
                        :_MAX_EXPLAINED
                    ]
                    explained = self.read(lambda ledger: explain(ledger, worst)) if worst else {}
                    causes = {name: explained[name] for name in worst if name in explained}
        except NexrunError as failure:
            error = failure

        problems = [*self._problems(error, troubles), *self.undelivered_alerts(stored)]
        report = worker.report if worker else {}
        return {
            "state": "unhealthy" if problems else "healthy",
            "problems": [redact(problem) for problem in problems],
            "version": __version__,
            "host": writer.me.host,
            "pid": writer.me.pid,
            "worker_pid": worker and worker.pid,
            "uptime": round(self._clock.wall() - writer.me.started) / 1000,
            "state_dir": str(self.state),
            "ledger": writer.db.name,
            "tasks": len(scheduler.tasks),
            "running": len(scheduler.executor.runs),
            "waiting": sum(run.waiting is not None for run in scheduler.executor.runs),
            "undelivered_alerts": sum(stored[r].count for r in writer.receivers if r in stored),
            "disagreeing": dict(islice(differing.schedules.items(), _MAX_LISTED)),
            "lacking": dict(islice(differing.missing.items(), _MAX_LISTED)),
            "backfills": list(map(backfill.as_json, filling)),
            "timers": report.get("timers", 0),
            "loop_lag_ms": round(worker.lag_seconds() * 1000, 1) if worker else 0.0,
            "set_aside": report.get("abandoned", 0),
            "held": self.holds(),
            "troubles": dict(islice(troubles.items(), _MAX_LISTED)),
            "causes": {name: trouble.as_json() for name, trouble in causes.items()},
            "paused": paused[:_MAX_LISTED],
            "daemons": [{"host": d.host, "pid": d.pid, "role": d.role} for d in daemons],
        }

    def undelivered_alerts(self, stored: Mapping[str, alerts.Undelivered]) -> list[str]:
        """A sentence for each receiver that has refused one."""
        return [
            f"{plural(one.count, 'alert')} undelivered to URL number {number}, "
            f"for {format_duration(round((self._clock.wall() - one.since) / 1000))}"
            for number, receiver in enumerate(self._writer.receivers, 1)
            if (one := stored.get(receiver)) and one.tries
        ]

    def unknown_tasks(self) -> list[str]:
        return sorted(self.scheduler.entries.unknown_tasks - self.scheduler.tasks.keys())[:5]

    def holds(self) -> list[Json]:
        """Each worker that is held, those that have been replaced for it too."""
        found = []
        for worker in self._dispatcher.workers:
            _, seconds, run = worker.hold()
            if seconds >= _NOTABLE_HOLD_SECONDS:
                holder = {"run": run and run.id, "task": run and run.spec.name}
                found.append({"worker_pid": worker.pid, "seconds": round(seconds, 1), **holder})
        return found

    def added_tasks(self, known: list[str], after: int, count: int) -> list[Json]:
        """Rows for `schedule:list`, of the tasks that the asker did not find in the code.

        A name that only the asker knows comes back as `{"absent": name}`.
        """
        if not (0 <= after < 2**48 and 0 < count <= _MAX_LISTED):
            raise NexrunError(f"ask for 1 to {_MAX_LISTED:,} slots, after a time since 1970")
        skip, specs = set(known), self.scheduler.specs
        added = [spec for spec in self.yielding(list(specs.values())) if spec.name not in skip]
        statuses = self.read(listing.statuses) if added else listing.TaskStatuses(after)
        absent = [{"absent": name} for name in self.yielding(known) if name not in specs]
        return [*self.yielding(listing.rows(added, specs, statuses, after, count)), *absent]

    def top(self) -> Json:
        """The status with the runs that are running, the latest results and the next slots."""
        status, now = self.status(), self._clock.wall()
        running, recent = self.read(lambda r: (r.running(), r.history(None, 15)))
        coming = heapq.nsmallest(10, self.yielding(self.scheduler.claimer.upcoming()))
        return status | {
            "now": now,
            "going": [row._asdict() for row in running[-50:]],
            "recent": [row._asdict() for row in recent if row.outcome != "running"],
            "coming": coming,
        }

    def timers(self) -> Json:
        found: Json = self._responsive_worker().request("timers", _NOTABLE_HOLD_SECONDS + 1)
        return found

    def name(self, given: str) -> str:
        if given in self.scheduler.specs:
            return given
        # Looking for a near miss among thousands of names would delay the schedule.
        search = wrap_errors((NexrunError,), pick)
        found = get_hub().threadpool.apply(search, (given, list(self.scheduler.specs), self.state))
        if isinstance(found, NexrunError):
            raise found
        return str(found)

    def slots(self, task: str, start: str, end: str) -> Json:
        """For `schedule:backfill`."""
        spec, now = self._enabled(task).spec, int(self._clock.wall())
        return {"range": backfill.find_slots(spec, start, end, now, self.yielding)}

    def startable(self, task: str) -> TaskState:
        found = self._enabled(task)
        if self.scheduler.draining:
            raise Unavailable("the daemon is stopping, and starts nothing more")
        return found

    def start(
        self,
        task: str,
        when: str | None = None,
        key: str | None = None,
        on_output: Send | None = None,
    ) -> Run:
        """Start a run by hand. With `when`, it counts for that slot, if it is one and past."""
        found = self.startable(task)
        try:
            now = int(self._clock.wall())
            slot = now if when is None else parse_relative(when, found.spec.zone, now, past=True)
        except ValueError as error:
            raise NexrunError(f"the slot to run it for: {error}") from None
        step, spec = None, found.spec
        if when is not None and manual_runs.repeats_a_step(spec):
            slot, step = self._writer.read(lambda db: manual_runs.find_step(db, found, slot, key))
        elif key is not None:
            raise NexrunError("a key goes only with a slot of a follower of entries; add an entry")
        elif when is not None and slot <= now and spec.trigger.effective.after(slot - 1) == slot:
            step = EntryRef.of_step()
            if isinstance(spec.trigger, Follows) or spec.name in self._writer.followed:
                self._writer.read(lambda db: manual_runs.require_idle(db, found, slot))
        run = Run(found, slot)
        run.on_output = on_output
        self.scheduler.run_manually(run, step)
        return run

    def run(self, send: Send, task: str, when: str | None = None, key: str | None = None) -> Json:
        """Run a task by hand, hand on its output as it comes, and return its result."""
        unsent: deque[tuple[str, str]] = deque()
        size, waiter = 0, Waiter(self._clock)

        def follow(stream: str, text: str) -> None:
            nonlocal size
            if size <= _MAX_UNSENT_LEN:
                size += len(text)
                unsent.append((stream, text + _LOST if size > _MAX_UNSENT_LEN else text))
            if not waiter.woken:
                waiter.wake()

        run = self.start(task, when, key, follow)
        run.on_finish += (lambda: waiter.wake(),)
        try:
            send("started", str(run.id))
            if run.spec.starts_in_worker and self.held_worker() and (hold := self.describe_hold()):
                send("note", f"{hold}, so the run waits")
            if note := self._note_on_followers(run, when is not None):
                send("note", note)
            while unsent or run in self.scheduler.executor.runs:
                waiter.wait()
                waiter = Waiter(self._clock)
                while unsent:
                    stream, text = unsent.popleft()
                    size -= len(text)
                    send(stream, text)
        finally:
            run.on_output = None
        self._writer.flush_and_wait()
        return {
            "id": run.id,
            "task": run.spec.name,
            "scheduled_for": iso(run.slot, run.spec.zone),
            "outcome": run.outcome,
            "reason": run.reason and redact(run.reason),
            "waiting": run.waiting,
            "traceback": redact(run.traceback),
            "seconds": (run.finished - run.started) / 1000
            if run.started and run.finished
            else None,
            "exit_code": run.result.exit_code if run.result else 1,
        }

    def pause(self, task: str | None, seconds: float | None, reason: str, end: str | None) -> str:
        return self._write(lambda ledger: ledger.pause(task, seconds, reason, end))

    def resume(self, task: str | None) -> str:
        return self._write(lambda ledger: ledger.resume(task))

    def kill(self, target: str) -> list[Json]:
        """Cancel a run, or all of a task's, on whichever host; and wait to see them end."""
        executor = self.scheduler.executor
        if self._writer.error is None:
            self._writer.flush_and_wait()
            ended, rows = self._write(lambda ledger: kills.end_what_has_no_run(ledger, target))
            ids = [row.id for row in rows]
        else:
            ended = []
            ids = [run.id for run in executor.runs if target in (str(run.id), run.spec.name)]
        mine = {id: run for id in ids if (run := executor.find(id)) is not None}
        for id in ids:
            executor.kill(id, KILLED)

        def look() -> list[Json]:
            if self._writer.error is None and min(ids, default=1) > 0:
                return self.read(lambda ledger: kills.outcomes(ledger, [*ended, *ids]))
            return [
                {"id": id, "task": run.spec.name, "outcome": run.outcome, "stack": run.traceback}
                for id, run in mine.items()
            ]

        return kills.await_end(look)

    def command(self, send: Send, argv: list[str]) -> int:
        """Run an `in_daemon=True` command in the worker, and return its exit code."""
        worker = self._responsive_worker()
        replies: Queue[Answer | CommandOutput] = Queue()
        worker.ask("command", replies.put, argv)
        while isinstance(reply := replies.get(), CommandOutput):
            with suppress(OSError):  # it goes on if its terminal goes away
                send(reply.stream, reply.text)
            if reply.waits:
                worker.link.send(MoreOutput(reply.request))
        if reply.error is not None:
            raise NexrunError(reply.error)
        return int(reply.value)

    def _enabled(self, task: str) -> TaskState:
        if (found := self.scheduler.tasks.get(name := self.name(task))) is None:
            raise NexrunError(f"{quoted(name)} does not run in this environment (NEXRUN_ENV)")
        return found

    def _note_on_followers(self, run: Run, is_for: bool) -> str | None:
        if run.spec.name not in self._writer.followed:
            return None
        note = manual_runs.note_on_followers(run.spec, run.slot, is_for, self._clock.wall())
        if note is None and not self.scheduler.scheduling:
            return "if it succeeds, its followers are stored, and run once a daemon is up"
        return note

    def _problems(self, ledger_error: Exception | None, troubles: dict[str, str]) -> list[str]:
        problems = [] if ledger_error is None else [f"the ledger is down: {ledger_error}"]
        if self.scheduler.draining:
            problems.append("the daemon is stopping")
        elif self._dispatcher.current is None:
            problems.append("the daemon's worker is being replaced")
        if hold := self.describe_hold():
            problems.append(hold)
        for old in self._dispatcher.workers:
            if old is not self._dispatcher.current and old.held_seconds() >= _NOTABLE_HOLD_SECONDS:
                holder = old.holder()
                if stuck := sum(run not in (None, holder) for run in old.runs.values()):
                    where = f"an earlier worker, which is held by {old.describe_holder()}"
                    problems.append(f"{plural(stuck, 'run')} stuck in {where}")
        for name in self.unknown_tasks():
            # Looking for a near miss among thousands of names would delay the schedule.
            known = list(self.scheduler.tasks)
            problems.append(get_hub().threadpool.apply(describe_unknown, (name, known)))
        for kind in ("failing", "overdue"):
            if names := [name for name, its in troubles.items() if its == kind]:
                some = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
                problems.append(f"{plural(len(names), 'task')} {kind}: {some}")
        return problems

    def _responsive_worker(self) -> WorkerHandle:
        if (worker := self._dispatcher.current) is None or worker is self.held_worker():
            raise Unavailable(self.describe_hold() or "the daemon's worker is being replaced")
        return worker

    def _write[T](self, fn: Callable[[LedgerAPI], T]) -> T:
        """An error that is meant for the user must not fail the write that others share."""
        ask = wrap_errors((Refused,), lambda tx: fn(LedgerAPI(tx.db, self.state, tx.me.id, tx)))
        answer: T | Refused = self._writer.write(ask)
        if isinstance(answer, Refused):
            raise answer
        return answer
