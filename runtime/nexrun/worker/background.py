"""Work that an attempt has handed to processes, threads and executors. A cut ends that too."""

import signal
import threading
import time
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import gevent
from greenlet import greenlet

from nexrun.system import process_tags
from nexrun.timers.clock import Clock

_TERM_GRACE_SECONDS = 0.5


class Background:
    def __init__(self) -> None:
        self.threads: WeakSet[threading.Thread] = WeakSet()
        self.pool_threads: set[greenlet] = set()
        """Executors' threads, while they do this attempt's work."""
        self.pools: WeakSet[Any] = WeakSet()
        """Those of `multiprocessing`, which would replace any process that we killed."""
        self._futures: set[Any] = set()
        self._tag: range | None = None

    def add_future[T](self, future: T) -> T:
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)  # type: ignore[attr-defined]
        return future

    def process_tag(self) -> int:
        self._tag = self._tag or process_tags.for_attempt(self)
        return self._tag.start

    def interrupt(self, clock: Clock, error: BaseException) -> None:
        """Only what exists now: the attempt's clean-up code may start more.

        A plain thread may serve other runs too, so it is left alone. So is a pool's process, which
        could die holding a lock that the pool needs in order to end.
        """
        if self._tag is not None:
            pooled = {getattr(one, "pid", 0) for pool in self.pools for one in pool._pool}
            process_tags.send_signal(process_tags.find(self._tag) - pooled, signal.SIGTERM)
        clock.soon(self._cancel, list(self._futures), list(self.pool_threads), error)

    def end_processes(self) -> None:
        for pool in list(self.pools):
            self.threads.update(one for one in pool._pool if isinstance(one, threading.Thread))
            with gevent.Timeout(_TERM_GRACE_SECONDS, False), suppress(Exception):
                pool.terminate()
        if self._tag is not None:
            give_up = time.monotonic() + _TERM_GRACE_SECONDS
            while process_tags.find(self._tag) and time.monotonic() < give_up:
                gevent.sleep(0.02)
            process_tags.kill(self._tag)

    @property
    def busy(self) -> bool:
        # Not `is_alive`: an exception in `join` makes that false for good (bpo-45274).
        return bool(self._futures) or not self.threads.isdisjoint(threading.enumerate())

    def _cancel(self, futures: list[Any], threads: list[greenlet], error: BaseException) -> None:
        for future in futures:
            future.cancel()
        for thread in threads:
            if thread in self.pool_threads:
                thread.throw(error)
