"""Five million mixed runs, with tasks added and removed, and reloads. Nothing may keep growing."""

import json
import os
import time

import psutil

from benchmarks.measure import table, temporary_site

RUNS = int(os.environ.get("SOAK_RUNS", 5_000_000))
APP = """
import asyncio, gc, greenlet, itertools, json
done = itertools.count()

def fails(): raise ValueError("as planned")
def flaky():
    if current_run().attempt == 1: raise OSError("once")
async def awaits(): await asyncio.sleep(0.001)

@app.schedule
def tasks(s):
    kinds = [
        (800, lambda: s.call(int)),
        (50, lambda: s.call(int).timeout(5).before(int).after(int).without_overlapping()),
        (40, lambda: s.call(time.sleep, 0.01)),
        (40, lambda: s.call(print, "a line")),
        (20, lambda: s.call(awaits)),
        (3, lambda: s.call(fails)),
        (3, lambda: s.call(flaky).retry(1, backoff=0.01)),
        (3, lambda: s.call(time.sleep, 9).timeout(0.02)),
        (1, lambda: s.call(lambda: app.cache.set(str(time.time()), bytes(1000)))),
        (1, lambda: s.shell("echo a line")),
    ]
    for kind, (count, task) in enumerate(kinds):
        for number in range(count):
            task().name(f"{kind}-{number}").every("100ms").keep(runs=200, days=0.0005)
    s.call(int).name("isolated").every(10).isolated()

def churn():
    number = next(done)
    app.schedule(lambda s: s.call(int).name(f"guest-{number % 200}").every("100ms").keep(runs=20))
    app.unschedule(f"guest-{(number - 20) % 200}")
    clear(after(60_000, int))

app.on_start(lambda: tick(100, churn))

@app.command("greenlets", in_daemon=True)
def greenlets():
    print(sum(isinstance(thing, greenlet.greenlet) and bool(thing) for thing in gc.get_objects()))
"""


def sample(site, worker):
    both = [psutil.Process(pid) for pid in (site.daemons[0].pid, worker)]
    return [
        sum(process.memory_info().rss for process in both) / 2**20,
        sum(process.num_fds() for process in both),
        sum(process.num_threads() for process in both),
        min(json.loads(site.run("greenlets").stdout) for _ in range(5)),
        sum(path.stat().st_size for path in site.state.glob("ledger.db*")) / 2**20,
    ]


with temporary_site() as site, open(os.devnull, "wb") as nowhere:
    site.write(APP, app='App(cache_size="1M")')
    site.serve("--log-level", "critical", wait=False, stdout=nowhere, stderr=nowhere)
    began, rows = time.monotonic(), []
    for tenth in range(1, 11):
        runs = 0
        while runs < RUNS * tenth / 10:
            time.sleep(2)
            runs = sum(run["id"] for run in site.json("schedule:history", "--limit", 1))
        worker = site.json("status", code=None)["worker_pid"]
        rows.append([runs, round(time.monotonic() - began), worker, *sample(site, worker)])
        if tenth in (1, 2, 8):  # the long stretch between shows what a reload would hide
            site.run("reload")
table(
    ["Runs", "Seconds", "Worker", "Memory, MB", "Files", "Threads", "Greenlets", "Ledger, MB"], rows
)
for column, slack in enumerate((1.15, 1.5, 1, 2, 1.15), 3):
    assert rows[7][column] <= slack * max(row[column] for row in rows[2:4]), (
        f"column {column} grows"
    )
