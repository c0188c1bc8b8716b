"""The object that users make."""

from typing import TYPE_CHECKING

from nexrun.errors import NexrunError
from nexrun.registry import Registry
from nexrun.triggers.durations import Duration, parse_duration

if TYPE_CHECKING:
    from nexrun.daemon.service import Service


class App(Registry):
    """An application's scheduled work. `nexrun serve` runs it; `start` and `stop` embed it."""

    _embedded: "Service | None" = None

    def start(self, *, state_dir: str | None = None, ledger: str | None = None) -> None:
        """Start scheduling inside this program, which gevent must have patched."""
        from nexrun.daemon.embedded import embed

        if self.live is not None:
            raise NexrunError("the app is running already; under `nexrun serve`, drop app.start()")
        self._embedded = embed(self, state_dir, ledger)

    def stop(self, timeout: Duration = 60) -> None:
        """Start no more runs, wait up to `timeout` for those going, and cancel the rest."""
        service, self._embedded = self._embedded, None
        if service is not None:
            service.stop(parse_duration(timeout) if timeout else 0)
