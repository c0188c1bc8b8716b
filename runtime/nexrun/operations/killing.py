"""Seeing a kill through, from inside the daemon or from outside."""

import time
from collections.abc import Callable
from contextlib import suppress

from nexrun.operations.ledger_api import Json
from nexrun.system import ipc
from nexrun.system.state import StateFolder

_PATIENCE = 5.5  # any run that can be ended has ended by then


def await_end(state: StateFolder, look: Callable[[], list[Json]]) -> list[Json]:
    """What `look` says of the runs once they have all ended, or at last."""
    give_up = time.monotonic() + _PATIENCE
    while True:
        time.sleep(0.05)
        runs = look()
        running = [run["id"] for run in runs if run["outcome"] == "running"]
        if not running or time.monotonic() > give_up:
            return runs
        # Only the supervisor can reach a run that holds its worker's loop.
        with suppress(OSError), ipc.connect(state, ipc.SUPERVISOR, 0.5) as supervisor:
            supervisor.recv(100)
            supervisor.sendall(ipc.encode({"op": "kill", "runs": running[:200]}))
