"""Slots claimed, run and recorded each second on one PostgreSQL, as more and more are offered."""

import time
from contextlib import ExitStack

from benchmarks.measure import table, temporary_site
from tests.postgres import Server

APP = """
@app.schedule
def tasks(s):
    for number in range({tasks}):
        s.call(int).name(f"task-{{number}}").every(1)
"""
WARM_UP, SECONDS = 12, 10


def rate(server, daemons, tasks):
    url = server.new_database()
    with ExitStack() as stack:
        running = []
        for _ in range(daemons):
            site = stack.enter_context(temporary_site())
            site.write(APP.format(tasks=tasks))
            running.append(site.serve("--ledger", url, "--log-level", "critical", wait=False))
        first = int(time.time() + WARM_UP) * 1000
        time.sleep(WARM_UP + SECONDS)
        for daemon in running:  # a stop writes the results that an overloaded one still holds
            daemon.process.terminate()
        for daemon in running:
            daemon.process.wait()
    sql = f"""SELECT count(*), percentile_cont(0.5) WITHIN GROUP (ORDER BY started - slot)
              FROM nexrun.runs WHERE outcome = 'succeeded'
              AND started >= {first} AND started < {first + SECONDS * 1000}"""
    ((done, late),) = server.sql(sql, url.rpartition("/")[2])
    return f"{done // SECONDS:,} ({late or 0:.0f} ms late)"


with Server() as server:
    table(
        ["Slots offered each second", "1 daemon", "2 daemons", "3 daemons"],
        [(tasks, *(rate(server, n, tasks) for n in (1, 2, 3))) for tasks in (5000, 20_000, 50_000)],
    )
