"""A daemon with a million entries waiting, beside an empty one; and a backlog of a million."""

import time
from statistics import median

import psutil

from benchmarks.contestants import percentile
from benchmarks.measure import table, temporary_site
from nexrun import Client
from tests.postgres import Server

APP = """
@app.schedule
def tasks(schedule):
    schedule.call(abs).name("job").on_demand()
    late = lambda: note((time.time() - current_run().scheduled_for.timestamp()) * 1000)
    schedule.call(late).name("own").every("100ms")
"""
BATCH = 50_000


def megabytes(daemon):
    return sum(psutil.Process(pid).memory_info().rss for pid in (daemon.pid, daemon.worker)) / 2**20


def fill(client, prefix, when):
    for start in range(0, 10**6, BATCH):
        numbers = range(start, start + BATCH)
        client.schedule_many(
            "job", [{"key": f"{prefix}{n}", "args": [n], **when(n)} for n in numbers]
        )


def timed_us(call):
    times = []
    for n in range(500):
        began = time.perf_counter()
        call(f"waiting{n * 1999}")
        times.append(time.perf_counter() - began)
    return median(times) * 1e6


def at_rest(site, client, url):
    starts = []
    for _ in range(5):
        site.daemons[-1].stop()
        began = time.monotonic()
        daemon = site.serve("--ledger", url)
        starts.append(time.monotonic() - began)
    time.sleep(2)
    replace = timed_us(lambda key: client.schedule("job", key=key, args=[0], delay="9d"))
    return median(starts), megabytes(daemon), replace, timed_us(lambda k: client.cancel("job", k))


def drain(site, client, url):
    site.daemons[-1].stop()
    fill(client, "overdue", lambda _: {})
    daemon = site.serve("--ledger", url)
    began, most, ticks = time.monotonic(), megabytes(daemon), len(site.notes()) + 1
    pids = [psutil.Process(pid) for pid in (daemon.pid, daemon.worker)]
    while (last := client.get("job", "overdue999999")).next is not None:
        most = max(most, sum(process.memory_info().rss for process in pids) / 2**20)
        time.sleep(0.5)
    late = [float(ms) for ms in site.notes()[ticks:]]
    assert last.last is not None
    return 10**6 / (time.monotonic() - began), most, percentile(late, 50), percentile(late, 99)


def measure(name, url):
    with temporary_site() as site:
        site.write(APP)
        site.serve("--ledger", url)
        client = Client(state_dir=site.state)
        rest.append((f"{name}, empty", *at_rest(site, client, url)))
        repeating = {"cron": "0 9 29 2 *", "timezone": "Asia/Tokyo"}
        fill(client, "waiting", lambda n: {"delay": 86400 + n} if n % 10 else repeating)
        rest.append((f"{name}, a million", *at_rest(site, client, url)))
        backlogs.append((name, *drain(site, client, url)))


rest, backlogs = [], []
measure("SQLite", "sqlite")
with Server() as server:
    measure("PostgreSQL", server.new_database())
table(["Entries waiting", "Start, s", "Memory, MB", "Replace, µs", "Cancel, µs"], rest)
own = "Own task's median lateness, ms", "p99, ms"
table(["A million overdue", "Runs a second", "Most memory, MB", *own], backlogs)
