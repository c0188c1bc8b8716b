"""Noticing steps of the wall clock and, in a fleet, keeping to the server's."""

from collections.abc import Callable

from nexrun.timers.clock import Clock

_MIN_STEP_MS = 100
_MAX_SKEW_MS = 25


class ClockMonitor:
    """`on_jump` gets the milliseconds by which wall time has moved against the timers."""

    def __init__(self, clock: Clock, on_jump: Callable[[float], object]) -> None:
        self._clock = clock
        self._on_jump = on_jump
        self._offset_ms = clock.wall_offset_ms()
        self._follows_server = False

    def check(self) -> bool:
        """Returns True if wall time has stepped, in which case `on_jump` has been called."""
        if abs(step := self._drift_ms()) < _MIN_STEP_MS:
            return False
        if self._follows_server:  # so one host's wrong clock cannot use up the fleet's slots
            self._cancel_drift(_MIN_STEP_MS)
            step = 0
        self._offset_ms += step
        self._on_jump(step)
        return True

    def follow_server(self, least_ms: float, most_ms: float) -> float:
        """Move no further than the reading proves, so that a slow answer moves nothing."""
        self._follows_server = True
        step = min(max(self._offset_ms, least_ms), most_ms) - self._offset_ms
        if abs(step) <= _MAX_SKEW_MS:
            return 0
        self._offset_ms += step
        self._cancel_drift(1)
        self._on_jump(step)
        return step

    def _drift_ms(self) -> float:
        return self._clock.wall_offset_ms() - self._offset_ms

    def _cancel_drift(self, within_ms: float) -> None:
        # More than once, since the process may be held up between reading the two clocks.
        while abs(drift := self._drift_ms()) >= within_ms:
            self._clock.skew -= drift
