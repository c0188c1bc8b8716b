"""Delivering to a receiver that may be slow or dead."""

import time
from collections import deque
from collections.abc import Callable

import gevent

from nexrun.system.logs import log

_YIELD_EVERY_SECONDS = 0.005  # for a receiver that never waits

_busy: set[object] = set()


class DeliveryQueue[T]:
    """Delivers in order, on a greenlet that lives while there is work. The oldest is dropped."""

    def __init__(self, what: str, deliver: Callable[[T], object], max_queued: int) -> None:
        self.queue: deque[T] = deque(maxlen=max_queued)
        self._what = what
        self._deliver = deliver
        self._overflowed = False

    @property
    def busy(self) -> bool:
        return self in _busy

    def send(self, item: T) -> None:
        if len(self.queue) == self.queue.maxlen and not self._overflowed:
            self._overflowed = True
            log.warning(f"{self._what} cannot keep up: the oldest are dropped")
        self.queue.append(item)
        if not self.busy:
            _busy.add(self)
            gevent.spawn_raw(self._work)

    def _work(self) -> None:
        yield_at = time.monotonic() + _YIELD_EVERY_SECONDS
        while self.queue:
            try:
                self._deliver(self.queue.popleft())
            except BaseException as error:
                log.app_error(f"{self._what} failed", error)
            if self.queue and time.monotonic() > yield_at:
                gevent.sleep(1e-6)  # unlike 0, this lets timers and sockets have a turn
                yield_at = time.monotonic() + _YIELD_EVERY_SECONDS
        self._overflowed = False
        _busy.discard(self)


def finish_deliveries(seconds: float) -> None:
    with gevent.Timeout(seconds, False):
        while _busy:
            gevent.sleep(0.01)
