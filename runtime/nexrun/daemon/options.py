"""What `serve` was asked to do, and its hold on the state folder."""

import os
from typing import NamedTuple

from nexrun.errors import NexrunError
from nexrun.system.state import StateFolder

LEDGER_URL = "ledger-url"
"""The file from which one-off commands learn which ledger the daemon uses."""


class Options(NamedTuple):
    app: str | None
    state: str
    ledger: str
    crontabs: list[tuple[str, bool]]
    http: str | None
    stop_timeout: float
    max_memory: int | None
    watch: bool
    log_level: str


def claim_folder(state: StateFolder) -> None:
    if not state.locks.take("serve", os.getpid()):
        raise NexrunError(
            f"another daemon (PID {state.locks.holder('serve')}) uses the state folder {state}; "
            "stop it, use `nexrun reload`, or choose another folder with --state-dir"
        )
    state.host()
