"""The list of tasks: their definitions, joined with what the ledger knows of them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from nexrun.config import environment
from nexrun.ledger import queries
from nexrun.ledger.models import Pause, pause_of
from nexrun.ledger.queries import RunRow
from nexrun.operations.ledger_api import Json, LedgerAPI, row_as_json
from nexrun.tasks.spec import TaskSpec
from nexrun.tasks.task import Task
from nexrun.triggers.describe import describe
from nexrun.triggers.times import iso
from nexrun.triggers.timing import beyond_calendar
from nexrun.triggers.trigger import Follows, Untimed
from nexrun.triggers.zones import END


class TaskStatuses(NamedTuple):
    """Where every task stands."""

    now: int
    pauses: Mapping[str, Pause] = {}
    troubles: Mapping[str, str] = {}
    running: Mapping[str, int] = {}
    waiting: Mapping[str, int] = {}
    """How many of those that are running."""
    last: Mapping[str, RunRow] = {}

    def paused_until(self, task: Task | TaskSpec, tasks: Mapping[str, Task | TaskSpec]) -> float:
        """Before this, none of its slots starts: it is paused, or a task that it follows is."""
        if not self.pauses:
            return 0
        names, ends = [task.name], [0.0]
        for name in names:
            ends += [pause.end] if (pause := pause_of(self.pauses, name, self.now)) else []
            if (one := tasks.get(name)) and isinstance(one.trigger, Follows):
                names += [parent for parent in one.trigger.names if parent not in names]
        return max(ends)

    def state(self, task: Task | TaskSpec) -> str:
        if not task.policy.runs_in(environment()):
            return "disabled"
        if self.pauses and pause_of(self.pauses, task.name, self.now):
            return "paused"
        if (count := self.running.get(task.name)) is None:
            return self.troubles.get(task.name, "active")
        return "running" if count > self.waiting.get(task.name, 0) else "waiting"


def statuses(ledger: LedgerAPI) -> TaskStatuses:
    last = {line.task: line for line in reversed(queries.latest_of_each(ledger.db))}
    live, troubles = ledger.running(), queries.troubles(ledger.db)
    running, waiting = Counter(r.task for r in live), Counter(r.task for r in live if r.waiting)
    return TaskStatuses(ledger.now, ledger.pauses(), troubles, running, waiting, last)


def rows(
    tasks: Iterable[Task | TaskSpec],
    all_tasks: Mapping[str, Task | TaskSpec],
    statuses: TaskStatuses,
    after: int,
    count: int,
) -> Iterator[Json]:
    """`next` leaves out the slots that a pause will skip."""
    shared: dict[tuple[int, float], tuple[str, str, list[str | None]]] = {}
    for task in tasks:
        resumes = statuses.paused_until(task, all_tasks)
        if (timing := shared.get((id(task.timing), resumes))) is None:
            coming = task.trigger.effective.slots(int(min(max(after, resumes - 1), END)), END)
            slots = [iso(slot, task.zone) for slot in islice(coming, count)]
            timing = describe(task.timing), str(task.zone), slots
            shared[id(task.timing), resumes] = timing
        state, last = statuses.state(task), statuses.last.get(task.name)
        if state == "active" and not timing[2] and not isinstance(task.trigger.effective, Untimed):
            unknown = beyond_calendar(task.trigger.effective, after, END)
            state = state if unknown or resumes else "finished"
        yield {
            "name": task.name,
            "schedule": timing[0],
            "timezone": timing[1],
            "next": [] if state == "disabled" else timing[2],
            "state": state,
            "last": last and row_as_json(last),
            "description": task.policy.description,
        }
