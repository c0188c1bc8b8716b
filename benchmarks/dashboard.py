"""Each page and API call, with 10,000 tasks, a million runs and a million entries."""

import html
import re
import time
from contextlib import closing
from statistics import median

from benchmarks.measure import table, temporary_site
from nexrun import Client
from nexrun.ledger.database import connect
from nexrun.ledger.models import HEALTH
from nexrun.system.state import StateFolder
from tests.postgres import Server
from tests.web.served import Served

MILLION, BUSY, TASKS, FAILING = 10**6, 25, 10_000, 500
SPAN_MS = 2 * 86_400_000
APP = f"""
@app.schedule
def tasks(s):
    for n in range({BUSY}):
        s.call(int).name(f"busy-{{n}}").every(f"{{5 + n}}s").keep(runs={MILLION})
    for n in range({TASKS - BUSY - 4}):
        cron = f"{{n % 60}} {{n // 60 % 24}} * * *"
        s.call(int).name(f"task-{{n}}").cron(cron).description(f"Syncs tenant {{n}}")
    s.call(abs).name("remind").on_demand()
    s.call(lambda: print("\\x1b[32mok\\x1b[0m a line of output\\n" * 9000)).name("extract").daily()
    s.call(int).name("load").follows("extract")
    s.call(int).name("report").follows("load")
"""
# Half of the runs are the busy tasks'. One in 47 failed, and the oldest alone was cancelled.
RUNS = f"""
    INSERT INTO runs (
        id, task, kind, slot, last_slot, started, finished, outcome, reason, daemon, host)
    WITH RECURSIVE counted (n) AS (
        SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM counted WHERE n < {MILLION}),
    timed AS (
        SELECT n, {{start}} + n * {SPAN_MS} / {MILLION} AS slot,
            CASE WHEN n / 2 * 2 = n THEN {BUSY} ELSE {TASKS - 4} END AS size FROM counted)
    SELECT n + {{after}}, 1 + n / 2 - n / 2 / size * size, 0, slot, slot, slot + 1, slot + 90,
        CASE WHEN n = 1 THEN 'cancelled' WHEN n / 47 * 47 = n THEN 'failed' ELSE 'succeeded' END,
        CASE WHEN n / 47 * 47 = n THEN 'OSError: no route to host' END, 0, 'host'
    FROM timed"""
PAGES = """
    / /?page=200 /?q=syncs+77 /?show=trouble&page=10 /?q=busy
    /timeline /timeline?page=400 /timeline?q=busy /timeline?q=busy&span=14d
    /timeline?q=busy&pick=busy-3&within=600000
    /task?name=busy-3 /task?name=task-9000 /task?name=busy-3&at=40h /task?name=busy-3&before=99999
    /runs /runs?before=1000 /runs?show=failed&before=500000 /runs?show=cancelled
    /runs?task=task-9000&show=failed /runs?task=busy-3&show=cancelled /runs?since=30h&until=29h
    /runs?task=busy-3&until=40h /runs?show=failed&until=40h /runs/RUN
    /entries /entries?LATER /entries?prefix=order-9999 /entries?prefix=order /entries?prefix=none
    /entries?task=remind&prefix=order-5 /entry?task=remind&key=order-500000
    /api/status /api/tasks /api/timeline?q=busy /api/runs?limit=400 /api/entries
"""


def fill(site, url):
    site.serve("--ledger", url).stop()
    client = Client(state_dir=site.state)
    for start in range(0, MILLION, 50_000):
        numbers = range(start, start + 50_000)
        entries = [{"key": f"order-{n}", "args": [n], "delay": 86400 + n} for n in numbers]
        client.schedule_many("remind", entries)
    with closing(
        connect("" if url == "sqlite" else url, StateFolder(str(site.state)), timeout=600)
    ) as db:
        with db.transaction():
            now, after = int(time.time() * 1000), db.value("SELECT next_run FROM meta")
            db.query(RUNS.format(start=now - SPAN_MS, after=after))
            db.query(f"UPDATE meta SET next_run = next_run + {MILLION + 1}")
            failing = f"trouble = {HEALTH.index('failing')}, trouble_since = {now}"
            db.query(f"UPDATE tasks SET {failing} WHERE id BETWEEN 1001 AND {1000 + FAILING}")
        with db.transaction():
            db.query("ANALYZE" if db.shared else "SELECT 1")


def measure(url):
    with temporary_site() as site:
        site.write(APP)
        fill(site, url)
        with Served(site, "--ledger", url) as web:
            run = web.run("extract")["id"]
            later = re.search(r'rel="next" href="[^?]*\?([^"]*)', web.page("/entries"))[1]

            def ms(path):
                path = path.replace("RUN", str(run)).replace("LATER", html.unescape(later))
                return web.get(path).raise_for_status().elapsed.total_seconds() * 1000

            return {path: median(ms(path) for _ in range(7)) for path in PAGES.split()}


if __name__ == "__main__":
    with Server() as server:
        on_sqlite, on_postgres = measure("sqlite"), measure(server.new_database())
    rows = [(f"`{path}`", ms, on_postgres[path]) for path, ms in on_sqlite.items()]
    table(["Median of 7, ms", "SQLite", "PostgreSQL"], rows)
