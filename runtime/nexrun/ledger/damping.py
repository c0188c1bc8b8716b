"""When a change in health is worth an alert. The rule is the same for a task and for the ledger."""

from dataclasses import dataclass

QUIET_MS, REMINDER_MS = 15 * 60_000, 24 * 3_600_000


@dataclass(slots=True)
class Damper:
    """After a recovery it only counts, for a while. Trouble that lasts comes up once a day."""

    quiet_until: int = 0
    alert_at: int | None = None
    """When `on_time` is to be called."""
    failures: int = 0
    recoveries: int = 0

    def on_change(self, bad: bool, now: int) -> bool:
        """Whether to send an alert now."""
        if not self.failures and not (bad and 0 < self.quiet_until - now <= QUIET_MS):
            self._on_sent(bad, now)
            return True
        self.failures += bad
        self.recoveries += not bad
        self.alert_at = self.quiet_until
        return False

    def on_time(self, bad: bool, now: int) -> tuple[int, int]:
        """An alert is due. Returns the failures and recoveries that it has kept quiet about."""
        counts = self.failures, self.recoveries
        self._on_sent(bad, now)
        return counts

    def _on_sent(self, bad: bool, now: int) -> None:
        self.failures = self.recoveries = 0
        self.quiet_until, self.alert_at = (0, now + REMINDER_MS) if bad else (now + QUIET_MS, None)
