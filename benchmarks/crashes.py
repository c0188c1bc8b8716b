"""Kill a daemon at random moments, and check that no slot ran twice or went unaccounted for.

python -m benchmarks.crashes [KILLS]
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.harness import Site, is_gone, wait_for
from tests.ledger.audit import NOTE_SLOT, audit

TASKS = {
    "plain": "call(note_slot)",
    "slow": "call(slowly)",
    "alone": "call(slowly).without_overlapping()",
    "replayed": "call(note_slot).catch_up('1h', every=True)",
}
APP = f"""{NOTE_SLOT}
def slowly():
    note_slot()
    time.sleep(0.15)

@app.schedule
def tasks(schedule):
""" + "".join(
    f"    schedule.{words}.name({name!r}).every('100ms').keep(runs=10**6)\n"
    for name, words in TASKS.items()
)


def crash(site: Site) -> None:
    """Kill every process of a daemon at once: mostly at work, sometimes while it starts."""
    at_work = random.random() < 0.8
    daemon = site.serve(wait=at_work)
    time.sleep(random.uniform(0, 0.6))
    workers = [daemon.worker] if at_work else []
    for pid in (daemon.pid, *workers):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    daemon.process.wait()
    wait_for(lambda: all(map(is_gone, workers)))


def main(kills: int = 200) -> None:
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        site.write(APP)
        try:
            for _ in range(kills):
                crash(site)
            daemon = site.serve()
            daemon.finished("plain", 10)
            daemon.stop()
        finally:
            site.daemons[-1].kill()
        total: Counter[str] = Counter()
        for task in TASKS:
            total += (outcomes := audit(site.history(task), site.notes(task), 100))
            print(f"{task:<9}", ", ".join(f"{n:,} {name}" for name, n in outcomes.most_common()))
        assert not total["running"]
        print(f"{kills} kills, {total.total():,} slots: none ran twice, each is in the ledger once")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
