"""The runs of entries that this node has claimed: the room they leave, and taking one back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from nexrun.ledger.entry_claims import expired
from nexrun.scheduler.admission import Admission
from nexrun.scheduler.dispatcher import Dispatcher
from nexrun.scheduler.run import Run
from nexrun.tasks.spec import TaskSpec
from nexrun.timers.clock import Clock
from nexrun.triggers.trigger import Follows, Untimed

MAX_RUNS_OF_A_TASK = 10_000
"""In memory, those that wait for a retry included."""


class EntryRuns:
    def __init__(
        self,
        clock: Clock,
        admission: Admission,
        dispatcher: Dispatcher,
        cancel: Callable[[Run, str], object],
    ) -> None:
        self._clock = clock
        self._admission = admission
        self._dispatcher = dispatcher
        self._cancel = cancel
        self._of_task: dict[str, dict[Run, None]] = {}

    def __iter__(self) -> Iterator[Run]:
        return chain.from_iterable(self._of_task.values())

    def add(self, name: str, runs: Sequence[Run]) -> None:
        self._of_task.setdefault(name, {}).update(dict.fromkeys(runs))
        for run in runs:
            if run.entry and run.entry.expires_ms and not run.started:
                seconds = (run.slot + run.entry.expires_ms - self._clock.wall()) / 1000
                timer = self._clock.call_later(seconds, self._expire, run, expired(run.entry))
                run.on_finish += (partial(self._clock.cancel, timer),)

    def remove(self, run: Run) -> None:
        del (runs := self._of_task[run.spec.name])[run]
        if not runs:
            del self._of_task[run.spec.name]

    def not_admitted(self) -> dict[str, int]:
        """By task, the runs that are about to take a copy and a place. Any thread may ask."""
        return {
            name: sum([not (run.counted or run.due or run.waits_for) for run in list(runs)])
            for name, runs in list(self._of_task.items())
        }

    def most_at_once(self, spec: TaskSpec) -> int:
        admission = self._admission
        return min(admission.max_copies(spec), admission.runs.limit, MAX_RUNS_OF_A_TASK)

    def room(self, spec: TaskSpec, not_admitted: Mapping[str, int]) -> int:
        """How many more runs of the task could start at once."""
        if spec.starts_in_worker and self._dispatcher.available is None:
            return 0
        in_memory = self._of_task.get(spec.name, {})
        if _takes_turns(spec) and any(not run.due for run in list(in_memory)):
            return 0
        room = self._admission.room(
            spec, not_admitted.get(spec.name, 0), sum(not_admitted.values())
        )
        return max(0, min(room, 1 if _takes_turns(spec) else MAX_RUNS_OF_A_TASK - len(in_memory)))

    def has_begun(self, run: Run) -> bool:
        """Whether its current attempt has."""
        if run.due is not None:
            return False
        if run.attempt_begun == run.attempt or run.action == "last hooks":
            return True
        if run.action in (None, "filters") or run.worker is None:
            return False
        return run.worker.page.marks[run.ticket] != run.worker.page.armed

    def withdraw(self, run: Run, outcome: str, reason: str) -> None:
        """End the run, unless its attempt has begun."""
        if run.cancel_reason is not None or self.has_begun(run):
            return
        # A worker may take the step at any moment, so only a recall is sure.
        if run.action in (None, "filters") or self._dispatcher.recall(run):
            run.cancel_outcome = outcome
            self._cancel(run, reason)

    def _expire(self, run: Run, reason: str) -> None:
        if not run.started:
            self.withdraw(run, "missed", reason)


def _takes_turns(spec: TaskSpec) -> bool:
    """Whether all its runs need one lock, so that claiming a second would gain nothing."""
    has_keys = isinstance(spec.trigger.effective, Untimed) or not isinstance(spec.trigger, Follows)
    return bool(spec.policy.locks or (spec.policy.overlap and not has_keys))
