"""`expect_success_every`: noticing that a task is overdue."""

from collections.abc import Mapping
from functools import partial

from nexrun.ledger import results
from nexrun.ledger.models import TaskState
from nexrun.scheduler.writer import LedgerWriter
from nexrun.timers.clock import Clock

_RETRY_SECONDS = 30.0


class OverdueCheck:
    def __init__(self, clock: Clock, writer: LedgerWriter, tasks: Mapping[str, TaskState]) -> None:
        self._clock = clock
        self._writer = writer
        self._tasks = tasks
        self._timer = 0
        self._stopped = False

    def check_after(self, seconds: float) -> None:
        self._clock.cancel(self._timer)
        if not self._stopped:
            self._timer = self._clock.call_later(seconds, self._check)

    def stop(self) -> None:
        self._stopped = True
        self._clock.cancel(self._timer)

    def _check(self) -> None:
        if watched := [task for task in self._tasks.values() if task.spec.policy.expect_success]:
            self.check_after(_RETRY_SECONDS)  # in case no answer comes
            check = partial(results.check_overdue, tasks=watched)
            self._writer.submit(check, lambda left: self.check_after(max(left, 0.1) + 0.01))
