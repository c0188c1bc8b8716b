"""What a worker's shell and isolated runs start from, which the scheduler must be told."""

import os
import sys
from collections.abc import Callable

from nexrun.protocol.messages import Environment
from nexrun.worker.process_state import shared_cwd_and_umask

Snapshot = dict[bytes, bytes]


class SharedEnvironment:
    """Loading, `on_start` and hooks can change its variables. What a job changes is left out."""

    def __init__(self, send: Callable[[Environment], object]) -> None:
        self._send = send
        self._variables: dict[str, str] = {}

    def share_all(self) -> None:
        self._variables = dict(os.environ)
        self.send()

    def snapshot(self) -> Snapshot:
        return _raw_variables().copy()

    def share_changes(self, before: Snapshot) -> None:
        if (now := _raw_variables()) != before:
            for name, _ in before.items() ^ now.items():
                if name in now:
                    self._variables[os.fsdecode(name)] = os.fsdecode(now[name])
                else:
                    self._variables.pop(os.fsdecode(name), None)
            self.send()

    def send(self) -> None:
        self._send(self.current())

    def current(self) -> Environment:
        cwd, umask = shared_cwd_and_umask()
        path = [entry for entry in sys.path if isinstance(entry, str)]
        return Environment(dict(self._variables), cwd or None, umask, path, sys.executable)


def _raw_variables() -> Snapshot:
    """Copying `os.environ` itself would take longer than a whole run."""
    raw: Snapshot = getattr(os.environ, "_data", {})
    return raw
