"""Work that an attempt has handed to processes, threads and executors. A cut ends that too."""

import signal
import time
from threading import Thread
from typing import Any, TypeVar
from weakref import WeakSet

import gevent
from greenlet import greenlet

from nexrun.system import process_tags

T = TypeVar("T")

_TERM_GRACE_SECONDS = 0.5


class Background:
    def __init__(self) -> None:
        self.threads: WeakSet[Thread] = WeakSet()
        self.pool_threads: set[greenlet] = set()
        """Executors' threads, while they do this attempt's work."""
        self._futures: set[Any] = set()
        self._tag: range | None = None

    def add_future(self, future: T) -> T:
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)  # type: ignore[attr-defined]
        return future

    def process_tag(self) -> int:
        self._tag = self._tag or process_tags.for_attempt()
        return self._tag.start

    def interrupt(self, error: BaseException) -> None:
        """Call it in the hub. A plain thread may serve other runs too, so it is left alone."""
        if self._tag is not None:
            process_tags.send_signal(process_tags.find(self._tag), signal.SIGTERM)
        for future in list(self._futures):
            future.cancel()
        for thread in list(self.pool_threads):
            if thread in self.pool_threads:
                thread.throw(error)

    def kill_processes(self) -> None:
        """After `interrupt`."""
        if self._tag is not None:
            give_up = time.monotonic() + _TERM_GRACE_SECONDS
            while process_tags.find(self._tag) and time.monotonic() < give_up:
                gevent.sleep(0.02)
            process_tags.kill(self._tag)

    @property
    def busy(self) -> bool:
        return bool(self._futures) or any(thread.is_alive() for thread in self.threads)
