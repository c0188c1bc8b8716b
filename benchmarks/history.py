"""How long the reports take on a ledger of a million runs, beyond the command's start-up.

python -m benchmarks.history [POSTGRESQL_URL]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing

from nexrun.ledger.database import connect
from nexrun.operations.ledger_api import LedgerAPI
from nexrun.operations.why import why
from nexrun.system.state import StateFolder
from tests.ledger.writing import SECOND, LedgerNode, seconds

RUNS, BATCH = 1_000_000, 10_000


def fill(node: LedgerNode, outcome: str) -> int:
    """The worst case: one old run of a rare task, under a million of a busy one."""
    start = node.now - RUNS * SECOND
    node.run(node.register(start, name="rare"), [start + SECOND], "failed", "boom", output="hello")
    busy = node.register(start, name="busy")
    for first in range(1, RUNS, BATCH):
        node.run(busy, seconds(start, first, first + BATCH), outcome)
    return start


def questions(start: int) -> dict[str, Callable[[LedgerAPI], object]]:
    return {
        "schedule:history": lambda r: r.history(None, 20),
        "schedule:history --failed": lambda r: r.history(None, 20, True),
        "schedule:history rare": lambda r: r.history("rare", 20),
        "schedule:history rare --failed": lambda r: r.history("rare", 20, True),
        "schedule:history busy --failed": lambda r: r.history("busy", 20, True),
        "schedule:logs rare": lambda r: r.logs("rare"),
        "schedule:logs busy": lambda r: r.logs("busy"),
        "schedule:why busy": lambda r: why(r, "busy"),
        "schedule:why busy --at OLDEST": lambda r: why(r, "busy", start + SECOND),
    }


def main(url: str = "") -> None:
    """A PostgreSQL database must be empty, and gets only the first of the two ledgers."""
    for outcome in ("succeeded",) if url else ("succeeded", "failed"):
        with tempfile.TemporaryDirectory() as folder:
            state = StateFolder(folder)
            with closing(connect(url, state)) as db:
                start = fill(LedgerNode(db), outcome)
            print(f"{RUNS:,} runs that {outcome}")
            for command, ask in questions(start).items():
                began = time.perf_counter()
                with closing(connect(url, state)) as db, db.transaction(writing=False):
                    ask(LedgerAPI(db, state))
                print(f"  {command:<34}{(time.perf_counter() - began) * 1000:7.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
