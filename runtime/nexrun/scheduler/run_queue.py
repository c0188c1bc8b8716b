"""Runs that are due and need the worker: they are admitted as it gets to them."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from math import inf

from nexrun.scheduler.admission import Admission
from nexrun.scheduler.dispatcher import Dispatcher
from nexrun.scheduler.run import Run
from nexrun.timers.clock import Clock

_MAX_BACKLOG = 500
_MAX_DEFERRED = 32


class RunQueue:
    """A run holds its place and locks from admission on, though the worker may be far behind.

    Admitting a burst at once would therefore fill `max_runs` with runs that have not begun, shut
    out shell tasks, and skip slots over limits that were never really reached. So the worker
    gets a bounded backlog, of at most half the places. And a run that would be refused is put
    off until that backlog is gone, since what stands in its way may take only microseconds.
    """

    def __init__(
        self,
        clock: Clock,
        admission: Admission,
        dispatcher: Dispatcher,
        begin: Callable[[Run], object],
        confirming: Collection[Run],
    ) -> None:
        """`confirming` are on their way to the worker, once the ledger has answered."""
        self._confirming = confirming
        self._clock = clock
        self._admission = admission
        self._dispatcher = dispatcher
        self._begin = begin
        self._due: deque[tuple[float, deque[Run]]] = deque()  # each claim's runs, and since when
        self._deferred: list[Run] = []

    def behind_since(self) -> float:
        """When the oldest run that the worker has not got to was due."""
        worker = self._dispatcher.available
        return min(
            self._due[0][0] if self._due else inf,
            worker.backlog_since() if worker else inf,
            self._dispatcher.parked_since(),
        )

    def send_ahead(self, runs: Sequence[Run], at: float) -> None:
        """Let the worker's own timer start those whose admission is already certain."""
        admission, limiter = self._admission, self._admission.runs
        if (worker := self._dispatcher.available) is None or self._due or self._deferred:
            return
        for run in runs[: max(0, min(_MAX_BACKLOG, limiter.limit // 2 - limiter.count))]:
            spec = run.spec
            if (
                spec.program is None
                and "filters" not in spec.hooks
                and (
                    spec.name not in admission.copies
                    or (run.entry and admission.is_uncontended(run))
                )
                and not spec.policy.locks
                and not (spec.policy.overlap and admission.takes_fleet_locks(run))
                and admission.skip_reason(run) is None
            ):
                run.start_at = at
                self._begin(run)
        worker.flush()

    def add(self, runs: Sequence[Run]) -> None:
        self._due.append((self._clock.monotonic(), deque(runs)))
        self.advance()

    def advance(self) -> None:
        """Admit as many as the worker has room for."""
        worker, admission = self._dispatcher.available, self._admission
        if worker is None and not self._dispatcher.closed:
            return
        backlog = (worker.backlog if worker else 0) + len(self._confirming)
        if self._deferred:
            if backlog:
                return
            since = self._due[0][0] if self._due else self._clock.monotonic()
            self._due.appendleft((since, deque(self._deferred)))
            self._deferred = []
        most = max(1, min(_MAX_BACKLOG, admission.runs.limit // 2))
        while self._due and backlog < most and len(self._deferred) < _MAX_DEFERRED:
            runs = self._due[0][1]
            run = runs.popleft()
            if not runs:
                self._due.popleft()
            if run.life is not None:  # it was sent ahead, or cancelled
                continue
            if backlog and not admission.is_uncontended(run):
                self._deferred.append(run)
            else:
                self._begin(run)
                backlog += run.action is not None or run in self._confirming
        if worker is not None:
            worker.flush()
