"""An app-wide limit on what runs at once."""

from collections import OrderedDict, deque
from collections.abc import Callable

from nexrun.scheduler.run import Coroutine, Run, RunEnded, Source, wait


class ConcurrencyLimiter:
    """Tasks with no running run go first, and a tenth of the places is theirs alone."""

    def __init__(self, limit: int, what: str, wake: Callable[[Run], object]) -> None:
        self.count = 0
        self._what = what
        self._wake = wake
        self._running: dict[str, int] = {}
        self._waiting: OrderedDict[str, deque[Run]] = OrderedDict()
        self._idle_tasks: deque[str] = deque()  # waiting tasks that may have no running run
        self.resize(limit)

    def resize(self, limit: int) -> None:
        self.limit, self._shared = limit, max(1, limit - max(1, limit // 10))
        self._let_in()

    def has_room(self, name: str) -> bool:
        limit = self._shared if name in self._running else self.limit
        return self.count < limit and name not in self._waiting

    def room(self, name: str) -> int:
        """For how many runs of that task."""
        return max(self._shared - self.count, self.has_room(name)) - len(
            self._waiting.get(name, ())
        )

    def enter(self, run: Run, name: str) -> None:
        self.count += 1
        self._running[name] = self._running.get(name, 0) + 1
        run.places += (self,)

    def wait_for_room(self, run: Run, name: str) -> Coroutine[None]:
        """Enters when its turn comes. Only one slot of a task may wait."""
        if name in self._waiting and run.source is Source.SCHEDULE and run.attempt == 1:
            full = f"the limit of {self.limit:,} {self._what} was reached"
            raise RunEnded("skipped", f"{full}, and an earlier slot was waiting")
        self._waiting.setdefault(name, deque()).append(run)
        if name not in self._running:
            self._idle_tasks.append(name)
        try:
            while self not in run.places:
                yield from wait(run, f"for room under the limit of {self.limit:,} {self._what}")
        finally:
            if self not in run.places:
                self._waiting[name].remove(run)
                if not self._waiting[name]:
                    del self._waiting[name]

    def leave(self, name: str) -> None:
        self.count -= 1
        if (left := self._running.pop(name) - 1) > 0:
            self._running[name] = left
        if self._waiting:
            if not left and name in self._waiting:
                self._idle_tasks.append(name)
            self._let_in()

    def _let_in(self) -> None:
        while self._waiting and (name := self._next()) is not None:
            queue = self._waiting.pop(name)
            run = queue.popleft()
            if queue:
                self._waiting[name] = queue
            self.enter(run, name)
            self._wake(run)

    def _next(self) -> str | None:
        while self._idle_tasks and self.count < self.limit:
            name = self._idle_tasks.popleft()
            if name in self._waiting and name not in self._running:
                return name
        return next(iter(self._waiting)) if self.count < self._shared else None
