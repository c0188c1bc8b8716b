"""An app-wide limit on what goes on at once."""

from collections import OrderedDict, deque

from nexrun.runners.guard import wait_for_turn
from nexrun.runners.run import Run
from nexrun.timers.clock import Clock, Waiter


class Gate:
    """Tasks with nothing inside go first, and a tenth of the places is theirs alone."""

    def __init__(self, clock: Clock, limit: int, what: str) -> None:
        self.full = f"the limit of {limit:,} {what} was reached, and an earlier slot was waiting"
        self._clock = clock
        self._limit = limit
        self._shared = max(1, limit - max(1, limit // 10))
        self._count = 0
        self._inside: dict[str, int] = {}
        self._waiting: OrderedDict[str, deque[tuple[Run, Waiter]]] = OrderedDict()
        self._newcomers: deque[str] = deque()  # waiting tasks that may have nothing inside

    def enter(self, run: Run, name: str) -> bool:
        """Waits if need be. False if the task has a slot waiting already."""
        inside = self._inside.get(name, 0)
        if self._count < (self._shared if inside else self._limit) and name not in self._waiting:
            self._count += 1
            self._inside[name] = inside + 1
            run.gates += (self,)
            return True
        if name in self._waiting and not (run.patient or run.manual or run.attempt > 1):
            return False
        place = (run, Waiter(self._clock))
        self._waiting.setdefault(name, deque()).append(place)
        if not inside:
            self._newcomers.append(name)
        try:
            wait_for_turn(run, place[1])
        finally:
            if not place[1].woken:
                self._waiting[name].remove(place)
                if not self._waiting[name]:
                    del self._waiting[name]
        return True

    def leave(self, name: str) -> None:
        self._count -= 1
        if (left := self._inside.pop(name) - 1) > 0:
            self._inside[name] = left
        elif name in self._waiting:
            self._newcomers.append(name)
        while self._waiting and (chosen := self._next()) is not None:
            queue = self._waiting.pop(chosen)
            run, waiter = queue.popleft()
            if queue:
                self._waiting[chosen] = queue
            self._count += 1
            self._inside[chosen] = self._inside.get(chosen, 0) + 1
            run.gates += (self,)
            waiter.wake()

    def _next(self) -> str | None:
        while self._newcomers and self._count < self._limit:
            name = self._newcomers.popleft()
            if name in self._waiting and name not in self._inside:
                return name
        return next(iter(self._waiting)) if self._count < self._shared else None
