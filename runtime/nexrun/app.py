"""The object that users make."""

from functools import cached_property
from typing import TYPE_CHECKING

from nexrun.errors import NexrunError
from nexrun.registry import Registry
from nexrun.triggers.durations import Duration, parse_duration

if TYPE_CHECKING:
    from nexrun.client.client import Client
    from nexrun.worker.embedded import EmbeddedApp


class App(Registry):
    """An application's scheduled work. `nexrun serve` runs it; `start` and `stop` embed it."""

    _embedded: EmbeddedApp | None = None

    @cached_property
    def client(self) -> Client:
        """A client of this app's own ledger."""
        from nexrun.client.client import Client

        return Client(state_dir=self.state.path if self.state else None, name=self.name)

    def start(self, *, state_dir: str | None = None, ledger: str | None = None) -> None:
        """Start running the app inside this program, which gevent must have patched."""
        from nexrun.worker.embedded import EmbeddedApp

        if self.sink is not None:
            raise NexrunError("the app is running already; under `nexrun serve`, drop app.start()")
        vars(self).pop("client", None)  # its folder or its ledger may be another now
        self._embedded = EmbeddedApp(self, state_dir, ledger)

    def stop(self, timeout: Duration = 60) -> None:
        """Start no more runs, wait up to `timeout` for those running, and cancel the rest."""
        seconds = parse_duration(timeout) if timeout else 0
        embedded, self._embedded = self._embedded, None
        if embedded is not None:
            embedded.stop(seconds)
