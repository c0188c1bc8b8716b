"""This node's lease in a fleet: until when the others take it for alive."""

from nexrun.ledger import models
from nexrun.scheduler.run import Run
from nexrun.timers.clock import Clock

# Runs that another host could double are cancelled this long before the lease ends: even one
# that has to be abandoned is gone by then.
_CANCEL_MARGIN_SECONDS = 5.0
KILL_MARGIN_SECONDS = 2.0
"""A worker that is too held to cancel them is killed this long before."""


class Lease:
    def __init__(self, clock: Clock, shared: bool) -> None:
        self.expires = 0.0
        self._clock = clock
        self._shared = shared

    def renewed(self, began: float) -> None:
        self.expires = max(self.expires, began + models.LEASE_SECONDS)

    def seconds_left(self) -> float:
        """Until runs that need it must be cancelled."""
        return self.expires - _CANCEL_MARGIN_SECONDS - self._clock.monotonic()

    def is_needed_by(self, run: Run) -> bool:
        """Whether another host would overlap or retry the run, once this one counts as dead."""
        if not self._shared or run.task.scope:
            return False
        policy = run.spec.policy
        return bool(policy.retries_after_cut or policy.overlap or policy.locks)

    def allows(self, run: Run) -> bool:
        return not self._shared or not self.is_needed_by(run) or self.seconds_left() > 0
