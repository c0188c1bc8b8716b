"""A real thread for work that blocks, so that the hub never does."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from gevent import get_hub

from nexrun.system.threads import SimpleQueue, start_thread

OnDone = Callable[[Any, Exception | None], object]


class IOThread:
    """Does one job at a time, in order, and calls `on_done(result, error)` back in the hub."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], OnDone] | None] = SimpleQueue()
        self._done: deque[Callable[[], object]] = deque()
        self._wakeup: Any = None

    def submit(self, job: Callable[[], object], on_done: OnDone) -> None:
        if self._wakeup is None:
            self._wakeup = get_hub().loop.async_()
            self._wakeup.start(self._deliver)
            start_thread(self._work)
        self._jobs.put((job, on_done))

    def close(self, last: Callable[[], object]) -> None:
        if self._wakeup is None:
            last()
        else:
            self.submit(last, lambda *_: self._wakeup.close())
            self._jobs.put(None)

    def _work(self) -> None:
        while item := self._jobs.get():
            job, on_done = item
            try:
                self._done.append(partial(on_done, job(), None))
            except Exception as error:
                self._done.append(partial(on_done, None, error))
            del item, job, on_done
            self._wakeup.send()

    def _deliver(self) -> None:
        while self._done:
            self._done.popleft()()


class InlineThread(IOThread):
    """For a virtual clock, under which the work takes no time."""

    def submit(self, job: Callable[[], object], on_done: OnDone) -> None:
        on_done(job(), None)
