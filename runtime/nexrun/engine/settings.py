"""The engine's settings. An app reads them without loading the engine."""

import os
from typing import NamedTuple


class Limits(NamedTuple):
    max_runs: int = 1000
    max_processes: int = 64
    max_copies: int = 100
    ledger_size: int = 1024**3


def environment() -> str:
    return os.environ.get("NEXRUN_ENV", "").strip().lower() or "production"
