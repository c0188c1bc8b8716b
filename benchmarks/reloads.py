"""Fifty reloads under a 100 ms task and a 30-second run that must not overlap; then with kills."""

import random
import subprocess
import time
from collections import Counter

from benchmarks.measure import VICTIMS, kill_9, temporary_site, wait_until_none_is_left
from tests.ledger.audit import audit

APP = """
def long():
    note("+", "long")
    time.sleep(30)
    note("-", "long")

@app.schedule
def tasks(s):
    slot = lambda: round(current_run().scheduled_for.timestamp() * 10)
    s.call(lambda: note(slot())).name("fast").every("100ms").description("version {}")
    s.call(long).every("100ms").without_overlapping()
"""

with temporary_site() as site:
    site.write(APP.format(0))
    daemon = site.serve()
    site.wait_for_notes(file="long")
    began = time.monotonic()
    for version in range(1, 51):
        site.write(APP.format(version))
        site.run("reload")
    took = (time.monotonic() - began) / 50
    assert daemon.stop() == 0
    slots, marks = sorted(map(int, site.notes())), "".join(site.notes("long"))
    outcomes = Counter(run["outcome"] for run in site.history("fast"))
    long = site.history("long")[0]["outcome"]
doubled, absent = len(slots) - len(set(slots)), slots[-1] - slots[0] + 1 - len(set(slots))
print(f"50 reloads, {took:.2f} s each: {len(slots)} slots, {doubled} doubled, {absent} not run")
print(f"In the ledger: {dict(outcomes)}. The first long run {long}; starts and ends: {marks}")
assert not doubled and not absent and long == "succeeded" and "++" not in marks

with temporary_site() as site:
    site.write(APP.format(0))
    daemon = site.serve("--stop-timeout", 1)
    for victim in VICTIMS * 10:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        reload = site.popen("--state-dir", site.state, "reload", cwd="/", **quiet)
        time.sleep(random.uniform(0, 1.5 * took))
        kill_9(site, victim)
        reload.wait()
        daemon = daemon if victim == "worker" else site.serve("--stop-timeout", 1)
        site.more_notes()
    assert daemon.stop() == 0
    wait_until_none_is_left(site)
    outcomes = audit(site.history("fast"), [int(slot) * 100 for slot in site.notes()], 100)
print(f"30 reloads cut by a kill: {dict(outcomes)}; none doubled or lost, and no process left")
