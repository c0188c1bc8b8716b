"""Three daemons on PostgreSQL, with clocks 2 s apart, while hosts and the server fail.

python -m benchmarks.chaos [SLOTS]
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import psutil

from benchmarks.measure import kill_9, wait_until_none_is_left
from tests.harness import Site, wait_for
from tests.ledger.audit import NOTE_SLOT, audit
from tests.postgres import PASSWORD, Cable, Server

PERIOD = 200
PLAIN = [f"plain-{number}" for number in range(8)]
SHARED = [*PLAIN, "alone", "held"]
LEASE, OUTAGE = 12, 16  # seconds; a short lease lets more faults fit
APP = f"""{NOTE_SLOT}
def slowly():
    note_slot()
    time.sleep(0.3)

def hold():
    note_slot()
    while not told("go"):
        note(f"{{time.time()}} {{current_run().id}}", "inside")
        time.sleep(0.1)

@app.schedule
def tasks(schedule):
    def task(fn, name):
        return schedule.call(fn).name(name).every("{PERIOD}ms").keep(runs=10**6)

    for name in {PLAIN}:
        task(note_slot, name)
    task(slowly, "alone").without_overlapping()
    task(hold, "held").without_overlapping()
    task(note_slot, "local").on_every_server()
"""


class Host(Site):
    def __init__(self, folder: Path, cable: Cable, clock_error: int) -> None:
        super().__init__(folder)
        self.cable = cable
        self.env |= {"NEXRUN_HOST": folder.name, "NEXRUN_LEDGER": cable.url}
        self.setup = f"import time; time.time = lambda true=time.time: true() + {clock_error}"
        self.setup += f"\nfrom nexrun.ledger import models; models.LEASE_SECONDS = {LEASE}"
        self.write(APP)

    def signal(self, number: int) -> None:
        scheduler = psutil.Process(self.daemons[-1].pid)
        for process in (scheduler, *scheduler.children()):
            process.send_signal(number)

    def inside(self) -> list[tuple[float, str]]:
        """When a run of `held` showed that it was running, and its id."""
        return [(float(at), run) for at, run in map(str.split, self.notes("inside"))]


class Fleet:
    def __init__(self, server: Server, hosts: list[Host]) -> None:
        self.server, self.hosts = server, hosts
        self.lock_freed: list[float] = []
        self.deaths: list[float] = []
        self.thaws: list[float] = []
        self.victims = cycle(["both", "scheduler"])

    def holder(self) -> Host:
        now = time.time()
        return wait_for(lambda: [h for h in self.hosts if h.inside()[-1:] > [(now, "")]])[0]

    def kill(self) -> None:
        host, died = self.holder(), time.time()
        kill_9(host, next(self.victims))
        self.deaths.append(died)
        self.holder()
        self.lock_freed.append(time.time() - died)
        host.serve()

    def kill_worker(self) -> None:
        kill_9(self.holder(), "worker")

    def freeze(self) -> None:
        (host := self.holder()).signal(signal.SIGSTOP)
        time.sleep(OUTAGE)
        self.thaws.append(time.time())
        host.signal(signal.SIGCONT)

    def cut_off(self) -> None:
        (host := self.holder()).cable.cut()
        time.sleep(OUTAGE)
        host.cable.mend()

    def restart_postgresql(self) -> None:
        self.server.stop(random.choice([signal.SIGINT, signal.SIGQUIT]))
        time.sleep(random.uniform(0, 3))
        self.server.start()

    def hiccup(self) -> None:
        """Faults shorter than a lease, on any host."""
        for host in self.hosts:
            host.signal(signal.SIGSTOP)
            time.sleep(random.uniform(0, 1))
            host.signal(signal.SIGCONT)
            host.cable.cut()
            time.sleep(random.uniform(0, 1))
            host.cable.mend()


def report(fleet: Fleet) -> None:
    hosts, total = fleet.hosts, Counter[str]()
    history = hosts[0].history()
    for task in SHARED:
        notes = [slot for host in hosts for slot in host.notes(task)]
        total += audit([row for row in history if row["task"] == task], notes, PERIOD)
    for host in hosts:
        own = [r for r in history if (r["task"], r["host"]) == ("local", host.folder.name)]
        audit(own, host.notes("local"), PERIOD)
        assert not any(PASSWORD in daemon.text() for daemon in host.daemons)
    assert not total["running"]
    print(f"{total.total():,} slots: none ran twice, each is in the ledger once")
    print(", ".join(f"{count:,} {outcome}" for outcome, count in total.most_common()))
    print("runs by host:", [sum(len(host.notes(task)) for task in PLAIN) for host in hosts])
    print("a dead host's lock was free after", ", ".join(f"{s:.1f} s" for s in fleet.lock_freed))
    ran = {(task, int(slot)) for host in hosts for task in PLAIN for slot in host.notes(task)}
    nexts = [(int(death * 1000) // PERIOD + 2) * PERIOD for death in fleet.deaths]
    taken = sum((task, slot) in ran for slot in nexts for task in PLAIN)
    print(f"of the first unclaimed slots after a kill, {taken} of {len(nexts) * len(PLAIN)} ran")
    holders: list[str] = []
    stirred = 0
    for at, run in sorted(sign for host in hosts for sign in host.inside()):
        if run not in holders:
            holders.append(run)
        elif run != holders[-1]:
            assert any(0 < at - thaw < 1 for thaw in fleet.thaws), f"run {run} outlived its lock"
            stirred += 1
    print(f"a lock passed on {len(holders) - 1} times; steps of an old holder on waking: {stirred}")


def main(slots: int = 10_000) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Server())
        url = server.new_database()
        hosts = [
            Host(folder / name, stack.enter_context(Cable(url)), error)
            for name, error in zip("abc", (-2, 0, 2), strict=True)
        ]
        for host in hosts:
            stack.callback(lambda host=host: host.daemons[-1].kill())
            host.serve()
        fleet, done = Fleet(server, hosts), Counter[str]()
        end = time.monotonic() + slots / len(SHARED) * PERIOD / 1000
        on_a_host = [fleet.kill, fleet.kill_worker, fleet.freeze, fleet.cut_off]
        faults = cycle([*on_a_host, fleet.restart_postgresql, fleet.hiccup])
        while time.monotonic() < end:
            time.sleep(random.uniform(3, 6))
            (fault := next(faults))()
            done[fault.__name__] += 1
        time.sleep(6)
        for host in hosts:
            host.tell()
        for host in hosts:
            host.daemons[-1].stop()
            wait_until_none_is_left(host)
        print(", ".join(f"{name}: {count}" for name, count in done.items()))
        report(fleet)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
