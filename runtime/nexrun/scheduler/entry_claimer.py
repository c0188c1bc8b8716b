"""Claims entries just before they are due, and queued steps, as far as there is room to start them.

Only the time of the next is kept in memory. The SQL is in `ledger/entry_claims.py` and `steps.py`.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from math import inf

from nexrun.ledger import backfills, entries, entry_claims, pipelines, steps, waits
from nexrun.ledger.entry_claims import Claimed, Outage
from nexrun.ledger.models import EVERY_TASK, NO_DAEMON, MissReason, Pause, TaskState, pause_of
from nexrun.ledger.transaction import WriteTransaction
from nexrun.scheduler.executor import Executor
from nexrun.scheduler.run import Run, Source
from nexrun.scheduler.writer import LedgerWriter
from nexrun.timers.clock import Clock

_LEAD_MS, _LEAD_MS_PER_COPY = 20, 0.025
_SLACK_MS = 10  # a poll takes in this much more than its lead, so a stream costs few writes
_RECHECK_ROOM_SECONDS = 1.0  # for what announces no end, such as a back-off


@dataclass
class _Poll:
    claimed: list[tuple[TaskState, list[Claimed]]] = field(default_factory=list)
    next_due: float = inf
    without_room: list[str] = field(default_factory=list)
    withdrawn: Mapping[int, str] = field(default_factory=dict)
    unknown_tasks: set[str] | None = None


class EntryClaimer:
    """With `ahead`, claims are written before their slots, so that runs start on time."""

    def __init__(
        self,
        clock: Clock,
        writer: LedgerWriter,
        executor: Executor,
        tasks: Mapping[str, TaskState],
        ahead: bool,
    ) -> None:
        self.polling = False
        self.unknown_tasks: set[str] = set()
        """Names that no live host defines, and that have entries which are due."""
        self._clock, self._writer, self._executor = clock, writer, executor
        self._tasks, self._runs = tasks, executor.entry_runs
        self._ahead = ahead
        self._lead_ms: float = _LEAD_MS * ahead
        self._on = self._again = self._review_due = self._check_names = False
        self._steps_are_news = False
        self._timer, self._next_due = 0, inf
        self._room_timer = 0
        self._without_room: list[str] = []
        self._outages: deque[Outage] = deque(maxlen=20)
        self._pauses: deque[Pause] = deque(maxlen=1000)  # those that were lifted
        self._known_pauses = writer.pauses
        self._added_at: dict[str, float] = {}
        executor.dispatcher.on_available.append(self._check_room)
        writer.on_step_ended = self._poll_with_next_write

    def start(self) -> None:
        self._on = True
        self.poll_fully()

    def stop(self) -> None:
        """Cancels are still heard, for the runs that are left."""
        self._on = False
        self._clock.cancel(self._timer)
        self._clock.cancel(self._room_timer)

    def poll_fully(self) -> None:
        """The slow poll, for whatever no word came of."""
        self._review_due = self._check_names = True
        self.poll()

    def on_stored(self, due: float) -> None:
        """A client has stored an entry that is due then; or, with 0, has cancelled one."""
        self._review_due |= not due or any(self._runs)
        self._check_names |= bool(due) and not self._without_room
        if due < self._next_due:
            self._plan(due)

    def on_tasks_added(self, names: Sequence[str]) -> None:
        if self._on:
            self._added_at.update(dict.fromkeys(names, self._clock.wall()))

    def on_pauses_changed(self) -> None:
        old, self._known_pauses, now = self._known_pauses, self._writer.pauses, self._clock.wall()
        for pause in set(old.values()) - set(self._known_pauses.values()):
            self._pauses.append(pause._replace(until=int(min(pause.until or now, now))))
        if old:
            self.poll()

    def note_outage(self, start: float, reason: MissReason) -> None:
        self._outages.append(Outage(start, self._clock.wall(), reason))

    def _plan(self, due: float) -> None:
        self._clock.cancel(self._timer)
        self._next_due = due
        if due < inf:
            seconds = (due - self._lead_ms - self._clock.wall()) / 1000
            self._timer = self._clock.call_later(seconds, self.poll)

    def on_steps_queued(self) -> None:
        self._steps_are_news = True
        self.poll()

    def _poll_with_next_write(self) -> None:
        """So the steps that a result releases are claimed at once, and by the same commit."""
        if not self.polling:
            self.poll()

    def poll(self) -> None:
        """One at a time, since each counts the room that the last has left."""
        self._again = self.polling
        if self.polling or not (self._on or any(self._runs)):
            return
        self._plan(inf)  # from here on, it gathers what clients say during the write
        runs = list(self._runs) if self._review_due else []
        begun = {
            r: r.attempt for r in runs if r.attempt_reported < r.attempt and self._runs.has_begun(r)
        }
        review = partial(
            entry_claims.review,
            begun=[(run.id, attempt) for run, attempt in begun.items()],
            unstarted=[run.id for run in runs if not run.started and run not in begun],
        )
        poll = partial(self._poll_in_txn, review if self._review_due else None, self._check_names)
        self.polling, self._review_due, self._check_names = True, False, False
        self._writer.ask(poll, partial(self._on_poll, begun))

    def _poll_in_txn(
        self,
        review: Callable[[WriteTransaction], Mapping[int, str]] | None,
        check_names: bool,
        tx: WriteTransaction,
    ) -> _Poll:
        """Runs in the ledger's thread. Tasks that have no run under way get the room first."""
        found, now = _Poll(), self._clock.wall()
        if review is not None:
            found.withdrawn = review(tx)
        first_due = entry_claims.first_due(tx.db) if self._on else {}
        through, not_admitted = now + 0.001, self._runs.not_admitted()
        if self._ahead:
            tasks = filter(None, map(self._tasks.get, first_due))
            copies = max((self._runs.most_at_once(task.spec) for task in tasks), default=0)
            self._lead_ms = _LEAD_MS + _LEAD_MS_PER_COPY * copies
            through += self._lead_ms + _SLACK_MS
        if self._on and tx.pipelines_version:
            self._claim_steps(tx, found, not_admitted)
        for name in sorted(first_due, key=lambda name: (name in not_admitted, first_due[name])):
            if (due := first_due[name]) > through:
                found.next_due = min(found.next_due, due)
            elif (task := self._tasks.get(name)) and (
                room := self._room(task, found, not_admitted)
            ):
                runs, due = entry_claims.claim(tx, task, room, now, through, self._outages_of(task))
                found.claimed.append((task, runs))
                not_admitted[name] = not_admitted.get(name, 0) + len(runs)
                found.next_due = min(found.next_due, due or inf)
                found.without_room += () if due else (name,)
        if check_names and self._on:
            overdue = [name for name, due in first_due.items() if due <= through]
            found.unknown_tasks = entry_claims.unknown_tasks(tx, overdue, list(self._tasks))
        return found

    def _claim_steps(
        self, tx: WriteTransaction, found: _Poll, not_admitted: dict[str, int]
    ) -> None:
        pipelines.settle(tx)
        is_news, queues = tx.has_new_steps or self._steps_are_news, steps.queues(tx.db)
        tx.has_new_steps = self._steps_are_news = False
        seconds = backfills.advance(tx, queues)
        found.next_due = self._clock.wall() + self._lead_ms + 1000 * seconds
        if tx.has_new_steps:
            is_news, tx.has_new_steps, queues = True, False, steps.queues(tx.db)
        chosen: dict[TaskState, list[pipelines.QueuedStep]] = {}
        for queue in sorted(queues, key=lambda queue: (queue.task in not_admitted, queue.oldest)):
            task = self._tasks.get(name := queue.task)
            if (
                task
                and task.key == queue.task_key
                and (room := self._room(task, found, not_admitted))
            ):
                chosen[task] = steps.oldest(tx.db, queue, room)
                not_admitted[name] = not_admitted.get(name, 0) + len(chosen[task])
                found.without_room += (
                    (name,) if queue.has_several and len(chosen[task]) == room else ()
                )
        runs = steps.claim(tx, {task.key: its_steps for task, its_steps in chosen.items()})
        found.claimed += [(task, runs[task.key]) for task in chosen]
        if tx.db.postgres and is_news and (len(chosen) < len(queues) or found.without_room):
            entries.notify(tx.db, tx.now)  # another host may be able to start what is left

    def _room(self, task: TaskState, found: _Poll, not_admitted: Mapping[str, int]) -> int:
        """If there is none, it notes when to look again."""
        if not task.key:
            return 0
        if pause := pause_of(self._writer.pauses, task.spec.name, self._clock.wall()):
            found.next_due = min(found.next_due, (pause.until or inf) + self._lead_ms)
            return 0
        if not (room := self._runs.room(task.spec, not_admitted)):
            found.without_room.append(task.spec.name)
        return room

    def _outages_of(self, task: TaskState) -> list[Outage]:
        spec, worker = task.spec, self._executor.dispatcher.outage
        outages = [
            Outage(
                pause.since, pause.until or inf, MissReason(pause.describe(spec.zone)), "skipped"
            )
            for pause in (*self._pauses, *self._writer.pauses.values())
            if pause.task in (spec.name, EVERY_TASK)
        ]
        outages += (*self._outages, Outage(0, self._added_at.get(spec.name, 0), NO_DAEMON))
        if spec.starts_in_worker:
            outages.append(Outage(worker.start, worker.end, MissReason(worker.reason)))
        return outages

    def _on_poll(self, begun: dict[Run, int], found: _Poll, error: Exception | None) -> None:
        self.polling = False
        if error is not None:  # the scheduler polls again when the ledger is back
            return
        for run, attempt in begun.items():
            run.attempt_reported = attempt
        for run in [run for run in self._runs if run.id in found.withdrawn]:
            reason = found.withdrawn[run.id]
            run.may_retry &= reason != waits.CANCELLED
            if not (run.started and run.may_retry):  # once started, it outlasts a replacement
                self._runs.withdraw(run, "cancelled", reason)
        for task, claimed in found.claimed:
            self._start(task, claimed)
        if found.unknown_tasks is not None:
            self.unknown_tasks = found.unknown_tasks
        self._without_room = found.without_room
        if self._again:
            self.poll()
        else:
            self._plan(min(self._next_due, found.next_due))
            self._check_room()

    def _start(self, task: TaskState, claimed: list[Claimed]) -> None:
        clock, runs = self._clock, []
        now, monotonic = clock.wall(), clock.monotonic()  # in this order, no run can be early
        for id, due, entry in claimed:
            runs.append(run := Run(task, int(due)))
            run.id, run.entry, run.start_at = (
                id,
                entry,
                monotonic + (due - now) / 1000 * (due > now),
            )
            run.source = Source.ENTRY if entry.schedule else Source.QUEUED
            if entry.schedule and due < now and task.spec.policy.catch_up_every:
                run.source = Source.CATCH_UP
        self._runs.add(task.spec.name, runs)
        for at, together in groupby(runs, lambda run: run.start_at):
            self._executor.submit(list(together), at)

    def _check_room(self) -> None:
        """Poll if a task that had no room has some now, and else wait for a run to end."""
        self._clock.cancel(self._room_timer)
        tasks = [self._tasks[name] for name in self._without_room if name in self._tasks]
        if self.polling or not (self._on and tasks):
            return
        not_admitted = self._runs.not_admitted()
        if any(self._runs.room(task.spec, not_admitted) for task in tasks):
            self.poll()
        else:
            self._executor.admission.on_next_room = self._check_room
            self._room_timer = self._clock.call_later(_RECHECK_ROOM_SECONDS, self._check_room)
