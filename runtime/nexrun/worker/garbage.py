"""Freeing what a run held, cycles included, when it ends. That may be a connection or a lock."""

import gc
import time
from math import inf
from types import FrameType
from typing import Any

from nexrun.system.libc import trim_heap
from nexrun.system.memory import resident_bytes
from nexrun.timers.clock import Clock

# After a full collection, the next waits for so many times its length.
_PAUSE_AFTER_FAILURE, _PAUSE_AFTER_SUCCESS = 20, 500
_MAX_GROWTH = 1.25  # or until the process has grown by this factor


def clear_frames(error: BaseException) -> None:
    """Free the local variables of its tracebacks, which can still be printed."""
    errors, seen = [error], set()
    while errors:
        if id(current := errors.pop()) in seen:
            continue
        seen.add(id(current))
        errors += [other for other in (current.__cause__, current.__context__) if other is not None]
        if isinstance(current, BaseExceptionGroup):
            errors += current.exceptions
        traceback = current.__traceback__
        while traceback is not None:
            frame: FrameType | None = traceback.tb_frame
            # CPython tracks a frame only once it has ended. Clearing a generator's before that,
            # as `traceback.clear_frames` does, would close the generator.
            while frame is not None and gc.is_tracked(frame) and id(frame) not in seen:
                seen.add(id(frame))
                frame.clear()
                frame = frame.f_back
            traceback = traceback.tb_next


class Collector:
    """It collects only the generations that the objects of ended runs can have reached.

    An object moves up one generation with each collection that it survives. So the leavings of a
    run that no collection has interrupted are all young, and collecting them costs the same
    however large the heap. Only a full collection visits the heap, and those are rationed.
    """

    def __init__(self, clock: Clock) -> None:
        self.epoch = 1
        """Counts collections. A run notes it as it begins."""
        self.oldest_ended: float = inf
        """The least epoch among the runs that have ended since `collect`."""
        self._clock = clock
        self._last_epochs = [0, 0, 0]  # by generation, that which its last collection began
        self._full_ended = self._full_seconds = self._began = 0.0
        self._full_due, self._timer = inf, 0
        self._bytes_after_full = 0

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)
        self._clock.cancel(self._timer)

    def collect(self, after_failure: bool = False) -> None:
        """Call it in a greenlet, since finalizers may wait."""
        since, self.oldest_ended = self.oldest_ended, inf
        if since == inf or not gc.isenabled():
            return
        if max(self._last_epochs[1:]) <= since:
            gc.collect(0 if self._last_epochs[0] <= since else 1)
            return
        pause = _PAUSE_AFTER_FAILURE if after_failure else _PAUSE_AFTER_SUCCESS
        due = self._full_ended + pause * self._full_seconds
        if due <= time.monotonic() or resident_bytes() > self._bytes_after_full * _MAX_GROWTH:
            self._collect_all()
            return
        gc.collect(1)
        if due < self._full_due:
            self._clock.cancel(self._timer)
            self._full_due = due
            self._timer = self._clock.call_at(due, self._clock.spawn, self._collect_all)

    def _collect_all(self) -> None:
        self._clock.cancel(self._timer)
        self._full_due = inf
        gc.collect()
        trim_heap()
        self._bytes_after_full = resident_bytes()

    def _on_collection(self, phase: str, info: dict[str, Any]) -> None:
        if phase == "start":
            self.epoch = self._last_epochs[info["generation"]] = self.epoch + 1
            self._began = time.monotonic()
        elif info["generation"] == 2:
            self._full_ended = time.monotonic()
            self._full_seconds = self._full_ended - self._began
