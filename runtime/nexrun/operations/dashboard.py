"""What the dashboard and the JSON API show: a page of tasks, a task, runs, a run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import tzinfo
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from nexrun.errors import NexrunError, NotFound
from nexrun.ledger import definitions, overview, queries
from nexrun.ledger.database import LedgerError
from nexrun.ledger.definitions import Disagreements
from nexrun.ledger.models import HEALTH, Node, Pause, pause_of
from nexrun.ledger.queries import Details, RunRow
from nexrun.operations import listing
from nexrun.operations.daemon_api import DaemonAPI
from nexrun.operations.ledger_api import Json, LedgerAPI
from nexrun.operations.listing import TaskStatuses
from nexrun.operations.why import why
from nexrun.tasks.spec import TaskSpec
from nexrun.text import quoted
from nexrun.triggers.times import parse_relative
from nexrun.triggers.zones import machine_zone

T = TypeVar("T")

TASK_FILTERS = ("all", "trouble", "running", "paused")
RUN_FILTERS = ("all", "failed", "running")
_RECENT = 24


class TaskSearch(NamedTuple):
    words: str
    show: str
    page: int


class RunSearch(NamedTuple):
    task: str | None
    show: str
    limit: int


class TaskView(NamedTuple):
    """A task as it stands. `row` is its row in `schedule:list`; `recent` is newest first."""

    task: TaskSpec
    row: Json
    trouble: str | None
    pause: Pause | None
    running: int
    recent: list[RunRow]


class TaskPage(NamedTuple):
    """`counts` says how many of the tasks that match the words each filter would show."""

    views: list[TaskView]
    counts: dict[str, int]
    page: int
    pages: int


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

    def read(self, fn: Callable[[LedgerAPI], T]) -> T:
        """A ledger that is down is not asked: it may not answer, and it lacks the latest runs."""
        if (ledger_error := self._scheduler.writer.error) is not None:
            raise LedgerError(str(ledger_error))
        return self.operations.read(fn)

    def defined(self, name: str) -> TaskSpec:
        """Only the exact name: looking for a near one among thousands would hold the loop."""
        if (task := self.operations.scheduler.specs.get(name)) is None:
            raise NotFound(f"there is no task {quoted(name)}")
        return task

    def task_page(self, search: TaskSearch, size: int = 50) -> TaskPage:
        """A page of tasks: the worst trouble first, and otherwise in the order of the code."""
        statuses, words = self._statuses(), search.words.casefold().split()
        troubles, running, pauses = statuses.troubles, statuses.running, statuses.pauses
        counts = dict.fromkeys(TASK_FILTERS, 0)
        ranks: dict[str | None, list[TaskSpec]] = {kind: [] for kind in (*HEALTH[::-1], None)}
        for task in self.operations.yielding(list(self.operations.scheduler.specs.values())):
            name = task.name
            if words:
                text = f"{name} {task.policy.description}".casefold()
                if not all(map(text.__contains__, words)):
                    continue
            paused = bool(pauses and pause_of(pauses, name, statuses.now))
            shown = False
            for kind, fits in zip(
                TASK_FILTERS, (True, name in troubles, name in running, paused), strict=True
            ):
                if fits:
                    counts[kind] += 1
                    shown |= kind == search.show
            if shown:
                ranks[troubles.get(name)].append(task)
        tasks = list(chain(*ranks.values()))
        pages = max(1, -(-len(tasks) // size))
        page = min(search.page, pages)
        views = self._views(tasks[(page - 1) * size : page * size], statuses)
        return TaskPage(views, counts, page, pages)

    def task_view(self, name: str) -> TaskView | None:
        """None for a task that only the ledger knows: it was removed, or is another host's."""
        if name not in self.operations.scheduler.specs and self.read(
            lambda ledger: queries.keys_of(ledger.db, name)
        ):
            return None
        return self._views([self.defined(name)], self._statuses())[0]

    def why(self, name: str, at: str) -> Json:
        def ask(ledger: LedgerAPI) -> Json:
            try:
                zone = ledger.zone(name)
                instant = parse_relative(at, zone, ledger.now, past=True) if at else None
            except ValueError as error:
                raise NexrunError(str(error)) from None
            return why(ledger, name, instant)

        return self.read(ask)

    def runs(self, search: RunSearch) -> list[RunRow]:
        task, show, limit = search
        if show == "running":
            return self.read(
                lambda r: r.with_states(overview.running_rows(r.db, task, r.now, limit))
            )
        return self.read(lambda ledger: ledger.history(task, limit, failed=show == "failed"))

    def recent(self, names: Sequence[str], limit: int) -> dict[str, list[RunRow]]:
        def read(ledger: LedgerAPI) -> dict[str, list[RunRow]]:
            found = overview.recent(ledger.db, names, limit)
            rows = iter(ledger.with_states(list(chain(*found.values()))))
            return {name: list(islice(rows, len(its))) for name, its in found.items()}

        return self.read(read)

    def disagreements(self) -> Disagreements:
        with suppress(LedgerError):
            return self.read(lambda ledger: definitions.disagreements(ledger.db))
        return Disagreements({}, {})

    def run(self, id: int) -> tuple[RunRow, Details]:
        return self.read(lambda r: (row := r.run(str(id)), queries.details(r.db, row.id)))

    def hosts(self) -> list[tuple[Node, int]]:
        """The living daemons of a fleet, each with the number of runs running on its host."""
        with suppress(LedgerError):
            if self._scheduler.writer.db.shared:
                nodes, running = self.read(
                    lambda r: (r.daemons(), overview.running(r.db, "host", r.now))
                )
                return [
                    (node, running.get(node.host, 0)) for node in nodes if node.role != "one-off"
                ]
        return []

    def task_health(self) -> tuple[Mapping[str, float], Mapping[str, str]]:
        """Each task's last success and its trouble; as last seen, while the ledger is down."""
        with suppress(NexrunError):
            self._task_health = self.read(
                lambda r: (overview.last_successes(r.db), queries.troubles(r.db))
            )
        return self._task_health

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
        names = [task.name for task in tasks]
        recent = {} if self._scheduler.writer.error else self.recent(names, _RECENT)
        last = {
            row.task: row
            for its_rows in recent.values()
            for row in reversed(its_rows)
            if row.outcome != "running"
        }
        rows = listing.rows(tasks, statuses._replace(last=last), statuses.now, 1)
        return [
            TaskView(
                task,
                row,
                statuses.troubles.get(task.name),
                pause_of(statuses.pauses, task.name, statuses.now),
                statuses.running.get(task.name, 0),
                recent.get(task.name, []),
            )
            for task, row in self.operations.yielding(zip(tasks, rows, strict=True))
        ]
