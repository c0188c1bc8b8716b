"""What only a running daemon can say or do. Each method is called in a greenlet, and may wait."""

import heapq
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import click
from gevent import Timeout, get_hub
from gevent.util import wrap_errors
from greenlet import getcurrent, greenlet

from nexrun import timers
from nexrun.engine.engine import Engine
from nexrun.errors import NexrunError
from nexrun.ledger import queries
from nexrun.ledger.controls import KILLED
from nexrun.ledger.database import LedgerError
from nexrun.operations import listing
from nexrun.operations.killing import await_end
from nexrun.operations.ledger_api import Json, LedgerAPI, pick
from nexrun.registry import Registry
from nexrun.runners import capture, guard
from nexrun.runners.command import invoke
from nexrun.runners.run import Run
from nexrun.runners.verdict import exit_code, verdict_on
from nexrun.system.state import StateFolder
from nexrun.text import plural, quoted, redact
from nexrun.timers.clock import Waiter
from nexrun.triggers.times import iso, parse_relative
from nexrun.version import __version__

T = TypeVar("T")
Send = Callable[[str, str], object]

_MOST_LISTED = 1000
_MOST_UNSENT = 16 * 1024 * 1024
_LOST = "\n[... printed faster than it could be sent ...]\n"


class DaemonAPI:
    def __init__(self, app: Registry, engine: Engine, state: StateFolder) -> None:
        self.app = app
        self.engine = engine
        self.state = state
        self.commands: set[greenlet] = set()
        """Those of `in_daemon` commands that are going."""
        self._clock = engine.clock

    def read(self, fn: Callable[[LedgerAPI], T]) -> T:
        """Ask the ledger, in its reading thread."""
        journal = self.engine.journal
        return journal.read(lambda db: fn(LedgerAPI(db, self.state, journal.me.id)))

    def yielding(self, items: Iterable[T]) -> Iterator[T]:
        """Go through many items, giving way to timers every few milliseconds."""
        clock = self._clock
        enough = clock.monotonic() + 0.003
        for item in items:
            yield item
            if clock.monotonic() > enough:
                clock.sleep(0)
                enough = clock.monotonic() + 0.003

    def status(self) -> Json:
        engine, journal = self.engine, self.engine.journal
        troubles: dict[str, str] = {}
        paused, daemons, fault = list(journal.pauses), [journal.me], journal.fault
        try:
            if fault is None:
                troubles, paused, daemons = self._within(
                    1.5, lambda r: (queries.troubles(r.db), list(r.pauses()), r.daemons())
                )
        except NexrunError as error:
            fault = error
        troubles = {name: kind for name, kind in troubles.items() if name in engine.accounts}
        problems = [] if fault is None else [f"the ledger is down: {fault}"]
        if not engine.scheduling:
            problems.append("the daemon is stopping")
        for kind in ("failing", "overdue"):
            if names := [name for name, its in troubles.items() if its == kind]:
                more = ", ..." if len(names) > 5 else ""
                problems.append(
                    f"{plural(len(names), 'task')} {kind}: {', '.join(names[:5])}{more}"
                )
        return {
            "state": "unhealthy" if problems else "healthy",
            "problems": [redact(problem) for problem in problems],
            "version": __version__,
            "host": journal.me.host,
            "worker_pid": os.getpid(),
            "uptime": round(self._clock.wall() - journal.me.started) / 1000,
            "state_dir": str(self.state),
            "ledger": journal.db.name,
            "tasks": len(engine.accounts),
            "running": len(engine.executor.runs),
            "timers": timers.stats()["pending"],
            "loop_lag_ms": round(engine.heartbeat.lag * 1000, 1),
            "set_aside": len(guard.set_aside),
            "troubles": dict(islice(troubles.items(), _MOST_LISTED)),
            "paused": paused[:_MOST_LISTED],
            "daemons": [{"host": d.host, "pid": d.pid, "role": d.role} for d in daemons],
        }

    def added_tasks(self, known: list[str], after: int, count: int) -> list[Json]:
        """Rows for `schedule:list`, of the tasks that the asker did not find in the code.

        A name that only the asker knows comes back as `{"absent": name}`.
        """
        if not (0 <= after < 2**48 and 0 < count <= _MOST_LISTED):
            raise NexrunError(f"ask for 1 to {_MOST_LISTED:,} slots, after a time since 1970")
        skip = set(known)
        tasks = [
            task for task in self.yielding(list(self.app.tasks.values())) if task.name not in skip
        ]
        standing = self.read(listing.standing) if tasks else listing.TaskStatuses(after)
        absent = [{"absent": name} for name in self.yielding(known) if name not in self.app.tasks]
        return [*self.yielding(listing.rows(tasks, standing, after, count)), *absent]

    def top(self) -> Json:
        """The status with the runs that are going, the latest results and the next slots."""
        status, now = self.status(), self._clock.wall()
        running, recent = self.read(lambda r: (r.running(), r.history(None, 15)))
        coming = heapq.nsmallest(10, self.yielding(self.engine.scheduler.upcoming()))
        return status | {
            "now": now,
            "going": [row._asdict() for row in running[-50:]],
            "recent": [row._asdict() for row in recent if row.outcome != "running"],
            "coming": coming,
        }

    def timers(self) -> Json:
        shown = list(islice(timers.registry.queue.live, _MOST_LISTED))
        return timers.stats() | {"timers": [timers.info(id) for id in sorted(shown)]}

    def name(self, given: str) -> str:
        if given in self.app.tasks:
            return given
        # Looking for a near miss among thousands of names would hold the loop.
        search = wrap_errors((NexrunError,), pick)
        found = get_hub().threadpool.apply(search, (given, list(self.app.tasks), self.state))
        if isinstance(found, NexrunError):
            raise found
        return str(found)

    def start(self, task: str, when: str | None = None, follower: Send | None = None) -> Run:
        """Start a run by hand. `when` is what it sees as `scheduled_for`."""
        name = self.name(task)
        if (account := self.engine.accounts.get(name)) is None:
            raise NexrunError(f"{quoted(name)} does not run in this environment; see NEXRUN_ENV")
        try:
            now = int(self._clock.wall())
            slot = now if when is None else parse_relative(when, account.task.zone, now, past=True)
        except ValueError as error:
            raise NexrunError(f"--for: {error}") from None
        run = Run(account, slot, self.engine.executor)
        if follower is not None:
            capture.output_of(run).followers += (follower,)
        self.engine.run_by_hand(run)
        return run

    def run(self, send: Send, task: str, when: str | None = None) -> Json:
        """Run a task by hand, hand on its output as it comes, and return its result."""
        unsent: deque[tuple[str, str]] = deque()
        size, waiter = 0, Waiter(self._clock)

        def follow(stream: str, text: str) -> None:
            nonlocal size
            if size <= _MOST_UNSENT:
                size += len(text)
                unsent.append((stream, text + _LOST if size > _MOST_UNSENT else text))
            if not waiter.woken:
                waiter.wake()

        run = self.start(task, when, follow)
        run.when_done += (lambda: waiter.wake(),)
        try:
            send("started", str(run.id))
            while unsent or run.finished is None:
                waiter.wait()
                waiter = Waiter(self._clock)
                while unsent:
                    stream, text = unsent.popleft()
                    size -= len(text)
                    send(stream, text)
        finally:
            capture.output_of(run).followers = ()
        self.engine.journal.settle()
        return {
            "id": run.id,
            "task": run.task,
            "scheduled_for": iso(run.slot, run.account.task.zone),
            "outcome": run.outcome,
            "reason": run.reason and redact(run.reason),
            "traceback": redact(run.traceback),
            "seconds": (run.finished - run.started) / 1000 if run.started else None,
            "exit_code": exit_code(run.outcome, run.error),
        }

    def pause(self, task: str | None, seconds: float | None = None, reason: str = "") -> str:
        name = task and self.name(task)
        return self._write(lambda ledger: ledger.pause(name, seconds, reason))

    def resume(self, task: str | None) -> str:
        name = task and self.name(task)
        return self._write(lambda ledger: ledger.resume(name))

    def kill(self, target: str) -> list[Json]:
        """Cancel a run, or all of a task's, on whichever host; and wait to see them end."""
        executor = self.engine.executor
        if self.engine.journal.fault is None:
            self.engine.journal.settle()
            ids = [row.id for row in self.read(lambda ledger: ledger.targets(target))]
        else:
            ids = [run.id for run in executor.runs if target in (str(run.id), run.task)]
        mine = {id: run for id in ids if (run := executor.find(id)) is not None}
        stacks = {id: guard.where(run) for id, run in mine.items()}
        for id in ids:
            executor.kill(id, KILLED)

        def look() -> list[Json]:
            if self.engine.journal.fault is None:
                return self.read(lambda ledger: ledger.after_kill(ids))
            return [
                {"id": id, "task": run.task, "outcome": run.outcome} for id, run in mine.items()
            ]

        ended = await_end(self.state, look)
        return [run | {"stack": stacks.get(run["id"]) or run.get("stack")} for run in ended]

    def command(self, send: Send, argv: list[str]) -> int:
        """Run an `in_daemon=True` command, and return its exit code."""
        if not argv or argv[0] not in self.app.in_daemon:
            raise NexrunError(f"the daemon has no such command: {quoted(argv[:1])}; nexrun reload")
        me = getcurrent()

        def relay(stream: str, text: str) -> None:
            if me in self.commands:  # a greenlet that it started may outlive it
                with suppress(OSError):  # and it goes on if its terminal goes away
                    send(stream, text)

        self.commands.add(me)
        capture.relay.set(relay)
        try:
            invoke(self.app.commands, argv)
        except click.ClickException as error:
            error.show()
            return error.exit_code
        except click.Abort:
            relay("stderr", "\nAborted: a command in the daemon has no stdin.\n")
            return 1
        except BaseException as error:
            outcome, reason, traceback = verdict_on(error)
            if reason and not (isinstance(error, SystemExit) and isinstance(error.code, int)):
                relay("stderr", f"{traceback or reason}\n")
            return exit_code(outcome, error)
        finally:
            self.commands.discard(me)
        return 0

    def _write(self, fn: Callable[[LedgerAPI], T]) -> T:
        journal = self.engine.journal
        return journal.write(lambda tx: fn(LedgerAPI(tx.db, self.state, journal.me.id)))

    def _within(self, seconds: float, fn: Callable[[LedgerAPI], Any]) -> Any:
        with Timeout(seconds, LedgerError("it does not answer")):
            return self.read(fn)
