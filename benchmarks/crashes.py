"""Kill a daemon at random moments, and check that no slot ran twice or went unaccounted for.

python -m benchmarks.crashes [KILLS]
"""

import random
import sys
import time
from collections import Counter

from benchmarks.measure import VICTIMS, kill_9, temporary_site, wait_until_none_is_left
from tests.harness import Site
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


APP += """
    schedule.shell("sleep 600 & sleep 600").every("100ms").max_copies(1)
    schedule.call(time.sleep, 600).every("100ms").max_copies(1).isolated()
"""


def crash(site: Site, victim: str) -> None:
    """Mostly at work, and sometimes while the daemon or a new worker starts."""
    if not site.daemons or site.daemons[-1].process.poll() is not None:
        site.serve("--stop-timeout", 1, wait=victim == "worker" or random.random() < 0.8)
    elif random.random() < 0.8:
        site.more_notes("plain", 1)
    time.sleep(random.uniform(0, 0.6))
    kill_9(site, victim)


def main(kills: int = 300) -> None:
    with temporary_site() as site:
        site.write(APP)
        victims = [random.choice(VICTIMS) for _ in range(kills - 1)]
        for victim in [*victims, "both"]:
            crash(site, victim)
        daemon = site.serve("--stop-timeout", 1)
        daemon.finished("plain", 10)
        daemon.stop()
        wait_until_none_is_left(site)
        print("Killed:", dict(Counter([*victims, "both"])), "and no process was left behind")
        total: Counter[str] = Counter()
        for task in TASKS:
            total += (outcomes := audit(site.history(task), site.notes(task), 100))
            print(f"{task:<9}", ", ".join(f"{n:,} {name}" for name, n in outcomes.most_common()))
        assert not total["running"]
        print(f"{kills} kills, {total.total():,} slots: none ran twice, each is in the ledger once")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
