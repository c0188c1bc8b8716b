"""Followers and backfill, with a real daemon on each database."""

import time
from collections import defaultdict
from datetime import datetime
from statistics import median
from subprocess import DEVNULL

from benchmarks.measure import table, temporary_site
from tests.harness import wait_for
from tests.postgres import Server

APP = """
def step():
    note(f"{current_run().task} {current_run().scheduled_for.timestamp()} {time.time()}")

@app.schedule
def tasks(s):
    for n in range(COUNT):
        s.call(step).name(f"extract-{n}").FREQUENCY
        s.call(step).name(f"load-{n}").follows(f"extract-{n}")
        s.call(step).name(f"rates-{n}").follows(f"extract-{n}")
        s.call(step).name(f"report-{n}").follows(f"load-{n}", f"rates-{n}")
"""


def serve(site, url, count, frequency):
    site.write(APP.replace("COUNT", str(count)).replace("FREQUENCY", frequency))
    site.serve("--ledger", url)


def slot_to_last_step_ms(url, count, period, slots):
    """The median, over the slots, of how long after its slot the last report began."""
    with temporary_site() as site:
        serve(site, url, count, f"every({period})")
        time.sleep(period * (slots + 1))
        began = defaultdict(list)
        for task, slot, at in map(str.split, site.notes()):
            began[slot] += [float(at) - float(slot)] * task.startswith("report")
    whole = [max(times) for times in began.values() if len(times) == count]
    assert len(whole) >= slots - 1
    return median(whole) * 1000


def backfill(url, days):
    """Slots a second; and the seconds for a dry run afterwards."""
    with temporary_site() as site:
        serve(site, url, 1, 'daily_at("02:00")')
        start = datetime.fromordinal(datetime(2026, 1, 1).toordinal() - days).date()
        command = "schedule:backfill", "extract-0", "--from", start, "--to", "2025-12-31"
        began = time.monotonic()
        with site.popen(*command, stdout=DEVNULL, stderr=DEVNULL) as process:
            assert process.wait() == 0
        filled = time.monotonic()
        site.run(*command, "--dry-run")
        seconds = time.monotonic() - filled
        wait_for(lambda: len(site.notes()) == 4 * days)
        return days / (filled - began), seconds


def measure(new_url):
    return [
        slot_to_last_step_ms(new_url(), 1, 0.2, 30),
        *(slot_to_last_step_ms(new_url(), count, 3, 4) for count in (100, 1000)),
        backfill(new_url(), 365)[0],
        *backfill(new_url(), 3650),
    ]


if __name__ == "__main__":
    with Server() as server:
        columns = measure(lambda: "sqlite"), measure(server.new_database)
    work = [
        *(f"{n} at once: from the slot to the last step, ms" for n in ("1", "100", "1,000")),
        *(f"A backfill of {years}, slots a second" for years in ("a year", "ten years")),
        "A dry run of those ten years, s",
    ]
    table(["Diamonds", "SQLite", "PostgreSQL"], zip(work, *columns, strict=True))
