"""What the dashboard and the JSON API show: a page of tasks, a task, runs, a run, entries."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import tzinfo
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from nexrun.errors import NexrunError, NotFound
from nexrun.ledger import (
    alerts,
    backfills,
    definitions,
    entries,
    overview,
    queries,
    run_search,
    steps,
)
from nexrun.ledger.database import LedgerError
from nexrun.ledger.definitions import Disagreements
from nexrun.ledger.entries import EntryRow
from nexrun.ledger.models import EVERY_TASK, HEALTH, Node, Pause, pause_of
from nexrun.ledger.queries import Details, RunRow
from nexrun.ledger.run_search import NO_LIMIT, RunFilter, RunPage
from nexrun.operations import backfill, listing, previews, timeline, troubles
from nexrun.operations.daemon_api import DaemonAPI
from nexrun.operations.entries import read_position, write_position
from nexrun.operations.ledger_api import Json, LedgerAPI
from nexrun.operations.listing import TaskStatuses
from nexrun.operations.pipelines import StepView, steps_beside
from nexrun.operations.timeline import Mark, Outlook, Window
from nexrun.operations.troubles import Trouble
from nexrun.operations.why import why
from nexrun.tasks.spec import TaskSpec
from nexrun.text import quoted
from nexrun.triggers.trigger import Follows, OnDemand
from nexrun.triggers.zones import machine_zone

TASK_FILTERS = ("all", "trouble", "running", "waiting", "paused")
_RECENT = 24
_ENTRIES_A_PAGE = 50


class TaskSearch(NamedTuple):
    words: str
    show: str
    page: int


class RunSearch(NamedTuple):
    """`since` and `until` are as they were typed."""

    task: str | None
    show: str
    limit: int
    since: str = ""
    until: str = ""
    before: int = NO_LIMIT


class TaskView(NamedTuple):
    """A task as it stands. `row` is its row in `schedule:list`; `recent` is newest first."""

    task: TaskSpec
    row: Json
    trouble: Trouble | None
    pause: Pause | None
    """Of its own and that of all, the longer."""
    has_own_pause: bool
    running: int
    waiting: int
    """How many of those."""
    wait_reason: str | None
    next_entry: float | None
    queued_steps: int
    recent: list[RunRow]
    outlook: Outlook


class TaskPage(NamedTuple):
    """`counts` says how many of the tasks that match the words each filter would show."""

    views: list[TaskView]
    counts: dict[str, int | None]
    page: int
    pages: int
    trouble_left_out: int
    """By the words."""


class RunView(NamedTuple):
    row: RunRow
    details: Details
    arguments: str | None
    steps: list[StepView]


class Dashboard:
    def __init__(self, operations: DaemonAPI) -> None:
        self.operations = operations
        self._scheduler = operations.scheduler
        self._task_health: tuple[Mapping[str, float], Mapping[str, str]] = ({}, {})

    @property
    def zone(self) -> tzinfo:
        return self.operations.app_zone or machine_zone()

    def now(self) -> int:
        return int(self._scheduler.clock.wall())

    def health_problem(self) -> str | None:
        """What keeps the daemon from doing its job, in words that anyone may read."""
        if self._scheduler.writer.error is not None:
            return "ledger down"
        return None if self._scheduler.scheduling else "stopping"

    def read[T](self, fn: Callable[[LedgerAPI], T]) -> T:
        """A ledger that is down is not asked: it may not answer, and it lacks the latest runs."""
        if (ledger_error := self._scheduler.writer.error) is not None:
            raise LedgerError(str(ledger_error))
        return self.operations.read(fn)

    def defined(self, name: str) -> TaskSpec:
        """Only the exact name: looking for a near one among thousands would hold the loop."""
        if (task := self._scheduler.specs.get(name)) is None:
            raise NotFound(f"there is no task {quoted(name)}")
        return task

    def own_pause(self, name: str) -> Pause | None:
        pause = self._scheduler.writer.pauses.get(name)
        return pause if pause and pause.end > self.now() else None

    def paused_and_removed(self) -> list[str]:
        names = self._scheduler.writer.pauses.keys() - {EVERY_TASK}
        return sorted(n for n in names if n not in self._scheduler.specs and self.own_pause(n))[:50]

    def task_page(self, search: TaskSearch, size: int = 50) -> TaskPage:
        """A page of tasks: the worst trouble first, and otherwise in the order of the code."""
        statuses, words = self._statuses(), search.words.casefold().split()
        specs, in_trouble, left_out = list(self._scheduler.specs.values()), statuses.troubles, 0
        if words:
            matching = [task for task in self.operations.yielding(specs) if _matches(task, words)]
            left_out = sum(task.name in in_trouble for task in specs)
            left_out, specs = left_out - sum(t.name in in_trouble for t in matching), matching
        now, pauses, waiting = statuses.now, statuses.pauses, statuses.waiting
        running = {name for name, n in statuses.running.items() if n > waiting.get(name, 0)}
        paused = {name for name, pause in pauses.items() if pause.end > now}
        chosen = {
            "all": specs,
            "trouble": [task for task in specs if task.name in in_trouble],
            "running": [task for task in specs if task.name in running],
            "waiting": [task for task in specs if task.name in waiting],
            "paused": specs if EVERY_TASK in paused else [t for t in specs if t.name in paused],
        }
        ranks = {kind: -rank for rank, kind in enumerate(HEALTH)}
        tasks = sorted(
            chosen[search.show], key=lambda task: ranks[in_trouble.get(task.name, HEALTH[0])]
        )
        pages = max(1, -(-len(tasks) // size))
        page = min(search.page, pages)
        views = self._views(tasks[(page - 1) * size : page * size], statuses)
        return TaskPage(
            views, {show: len(its) for show, its in chosen.items()}, page, pages, left_out
        )

    def task_view(self, name: str) -> TaskView | None:
        """None for a task that only the ledger knows: it was removed, or is another host's."""
        if name not in self._scheduler.specs and (
            self.own_pause(name) or self.read(lambda ledger: queries.keys_of(ledger.db, name))
        ):
            return None
        return self._views([self.defined(name)], self._statuses())[0]

    def marks(
        self, views: Sequence[TaskView], window: Window
    ) -> tuple[list[list[Mark]], list[Window]]:
        """For each of these tasks; and the outages."""
        names = [view.task.name for view in views]
        past, outages, now = self.read(
            lambda r: (timeline.past(r, names, window), timeline.outages(r, window), r.now)
        )
        each = self.operations.yielding(views)
        return [past[v.task.name] + timeline.coming(v.outlook, window, now) for v in each], outages

    def why(self, name: str, at: str) -> Json:
        return self.read(lambda r: why(r, name, r.moment(at, name, past=True) if at else None))

    def runs(self, search: RunSearch, to_the_limit: bool = False) -> RunPage:
        """With `to_the_limit`, it goes on until the page is full or the history ends."""

        def read(ledger: LedgerAPI, before: int, limit: int) -> RunPage:
            task, show, _, since, until, _ = search
            wanted = RunFilter(
                show,
                ledger.moment(since, task, past=True) if since else 0,
                ledger.moment(until, task, past=True, end_of_day=True) if until else NO_LIMIT,
                before,
            )
            keys = None if task is None else queries.keys_of(ledger.db, task)
            if task is not None and not keys and task not in self._scheduler.specs:
                raise NotFound(f"there is no task {quoted(task)}; give its whole name")
            rows, older = run_search.page(ledger.db, keys, wanted, limit)
            begun = [row for row in rows if show != "running" or (row.started or 0) <= ledger.now]
            return RunPage(ledger.with_states(begun), older)

        rows, older = self.read(lambda ledger: read(ledger, search.before, search.limit))
        while to_the_limit and older and len(rows) < search.limit:
            more, older = self.read(partial(read, before=older, limit=search.limit - len(rows)))
            rows += more
        return RunPage(rows, older)

    def recent(self, names: Sequence[str], limit: int) -> dict[str, list[RunRow]]:
        def read(ledger: LedgerAPI) -> dict[str, list[RunRow]]:
            found = overview.recent(ledger.db, names, limit)
            rows = iter(ledger.with_states(list(chain(*found.values()))))
            return {name: list(islice(rows, len(its))) for name, its in found.items()}

        return self.read(read)

    def run(self, id: int) -> RunView:
        def read(ledger: LedgerAPI) -> RunView:
            db, row = ledger.db, ledger.run(str(id))
            details, arguments = queries.details(db, id), queries.arguments(db, row)
            return RunView(row, details, arguments, steps_beside(ledger, row))

        return self.read(read)

    def entries(
        self, task: str | None, prefix: str, after: str
    ) -> tuple[list[EntryRow], str | None]:
        """Also returns the `after` of the next page."""
        start, size = read_position(after), _ENTRIES_A_PAGE
        rows = self.read(lambda ledger: entries.page(ledger.db, task, prefix, start, size + 1))
        return rows[:size], write_position(rows[size - 1]) if rows[size:] else None

    def entry(self, task: str, key: str) -> tuple[EntryRow, list[RunRow]]:
        """With its latest runs."""
        entry, runs = self.read(
            lambda r: (
                entries.get(r.db, task, key),
                r.with_states(queries.of_entry(r.db, task, key, 25)),
            )
        )
        if entry is None:
            raise NotFound(f"{quoted(task)} has no entry {quoted(key)}")
        return entry, runs

    def followers(self, name: str) -> list[str]:
        if name not in self._scheduler.writer.followed:
            return []
        specs = list(self._scheduler.specs.values())
        return [s.name for s in specs if isinstance(s.trigger, Follows) and name in s.trigger.names]

    def backfills(
        self, task: str | None = None, limit: int = 20, only_running: bool = False
    ) -> list[Json]:
        """The latest, newest first."""

        def read(ledger: LedgerAPI) -> list[Json]:
            keys = None if task is None else queries.keys_of(ledger.db, task)
            db = ledger.db
            found = backfills.running(db) if only_running else backfills.latest(db, keys, limit)
            return [backfill.progress(ledger, one.id) for one in found[:limit]]

        return self._read_or([], read) if only_running else self.read(read)

    def preview(self, action: str, target: str, when: str) -> list[str]:
        if action == "kill":
            return self._read_or([], lambda ledger: previews.of_kill(ledger, target))
        spec = self.operations.startable(self.defined(target).name).spec
        room = self._scheduler.executor.admission.has_copy_and_place(spec)
        is_followed = spec.name in self._scheduler.writer.followed

        def read(ledger: LedgerAPI) -> list[str]:
            slot = ledger.moment(when, spec.name, past=True) if when else None
            inputs = previews.of_inputs(spec, is_followed, slot, ledger.now)
            return previews.of_run(ledger, spec, *room) + inputs

        return self._read_or([], read)

    def undelivered_alerts(self) -> list[str]:
        if not self._scheduler.writer.receivers:
            return []
        return self.operations.undelivered_alerts(
            self._read_or({}, lambda r: alerts.undelivered(r.db))
        )

    def disagreements(self) -> Disagreements:
        return self._read_or(Disagreements({}, {}), lambda r: definitions.disagreements(r.db))

    def hosts(self) -> list[tuple[Node, int]]:
        """The living daemons of a fleet, each with the number of runs running on its host."""

        def read(ledger: LedgerAPI) -> list[tuple[Node, int]]:
            running = overview.running(ledger.db, "host", ledger.now)
            return [(n, running.get(n.host, 0)) for n in ledger.daemons() if n.role != "one-off"]

        return self._read_or([], read) if self._scheduler.writer.db.shared else []

    def task_health(self) -> tuple[Mapping[str, float], Mapping[str, str]]:
        """Each task's last success and its trouble; as last seen, while the ledger is down."""
        with suppress(NexrunError):
            self._task_health = self.read(
                lambda r: (overview.last_successes(r.db), queries.troubles(r.db))
            )
        return self._task_health

    def _read_or[T](self, if_down: T, fn: Callable[[LedgerAPI], T]) -> T:
        with suppress(LedgerError):
            return self.read(fn)
        return if_down

    def _statuses(self) -> TaskStatuses:
        """Without the ledger, what this daemon knows: enough to find a run and kill it."""
        if self._scheduler.writer.error is not None:
            running = Counter(run.spec.name for run in self._scheduler.executor.runs)
            return TaskStatuses(self.now(), self._scheduler.writer.pauses, {}, running)
        return self.read(
            lambda r: TaskStatuses(
                r.now,
                r.pauses(),
                queries.troubles(r.db),
                overview.running(r.db, "name", r.now),
                overview.waiting(r.db),
            )
        )

    def _views(self, tasks: list[TaskSpec], statuses: TaskStatuses) -> list[TaskView]:
        names, specs, now = [task.name for task in tasks], self._scheduler.specs, statuses.now
        recent = {} if self._scheduler.writer.error else self.recent(names, _RECENT)
        troubled = [name for name in names if name in statuses.troubles]
        causes = self.read(lambda ledger: troubles.explain(ledger, troubled)) if troubled else {}
        waits = not statuses.waiting.keys().isdisjoint(names)
        reasons = self.read(lambda ledger: overview.wait_reasons(ledger.db)) if waits else {}
        untimed = [task for task in tasks if isinstance(task.trigger, OnDemand | Follows)]
        is_known = untimed and not self._scheduler.writer.error
        pending = self.read(lambda ledger: _pending(ledger, untimed)) if is_known else {}
        last = {
            row.task: row
            for its_rows in recent.values()
            for row in reversed(its_rows)
            if row.outcome != "running"
        }
        rows = listing.rows(tasks, specs, statuses._replace(last=last), now, 1)
        return [
            TaskView(
                task,
                row,
                causes.get(name := task.name),
                pause_of(statuses.pauses, name, now),
                name in statuses.pauses and statuses.pauses[name].end > now,
                statuses.running.get(name, 0),
                statuses.waiting.get(name, 0),
                reasons.get(name),
                (its_pending := pending.get(name, (None, 0)))[0],
                its_pending[1],
                its_rows := recent.get(name, []),
                Outlook(
                    OnDemand() if row["state"] == "disabled" else task.trigger.effective,
                    statuses.paused_until(task, specs),
                    timeline.usual_duration_ms(its_rows),
                ),
            )
            for task, row in self.operations.yielding(zip(tasks, rows, strict=True))
        ]


def _pending(ledger: LedgerAPI, tasks: list[TaskSpec]) -> dict[str, tuple[float | None, int]]:
    """What has no run yet: when each task's first entry is due, and how many steps are queued."""
    return {
        task.name: (
            entries.first_due(ledger.db, task.name) if isinstance(task.trigger, OnDemand) else None,
            steps.count_queued(ledger.db, task.name) if isinstance(task.trigger, Follows) else 0,
        )
        for task in tasks
    }


def _matches(task: TaskSpec, words: list[str]) -> bool:
    return all(map(f"{task.name} {task.policy.description}".casefold().__contains__, words))
