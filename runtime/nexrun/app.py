"""The object that users make."""

from typing import TYPE_CHECKING

from nexrun.errors import NexrunError
from nexrun.registry import Registry
from nexrun.triggers.durations import Duration, parse_duration

if TYPE_CHECKING:
    from nexrun.worker.embedded import EmbeddedApp


class App(Registry):
    """An application's scheduled work. `nexrun serve` runs it; `start` and `stop` embed it."""

    _embedded: "EmbeddedApp | None" = None

    def start(self, *, state_dir: str | None = None, ledger: str | None = None) -> None:
        """Start running the app inside this program, which gevent must have patched."""
        from nexrun.worker.embedded import EmbeddedApp

        if self.sink is not None:
            raise NexrunError("the app is running already; under `nexrun serve`, drop app.start()")
        self._embedded = EmbeddedApp(self, state_dir, ledger)

    def stop(self, timeout: Duration = 60) -> None:
        """Start no more runs, wait up to `timeout` for those running, and cancel the rest."""
        seconds = parse_duration(timeout) if timeout else 0
        embedded, self._embedded = self._embedded, None
        if embedded is not None:
            embedded.stop(seconds)
