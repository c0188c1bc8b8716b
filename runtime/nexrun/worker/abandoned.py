"""After code has been abandoned. It may hold a lock for good, so the worker must be replaced."""

from collections.abc import Callable, Mapping
from types import FrameType

from nexrun import aio
from nexrun.protocol.messages import Unfit
from nexrun.timers.clock import Clock
from nexrun.worker import deadlines
from nexrun.worker.run import RunContext

_LOCK_TIMEOUT_SECONDS = 5.0
_OTHER_WAITS = ("wait", "join", "_wait_for_tstate_lock")


class AbandonedCode:
    """Runs that are under way finish here, unless they are stuck at a lock. Those fail."""

    def __init__(
        self, clock: Clock, runs: Mapping[int, RunContext], send: Callable[[Unfit], object]
    ) -> None:
        self._clock, self._runs, self._send = clock, runs, send
        self._reported = False

    def check(self) -> None:
        if (deadlines.abandoned or aio.abandoned) and not self._reported:
            self._reported = True
            self._send(Unfit("code that was abandoned there may hold locks"))
            self._fail_stuck_runs(set())

    def _fail_stuck_runs(self, waiting_before: set[FrameType]) -> None:
        waiting = set()
        for scope in [run.scope for run in self._runs.values() if run.scope is not None]:
            target = scope.target_greenlet()
            if (frame := target.gr_frame) in waiting_before:
                problem = "it waits for a lock that abandoned code may hold for good"
                target.throw(RuntimeError(problem))
            elif frame is not None and _waits_for_lock(frame):
                waiting.add(frame)
        self._clock.call_later(_LOCK_TIMEOUT_SECONDS, self._fail_stuck_runs, waiting)


def _waits_for_lock(frame: FrameType) -> bool:
    """Events, queues and `join` wait at a lock too, but for something else."""
    if frame.f_code.co_qualname != "LockType.acquire" or frame.f_locals["timeout"] is not None:
        return False
    return frame.f_back is None or frame.f_back.f_code.co_name not in _OTHER_WAITS
