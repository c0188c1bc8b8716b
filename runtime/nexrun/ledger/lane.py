"""A real thread for work that blocks, so that the hub never does."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from gevent import get_hub

from nexrun.system.threads import SimpleQueue, start_thread

Then = Callable[[Any, BaseException | None], object]


class Lane:
    """Does one job at a time, in order, and calls `then(result, error)` back in the hub."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], Then] | None] = SimpleQueue()
        self._done: deque[Callable[[], object]] = deque()
        self._bell: Any = None

    def submit(self, job: Callable[[], object], then: Then) -> None:
        if self._bell is None:
            self._bell = get_hub().loop.async_()
            self._bell.start(self._deliver)
            start_thread(self._work)
        self._jobs.put((job, then))

    def close(self, last: Callable[[], object]) -> None:
        if self._bell is None:
            last()
        else:
            self.submit(last, lambda *_: self._bell.close())
            self._jobs.put(None)

    def _work(self) -> None:
        while item := self._jobs.get():
            job, then = item
            try:
                self._done.append(partial(then, job(), None))
            except Exception as error:
                self._done.append(partial(then, None, error))
            del item, job, then
            self._bell.send()

    def _deliver(self) -> None:
        while self._done:
            self._done.popleft()()


class InlineLane(Lane):
    """For a virtual clock, under which the work takes no time."""

    def submit(self, job: Callable[[], object], then: Then) -> None:
        then(job(), None)
