"""100,000 entries, replaced and cancelled at random, through kill -9s and reloads.

None may run twice, be lost, or run after a cancel that returned true.
"""

import random
import signal
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

from benchmarks.measure import VICTIMS, kill_9, temporary_site
from nexrun import Client
from nexrun.ledger.database import connect
from nexrun.system.state import StateFolder
from tests.harness import wait_for
from tests.postgres import Server

COUNT = 100_000
APP = """
def job(serial):
    note(f"{serial} {current_run().attempt} {time.time()}")
    time.sleep(serial % 100 == 0 and 0.05)

@app.schedule
def tasks(schedule):
    with schedule.group().on_demand().keep(runs=10**6):
        schedule.call(job).name("once")
        schedule.call(job).name("retried").retry(9)
"""


def disturb(sites, url, done, faults, chance):
    while not done.wait(chance.uniform(0.3, 1.5)):
        site, fault = chance.choice(sites), chance.choice([*VICTIMS, "reload"])
        faults[fault] += 1
        if fault == "reload":
            site.daemons[-1].process.send_signal(signal.SIGHUP)
        else:
            kill_9(site, fault)
        if fault in ("scheduler", "both"):
            site.serve("--ledger", url)


def store(client, chance):
    """Returns each key's serial numbers, and when a cancel of each returned true."""
    serials, cancelled, keys = defaultdict(list), {}, []
    for serial in range(COUNT):
        if keys and chance.random() < 0.2:
            key = chance.choice(keys[-2000:])
        else:
            keys.append(key := (chance.choice(["once", "retried"]), str(serial)))
        client.schedule(key[0], key=key[1], args=[serial], delay=chance.choice([0, 0.02, 0.5, 2]))
        serials[key].append(serial)
        if serial % 10 == 0:
            key = chance.choice(keys[-chance.choice([5, 2000]) :])
            if client.cancel(*key):
                for old in serials[key]:
                    cancelled.setdefault(old, time.time())
    return serials, cancelled


def check(sites, db, serials, cancelled):
    starts = defaultdict(list)
    for line in (line for site in sites for line in site.notes()):
        serial, attempt, when = line.split()
        starts[int(serial)].append((attempt, float(when)))
    with db.transaction(writing=False):
        rows = db.query("SELECT arguments, outcome FROM entry_runs JOIN runs ON id = run")
    outcomes = {int(arguments[2:-5]): outcome for arguments, outcome in rows}
    assert len(outcomes) == len(rows), "an entry has two runs"
    cut = 0
    for (task, _), its_serials in serials.items():
        for serial in its_serials:
            attempts = [attempt for attempt, _ in starts[serial]]
            assert len(attempts) == len(set(attempts)), f"{serial} ran twice"
            assert all(when <= cancelled.get(serial, when) for _, when in starts[serial]), serial
        if (last := its_serials[-1]) not in cancelled:
            assert last in outcomes, f"{last} is lost"
            assert starts[last] or outcomes[last] in ("interrupted", "cancelled"), last
            cut += not starts[last]
            assert starts[last] or task == "once" or outcomes[last] == "cancelled", last
    return Counter(outcomes.values()), cut


def main(url, hosts):
    with ExitStack() as stack:
        sites = [stack.enter_context(temporary_site()) for _ in range(hosts)]
        for site in sites:
            site.write(APP)
            site.serve("--ledger", url)
        client, done, faults = Client(state_dir=sites[0].state), threading.Event(), Counter()
        arguments = sites, url, done, faults, random.Random(hosts)
        (thread := threading.Thread(target=disturb, args=arguments)).start()
        try:
            serials, cancelled = store(client, random.Random(0))
        finally:
            done.set()
            thread.join()
        wait_for(lambda: not any(client.list()), 120)
        time.sleep(10)
        for site in sites:
            site.daemons[-1].stop()
        db = connect(url, StateFolder(str(sites[0].state)))
        outcomes, cut = check(sites, db, serials, cancelled)
        print(f"{hosts} host(s), {dict(faults)}: {COUNT:,} entries under {len(serials):,} keys")
        print(f"  {len(cancelled):,} cancelled; runs: {dict(outcomes)}; {cut} of those cut unbegun")


if __name__ == "__main__":
    main("sqlite", 1)
    with Server() as server:
        main(server.new_database(), 3)
